"""Tell users' own functions, bricks, assertions and observers from hwrt's, and from each other."""

import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from hwrt.bricks.base import Brick


class Source(NamedTuple):
    """The user code that a call runs."""

    name: str
    """The same for all closures of one function, and for all objects of one class."""
    instance: Hashable = None
    """What tells those apart: a brick's parameters, or else the object's identity."""


def source_of(*things: object) -> Source | None:
    """Return the users' own among these functions and objects, or `None` if all are hwrt's."""
    names, instances = set[str](), set[Hashable]()
    for thing in map(_unwrapped, things):
        owner: Any = thing if inspect.isroutine(thing) else type(thing)
        module = getattr(owner, "__module__", None) or "builtins"
        if not module.startswith("hwrt."):
            line = f":{owner.__code__.co_firstlineno}" if hasattr(owner, "__code__") else ""
            names.add(f"{getattr(owner, '__qualname__', owner)} ({module}{line})")
            instances.add(repr(vars(thing)) if isinstance(thing, Brick) else id(thing))
    return Source(", ".join(sorted(names)), frozenset(instances)) if names else None


def _unwrapped(thing: Any) -> object:
    if isinstance(thing, partial):
        return _unwrapped(thing.func)
    if inspect.isfunction(thing) and hasattr(thing, "__wrapped__"):
        return _unwrapped(thing.__wrapped__)
    return thing
