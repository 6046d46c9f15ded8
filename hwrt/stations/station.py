"""One device. Every call that the runtime makes to it passes through here."""

import contextlib
import logging
import math
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.limits import Limits
from hwrt.hardware.local import LocalDevice
from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.records import DeviceStatus, Launch
from hwrt.stations.health import DeviceHealth, HealthSettings, Quarantine, is_fault
from hwrt.stations.lane import Lane, Turn, Urgency
from hwrt.stations.probing import probe
from hwrt.stations.sources import Source, source_of
from hwrt.stations.user_code import Slot
from hwrt.stations.watchdog import Watchdog
from hwrt.values.dtypes import Array
from hwrt.values.errors import (
    DeviceError,
    DeviceLostError,
    DeviceUnavailableError,
    HwrtError,
    OutOfMemoryError,
    describe,
)
from hwrt.values.lru import Lru
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

T = TypeVar("T")

_SHUN_S = 60.0
"""How long a kind of work avoids a device that keeps failing it, though it runs other kinds."""


class Owner(Protocol):
    loop: Loop

    def spawn(self, function: Callable[[], Awaitable[object]]) -> object:
        """Run `function` in the background, until the runtime closes."""

    def note_change(self) -> None:
        """What a device can run, or how fast, is no longer what it was."""


class Tenant(Protocol):
    """A cache of things that hold memory on devices, and can be made again."""

    def held_on(self, station: "Station") -> int: ...

    def vacate(self) -> None: ...


class _OvertakenError(HwrtError):
    pass


