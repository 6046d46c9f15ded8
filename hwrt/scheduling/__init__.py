"""Where work runs, and why."""
