"""The config: its model, the sources that it is read from, and its sections."""
