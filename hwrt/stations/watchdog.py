"""Notice that a device has stopped answering, and wake those who wait for it."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

import anyio

from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.timeouts import Ticker
from hwrt.values.errors import DeviceHungError, DeviceUnavailableError

T = TypeVar("T")

StartedAt = Callable[[], float]
"""When a job left its queue. It is infinite until then, and for a call that does not say."""


class Watchdog:
    """A device hangs if a job has run for `timeout` seconds, or if for that long it has had calls and none
    has started or ended. So time in the queue does not count, and nor does a pause of the process."""

    def __init__(
        self, device: HardwareDevice, timeout: float, loop: Loop, on_hang: Callable[[], None]
    ) -> None:
        self._device, self._timeout, self._loop, self._on_hang = device, timeout, loop, on_hang
        self._calls: dict[anyio.CancelScope, StartedAt] = {}
        self._culprit: anyio.CancelScope | None = None
        self._sleeping: anyio.CancelScope | None = None
        self._last_sign = 0.0
        self._is_stopped = False
        self.reason = (
            f"a call has not returned for {timeout:g} s (health.hang_timeout). "
            "The device and its tensors come back if it does"
        )
        self.is_hung = False
        """Calls are refused until the owner clears it."""
        self.orphans = 0
        """Calls whose callers have left, and that the device may still be busy with."""

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self.orphans)

    def note_progress(self) -> None:
        """From any thread."""
        self._last_sign = self._loop.now()

    async def wait_for(
        self,
        call: Awaitable[T],
        started_at: StartedAt = lambda: math.inf,
        scope: anyio.CancelScope | None = None,
    ) -> T:
        """Await `call`, or raise if the device hangs. A caller that passes a new `scope` can `forget` it."""
        if self.is_hung:
            if isinstance(call, Coroutine):
                call.close()
            raise self._refusal()
        if self.is_idle:
            self.note_progress()
        if self._sleeping is None and not self._is_stopped:
            self._sleeping = anyio.CancelScope()
            self._loop.spawn(self._watch, self._sleeping)
        scope = scope or anyio.CancelScope()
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
            self.adopt_orphan()
            raise
        finally:
            self._calls.pop(scope, None)
        if scope is self._culprit:
            raise DeviceHungError(f"{self._device.device_id} hangs: {self.reason}")
        raise self._refusal()

    def forget(self, scope: anyio.CancelScope) -> None:
        """Stop watching a call that no longer holds the device."""
        self._calls.pop(scope, None)
        self.note_progress()

    def stop(self) -> None:
        self._is_stopped = True
        if self._sleeping is not None:
            self._sleeping.cancel()

    def adopt_orphan(self) -> None:
        """Callers may time out sooner than the watchdog does, so it waits for their work in their place."""
        self.orphans += 1
        if self.orphans == 1:
            self._loop.spawn(self._outwait_orphans)

    def _refusal(self) -> DeviceUnavailableError:
        return DeviceUnavailableError(f"{self._device.device_id} takes no work: {self.reason}")

    async def _outwait_orphans(self) -> None:
        while count := self.orphans:
            with contextlib.suppress(Exception):
                await self.wait_for(self._device.synchronize())
            self.orphans -= count

    async def _watch(self, sleeping: anyio.CancelScope) -> None:
        ticker = Ticker(self._timeout, self._loop)
        with sleeping:
            while not self.is_hung:
                cutoff = await ticker.tick()
                if not self._calls:
                    break
                if min(self._last_sign, *(started_at() for started_at in self._calls.values())) <= cutoff:
                    self._fail_all()
        self._sleeping = None

    def _fail_all(self) -> None:
        first = min(self._calls, key=lambda scope: self._calls[scope]())
        self._culprit = first if self._calls[first]() < math.inf else None
        self.is_hung = True
        self._on_hang()
        for scope in self._calls:
            scope.cancel()
