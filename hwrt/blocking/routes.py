"""The blocking wrapper of a route recorder."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from hwrt.blocking.facade import Facade

if TYPE_CHECKING:
    from hwrt import routes


class RouteRecorder(Facade["routes.RouteRecorder"]):
    """Records routes inside `with`. Afterwards, `last` is the window that was open when the block ended."""

    def __enter__(self) -> Self:
        self._call(self._inner.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bridge.is_reachable:  # Closing has disarmed it already.
            self._call(self._inner.__aexit__)

    def __iter__(self) -> Iterator["routes.RouteWindow"]:
        return self.windows()

    def window(self) -> "routes.RouteWindow":
        """End the open window after the runs that were started before, and return it."""
        window: routes.RouteWindow = self._call(self._inner.window)
        return window

    def snapshot(self) -> "routes.RouteWindow":
        """Return the open window so far, which stays open."""
        window: routes.RouteWindow = self._call(self._inner.snapshot)
        return window

    def windows(self, every: float = 1.0) -> Iterator["routes.RouteWindow"]:
        """Yield a window each `every` seconds. If another thread ends the block, `last` is the final one."""
        stream = self._inner.windows(every)
        while (window := self._bridge.call(lambda: anext(stream, None))) is not None:
            yield window
