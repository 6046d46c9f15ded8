"""What the parts of one open runtime share."""

import os
import threading
from collections.abc import Awaitable, Callable

import anyio

from hwrt.hardware.discovery import Discovery
from hwrt.hardware.loop import Loop
from hwrt.hardware.worker import Worker
from hwrt.runtime.claims import Claims
from hwrt.runtime.config import Config
from hwrt.runtime.tensors import Tensors
from hwrt.scheduling.scheduler import Scheduler
from hwrt.values.errors import RuntimeStateError

_HOST_THREADS = 8
_HOST_GRACE_S = 2.0


class Session:
    """The devices, threads, tensors and background tasks of a runtime, from its opening to its closing."""

    def __init__(self, config: Config) -> None:
        self.loop = Loop()
        self.host = Worker("host", threads=_HOST_THREADS, depth=_HOST_THREADS)
        self.discovery = Discovery(config.plugins)
        self.devices = self.discovery.devices
        self.scheduler = Scheduler(self.discovery, config.device, config.source_of("device", "prefer"))
        self.tensors = Tensors(self.devices, self.loop, self.host)
        self.claims = Claims()
        self.pid, self._thread = os.getpid(), threading.get_ident()
        self._tasks: dict[anyio.CancelScope, anyio.Event] = {}
        self._closed = False

    def require_usable(self) -> None:
        if os.getpid() != self.pid:
            raise RuntimeStateError(
                "this runtime was opened before the process forked, and its threads did not come along. "
                "Open a runtime in each worker, after the fork"
            )
        if self._closed:
            raise RuntimeStateError("the runtime is closed")
        if threading.get_ident() != self._thread:
            raise RuntimeStateError("a runtime can be used only on the event loop that opened it")

    def spawn(self, function: Callable[[], Awaitable[object]]) -> anyio.CancelScope:
        """Run `function` in the background, until it ends, its scope is cancelled, or the runtime closes."""
        self.require_usable()
        scope = anyio.CancelScope()
        self._tasks[scope] = anyio.Event()

        async def task() -> None:
            try:
                with scope:
                    await function()
            finally:
                self._tasks.pop(scope).set()

        self.loop.spawn(task)
        return scope

    async def close(self) -> None:
        """Cancel the background tasks and shut the devices down. This goes on if the caller is cancelled."""
        self._closed = True
        closed = anyio.Event()

        async def wind_down() -> None:
            try:
                for scope in self._tasks:
                    scope.cancel()
                for ended in list(self._tasks.values()):
                    await ended.wait()
                self.host.stop()
                await self.discovery.close_devices()
                with anyio.move_on_after(_HOST_GRACE_S):  # A download is not worth waiting for.
                    await self.host.join()
            finally:
                closed.set()

        self.loop.spawn(wind_down)
        with anyio.CancelScope(shield=True):
            await closed.wait()
