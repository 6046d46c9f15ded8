"""Notice that a device has stopped answering, and wake those who wait for it."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice
from hwrt.values.errors import DeviceHungError, DeviceLostError

T = TypeVar("T")

StartedAt = Callable[[], float]
"""When a job left its queue. It is infinite until then, and for a call that does not say."""


class Watchdog:
    """A device hangs if a job has run for `timeout` seconds, or if for that long it has had calls and none
    has started or ended. So time in the queue does not count."""

    def __init__(
        self, device: HardwareDevice, timeout: float, loop: Loop, give_up: Callable[[str], None]
    ) -> None:
        self._device, self._timeout, self._loop, self._give_up = device, timeout, loop, give_up
        self._calls: dict[anyio.CancelScope, StartedAt] = {}
        self._culprit: anyio.CancelScope | None = None
        self._sleeping: anyio.CancelScope | None = None
        self._last_sign = 0.0
        self._reason = f"it made no progress for {timeout:g} s (health.hang_timeout)"
        self._is_stopped = False
        self.orphans = 0
        """Calls whose callers have left, and that the device may still be busy with."""

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self.orphans)

    def note_progress(self) -> None:
        """From any thread."""
        self._last_sign = self._loop.now()

    async def wait_for(self, call: Awaitable[T], started_at: StartedAt = lambda: math.inf) -> T:
        if self.is_idle:
            self.note_progress()
        if self._sleeping is None and not self._is_stopped:
            self._sleeping = anyio.CancelScope()
            self._loop.spawn(self._watch, self._sleeping)
        scope = anyio.CancelScope()
        self._calls[scope] = started_at
        try:
            with scope:
                result = await call
                self.note_progress()
                return result
        except Exception:
            self.note_progress()
            if not scope.cancel_called:
                raise
        except anyio.get_cancelled_exc_class():
            self._adopt_orphan()
            raise
        finally:
            del self._calls[scope]
        if scope is self._culprit:
            raise DeviceHungError(f"{self._device.device_id} hangs, and has been given up: {self._reason}")
        raise DeviceLostError(f"{self._device.device_id} is lost: {self._reason}")

    def stop(self) -> None:
        self._is_stopped = True
        if self._sleeping is not None:
            self._sleeping.cancel()

    def _adopt_orphan(self) -> None:
        """Callers may time out sooner than the watchdog does, so it waits for their work in their place."""
        self.orphans += 1
        if self.orphans == 1:
            self._loop.spawn(self._outwait_orphans)

    async def _outwait_orphans(self) -> None:
        while count := self.orphans:
            with contextlib.suppress(Exception):
                await self.wait_for(self._device.synchronize())
            self.orphans -= count

    def _seconds_left(self) -> float:
        oldest = min((started_at() for started_at in self._calls.values()), default=math.inf)
        return min(self._last_sign, oldest) + self._timeout - self._loop.now()

    async def _watch(self, sleeping: anyio.CancelScope) -> None:
        with sleeping:
            while self._calls or self._seconds_left() > 0:
                await anyio.sleep(max(self._seconds_left(), 0))
                await anyio.sleep(
                    self._timeout / 100
                )  # If it was the loop that stalled, answers are waiting.
                if self._calls and self._seconds_left() <= 0:
                    self._fail_all()
                    break
        self._sleeping = None

    def _fail_all(self) -> None:
        first = min(self._calls, key=lambda scope: self._calls[scope]())
        self._culprit = first if self._calls[first]() < math.inf else None
        self._give_up(self._reason)
        for scope in self._calls:
            scope.cancel()
