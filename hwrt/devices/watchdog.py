"""Notice that a device has stopped answering, and wake the callers that wait for it."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

import anyio

from hwrt.devices.health import HealthSettings
from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.queue import Entry
from hwrt.hardware.state import DeviceState
from hwrt.hardware.timeouts import Ticker
from hwrt.hardware.types import Feature
from hwrt.values.errors import DeviceHungError, DeviceUnavailableError

T = TypeVar("T")


class Watchdog:
    """Times every call to one device, and reports a hang to `on_hang` with its reason.

    A device hangs if a job has run for `hang_timeout`, or if for that long it has had calls and none has
    started or ended. So time in the queue does not count, and neither does a pause of the job or of the
    process. A link is held to `link_timeout` instead, and so are the calls that it may be blocking.
    """

    def __init__(
        self,
        device: HardwareDevice,
        state: DeviceState,
        settings: HealthSettings,
        loop: Loop,
        on_hang: Callable[[str], None],
    ) -> None:
        self._device, self._state, self._settings = device, state, settings
        self._loop, self._on_hang = loop, on_hang
        self._calls: dict[anyio.CancelScope, Entry | None] = {}
        """The calls that are awaited. A launch has its queue entry, which says when it started."""
        self._links: dict[anyio.CancelScope, float] = {}
        """Those of them that are links, with their seconds so far."""
        self._hung_call: anyio.CancelScope | None = None
        self._watching: anyio.CancelScope | None = None
        self._reason = ""
        self._progress_at = 0.0
        self._is_stopped = self._has_orphaned_link = False
        self.orphans = 0
        """Calls whose callers have left, and that the device may still be busy with."""

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self.orphans)

    def note_progress(self) -> None:
        """Restart the timeout. Any thread may call this."""
        self._progress_at = self._loop.now()

    async def wait_for(
        self,
        call: Awaitable[T],
        entry: Entry | None = None,
        scope: anyio.CancelScope | None = None,
        is_link: bool = False,
    ) -> T:
        """Await `call`, or raise if the device hangs. A caller that passes a new `scope` can `forget` it."""
        if self._state.hung is not None:
            if isinstance(call, Coroutine):
                call.close()
            raise self._refusal()
        if not (self._calls or self.orphans):
            self._progress_at = self._loop.now()
        if self._watching is None and not self._is_stopped:
            self._watching = anyio.CancelScope()
            self._loop.spawn(self._watch, self._watching)
        scope = scope or anyio.CancelScope()
        self._calls[scope] = entry
        if is_link:
            self._links[scope] = 0.0
        try:
            with scope:
                result = await call
                self._progress_at = self._loop.now()
                return result
        except Exception:
            self.note_progress()
            if not scope.cancel_called:
                raise
        except anyio.get_cancelled_exc_class():
            self.adopt_orphan(is_link)
            raise
        finally:
            self._calls.pop(scope, None)
            self._links.pop(scope, None)
        if scope is self._hung_call:
            raise DeviceHungError(f"{self._device.device_id} hangs: {self._reason}")
        raise self._refusal()

    def forget(self, scope: anyio.CancelScope) -> None:
        """Stop watching a call that no longer holds the device."""
        self._calls.pop(scope, None)
        self.note_progress()

    def stop(self) -> None:
        self._is_stopped = True
        if self._watching is not None:
            self._watching.cancel()

    def adopt_orphan(self, is_link: bool = False) -> None:
        """Wait for a call in place of its caller, who has left before the timeout could pass."""
        self.orphans += 1
        self._has_orphaned_link |= is_link
        if self.orphans == 1:
            self._loop.spawn(self._wait_for_orphans)

    def _refusal(self) -> DeviceUnavailableError:
        return DeviceUnavailableError(f"{self._device.device_id} takes no work: {self._reason}")

    async def _wait_for_orphans(self) -> None:
        while count := self.orphans:
            is_link, self._has_orphaned_link = self._has_orphaned_link, False
            with contextlib.suppress(Exception):
                await self.wait_for(self._device.synchronize(), is_link=is_link)
            self.orphans -= count

    async def _watch(self, watching: anyio.CancelScope) -> None:
        ticker = Ticker(self._settings.hang_timeout, self._loop)
        with watching:
            while self._state.hung is None:
                cutoff = await ticker.tick()
                if not self._calls:
                    break
                self._links = {scope: seconds + ticker.interval for scope, seconds in self._links.items()}
                self._check(cutoff)
        self._watching = None

    def _check(self, cutoff: float) -> None:
        settings, links = self._settings, self._links
        is_concurrent = Feature.CONCURRENT_LINK in self._device.capabilities.features
        if links and (len(links) == len(self._calls) or not is_concurrent or self._has_orphaned_link):
            self.note_progress()
        starts = {scope: entry.started_at for scope, entry in self._calls.items() if entry is not None}
        running = {scope: at for scope, at in starts.items() if at < math.inf}
        oldest = min(running, key=running.__getitem__, default=None)
        if (oldest and running[oldest] <= cutoff) or max((self._progress_at, *running.values())) <= cutoff:
            self._fail_all(
                oldest, f"a call has not returned for {settings.hang_timeout:g} s (health.hang_timeout)"
            )
        elif late := next((scope for scope in links if links[scope] > settings.link_timeout), None):
            self._fail_all(
                late, f"a link has not returned for {settings.link_timeout:g} s (health.link_timeout)"
            )

    def _fail_all(self, hung_call: anyio.CancelScope | None, cause: str) -> None:
        self._hung_call, self._reason = hung_call, f"{cause}. The device and its tensors come back if it does"
        self._on_hang(self._reason)
        for scope in self._calls:
            scope.cancel()
