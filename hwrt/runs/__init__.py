"""What describes one run: its options, its state, its result, and the hooks that attach to it."""
