"""The supervisor of one device. Every call that the runtime makes to a device goes through it."""

import contextlib
import logging
import math
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio

from hwrt.devices.circuit_breaker import CircuitBreaker
from hwrt.devices.health import DeviceHealth, HealthSettings, Quarantine, is_fault
from hwrt.devices.probing import probe
from hwrt.devices.sources import Source, source_of
from hwrt.devices.tasks import BackgroundTasks
from hwrt.devices.user_code import Slot
from hwrt.devices.watchdog import Watchdog
from hwrt.graph.expansion import expand
from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.claim import Claim
from hwrt.hardware.device import DriverDevice
from hwrt.hardware.limiter import Limiter
from hwrt.hardware.limits import Limits
from hwrt.hardware.linked import InlineRun
from hwrt.hardware.loop import Loop
from hwrt.hardware.lowering import parameter_refusal
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.queue import Entry, Priority
from hwrt.hardware.started_runs import LaunchArguments
from hwrt.hardware.state import DeviceState, cause_of, typed_error
from hwrt.hardware.types import DeviceStatus, Feature, Launch
from hwrt.hardware.worker import Call
from hwrt.scheduling.standby import is_standby
from hwrt.values.errors import DeviceLostError, DeviceUnavailableError, HwrtError, OutOfMemoryError, describe
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

T = TypeVar("T")

QUICK_LINK_S = 0.01
"""A link that takes no longer holds up nothing that a caller would notice."""


class Evictable(Protocol):
    """A cache of things that hold memory on devices, and that can be made again."""

    def held_on(self, supervisor: "DeviceSupervisor") -> int: ...

    def evict(self) -> None: ...


class Launchable(Protocol):
    """The part of a `Run` that a supervisor needs."""

    priority: Priority
    expected_us: float

    def confirm_launch(self) -> bool:
        """Called from any thread as the launch leaves the queue. `False` means that it must not run."""


