"""The runtime's view of each device: its health, watchdog and measured limits, and user code's threads."""
