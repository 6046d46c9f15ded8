"""The background tasks of a runtime."""

from collections.abc import Awaitable, Callable

import anyio

from hwrt.hardware.loop import Loop
from hwrt.values.errors import RuntimeStateError


class BackgroundTasks:
    """Tasks that no caller's cancellation reaches, and that are cancelled when the runtime closes."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._running: dict[anyio.CancelScope, anyio.Event] = {}
        self.is_closed = False

    def spawn(self, function: Callable[[], Awaitable[object]]) -> anyio.CancelScope:
        """Start `function`, and return the scope that cancels it."""
        if self.is_closed:
            raise RuntimeStateError("the runtime is closed")
        scope = anyio.CancelScope()
        self._running[scope] = anyio.Event()

        async def task() -> None:
            try:
                with scope:
                    await function()
            finally:
                self._running.pop(scope).set()

        self._loop.spawn(task)
        return scope

    async def cancel_all(self) -> None:
        """Cancel every task, and wait until all have ended."""
        for scope in self._running:
            scope.cancel()
        for ended in list(self._running.values()):
            await ended.wait()
