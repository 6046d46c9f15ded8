"""The one async device, built on any driver."""

import contextlib
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.driver import Driver
from hwrt.hardware.extra_kernel import ExtraKernel, kernel_for
from hwrt.hardware.ledger import Ledger
from hwrt.hardware.limits import Limits
from hwrt.hardware.local import Direct
from hwrt.hardware.mapping import Image, MappingDriver
from hwrt.hardware.measuring import Gauge
from hwrt.hardware.quota import refused_by_system
from hwrt.hardware.records import (
    DeviceStatus,
    HardwareCapabilities,
    HardwareConfig,
    HardwareMetrics,
    Launch,
    MemoryUsage,
    RouteMarks,
)
from hwrt.hardware.sharing import SharingDriver
from hwrt.hardware.worker import CallWatcher, Worker
from hwrt.values.dtypes import Array, uint8
from hwrt.values.errors import (
    DeviceError,
    DeviceLostError,
    DeviceUnavailableError,
    HwrtError,
    InvalidInputError,
    describe,
)
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

T = TypeVar("T")

_measured: dict[Hashable, Limits] = {}


class DriverDevice:
    """A `HardwareDevice` that makes its driver's calls on one thread, in the order of one queue.

    That order is what makes cancelling safe: a free waits behind whatever still uses the memory.
    """

    _worker: Worker
    _ledger: Ledger

    def __init__(self, driver_type: type[Driver[Any]], device_id: str) -> None:
        self.device_id = device_id
        self.hardware_type = driver_type.hardware_type
        self._driver_type = driver_type
        self._kernels: Sequence[ExtraKernel] = ()
        self._open = False
        self._lost: str | None = None
        self._hang: str | None = None
        self._held_bytes = 0

    def __repr__(self) -> str:
        return f"<device {self.device_id}>"

    @property
    def capabilities(self) -> HardwareCapabilities:
        return self._ledger.capabilities

    def is_available(self) -> bool:
        return self._open and self._lost is None and self._hang is None

    def status(self) -> DeviceStatus:
        if not self.is_available():
            usage = MemoryUsage(None, self._held_bytes, None)
            return DeviceStatus(online=False, error=self._lost or self._hang, memory_usage=usage)
        try:
            sensed = self._ledger.driver.status()
        except Exception as error:
            sensed = DeviceStatus(online=True, error=f"its sensors cannot be read: {describe(error)}")
        return replace(
            sensed,
            busy=bool(self._worker.calls),
            memory_usage=self._ledger.quota.usage(sensed.memory_usage),
            utilization=self._ledger.metrics().utilization
            if sensed.utilization is None
            else sensed.utilization,
        )

    @property
    def extra_operations(self) -> frozenset[str]:
        """The names of the bricks that other plugins have given it kernels for."""
        return frozenset(each.brick.__name__ for each in self._kernels)

    def supports(self, node: Node) -> str | None:
        return self._refusal(node, self._kernels)

    def _refusal(self, node: Node, kernels: Sequence[ExtraKernel] = ()) -> str | None:
        capabilities = self.capabilities
        for value in (*node.inputs, *node.outputs):
            if value.spec.dtype not in capabilities.dtypes:
                return f"it cannot hold {value.spec.dtype}"
        if node.is_ragged and "ragged" not in capabilities.features:
            return "it cannot run ragged rows"
        if missing := node.brick.features - capabilities.features:
            return f"it lacks the feature {min(missing)!r}"
        return None if kernels and kernel_for(node, kernels) else self._ledger.driver.supports(node)

    async def initialize(self, config: HardwareConfig) -> None:
        if self._open:
            return
        self._kernels = config.kernels
        self._worker = Worker(self.device_id, depth=config.queue_depth)
        try:
            opening = self._guarded(lambda: Ledger(self._driver_type, config))
            self._ledger = await self._worker.call(opening, undo=Ledger.close)
        except BaseException:
            self._worker.stop()
            raise
        self._open, self.hardware_type = True, self._ledger.driver.hardware_type

    async def shutdown(self) -> None:
        if self._open:
            self._open = False
            self._worker.stop(last=self._ledger.close)
            try:
                await self._worker.join()
            except Exception as error:
                if self._lost is None:  # A lost one may fail to free what is gone anyway.
                    raise DeviceError(f"{self.device_id} failed to close with {describe(error)}") from error

    async def reset(self) -> None:
        def start_afresh() -> None:
            with contextlib.suppress(Exception):  # A device that needs a reset may fail to close.
                self._ledger.close()
            self._lost = None
            try:
                self._ledger.reopen()
            except Exception as error:
                self._lost = f"it did not open again after a reset: {describe(error)}"
                raise DeviceLostError(f"{self.device_id} is lost: {self._lost}") from error

        await self._queue().insist(start_afresh)

    async def metrics(self) -> HardwareMetrics:
        return self._ledger.metrics()

    async def synchronize(self) -> None:
        await self._call(lambda: None)

    async def allocate_memory(self, size: int) -> DeviceMemory:
        spec = Spec((size,), uint8)
        return await self._call(lambda: self._ledger.allocate_raw(spec), undo=self._discard)

    async def allocate_tensor(self, spec: Spec) -> DeviceMemory:
        return await self._call(lambda: self._ledger.allocate(spec), undo=self._discard)

    async def free_memory(self, memory: DeviceMemory) -> None:
        await self._queue().insist(self._guarded(lambda: self._ledger.free(memory)))

    async def trim(self) -> None:
        await self._call(lambda: self._ledger.driver.trim())

    async def write(self, memory: DeviceMemory, array: Array, at: int = 0) -> None:
        await self._call(lambda: self._ledger.write(memory, array, at))

    async def read(self, memory: DeviceMemory) -> Array:
        return await self._call(lambda: self._ledger.read(memory))

    async def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        return await self._call(lambda: self._ledger.link(graph, constants), undo=self._discard)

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
        watcher: CallWatcher | None = None,
    ) -> Launch:
        """With a `watcher`, which needs the feature "reentrant", a slow run is detached from the queue."""

        def launch() -> Launch:
            on_start()
            return self._ledger.launch(linked, inputs, rows, keep, timed, routes)

        return await self._queue().call(
            self._guarded(launch), undo=lambda launch: self._discard(*launch.outputs), watcher=watcher
        )

    def launch_inline(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        rows: dict[str, int],
        keep: bool,
        on_start: Callable[[], None],
    ) -> Launch | None:
        if not self._may_run_inline(linked):
            return None
        on_start()
        if not (keep or any(isinstance(each, DeviceMemory) for each in inputs)):
            # The way that a repeat would take, so that the time says what that takes.
            direct = self.direct(linked, rows)
            if done := direct and self._guarded(lambda: direct(inputs))():  # type: ignore[arg-type]
                return Launch(tuple(done[0]), done[1])
        return self._guarded(lambda: self._ledger.launch(linked, inputs, rows, keep))()

    def direct(self, linked: DeviceMemory, rows: dict[str, int]) -> Direct | None:
        if not self._may_run_inline(linked) or self._driver_type.free is not Driver.free:
            return None
        run, calls = self._ledger.direct(linked, rows), self._worker.calls
        return lambda arrays: None if calls else run(arrays)

    def footprint(self, spec: Spec) -> int:
        return self._ledger.driver.footprint(spec)

    async def measure(self, on_progress: Callable[[], None], again: bool = False) -> Limits:
        ledger = self._ledger
        key = (self._driver_type, self.device_id, repr(self.capabilities), ledger.quota.limit)
        if again or key not in _measured:
            hops = []
            for _ in range(5):
                start = time.perf_counter()
                await self.synchronize()
                hops.append(1e6 * (time.perf_counter() - start))
            limits = await self._call(
                lambda: Gauge(
                    ledger.driver, self._refusal, ledger.quota.usage(None).free, on_progress
                ).measure()
            )
            _measured[key] = replace(limits, hop_us=sorted(hops)[1])
        return _measured[key]

    def suspend(self, reason: str) -> int:
        self._hang, self._held_bytes = reason, self._ledger.held_bytes()
        return self._held_bytes

    async def resume(self) -> None:
        await self._worker.insist(lambda: None)
        self._hang, self._held_bytes = None, 0

    def abandon(self, reason: str) -> None:
        self._lost = reason
        self._ledger.abandon()
        self._worker.abandon(DeviceLostError(f"{self.device_id} is lost: {reason}"), self._ledger.close)

    @property
    def dlpack_device(self) -> tuple[int, int] | None:
        return self._ledger.sharing.dlpack_device if issubclass(self._driver_type, SharingDriver) else None

    async def import_dlpack(self, producer: Any, copy: bool) -> tuple[DeviceMemory, Spec]:
        try:  # On the caller's thread, since that is where the producer knows its current stream.
            capsule = producer.__dlpack__(stream=self._ledger.sharing.dlpack_stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidInputError(f"cannot share a {type(producer).__name__}: {describe(error)}") from error
        return await self._call(
            lambda: self._ledger.import_capsule(capsule, copy), undo=lambda pair: self._discard(pair[0])
        )

    def export_dlpack(self, memory: DeviceMemory) -> Any:
        return self._ledger.export_capsule(memory)

    async def image_layout(self) -> str | None:
        if not issubclass(self._driver_type, MappingDriver):
            return None
        return await self._call(lambda: self._ledger.mapping.image_layout())

    async def expose(self, memory: DeviceMemory) -> Image:
        return await self._call(lambda: self._ledger.expose(memory))

    async def adopt(self, images: Mapping[DeviceMemory, Image]) -> None:
        await self._call(lambda: self._ledger.adopt(images))

    def _may_run_inline(self, linked: DeviceMemory) -> bool:
        return self.is_available() and not self._worker.calls and self._ledger.runs_inline(linked)

    def _discard(self, *results: Array | DeviceMemory) -> None:
        self._ledger.free(*(result for result in results if isinstance(result, DeviceMemory)))

    def _queue(self) -> Worker:
        if not self._open:
            raise DeviceUnavailableError(f"{self.device_id} is not open")
        if self._hang is not None:
            raise DeviceUnavailableError(f"{self.device_id} takes no work: {self._hang}")
        return self._worker

    async def _call(self, function: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        return await self._queue().call(self._guarded(function), undo=undo)

    def _guarded(self, function: Callable[[], T]) -> Callable[[], T]:
        """Give a driver's failures hwrt's types, and refuse all work once it has reported a loss."""

        def guarded() -> T:
            if self._lost is not None:
                raise DeviceLostError(f"{self.device_id} is lost: {self._lost}")
            try:
                return function()
            except DeviceLostError as error:
                self._lost = str(error)
                if self._open:
                    with contextlib.suppress(Exception):  # It may fail to free what is gone anyway.
                        self._ledger.close()
                raise
            except HwrtError:
                raise
            except MemoryError as error:
                raise refused_by_system(self.device_id, str(error)) from error
            except Exception as error:
                raise DeviceError(f"{self.device_id} failed with {describe(error)}") from error

        return guarded
