"""The base of the blocking wrappers around the async classes."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from hwrt.blocking.bridge import Bridge

Inner = TypeVar("Inner")
P = ParamSpec("P")
T = TypeVar("T")


class Facade(Generic[Inner]):
    """Has every public attribute of an async object. Its methods run on the loop, and are waited for."""

    def __init__(self, inner: Inner, owner: "Facade[Any]") -> None:
        self._inner = inner
        self._bridge: Bridge = owner._bridge
        self._owner = owner
        """Keeps the runtime open."""

    def __repr__(self) -> str:
        return repr(self._inner)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(self._inner) if name[0] != "_")})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # The list keeps an attribute that can be awaited from being awaited.
        [value] = self._read(lambda: [getattr(self._inner, name)])
        if inspect.ismethod(value):
            return functools.update_wrapper(functools.partial(self._call, value), value)
        return value

    def _read(self, function: Callable[[], T]) -> T:
        """Read a value on the loop. What has been computed stays readable after the runtime has closed."""
        value: T = self._bridge.call(function) if self._bridge.is_reachable else function()
        return value

    def _call(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return self._bridge.call(functools.partial(function, *map(unwrapped, args), **options))


class Closable(Facade[Inner]):
    """The wrapper of an object whose `close` frees memory."""

    def close(self) -> None:
        """Return its memory now. It may be called twice, and after the runtime has closed."""
        if self._bridge.is_open:
            self._call(self._inner.close)  # type: ignore[attr-defined]


def unwrapped(value: Any) -> Any:
    return value._inner if isinstance(value, Facade) else value


def waiting(
    method: Callable[Concatenate[Any, P], Awaitable[Any]], twin: Callable[[Any, Facade[Any]], T]
) -> Callable[Concatenate[Facade[Any], P], T]:
    """Return the blocking form of a method whose result needs a `twin`. It keeps the signature."""

    @functools.wraps(method)
    def wait(self: Facade[Any], /, *args: P.args, **options: P.kwargs) -> T:
        return twin(self._call(method, self, *args, **options), self)

    return wait


def blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Facade[Any], P], T]:
    """Return the blocking form of a method, spelled out so that editors and type checkers see it."""
    return waiting(method, lambda result, _: result)