class Station:
    def __init__(self, device: HardwareDevice, settings: HealthSettings, owner: Owner) -> None:
        self.device, self.id, self.lane = device, device.device_id, Lane()
        self.local = device if isinstance(device, LocalDevice) else None
        self.limits = Limits.declared(device.capabilities)
        self.quarantined: dict[Hashable, Quarantine] = {}
        self.budget_misses = 0
        self.watchdog = Watchdog(device, settings.hang_timeout, owner.loop, self._note_hang)
        self._settings, self._owner = settings, owner
        self._garbage: deque[DeviceMemory] = deque()
        self._latest: Turn | None = None
        """The launch that started last, until it is known to have ended."""
        self._faults = self._strikes = self._slips = 0
        """In all, of runs in a row, and of other calls in a row."""
        self._setbacks = Lru[str, tuple[int, float]](256)
        """For each kind of work, its failures in a row and the time of the last."""
        self.tenants = weakref.WeakSet[Tenant]()
        self._out: str | None = None
        self._lost: str | None = None
        self._counted = weakref.WeakSet[HwrtError]()
        self._is_mourned = False
        self._abandoned: int | None = None
        """The bytes that it holds, from when it hangs until it is back."""
        self._recovery = anyio.CancelScope()

    @property
    def is_lost(self) -> bool:
        """Whether its memory is gone, or out of reach while it hangs."""
        return self._lost is not None or self.watchdog.is_hung or not self.device.is_available()

    @property
    def is_online(self) -> bool:
        return self._out is None and not self.is_lost

    @property
    def widens(self) -> bool:
        """Whether it holds every float as float32."""
        return "reference" in self.device.capabilities.features

    @property
    def times_nodes(self) -> bool:
        return "timed" in self.device.capabilities.features

    @property
    def is_reentrant(self) -> bool:
        """Whether a slow run may go on beside its other calls."""
        return self.local is not None and "reentrant" in self.device.capabilities.features

    def references_in(self, nodes: Iterable[Node]) -> Source | None:
        """The users' own references that it would call for these nodes, as it has no kernels for them."""
        if "reference" not in self.device.capabilities.features:
            return None
        kernels = getattr(self.device, "extra_operations", ())
        return source_of(*(node.brick for node in nodes if type(node.brick).__name__ not in kernels))

    def absence(self) -> str | None:
        if self.watchdog.is_hung:
            return self.watchdog.reason
        if self.is_lost:
            return self._lost or self.status().error or "it is offline"
        return self._out

    def health(self) -> DeviceHealth:
        state: Any = "healthy" if self.is_online else "lost" if self.is_lost else "out"
        return DeviceHealth(
            self.id,
            state if self._abandoned is None else "hung",
            self.absence(),
            self.lane.jobs,
            self._faults,
            self.budget_misses,
            tuple(self.quarantined.values()),
            self._abandoned or 0,
        )

    @property
    def reclaimable(self) -> int:
        return sum(tenant.held_on(self) for tenant in self.tenants)

    @property
    def holds_idle_memory(self) -> bool:
        """Whether `trim` has anything to give back."""
        usage = self.status().memory_usage
        return bool(self._garbage or (usage and usage.pooled))

    def status(self) -> DeviceStatus:
        try:
            return self.device.status()
        except Exception as error:
            return DeviceStatus(self.device.is_available(), error=f"its `status` raised {describe(error)}")

    def queue_us(self, priority: float) -> float:
        """What is booked ahead, and the rest of what runs now. A late run is given as long again."""
        booked_us, running = self.lane.booked_us(priority) if self.lane.jobs else 0.0, self._latest
        if running is None or (running.left and not self.watchdog.orphans):
            return booked_us
        if running.priority >= priority and not running.left:
            booked_us = max(booked_us - running.expected_us, 0)
        return booked_us + max(
            abs(running.expected_us - 1e6 * (self._owner.loop.now() - running.started_at)), 1
        )

    def shuns(self, kind: str | None) -> bool:
        count, last = self._setbacks.get(kind, (0, 0)) if self._setbacks and kind else (0, 0)
        return count >= 2 * self._settings.failures and self._owner.loop.now() < last + _SHUN_S

    def footprint(self, spec: Spec) -> int:
        if self.local:
            return self.local.footprint(spec)
        return Spec(spec.shape).nbytes if self.widens and spec.dtype.is_narrow_float else spec.nbytes

    def supports(self, node: Node) -> str | None:
        if self.quarantined and (found := self.quarantined.get(kernel_of(node))):
            return f"its kernel is quarantined, as {found.reason}"
        try:
            return self.device.supports(node)
        except Exception as error:
            return f"its `supports` raised {describe(error)}"

    async def allocate(self, spec: Spec) -> DeviceMemory:
        return await self._with_room(lambda: self.call(self.device.allocate_tensor(spec)))

    async def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        return await self._with_room(lambda: self.call(self.device.link(graph, constants)))

    async def launch(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        urgency: Urgency,
        on_start: Callable[[], None],
        is_pure: bool,
        slot: Slot | None = None,
        **options: Any,
    ) -> Launch:
        """Wait for the turn, then for the run. The caller decides whether a failure counts.

        A run of a user's reference has a `slot`. If it is slow, the device goes on with other work.
        """
        turn = Turn(urgency.rank, urgency.expected_us)

        def start() -> None:
            if (turn.overtaken or (slot and slot.turn.overtaken)) and turn.started_at == math.inf:
                raise _OvertakenError
            on_start()
            turn.started_at, self._latest = self._owner.loop.now(), turn
            if slot:
                slot.turn.started_at = turn.started_at
            self.watchdog.note_progress()

        def step_aside(scope: anyio.CancelScope) -> None:
            self.watchdog.forget(scope)
            self.lane.leave(turn)

        def attempt() -> Awaitable[Launch]:
            scope = anyio.CancelScope()
            if slot:
                options["watcher"], slot.leave_device = slot, partial(step_aside, scope)
            launching = self.device.launch(linked, inputs, on_start=start, **options)
            return self.watchdog.wait_for(launching, lambda: turn.started_at, scope)

        try:
            while True:
                if slot:  # While it waits for its slot, it holds no place on the device.
                    self.lane.leave(turn)
                    turn = Turn(turn.rank, turn.expected_us)
                    await slot.enter()
                await self.lane.enter(turn)
                if not self.is_online:
                    raise DeviceUnavailableError(f"{self.id} takes no work: {self.absence()}")
                with contextlib.suppress(_OvertakenError):
                    launch = await self._with_room(attempt, is_pure)
                    self._latest = None if self._latest is turn else self._latest
                    return launch
        except Exception as error:
            self.blame(error)
            raise
        finally:
            self.lane.leave(turn)

    def launch_inline(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Any],
        on_start: Callable[[], None],
        rows: dict[str, int],
        keep: bool,
    ) -> Launch | None:
        """Run on the loop's own thread, if the device is idle and allows it."""
        if not (self.local and self.lane.is_empty and self.is_online):
            return None
        try:
            return self.local.launch_inline(linked, inputs, rows, keep, on_start)
        except Exception as error:
            self.blame(error)
            raise

    async def call(self, call: Awaitable[T]) -> T:
        try:
            result = await self.watchdog.wait_for(call)
        except Exception as error:
            self.note_failure(self.blame(error, counts=True))
            raise
        self._slips = 0
        return result

    def blame(self, error: Exception, counts: bool = False) -> HwrtError:
        """Mark an error as this device's. If it is not one of hwrt's, raise one that is in its place."""
        if isinstance(error, HwrtError):
            error.device_id = self.id
            return error
        typed = self.blame(DeviceError(f"{self.id} failed with {describe(error)}"))
        if counts:
            self.note_failure(typed)
        raise typed from error

    def discard(self, memory: DeviceMemory) -> None:
        """Free memory soon, and before anything more is allocated. Safe from a finalizer."""
        self._garbage.append(memory)
        self._owner.loop.call_soon(self._sweep_soon)

    def note_success(self, kind: str | None) -> None:
        """Of a run."""
        self._strikes, self._slips, self._is_mourned = 0, 0, False
        if self._setbacks and kind:
            self._setbacks.pop(kind, None)

    def note_failure(self, error: HwrtError, kind: str | None = None) -> None:
        """Count an error against the device, if it speaks against it and has not been counted yet.

        `kind` is that of the work, if the error is from a run.
        """
        if not is_fault(error) or error in self._counted:
            return
        self._counted.add(error)
        if isinstance(error, DeviceLostError):
            self._note_loss(str(error))
            return
        self._faults += 1
        if kind is None:
            self._slips += 1
        else:
            self._strikes += 1
            self._setbacks.keep(kind, (self._setbacks.get(kind, (0,))[0] + 1, self._owner.loop.now()))
        if (count := self._strikes + self._slips) >= self._settings.failures and self.is_online:
            self._take_out(f"it failed {count} times in a row, lastly with: {error}")

    async def fails_probe(self) -> bool:
        """Test the device, to tell whether an error came from it or from the code that used it."""
        try:
            await self.watchdog.wait_for(probe(self.device))
        except Exception as error:
            return is_fault(error) or not isinstance(error, HwrtError)
        return False

    def quarantine(self, node: Node, found: Quarantine) -> bool:
        """Returns whether that is news. If it is not, only a reproducer is added."""
        is_new = kernel_of(node) not in self.quarantined
        if is_new or found.reproducer:
            self.quarantined[kernel_of(node)] = found
        if is_new:
            self._faults += 1
            self._owner.note_change()
        return is_new

    async def close(self) -> None:
        try:
            if not self.watchdog.is_hung:
                await self.watchdog.wait_for(self.device.shutdown())
        except Exception as error:
            logger.warning("%s did not shut down cleanly: %s", self.id, describe(error))
        finally:
            self.watchdog.stop()
            self._recovery.cancel()
        if self.watchdog.is_hung and self.local:
            self.local.abandon(self.watchdog.reason)
            await self.device.shutdown()

    async def _with_room(self, attempt: Callable[[], Awaitable[T]], may_repeat: bool = True) -> T:
        """If memory runs out, idle programs give theirs up, and there is one more attempt."""
        await self.sweep()
        try:
            return await attempt()
        except OutOfMemoryError:
            for tenant in list(self.tenants) if may_repeat else ():
                tenant.vacate()
            if not (may_repeat and self._garbage):
                raise
        await self.sweep()
        return await attempt()

    def _take_out(self, reason: str) -> None:
        self._out = reason
        logger.warning("%s is taken out: %s", self.id, reason)
        self._owner.note_change()
        self._owner.spawn(self._probe_until_well)

    def _note_loss(self, reason: str) -> None:
        """A device that reports its own loss may come back through its `reset`. Another stays lost."""
        if not self.is_lost:
            self._lost = reason
        if not self._is_mourned and self._abandoned is None:
            self._is_mourned, self._faults = True, self._faults + 1
            logger.error("%s is lost: %s", self.id, reason)
            self._owner.note_change()

    def _note_hang(self) -> None:
        reason, usage = self.watchdog.reason, self.status().memory_usage
        self._abandoned = self.local.suspend(reason) if self.local else usage.used if usage else 0
        self._faults += 1
        logger.error("%s hangs, and holds %s bytes: %s", self.id, f"{self._abandoned:,}", reason)
        self._owner.note_change()
        self._recovery = anyio.CancelScope()
        self._owner.loop.spawn(self._recover, self._recovery)

    async def _recover(self, scope: anyio.CancelScope) -> None:
        """Wait for the call that hangs, and then for a probe. Neither has a time limit."""
        failure = None
        with scope:
            try:
                await (self.local.resume() if self.local else self.device.synchronize())
                await probe(self.device)
            except Exception as error:
                failure = error
        if scope.cancel_called:
            return
        self.watchdog.is_hung, self._abandoned = False, None
        self._owner.note_change()
        self._sweep_soon()
        if isinstance(failure, DeviceLostError):
            self._note_loss(str(failure))
        elif failure is None or isinstance(failure, OutOfMemoryError):
            logger.warning("%s is back: its slow call has returned", self.id)
        elif self._out is None:
            self._take_out(f"its slow call has returned, but it fails a probe: {describe(failure)}")

    async def _probe_until_well(self) -> None:
        good = 0
        while good < self._settings.probes and (self.watchdog.is_hung or not self.is_lost):
            await anyio.sleep(self._settings.probe_interval)
            try:
                await self.watchdog.wait_for(probe(self.device))
                good += 1
            except DeviceLostError as error:
                self._note_loss(str(error))
            except Exception as error:
                good = 0
                logger.info("%s fails a probe: %s", self.id, describe(error))
        self._out, self._strikes, self._slips = None, 0, 0
        self._setbacks.clear()
        if not self.is_lost:
            logger.warning("%s is back, after %d good probes", self.id, good)
            self._owner.note_change()

    def _sweep_soon(self) -> None:
        if self._garbage and not self.is_lost:  # Once the runtime has closed, the loop may take no tasks.
            self._owner.loop.spawn(self.sweep)

    async def trim(self) -> None:
        """Free what has been discarded, and have the driver give up its pool of freed memory."""
        await self.sweep()
        if self.local and not self.is_lost:
            with contextlib.suppress(HwrtError):  # A shutdown has freed it already.
                await self.watchdog.wait_for(self.local.trim())

    async def sweep(self) -> None:
        """Free what has been discarded."""
        while self._garbage and not self.is_lost:
            with contextlib.suppress(HwrtError):  # A reset or a shutdown has freed it already.
                await self.watchdog.wait_for(self.device.free_memory(self._garbage.popleft()))


def kernel_of(node: Node) -> Hashable:
    return type(node.brick), tuple(spec.dtype for spec in node.input_specs)
