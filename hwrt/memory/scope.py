"""Where a tensor was made, and the scope that frees it."""

import inspect
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Self

import anyio

from hwrt.values.errors import RuntimeStateError
from hwrt.values.memory import Tensor
from hwrt.values.spec import Spec

_open_scopes = ContextVar[tuple["Scope", ...]]("hwrt scopes", default=())
foreign_caller = ContextVar[str | None]("hwrt caller", default=None)
"""Where a call was made that reaches the loop from another thread."""


@dataclass(frozen=True)
class LiveTensor:
    """One entry of `rt.live_tensors()`."""

    spec: Spec
    device_id: str
    size: int
    """Bytes on its device."""
    made_at: str
    """The file, line and function of the call that made it, or what the runtime made it for."""


class Scope:
    """Frees the tensors that were made inside its `async with`, by this task and those that it started."""

    def __init__(self, owner: object, free: Callable[[Tensor], Awaitable[None]]) -> None:
        self.owner, self._free = owner, free
        self._tensors = weakref.WeakSet[Tensor]()
        self._outer: tuple[Scope, ...] | None = None

    async def __aenter__(self) -> Self:
        self.enter()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.leave()
        await self.free_all()

    def keep(self, tensor: Tensor) -> Tensor:
        """Let a tensor outlive this scope. It passes to the scope around it, if there is one."""
        if tensor in self._tensors:
            self._tensors.discard(tensor)
            Origin("", _innermost(self._outer or (), self.owner)).enlist(tensor)
        return tensor

    def add(self, tensor: Tensor) -> None:
        """Have a tensor freed when the scope ends."""
        self._tensors.add(tensor)

    def enter(self) -> None:
        """Begin to collect this context's new tensors. With `leave` and `free_all`, it is `async with`."""
        if self._outer is not None:
            raise RuntimeStateError("a scope can be entered only once")
        self._outer = _open_scopes.get()
        _open_scopes.set((*self._outer, self))

    def leave(self) -> None:
        _open_scopes.set(self._outer or ())

    async def free_all(self) -> None:
        with anyio.CancelScope(shield=True):
            for tensor in list(self._tensors):
                await self._free(tensor)


class Origin(NamedTuple):
    """Where a tensor is made, and the scope that is to free it."""

    made_at: str
    scope: Scope | None = None

    @classmethod
    def of_caller(cls, owner: object) -> Self:
        return cls(foreign_caller.get() or caller(), _innermost(_open_scopes.get(), owner))

    def enlist(self, tensor: Tensor) -> None:
        if self.scope is not None:
            self.scope.add(tensor)


def caller() -> str:
    """Return the file, line and function of the innermost call from outside hwrt."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hwrt."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def _innermost(scopes: tuple[Scope, ...], owner: object) -> Scope | None:
    return next((scope for scope in reversed(scopes) if scope.owner is owner), None)
