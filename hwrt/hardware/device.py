"""The async device that the core builds on any driver."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.allocations import Allocations
from hwrt.hardware.claim import Claim
from hwrt.hardware.compile_cache import CompileCache
from hwrt.hardware.driver import Driver, KernelCache
from hwrt.hardware.driver_memory import Counters, DriverMemory, Resource
from hwrt.hardware.experts.stack import tiered_refusal
from hwrt.hardware.extra_kernel import ExtraKernel, kernel_for
from hwrt.hardware.limits import Limits
from hwrt.hardware.linked import InlineRun, LinkedGraph
from hwrt.hardware.linker import STEP_S, Linker
from hwrt.hardware.loop import Loop
from hwrt.hardware.lowering import parameter_refusal
from hwrt.hardware.mapping import Image
from hwrt.hardware.measuring import LimitsBenchmark
from hwrt.hardware.started_runs import LaunchArguments, StartedRuns
from hwrt.hardware.state import DeviceState, cause_of, typed_error
from hwrt.hardware.types import (
    DeviceStatus,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    HardwareMetrics,
    Launch,
    MemoryUsage,
    RouteMarks,
)
from hwrt.hardware.worker import Call, Worker
from hwrt.values.dtypes import Array, opaque, uint8
from hwrt.values.errors import (
    DeviceError,
    DeviceLostError,
    DeviceUnavailableError,
    HandleError,
    HwrtError,
    InvalidInputError,
    describe,
)
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

T = TypeVar("T")

_COPIED_PER_US = 2000
"""Bytes. It is a rough rate, which only decides whether a copy is short enough to preempt a run."""

_measured: dict[Hashable, Limits] = {}


class DriverDevice:
    """A `HardwareDevice` that makes its driver's calls on one thread, one at a time.

    The calls of the protocol take effect in the order in which they were made. That makes cancelling safe:
    a free waits behind whatever still uses the memory. The runtime's jobs come through `submit` instead,
    run by priority, and may be paused between nodes. A call goes ahead of a paused run only if it touches
    nothing that the run uses, and if there is memory for both.
    """

    capabilities: HardwareCapabilities
    worker: Worker
    _compiler: Worker
    _memory: DriverMemory

    def __init__(self, driver_type: type[Driver[Any]], device_id: str) -> None:
        self.device_id, self.hardware_type = device_id, driver_type.hardware_type
        self.state, self.is_open = DeviceState(), False
        self._driver_type = driver_type
        self.claims_subgraphs = driver_type.claim is not Driver.claim
        self._allocations, self._counters = Allocations[Resource](device_id), Counters()
        self._opened_at = time.perf_counter()
        self._linkers: set[Linker] = set()
        self.last_link_s = 0.0
        """How long the driver worked on the latest link, without the time in the queue."""
        self._link_step_s = 0.0
        """How long a step of a link has lately held the device's thread."""
        self._paused: set[Generator[bool, None, None]] = set()
        self._started = StartedRuns()

    def __repr__(self) -> str:
        return f"<device {self.device_id}>"

    def is_available(self) -> bool:
        return self.is_open and self.state.lost is None and self.state.hung is None

    def status(self) -> DeviceStatus:
        if not self.is_available():
            usage = MemoryUsage(None, self.state.abandoned_bytes, None)
            return DeviceStatus(online=False, error=self.state.lost or self.state.hung, memory_usage=usage)
        try:
            sensed = self._memory.driver.status()
        except Exception as error:
            sensed = DeviceStatus(online=True, error=f"its sensors cannot be read: {describe(error)}")
        return replace(
            sensed,
            busy=bool(self.worker.calls),
            memory_usage=self._memory.quota.usage(sensed.memory_usage),
            utilization=self._metrics().utilization if sensed.utilization is None else sensed.utilization,
        )

    def recently_had_room(self, size: int) -> bool:
        return self.is_available() and self._memory.quota.recently_had_room(size)

    @property
    def extra_operations(self) -> frozenset[str]:
        """The names of the bricks that other plugins have given it kernels for."""
        return frozenset(each.brick.__name__ for each in self._memory.config.kernels)

    @property
    def reuses_kernels(self) -> bool:
        """Whether linking nodes that are linked already compiles nothing."""
        return Feature.LOWERS in self.capabilities.features

    def supports(self, node: Node) -> str | None:
        if any(value.tiered_on == self.device_id for value in node.inputs):
            return tiered_refusal(node, self._memory)
        return self._refusal(node, self._memory.config.kernels)

    def claim(self, graph: Graph, runnable: Sequence[Node]) -> Claim:
        return self._memory.driver.claim(graph, runnable)

    @property
    def compile_cache(self) -> CompileCache:
        return self._memory.config.compile_cache

    def footprint(self, spec: Spec) -> int:
        """Return the bytes that a tensor of `spec` takes."""
        return self._memory.driver.footprint(spec)

    def held_bytes(self) -> int:
        """Return the bytes that are allocated, plus those that started runs have taken."""
        return self._allocations.used + self._started.allocated()

    async def initialize(self, config: HardwareConfig) -> None:
        if self.is_open:
            return
        self._loop = Loop()
        self.worker = Worker(self.device_id, depth=config.queue_depth)
        self._compiler = Worker(f"{self.device_id} compiler")
        try:
            await self.worker.call(
                partial(self._guarded, partial(self._open, config)), undo=DriverMemory.close
            )
        except BaseException:
            self.worker.stop()
            raise
        self.is_open, self.hardware_type = True, self._memory.driver.hardware_type

    async def shutdown(self) -> None:
        if self.is_open:
            self.is_open = False
            self._compiler.stop()
            self.worker.stop(last=self._close)
            try:
                await self.worker.join()
                if self.state.hung is None:
                    await self._compiler.join()
            except Exception as error:
                if self.state.lost is None:  # A lost device may fail to free what is gone anyway.
                    raise DeviceError(f"{self.device_id} failed to close with {describe(error)}") from error

    def abandon(self, reason: str) -> None:
        """Give up for good on a call that hangs, and fail all other calls."""
        self.state.lost = reason
        self.worker.abandon(DeviceLostError(f"{self.device_id} is lost: {reason}"), self._close)

    async def wait_until_responsive(self) -> None:
        """Wait for a call that hangs to return. Unlike other calls, this is not refused meanwhile."""
        await self._compiler.call_uncancellable(lambda: None)
        await self.worker.call_uncancellable(lambda: None)

    async def reset(self) -> None:
        def reopen() -> None:
            with contextlib.suppress(Exception):  # A device that needs a reset may fail to close.
                self._close()
            self.state.lost = None
            try:
                self._open(self._memory.config)
            except Exception as error:
                self.state.lost = f"it did not open again after a reset: {describe(error)}"
                raise DeviceLostError(f"{self.device_id} is lost: {self.state.lost}") from error

        await self.submit(Call(reopen, may_preempt=_never), cancellable=False)

    async def metrics(self) -> HardwareMetrics:
        return self._metrics()

    async def synchronize(self) -> None:
        await self._after_runs(lambda: None)

    async def allocate_memory(self, size: int) -> DeviceMemory:
        spec = Spec((size,), uint8)
        return await self._call(
            lambda: self._memory.allocate_bytes(spec), partial(self._fits, size), self._free
        )

    async def allocate_tensor(self, spec: Spec) -> DeviceMemory:
        return await self._call(
            lambda: self._memory.allocate(spec), lambda: self._fits(self.footprint(spec)), self._free
        )

    async def free_memory(self, memory: DeviceMemory) -> None:
        free = partial(self._guarded, lambda: self._memory.free(memory))
        await self.submit(
            Call(free, may_preempt=partial(self._started.leave_unused, memory)), cancellable=False
        )

    async def trim(self) -> None:
        """Give the system the freed memory that the driver keeps for reuse."""
        await self._after_runs(lambda: self._memory.driver.trim())

    async def write(self, memory: DeviceMemory, array: Array, at: int = 0) -> None:
        is_safe, us = partial(self._started.leave_unused, memory), array.nbytes / _COPIED_PER_US
        await self._call(lambda: self._memory.write(memory, array, at), is_safe, expected_us=us)

    async def read(self, memory: DeviceMemory) -> Array:
        is_safe, us = partial(self._started.leave_unused, memory), getattr(memory, "size", 0) / _COPIED_PER_US
        return await self._call(lambda: self._memory.read(memory), is_safe, expected_us=us)

    async def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        linker = Linker(graph, constants)

        def advance() -> DeviceMemory | None:
            self._linkers.add(linker)
            if (handle := linker.advance(self._memory, self._kernels)) is not None:
                self._linkers.remove(linker)
            return handle

        def fits() -> bool:
            return self._fits(linker.held_bytes)

        def next_step_us() -> float:
            if linker.has_started:
                return 1e6 * max(STEP_S, self._link_step_s)
            # The first step is only checks if the compile thread does the rest.
            return 0.0 if Feature.CONCURRENT_LINK in self.capabilities.features else 1e6 * self._link_step_s

        try:
            while (handle := await self._call(advance, fits, self._free, next_step_us())) is None:
                if linker.needs_compile:
                    await self._compile(linker)
        except BaseException:
            self._loop.spawn(self._close_linker, linker)
            raise
        self.last_link_s = linker.busy_s
        self._link_step_s = max(linker.longest_step_s, self._link_step_s / 2)
        return handle

    async def launch(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        *,
        rows: dict[str, int],
        keep: bool,
        on_start: Callable[[], None],
        timed: bool = False,
        routes: RouteMarks | None = None,
    ) -> Launch:
        def start() -> bool:
            on_start()
            return True

        call = Call(needs_room=True)
        self.prepare_launch(call, LaunchArguments(linked, inputs, rows, keep, timed, routes), start)
        call.may_preempt = _never
        launch: Launch = await self.submit(call)
        return launch

    def prepare_launch(self, call: Call, arguments: LaunchArguments, start: Callable[[], bool]) -> None:
        """Make `call` a launch. `start` is called on the device's thread, and can decline to run it.

        The call's result is a `Launch`, or `None` if it was declined.
        """
        call.steps = self._launch_steps(call, arguments, start)
        call.may_preempt = partial(self._may_launch_now, arguments)
        call.undo = self._free_outputs

    def submit(self, call: Call, cancellable: bool = True) -> Awaitable[Any]:
        """Queue a call on the device's thread, and return an awaitable of its result."""
        if not self.is_open:
            raise DeviceUnavailableError(f"{self.device_id} is not open")
        if self.state.hung is not None and not self.state.is_probed:
            raise DeviceUnavailableError(f"{self.device_id} takes no work: {self.state.hung}")
        return self.worker.run(call, cancellable)

    def inline(self, arguments: LaunchArguments) -> InlineRun | None:
        """Return a way to run on the loop's thread, unless the driver forbids that or the device is busy."""
        if (
            not self.is_available()
            or self.worker.calls
            or not (linked := self._resolve(arguments.handle)).runs_inline
        ):
            return None
        return linked.inline(arguments.inputs, arguments.rows, arguments.keep, self.worker.calls)

    def translate(self, error: Exception) -> HwrtError:
        """Return a driver's failure as one of hwrt's errors. After a loss, all further work is refused."""
        if isinstance(error, DeviceLostError) and self.state.lost is None:
            self.state.lost = str(error)
            if self.is_open:
                with contextlib.suppress(Exception):  # It may fail to free what is gone anyway.
                    self._close()
        return typed_error(self.device_id, error)

    async def measure(self, on_progress: Callable[[], None], again: bool = False) -> Limits:
        memory = self._memory
        key = (self._driver_type, self.device_id, repr(self.capabilities), memory.quota.limit)
        if again or key not in _measured:
            hops = []
            for _ in range(5):
                start = time.perf_counter()
                await self.synchronize()
                hops.append(1e6 * (time.perf_counter() - start))
            limits = await self._call(
                lambda: LimitsBenchmark(
                    memory.driver, self._refusal, memory.quota.usage(None).free, on_progress
                ).measure()
            )
            _measured[key] = replace(limits, hop_us=sorted(hops)[1])
        return _measured[key]

    @property
    def dlpack_device(self) -> tuple[int, int] | None:
        return self._memory.sharing.dlpack_device if Feature.DLPACK in self.capabilities.features else None

    async def import_dlpack(self, producer: Any, copy: bool) -> tuple[DeviceMemory, Spec]:
        try:  # On the caller's thread, since that is where the producer knows its current stream.
            capsule = producer.__dlpack__(stream=self._memory.sharing.dlpack_stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidInputError(f"cannot share a {type(producer).__name__}: {describe(error)}") from error
        return await self._call(
            lambda: self._memory.import_capsule(capsule, copy), undo=lambda pair: self._free(pair[0])
        )

    def export_dlpack(self, memory: DeviceMemory) -> Any:
        return self._memory.sharing.export_capsule(self._memory.stored(memory).buffer)

    async def image_layout(self) -> str | None:
        if Feature.MAPPING not in self.capabilities.features:
            return None
        return await self._call(lambda: self._memory.mapping.image_layout(), None)

    async def expose(self, memory: DeviceMemory) -> Image:
        is_safe = partial(self._started.leave_unused, memory)
        return await self._call(
            lambda: self._memory.mapping.expose(self._memory.stored(memory).buffer), is_safe
        )

    async def adopt(self, images: Mapping[DeviceMemory, Image]) -> None:
        await self._call(lambda: self._memory.adopt(images))

    async def with_memory(self, function: Callable[[DriverMemory], T]) -> T:
        """Call `function` on the device's thread, after the runs that have started."""
        return await self._call(lambda: function(self._memory))

    def _open(self, config: HardwareConfig) -> DriverMemory:
        driver = self._driver_type(config)
        self._memory = DriverMemory(driver, config, self._allocations, self._counters)
        self._kernels = KernelCache()
        self.capabilities = self._memory.capabilities
        return self._memory

    def _close(self) -> None:
        with contextlib.ExitStack() as steps:
            steps.callback(self._memory.close)
            while self._linkers:
                steps.callback(self._linkers.pop().close)
            while self._paused:  # They free their buffers now, while the driver is still open.
                steps.callback(self._paused.pop().close)

    def _refusal(self, node: Node, kernels: Sequence[ExtraKernel] = ()) -> str | None:
        capabilities = self.capabilities
        for value in (*node.inputs, *node.outputs):
            if value.spec.dtype not in capabilities.dtypes:
                is_opaque = value.spec.dtype is opaque
                return (
                    "it takes no node that hwrt cannot import"
                    if is_opaque
                    else f"it cannot hold {value.spec.dtype}"
                )
        if node.is_ragged and Feature.RAGGED not in capabilities.features:
            return "it cannot run ragged rows"
        if kernels and kernel_for(node, kernels):
            return None
        return self._memory.driver.supports(node) or parameter_refusal(node, capabilities)

    def _metrics(self) -> HardwareMetrics:
        counters, elapsed = self._counters, time.perf_counter() - self._opened_at
        runs = counters.done + counters.failed
        return HardwareMetrics(
            operations_done=counters.done,
            operations_failed=counters.failed,
            operations_per_s=counters.done / elapsed,
            latency_us=1e6 * counters.busy_s / runs if runs else 0.0,
            bytes_moved=counters.bytes_moved,
            utilization=counters.busy_s / elapsed,
        )

    async def _call(
        self,
        function: Callable[[], T],
        may_preempt: Callable[[], bool] | None = lambda: False,
        undo: Callable[[T], object] | None = None,
        expected_us: float = 0.0,
    ) -> T:
        guarded = partial(self._guarded, function)
        call = Call(guarded, undo=undo, needs_room=True, may_preempt=may_preempt, expected_us=expected_us)
        result: T = await self.submit(call)
        return result

    async def _after_runs(self, function: Callable[[], object]) -> None:
        """Make a call that waits for paused runs, and that no later call depends on."""
        guarded = partial(self._guarded, function)
        await self.submit(Call(guarded, needs_room=True, may_preempt=_never, can_be_passed=True))

    def _guarded(self, function: Callable[[], T]) -> T:
        if self.state.lost is not None:
            raise DeviceLostError(f"{self.device_id} is lost: {self.state.lost}")
        try:
            return function()
        except Exception as error:
            raise self.translate(error) from cause_of(error)

    async def _compile(self, linker: Linker) -> None:
        try:
            await self._compiler.call(linker.compile)
        except Exception as error:  # A loss closes the driver, which is done on the device's thread.
            raise await self._call(partial(self.translate, error), None) from cause_of(error)

    async def _close_linker(self, linker: Linker) -> None:
        def close() -> None:
            if linker in self._linkers:
                self._linkers.remove(linker)
                linker.close()

        with contextlib.suppress(Exception):  # A shutdown or a loss has closed it already.
            if linker.needs_compile:
                await self._compiler.call_uncancellable(lambda: None)
            await self.worker.call_uncancellable(close)

    def _launch_steps(
        self, call: Call, arguments: LaunchArguments, start: Callable[[], bool]
    ) -> Iterator[bool]:
        """The generator that the device's thread advances. It yields at each preemption point."""
        if call.is_cancelled:
            return
        if self.state.lost is not None:
            raise DeviceLostError(f"{self.device_id} is lost: {self.state.lost}")
        if not start():
            return
        try:
            linked = self._resolve(arguments.handle)
            self._started[call] = linked, arguments
            with contextlib.closing(linked.run(call, *arguments[1:])) as steps:
                for _ in steps:
                    self._paused.add(steps)
                    yield True
                    self._paused.discard(steps)
                    if self.state.lost is not None:
                        raise DeviceLostError(f"{self.device_id} is lost: {self.state.lost}")
        except Exception as error:
            self._counters.failed += 1
            raise self.translate(error) from cause_of(error)
        finally:
            self._started.pop(call, None)

    def _resolve(self, handle: DeviceMemory) -> LinkedGraph:
        linked = self._allocations.get(handle)
        if not isinstance(linked, LinkedGraph):
            raise HandleError("this handle is a tensor, not a linked graph")
        if linked.checked_at != self._allocations.removals:
            linked.check_constants()
        return linked

    def _free(self, handle: DeviceMemory | None) -> None:
        if handle is not None:
            self._memory.free(handle)

    def _free_outputs(self, launch: Launch) -> None:
        for output in launch.outputs:
            if isinstance(output, DeviceMemory):
                self._memory.free(output)

    def _fits(self, size: int) -> bool:
        return self._started.leave_room(self._memory.quota, size)

    def _may_launch_now(self, arguments: LaunchArguments) -> bool:
        try:
            linked = self._resolve(arguments.handle)
            size = linked.bytes_needed(arguments.inputs, linked.sizes(arguments.rows))
        except HwrtError:  # It will fail at once.
            return True
        return self._started.allow(self._memory.quota, linked, arguments, size)


def _never() -> bool:
    return False
