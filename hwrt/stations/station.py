"""One device. Every call that the runtime makes to it passes through here."""

import contextlib
import logging
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import anyio

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.limits import Limits
from hwrt.hardware.local import LocalDevice
from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.records import Launch
from hwrt.stations.health import DeviceHealth, HealthSettings, Quarantine, is_fault
from hwrt.stations.lane import Lane, Turn, Urgency
from hwrt.stations.probing import probe
from hwrt.stations.watchdog import Watchdog
from hwrt.values.dtypes import Array
from hwrt.values.errors import DeviceError, DeviceLostError, DeviceUnavailableError, HwrtError, describe
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

T = TypeVar("T")


class Owner(Protocol):
    loop: Loop

    def spawn(self, function: Callable[[], Awaitable[object]]) -> object:
        """Run `function` in the background, until the runtime closes."""

    def note_change(self) -> None:
        """What a device can run, or how fast, is no longer what it was."""


class _OvertakenError(HwrtError):
    pass


class Station:
    def __init__(self, device: HardwareDevice, settings: HealthSettings, owner: Owner) -> None:
        self.device, self.id, self.lane = device, device.device_id, Lane()
        self.local = device if isinstance(device, LocalDevice) else None
        self.limits = Limits.declared(device.capabilities)
        self.quarantined: dict[Hashable, Quarantine] = {}
        self.budget_misses = 0
        self.watchdog = Watchdog(self.id, settings.hang_timeout, owner.loop, self._give_up)
        self._settings, self._owner = settings, owner
        self._garbage: deque[DeviceMemory] = deque()
        self._faults = self._strikes = 0
        self._out: str | None = None
        self._lost: str | None = None
        self._counted = weakref.WeakSet[HwrtError]()
        self._is_mourned = False
        self._abandoned: int | None = None

    @property
    def is_lost(self) -> bool:
        """Whether its memory is gone."""
        return self._lost is not None or not self.device.is_available()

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

    def absence(self) -> str | None:
        if self.is_lost:
            return self._lost or self.device.status().error or "it is offline"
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

    def queue_us(self, priority: float) -> float:
        return self.lane.booked_us(priority) if self.lane.jobs else 0.0

    def footprint(self, spec: Spec) -> int:
        return self.local.footprint(spec) if self.local else spec.nbytes

    def supports(self, node: Node) -> str | None:
        if self.quarantined and (found := self.quarantined.get(kernel_of(node))):
            return f"its kernel is quarantined, as {found.reason}"
        try:
            return self.device.supports(node)
        except Exception as error:
            return f"its `supports` raised {describe(error)}"

    async def allocate(self, spec: Spec) -> DeviceMemory:
        await self._sweep()
        return await self.call(self.device.allocate_tensor(spec))

    async def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        await self._sweep()
        return await self.call(self.device.link(graph, constants))

    async def launch(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        urgency: Urgency,
        on_start: Callable[[], None],
        **options: Any,
    ) -> Launch:
        """Wait for the turn, then for the run. The caller decides whether a failure counts."""
        turn = Turn((-urgency.priority, urgency.deadline, urgency.arrival))

        def start() -> None:
            if turn.overtaken:
                raise _OvertakenError
            turn.started = True
            self.watchdog.note_progress()
            on_start()

        try:
            while True:
                await self.lane.enter(turn)
                if not self.is_online:
                    raise DeviceUnavailableError(f"{self.id} takes no work: {self.absence()}")
                await self._sweep()
                with contextlib.suppress(_OvertakenError):
                    launching = self.device.launch(linked, inputs, on_start=start, **options)
                    launch = await self.watchdog.wait_for(launching, lambda: turn.started)
                    self.note_success()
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
            launch = self.local.launch_inline(linked, inputs, rows, keep, on_start)
        except Exception as error:
            self.blame(error)
            raise
        if launch is not None:
            self.note_success()
        return launch

    async def call(self, call: Awaitable[T]) -> T:
        try:
            return await self.watchdog.wait_for(call)
        except Exception as error:
            self.note_failure(self.blame(error, counts=True))
            raise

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

    def note_success(self) -> None:
        self._strikes, self._is_mourned = 0, False

    def note_failure(self, error: HwrtError) -> None:
        """Count an error against the device, if it is of a kind that does, and has not been yet."""
        if not is_fault(error) or error in self._counted:
            return
        self._counted.add(error)
        if isinstance(error, DeviceLostError):
            self._note_loss(str(error))
            return
        self._faults += 1
        self._strikes += 1
        if self._strikes >= self._settings.failures and self.is_online:
            self._out = f"it failed {self._strikes} times in a row, lastly with: {error}"
            logger.warning("%s is taken out: %s", self.id, self._out)
            self._owner.note_change()
            self._owner.spawn(self._probe_until_well)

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
            if self._abandoned is None or self.local:
                await self.watchdog.wait_for(self.device.shutdown())
        except Exception as error:
            logger.warning("%s did not shut down cleanly: %s", self.id, describe(error))
        finally:
            self.watchdog.stop()

    def _note_loss(self, reason: str) -> None:
        """A device that reports its own loss may come back through its `reset`. Another stays lost."""
        if not self.is_lost:
            self._lost = reason
        if not self._is_mourned and self._abandoned is None:
            self._is_mourned, self._faults = True, self._faults + 1
            logger.error("%s is lost: %s", self.id, reason)
            self._owner.note_change()

    def _give_up(self, reason: str) -> None:
        if self._abandoned is None:
            usage = self.device.status().memory_usage
            self._abandoned = self.local.abandon(reason) if self.local else usage.used if usage else 0
            self._lost, self._faults = reason, self._faults + 1
            logger.error(
                "%s hangs: %s. Its worker and %s bytes are abandoned", self.id, reason, f"{self._abandoned:,}"
            )
            self._owner.note_change()

    async def _probe_until_well(self) -> None:
        good = 0
        while good < self._settings.probes and not self.is_lost:
            await anyio.sleep(self._settings.probe_interval)
            try:
                await self.watchdog.wait_for(probe(self.device))
                good += 1
            except DeviceLostError as error:
                self._note_loss(str(error))
            except Exception as error:
                good = 0
                logger.info("%s fails a probe: %s", self.id, describe(error))
        self._out, self._strikes = None, 0
        if not self.is_lost:
            logger.warning("%s is back, after %d good probes", self.id, good)
            self._owner.note_change()

    def _sweep_soon(self) -> None:
        if self._garbage and not self.is_lost:  # Once the runtime has closed, the loop may take no tasks.
            self._owner.loop.spawn(self._sweep)

    async def _sweep(self) -> None:
        while self._garbage and not self.is_lost:
            with contextlib.suppress(HwrtError):  # A reset or a shutdown has freed it already.
                await self.watchdog.wait_for(self.device.free_memory(self._garbage.popleft()))


def kernel_of(node: Node) -> Hashable:
    return type(node.brick), tuple(spec.dtype for spec in node.input_specs)
