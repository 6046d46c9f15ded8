"""The few things that hwrt needs from an event loop and anyio does not offer.

anyio's call from a thread waits for the loop, which would stall a device behind a busy server. Its
task groups must be left by the task that entered them, which a runtime that is opened in one
callback and closed in another cannot do. And its clock, its checkpoint and its events each take as long as
a tiny brick.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

import anyio.lowlevel

logger = logging.getLogger("hwrt")


class Event(Protocol):
    """The event loop's own kind of event."""

    def set(self) -> None: ...

    async def wait(self) -> object: ...


class Loop:
    """The event loop that was running when this object was made: asyncio, uvloop or trio."""

    def __init__(self) -> None:
        self._native: Any = anyio.lowlevel.current_token().native_token
        self._is_asyncio = isinstance(self._native, asyncio.AbstractEventLoop)
        self._tasks: set[asyncio.Task[None]] = set()
        self.now: Callable[[], float] = time.perf_counter
        """Seconds, from any thread. uvloop's own clock counts whole milliseconds; trio's may be virtual."""
        self.checkpoint: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)
        """Let the other tasks run."""
        self.new_event: Callable[[], Event] = asyncio.Event
        if not self._is_asyncio:
            import trio

            self.new_event = trio.Event
            self.now, self.checkpoint = trio.lowlevel.current_clock().current_time, trio.lowlevel.checkpoint

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Call `function` on the loop. Safe from any thread, and from a finalizer."""
        schedule = self._native.call_soon_threadsafe if self._is_asyncio else self._native.run_sync_soon
        with contextlib.suppress(RuntimeError):  # The loop has ended, so nobody is waiting.
            schedule(function, *args)

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run `function` in a task that no caller's cancellation reaches. Call it on the loop."""

        async def task() -> None:
            try:
                await function(*args)
            except Exception:
                logger.exception("a background task failed")

        if self._is_asyncio:
            handle = self._native.create_task(task())
            self._tasks.add(handle)
            handle.add_done_callback(self._tasks.discard)
        else:
            import trio

            trio.lowlevel.spawn_system_task(task, context=contextvars.copy_context())
