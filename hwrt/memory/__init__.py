"""Tensors, their scopes, the order of their reads and writes, and the cache of packed weights."""
