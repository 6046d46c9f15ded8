"""The one async device, built on any driver."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.driver import Driver
from hwrt.hardware.ledger import Ledger
from hwrt.hardware.records import (
    DeviceStatus,
    HardwareCapabilities,
    HardwareConfig,
    HardwareMetrics,
    Launch,
)
from hwrt.hardware.sharing import SharingDriver
from hwrt.hardware.worker import Worker
from hwrt.values.dtypes import Array, uint8
from hwrt.values.errors import (
    DeviceError,
    DeviceLostError,
    DeviceUnavailableError,
    HwrtError,
    InvalidInputError,
    OutOfMemoryError,
    describe,
)
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

T = TypeVar("T")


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
        self._open = False
        self._lost: str | None = None

    def __repr__(self) -> str:
        return f"<device {self.device_id}>"

    @property
    def capabilities(self) -> HardwareCapabilities:
        return self._ledger.driver.capabilities

    def is_available(self) -> bool:
        return self._open and self._lost is None

    def status(self) -> DeviceStatus:
        if not self.is_available():
            return DeviceStatus(online=False, error=self._lost)
        sensed = self._ledger.driver.status()
        return replace(
            sensed,
            busy=self._worker.pending > 0,
            memory_usage=self._ledger.memory_usage(sensed.memory_usage),
            utilization=self._ledger.metrics().utilization
            if sensed.utilization is None
            else sensed.utilization,
        )

    def supports(self, node: Node) -> str | None:
        capabilities = self.capabilities
        for value in (*node.inputs, *node.outputs):
            if value.spec.dtype not in capabilities.dtypes:
                return f"it cannot hold {value.spec.dtype}"
        if node.is_ragged and "ragged" not in capabilities.features:
            return "it cannot run ragged rows"
        return self._ledger.driver.supports(node)

    async def initialize(self, config: HardwareConfig) -> None:
        if self._open:
            return
        self._worker = Worker(self.device_id, depth=config.queue_depth)
        try:
            opening = self._guarded(lambda: Ledger(self._driver_type, config))
            self._ledger = await self._worker.call(opening, undo=Ledger.close)
        except BaseException:
            self._worker.stop()
            raise
        self._open = True

    async def shutdown(self) -> None:
        if self._open:
            self._open = False
            self._worker.stop(last=self._ledger.close)
            await self._worker.join()

    async def reset(self) -> None:
        def start_afresh() -> None:
            with contextlib.suppress(Exception):  # A lost device may fail to free what is gone anyway.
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
    ) -> Launch:
        return await self._call(
            lambda: self._ledger.launch(linked, inputs, rows, keep, on_start),
            undo=lambda launch: self._discard(*launch.outputs),
        )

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

    def _discard(self, *results: Array | DeviceMemory) -> None:
        self._ledger.free(*(result for result in results if isinstance(result, DeviceMemory)))

    def _queue(self) -> Worker:
        if not self._open:
            raise DeviceUnavailableError(f"{self.device_id} is not open")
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
                raise
            except HwrtError:
                raise
            except MemoryError as error:
                raise OutOfMemoryError(f"{self.device_id} is out of memory: {error}") from error
            except Exception as error:
                raise DeviceError(f"{self.device_id} failed with {describe(error)}") from error

        return guarded