class DeviceSupervisor:
    """Queues launches on one device, watches its calls, and decides its state.

    A device is healthy until its circuit breaker opens (`out`), its driver reports a loss (`lost`), or the
    watchdog finds a call that does not return (`hung`). The supervisor probes it and brings it back. It also
    keeps the device's quarantined kernels, its measured limits, and the work that has been placed on it.

    Each device has one priority queue. A driver's is served by its own thread. Any other device gets its
    launches one at a time, from a limiter.
    """

    def __init__(
        self,
        device: HardwareDevice,
        settings: HealthSettings,
        loop: Loop,
        tasks: BackgroundTasks,
        on_change: Callable[[], None],
    ) -> None:
        self.device, self.id = device, device.device_id
        self.driver_device = device if isinstance(device, DriverDevice) else None
        """`device` if it has a driver in this process, and otherwise `None`."""
        self.state = self.driver_device.state if self.driver_device else DeviceState()
        self.limits = Limits.declared(device.capabilities)
        self.breaker = CircuitBreaker(settings, loop.now)
        self.watchdog = Watchdog(device, self.state, settings, loop, self._note_hang)
        self.quarantined: dict[Hashable, Quarantine] = {}
        self._quarantined_nodes: dict[Hashable, str] = {}
        """Why each node of a quarantined subgraph is, by the structure of its graph and by its name."""
        self.evictables = weakref.WeakSet[Evictable]()
        self.budget_misses = self._faults = 0
        self.jobs = 0
        """The jobs that have been placed here and have not ended."""
        self.last_link_s: float | None = None
        self._reserved: dict[float, tuple[int, float]] = {}
        """The count and the expected microseconds of those jobs, by negated priority."""
        self._launch_limiter = Limiter(1)
        self._launched: Entry | None = None
        """For a device without a driver, the latest launch, until it is known to have ended."""
        self._settings, self._loop, self._tasks, self._on_change = settings, loop, tasks, on_change
        self._garbage: deque[DeviceMemory] = deque()
        self._counted = weakref.WeakSet[HwrtError]()
        self._has_logged_loss = False
        self._recovery = anyio.CancelScope()

    def has(self, feature: Feature) -> bool:
        return feature in self.device.capabilities.features

    @property
    def is_lost(self) -> bool:
        """Whether its memory is gone, or out of reach while it hangs."""
        return self.state.lost is not None or self.state.hung is not None or not self.device.is_available()

    @property
    def is_online(self) -> bool:
        state = self.state
        return not (state.out or state.lost or state.hung) and self.device.is_available()

    def offline_reason(self) -> str | None:
        if self.is_lost:
            return self.state.hung or self.state.lost or self.status().error or "it is offline"
        return self.state.out

    def health(self) -> DeviceHealth:
        name: Any = (
            "healthy" if self.is_online else "hung" if self.state.hung else "lost" if self.is_lost else "out"
        )
        return DeviceHealth(
            self.id,
            name,
            self.offline_reason(),
            self.jobs,
            self._faults,
            self.budget_misses,
            tuple(self.quarantined.values()),
            self.state.abandoned_bytes,
        )

    def status(self) -> DeviceStatus:
        try:
            return self.device.status()
        except Exception as error:
            return DeviceStatus(self.device.is_available(), error=f"its `status` raised {describe(error)}")

    def recently_had_room(self, size: int) -> bool:
        """Whether a recent `status` showed room for `size` bytes. If not, only a new one can tell."""
        return self.driver_device is not None and self.driver_device.recently_had_room(size)

    def supports(self, node: Node) -> str | None:
        for value in node.inputs:
            if value.tiered_on not in (None, self.id):  # It would take a copy of all the experts.
                return f"its weights are in an expert cache on {value.tiered_on}"
        if self.quarantined:
            # An expert cache takes the node whole, and runs the kernels of its parts.
            parts = expand(node) if any(value.tiered_on for value in node.inputs) else None
            for each in (node, *(parts or ())):
                if found := self.quarantined.get(kernel_of(each)):
                    return f"its kernel is quarantined, as {found.reason}"
        try:
            refusal = self.device.supports(node)
        except Exception as error:
            return f"its `supports` raised {describe(error)}"
        return refusal if refusal or self.driver_device else parameter_refusal(node, self.device.capabilities)

    @property
    def claims_subgraphs(self) -> bool:
        """Whether it wants to be shown each graph. A device without a driver does if it has `claim`."""
        return self.driver_device.claims_subgraphs if self.driver_device else hasattr(self.device, "claim")

    def claim(self, graph: Graph, runnable: Sequence[Node]) -> Claim:
        claim: Claim = self.device.claim(graph, runnable)  # type: ignore[attr-defined]
        return claim

    @property
    def is_standby(self) -> bool:
        return is_standby(self.device.hardware_type, self.device.capabilities)

    def footprint(self, spec: Spec) -> int:
        if self.driver_device:
            return self.driver_device.footprint(spec)
        is_widened = self.has(Feature.REFERENCE) and spec.dtype.is_narrow_float
        return Spec(spec.shape).nbytes if is_widened else spec.nbytes

    def references_in(self, nodes: Iterable[Node]) -> Source | None:
        """Return the user-defined `reference` functions that this device would run for these nodes."""
        if not self.has(Feature.REFERENCE):
            return None
        kernels = self.driver_device.extra_operations if self.driver_device else ()
        return source_of(*(node.brick for node in nodes if type(node.brick).__name__ not in kernels))

    @property
    def relinks_beside_runs(self) -> bool:
        """Whether nodes that it has linked can be linked again without holding up its runs."""
        return self.driver_device is not None and (
            self.has(Feature.CONCURRENT_LINK) or self.driver_device.reuses_kernels
        )

    # Launching

    def reserve(self, priority: Priority, jobs: int, us: float) -> None:
        """Add a placed job to the device's expected load. Negative values remove it."""
        count, total = self._reserved.pop(priority.negated_level, (0, 0.0))
        self.jobs += jobs
        if count + jobs:
            self._reserved[priority.negated_level] = count + jobs, total + us

    def queue_us(self, level: float, run_us: float = math.inf) -> float:
        """Estimate the wait of a call with this priority and length.

        A run that has overrun its estimate is assumed to need that overrun again.
        """
        ahead_us = sum(total for key, (_, total) in self._reserved.items() if key <= -level)
        running = self.driver_device.worker.queue.running if self.driver_device else self._launched
        if running is None or running.priority is None or (started_at := running.started_at) == math.inf:
            return ahead_us
        if running.is_cancelled and not self.watchdog.orphans:
            return ahead_us
        now = self._loop.now()
        if running.step_us is not None and running.yields_to(Priority(-level), run_us, now):
            return running.step_us + sum(total for key, (_, total) in self._reserved.items() if key < -level)
        if running.priority.negated_level <= -level and not running.is_cancelled:
            ahead_us = max(ahead_us - running.expected_us, 0)
        return ahead_us + max(abs(running.expected_us - 1e6 * (now - started_at)), 1)

    async def launch(
        self, arguments: LaunchArguments, graph: Graph, run: Launchable, slot: Slot | None = None
    ) -> Launch | None:
        """Wait for the launch's turn, then for its run. Return `None` if `run.confirm_launch` declined it.

        The caller decides whether a failure counts against the device. A launch that calls a user's
        reference has a `slot`, and if it is slow the device goes on with other work.
        """
        if self._garbage and (self.jobs <= 1 or graph.written):
            await self.sweep()
        is_retry = False
        while True:
            try:
                if not self.is_online:
                    raise DeviceUnavailableError(f"{self.id} takes no work: {self.offline_reason()}")
                if self.driver_device is None:
                    return await self._launch_without_driver(arguments, run)
                call = Call(priority=run.priority, expected_us=run.expected_us, watcher=slot)
                if Feature.PAUSABLE in self.driver_device.capabilities.features and len(graph.nodes) > 1:
                    call.step_us = None if arguments.timed else run.expected_us / len(graph.nodes)
                self.driver_device.prepare_launch(call, arguments, run.confirm_launch)
                scope = anyio.CancelScope()
                if slot is not None:
                    slot.entry, slot.leave_device = call, partial(self.watchdog.forget, scope)
                launch: Launch | None = await self.watchdog.wait_for(
                    self.driver_device.submit(call), call, scope
                )
                return launch
            except OutOfMemoryError as error:
                # The limit is checked before the first kernel. A later failure may come after a write.
                may_repeat = not (graph.written and error.needed_limit is None)
                if is_retry or not may_repeat or not await self._evict():
                    raise self.tag_error(error) from cause_of(error)
                is_retry = True
            except Exception as error:
                raise self.tag_error(error) from cause_of(error)

    def launch_inline(self, arguments: LaunchArguments, run: Launchable) -> tuple[Launch, InlineRun] | None:
        """Run on the loop's own thread, if the device is idle and allows it. Also return how to repeat it."""
        if self.driver_device is None or not self.is_online:
            return None
        try:
            inline = self.driver_device.inline(arguments)
            done = inline(arguments.inputs) if inline and run.confirm_launch() else None
        except Exception as error:
            raise self.tag_error(self.driver_device.translate(error)) from cause_of(error)
        return (Launch(tuple(done[0]), done[1]), inline) if inline and done else None

    async def _launch_without_driver(self, arguments: LaunchArguments, run: Launchable) -> Launch | None:
        entry = Entry(priority=run.priority, expected_us=run.expected_us)

        def on_start() -> None:
            entry.started_at, self._launched = self._loop.now(), entry

        # Only a device with the feature is passed its option, so older devices need not know of either.
        options: dict[str, Any] = {"timed": True} if arguments.timed else {}
        options |= {"routes": arguments.routes} if arguments.routes else {}
        options |= {"rows": arguments.rows, "keep": arguments.keep, "on_start": on_start}
        await self._launch_limiter.acquire(run.priority)
        try:
            if not self.is_online:
                raise DeviceUnavailableError(f"{self.id} takes no work: {self.offline_reason()}")
            if not run.confirm_launch():
                return None
            launching = self.device.launch(arguments.handle, arguments.inputs, **options)
            launch = await self.watchdog.wait_for(launching, entry)
            self._launched = None
            return launch
        finally:
            entry.is_cancelled = True
            self._launch_limiter.release()

    # Other calls, and memory

    async def call(self, call: Awaitable[T], is_link: bool = False) -> T:
        """Await any call but a launch under the watchdog. Its failure counts against the device."""
        try:
            result = await self.watchdog.wait_for(call, is_link=is_link)
        except Exception as error:
            raise self.note_failure(self.tag_error(error)) from cause_of(error)
        self.breaker.failed_calls = 0
        return result

    async def allocate(self, spec: Spec) -> DeviceMemory:
        return await self._with_eviction(lambda: self.call(self.device.allocate_tensor(spec)))

    async def link(
        self, graph: Graph, constants: Mapping[Value, DeviceMemory], may_evict: bool = True
    ) -> DeviceMemory:
        def attempt() -> Awaitable[DeviceMemory]:
            return self.call(self.device.link(graph, constants), is_link=True)

        start = self._loop.now()
        linked = await (self._with_eviction(attempt) if may_evict else attempt())
        self.last_link_s = self.driver_device.last_link_s if self.driver_device else self._loop.now() - start
        return linked

    @property
    def reclaimable(self) -> int:
        """The bytes that idle programs hold here, and would give up if memory ran out."""
        return sum(each.held_on(self) for each in self.evictables)

    @property
    def holds_idle_memory(self) -> bool:
        """Whether `trim` has anything to give back."""
        usage = self.status().memory_usage
        return bool(self._garbage or (usage and usage.pooled))

    def discard(self, memory: DeviceMemory) -> None:
        """Free memory soon, and before anything more is allocated. This is safe to call from a finalizer."""
        self._garbage.append(memory)
        self._loop.call_soon(self._sweep_soon)

    async def sweep(self) -> None:
        """Free what has been discarded."""
        while self._garbage and not self.is_lost:
            with contextlib.suppress(HwrtError):  # A reset or a shutdown has freed it already.
                await self.watchdog.wait_for(self.device.free_memory(self._garbage.popleft()))

    async def trim(self) -> None:
        """Free what has been discarded, and have the driver give up its pool of freed memory."""
        await self.sweep()
        if self.driver_device and not self.is_lost:
            with contextlib.suppress(HwrtError):  # A shutdown has freed it already.
                await self.watchdog.wait_for(self.driver_device.trim())

    def _sweep_soon(self) -> None:
        if self._garbage and not self.is_lost:  # Once the runtime has closed, the loop may take no tasks.
            self._loop.spawn(self.sweep)

    async def _with_eviction(self, attempt: Callable[[], Awaitable[T]]) -> T:
        await self.sweep()
        try:
            return await attempt()
        except OutOfMemoryError:
            if not await self._evict():
                raise
        return await attempt()

    async def _evict(self) -> bool:
        """Free the memory of idle programs, and return whether there was any."""
        for each in list(self.evictables):
            each.evict()
        has_garbage = bool(self._garbage)
        await self.sweep()
        return has_garbage

    # Health

    def tag_error(self, error: Exception) -> HwrtError:
        """Return the error as one of hwrt's, marked as coming from this device."""
        typed = typed_error(self.id, error)
        typed.device_id = self.id
        return typed

    def note_success(self, kind: str | None) -> None:
        """Reset the failure counters after a successful run."""
        self._has_logged_loss = False
        if self.breaker.failed_runs or self.breaker.failed_calls or self.breaker.failing_kinds:
            self.breaker.record_success(kind)

    def note_failure(self, error: HwrtError, kind: str | None = None) -> HwrtError:
        """Count an error once against the device if it is a fault, and return it. A run gives its `kind`."""
        if is_fault(error) and error not in self._counted:
            self._counted.add(error)
            if isinstance(error, DeviceLostError):
                self._note_loss(str(error))
                return error
            self._faults += 1
            if self.breaker.record_failure(kind) and self.is_online:
                self._take_out(f"it failed {self.breaker.failures} times in a row, lastly with: {error}")
        return error

    async def fails_probe(self) -> bool:
        """Test the device, to tell whether an error came from it or from the code that used it."""
        try:
            await probe(self.device, self.watchdog)
        except Exception as error:
            return is_fault(error) or not isinstance(error, HwrtError)
        return False

    def quarantine(self, node: Node, found: Quarantine) -> bool:
        """Stop using a node's kernel, and return whether that is new. Otherwise only add the reproducer."""
        is_new = kernel_of(node) not in self.quarantined
        if is_new or found.reproducer:
            self.quarantined[kernel_of(node)] = found
        if is_new:
            self._faults += 1
            self._on_change()
        return is_new

    def quarantine_subgraph(self, program: str, whole: Graph, nodes: Sequence[Node], reason: str) -> None:
        """Stop running these nodes of graphs like `whole`. Their kernels may be sound in other subgraphs."""
        keys = [(whole.structure, _traced(node).name) for node in nodes]
        if keys[0] not in self._quarantined_nodes:
            self._quarantined_nodes |= dict.fromkeys(keys, f"its subgraph is quarantined, as {reason}")
            self.quarantined[keys[0]] = Quarantine(f"a subgraph of {program}", (), reason)
            self._faults += 1
            logger.error(
                "a subgraph of %s is quarantined on %s: %s. `hwrt parity` can name the node",
                *(program, self.id, reason),
            )
            self._on_change()

    def subgraph_quarantine(self, whole: Graph, node: Node) -> str | None:
        known = self._quarantined_nodes
        return known.get((whole.structure, _traced(node).name)) if known else None

    async def close(self) -> None:
        try:
            if self.state.hung is None:
                await self.watchdog.wait_for(self.device.shutdown())
        except Exception as error:
            logger.warning("%s did not shut down cleanly: %s", self.id, describe(error))
        finally:
            self.watchdog.stop()
            self._recovery.cancel()
        if self.state.hung is not None and self.driver_device:
            self.driver_device.abandon(self.state.hung)
            await self.device.shutdown()

    def _take_out(self, reason: str) -> None:
        self.state.out = reason
        logger.warning("%s is taken out: %s", self.id, reason)
        self._on_change()
        self._tasks.spawn(self._probe_until_healthy)

    async def _probe_until_healthy(self) -> None:
        good = 0
        while good < self._settings.probes and (self.state.hung or not self.is_lost):
            await anyio.sleep(self._settings.probe_interval)
            try:
                await probe(self.device, self.watchdog)
                good += 1
            except DeviceLostError as error:
                self._note_loss(str(error))
            except Exception as error:
                good = 0
                logger.info("%s fails a probe: %s", self.id, describe(error))
        self.state.out = None
        self.breaker.reset()
        if not self.is_lost:
            logger.warning("%s is back, after %d good probes", self.id, good)
            self._on_change()

    def _note_loss(self, reason: str) -> None:
        """Record and log the loss. Only a device that reported itself offline can return, by `reset`."""
        if not self.is_lost:
            self.state.lost = reason
        if not self._has_logged_loss and self.state.hung is None:
            self._has_logged_loss, self._faults = True, self._faults + 1
            logger.error("%s is lost: %s", self.id, reason)
            self._on_change()

    def _note_hang(self, reason: str) -> None:
        usage = self.status().memory_usage
        held = self.driver_device.held_bytes() if self.driver_device else usage.used if usage else 0
        self.state.hung, self.state.abandoned_bytes = reason, held
        self._faults += 1
        logger.error("%s hangs, and holds %s bytes: %s", self.id, f"{held:,}", reason)
        self._on_change()
        self._recovery = anyio.CancelScope()
        self._loop.spawn(self._recover, self._recovery)

    async def _recover(self, scope: anyio.CancelScope) -> None:
        """Wait for the call that hangs, and then for a probe. Neither has a time limit."""
        state, local, failure = self.state, self.driver_device, None
        with scope:
            try:
                await (local.wait_until_responsive() if local else self.device.synchronize())
                state.is_probed = True
                await probe(self.device, None)
            except Exception as error:
                failure = error
            finally:
                state.is_probed = False
            state.hung, state.abandoned_bytes = None, 0
            self._on_change()
            self._sweep_soon()
            if isinstance(failure, DeviceLostError):
                self._note_loss(str(failure))
            elif failure is None or isinstance(failure, OutOfMemoryError):
                logger.warning("%s is back: its slow call has returned", self.id)
            elif state.out is None and not self._tasks.is_closed:
                self._take_out(f"its slow call has returned, but it fails a probe: {describe(failure)}")


def _traced(node: Node) -> Node:
    return node if node.part_of is None else _traced(node.part_of)


def kernel_of(node: Node) -> Hashable:
    """Return what identifies a node's kernel on a device: the brick's class and the dtypes of its inputs."""
    return type(node.brick), tuple(spec.dtype for spec in node.input_specs)
