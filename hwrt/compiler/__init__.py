"""Turn a function into linked segments: bind inputs, trace, assign nodes to devices, and link."""
