"""Notice that a device has stopped answering, and wake those who wait for it."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from hwrt.hardware.loop import Loop
from hwrt.values.errors import DeviceHungError, DeviceLostError

T = TypeVar("T")


class Watchdog:
    """A device hangs if it has calls, and none has started or ended for `timeout` seconds.

    So time in the queue does not count, and neither does the number of calls.
    """

    def __init__(self, device_id: str, timeout: float, loop: Loop, give_up: Callable[[str], None]) -> None:
        self._device_id, self._timeout, self._loop, self._give_up = device_id, timeout, loop, give_up
        self._calls: dict[anyio.CancelScope, Callable[[], bool] | None] = {}
        self._culprit: anyio.CancelScope | None = None
        self._sleeping: anyio.CancelScope | None = None
        self._last_sign = 0.0
        self._reason = f"it made no progress for {timeout:g} s (health.hang_timeout)"

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def note_progress(self) -> None:
        """From any thread."""
        self._last_sign = self._loop.now()

    async def wait_for(self, call: Awaitable[T], has_started: Callable[[], bool] | None = None) -> T:
        if not self._calls:
            self.note_progress()
        if self._sleeping is None:
            self._sleeping = anyio.CancelScope()
            self._loop.spawn(self._watch, self._sleeping)
        scope = anyio.CancelScope()
        self._calls[scope] = has_started
        try:
            with scope:
                result = await call
                self.note_progress()
                return result
        except Exception:
            self.note_progress()
            if not scope.cancel_called:
                raise
        finally:
            del self._calls[scope]
        if scope is self._culprit:
            raise DeviceHungError(f"{self._device_id} hangs, and has been given up: {self._reason}")
        raise DeviceLostError(f"{self._device_id} is lost: {self._reason}")

    def stop(self) -> None:
        if self._sleeping is not None:
            self._sleeping.cancel()

    async def _watch(self, sleeping: anyio.CancelScope) -> None:
        with sleeping:
            while (left := self._last_sign + self._timeout - self._loop.now()) > 0:
                await anyio.sleep(left)
            await anyio.sleep(self._timeout / 100)  # If it was the loop that stalled, answers are waiting.
        self._sleeping = None
        if sleeping.cancel_called or not self._calls:
            return
        if self._loop.now() < self._last_sign + self._timeout:
            self._sleeping = anyio.CancelScope()
            self._loop.spawn(self._watch, self._sleeping)
            return
        started = (scope for scope, has_started in self._calls.items() if has_started and has_started())
        self._culprit = next(started, None)
        self._give_up(self._reason)
        for scope in self._calls:
            scope.cancel()
