"""Labels for the nodes of a part of a traced function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hwrt.values.errors import require

prefix: ContextVar[str] = ContextVar("prefix", default="")


@contextmanager
def scope(label: str) -> Iterator[None]:
    """Put `label/` before the name of each node made inside. Unlike `name=`, it lets nodes be fused."""
    require(isinstance(label, str) and label, f"a scope's label must be some text, not {label!r}")
    token = prefix.set(f"{prefix.get()}{label}/")
    try:
        yield
    finally:
        prefix.reset(token)
