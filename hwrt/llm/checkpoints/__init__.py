"""Find and read a model's files: its config, its weights, and its generation settings."""
