"""The driver of `cuda`."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from hwrt import Array, DeviceLostError, DType, Spec, UseAfterFreeError
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import (
    BackgroundDriver,
    DeviceStatus,
    Driver,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    HardwareType,
    MemoryType,
    SharingDriver,
    dlpack,
)
from hwrt_cuda import api, lowering, sharing
from hwrt_cuda.background import BackgroundCopier
from hwrt_cuda.executable import Buffer, CudaExecutable, Machine
from hwrt_cuda.gpu import Gpu
from hwrt_cuda.pool import Pool
from hwrt_cuda.sensors import Sensors
from hwrt_cuda.staging import Staging, placed_planes
from hwrt_cuda.steps import DTYPES, Target
from hwrt_cuda.tile_check import working_tile_formats

_FEATURES = frozenset[str](
    {Feature.COMPILED, Feature.CONCURRENT_LINK, Feature.FUSES, Feature.RAGGED, Feature.ROUTES, Feature.TIMED}
)


class CudaDriver(Driver[Buffer], SharingDriver[Buffer], BackgroundDriver[Buffer]):
    """Drives one NVIDIA GPU.

    Every call returns with the GPU done, so any other stream can use its results.
    """

    hardware_type = HardwareType.GPU
    memory_type = MemoryType.LOCAL
    operations = lowering.LOWERINGS.operations

    @classmethod
    def count(cls, options: Any) -> int:
        return api.count_gpus()

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        with ExitStack() as cleanup:
            gpu = Gpu(config.index, config.cache_dir, cleanup)
            self._machine = Machine(gpu, Pool(gpu, cleanup), Staging(gpu))
            self._copier = BackgroundCopier(gpu, cleanup)
            self._target = Target(gpu.multiprocessors, working_tile_formats(self._machine))
            self._sensors = Sensors(gpu.bus_id, self._machine.pool.held_bytes, cleanup)
            self.dlpack_device, self.dlpack_stream = (dlpack.CUDA, gpu.ordinal), int(gpu.stream)
            tensor_cores = (f"tensor-cores-{dtype}" for dtype in self._target.tile_formats)
            self.capabilities = HardwareCapabilities(
                gpu.name,
                dtypes=frozenset(map(DType.of, DTYPES)),
                memory_size=gpu.memory_size,
                compute_units=gpu.multiprocessors,
                bandwidth=gpu.bandwidth or None,
                throughput=gpu.throughput or None,
                features=_FEATURES | {f"sm_{gpu.architecture}", *tensor_cores},
                parameters=lowering.LOWERINGS.parameters,
            )
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        with suppress(DeviceLostError):  # Its jobs have had the cause, and there is nothing left to free.
            self._cleanup.close()

    def status(self) -> DeviceStatus:
        return self._sensors.status()

    def supports(self, node: Node) -> str | None:
        return lowering.refusal(node, self._target)

    def allocate(self, spec: Spec) -> Buffer:
        gpu, buffer = self._machine.gpu, Buffer(spec, self._machine.pool.allocate(spec.nbytes))
        if spec.nbytes:
            api.call("cuMemsetD8Async", buffer.address, 0, spec.nbytes, gpu.stream)
        gpu.wait()
        return buffer

    def free(self, buffer: Buffer) -> None:
        buffer.block = None
        self._machine.pool.collect()

    def pooled_bytes(self) -> int:
        return self._machine.pool.spare

    def trim(self) -> None:
        self._machine.pool.trim()

    def write(self, buffer: Buffer, array: Array, at: int) -> None:
        self._machine.staging.write(buffer.address, buffer.spec, array, at)

    def write_in_background(self, buffer: Buffer, array: Array, at: int) -> None:
        if (block := buffer.block) is None:  # This reference keeps the memory until the copy has ended.
            raise UseAfterFreeError(f"a {buffer.spec} was freed before it was written")
        for offset, part in placed_planes(buffer.spec, array, at):
            self._copier.upload(block.address + offset, part)

    def read(self, buffer: Buffer) -> Array:
        return self._machine.values_of(buffer)

    def borrow(self, array: Array) -> Buffer:
        return Buffer(Spec.of(array), array=array)

    def link(self, graph: Graph, constants: Mapping[Value, Buffer]) -> CudaExecutable:
        return CudaExecutable(self._machine, self._target, graph, constants)

    def import_capsule(self, capsule: Any, copy: bool) -> tuple[Buffer, Spec]:
        buffer = sharing.adopt(self._machine, self._target, capsule, copy)
        return buffer, buffer.spec

    def export_capsule(self, buffer: Buffer) -> Any:
        if (block := buffer.block) is None:
            raise UseAfterFreeError(f"a {buffer.spec} was freed while it was being shared")
        block.shared = True
        return dlpack.produce(block.address, buffer.spec, self.dlpack_device, block)
