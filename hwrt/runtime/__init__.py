"""The path of a call, from `Runtime.run` to its result."""
