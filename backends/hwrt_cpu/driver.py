"""The driver of `cpu`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hwrt import Array, DType, Spec
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import (
    DTYPE_CODES,
    WIDE_DTYPES,
    AnyCase,
    Driver,
    Executable,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    Image,
    Section,
    SlotDriver,
    SlotExecutable,
    SlotLayer,
    host_cores,
    host_memory,
    processor_name,
)
from hwrt_cpu import isa, library, lowering
from hwrt_cpu.buffers import Stored
from hwrt_cpu.executable import CpuExecutable, Machine
from hwrt_cpu.memory import MemoryPool
from hwrt_cpu.slots import CpuSlotExecutable
from hwrt_cpu.symbolic import SymbolicExecutable
from hwrt_cpu.wide import WideExecutable, is_wide

POOL_BYTES = 256 << 20
"""The most freed memory that is kept for reuse. A small machine keeps a sixteenth of the process's share."""

_FEATURES = frozenset[str](
    {
        *(Feature.COMPILED, Feature.CONCURRENT_LINK, Feature.FLOAT64, Feature.PAUSABLE),
        *(Feature.RAGGED, Feature.ROUTES, Feature.SYMBOLIC_SIZES, Feature.TIMED, Feature.ZERO_COPY),
    }
)


class CpuOptions(Section):
    """The `[backends.cpu]` table."""

    threads: int | None = Field(None, ge=1, le=1024)
    """By default, the cores that the process may use, divided by `processes`."""
    isa: Annotated[Literal["scalar", "avx2", "avxvnni", "avx512bw", "avx512", "neon"], AnyCase] | None = None
    """The widest vector path to use."""


class CpuDriver(Driver[Any], SlotDriver[Stored]):
    """Runs whole programs in compiled C kernels, on a pool of threads and without the GIL."""

    options = CpuOptions
    operations = lowering.LOWERINGS.operations

    @classmethod
    def count(cls, options: CpuOptions) -> int:
        library.load()
        return 1

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        options: CpuOptions = config.options or CpuOptions.parse({})
        threads = options.threads or max(1, host_cores() // config.processes)
        context = library.load().hwrt_open(threads)
        if not context:
            raise MemoryError("cannot start its threads")
        path, kernels = isa.choose(context, options.isa)
        self._layout = f"{path} {library.build()}"
        size = host_memory()
        self._memory = MemoryPool(min(POOL_BYTES, (size or 0) // config.processes // 16))
        self._machine = Machine(context, kernels, self._memory, threads)
        self.capabilities = HardwareCapabilities(
            f"{processor_name()} ({path})",
            dtypes=frozenset(map(DType.of, DTYPE_CODES)) | WIDE_DTYPES,
            exact_weights=frozenset(map(DType.of, ("float16", "bfloat16"))),
            memory_size=size,
            compute_units=threads,
            features=_FEATURES | {path} | (set() if path == "scalar" else {Feature.VECTOR}),
            parameters=lowering.LOWERINGS.parameters,
        )

    def close(self) -> None:
        self._memory.close()
        context, self._machine.context = self._machine.context, 0
        if context:
            library.load().hwrt_close(context)

    def supports(self, node: Node) -> str | None:
        return None if is_wide(node) and type(node.brick) in lowering.LOWERINGS else lowering.refusal(node)

    def allocate(self, spec: Spec) -> Stored:
        return Stored(self._memory.zeros(spec), is_lazy=True)

    def write(self, buffer: Stored, array: Array, at: int) -> None:
        buffer.write(array, at)
        if buffer.is_lazy and array.size == buffer.array.size:
            buffer.is_lazy = False
            self._memory.keep(buffer.array)

    def read(self, buffer: Stored) -> Array:
        array = self._memory.maker(buffer.spec)()
        buffer.read_into(array)
        return array

    # A run takes and returns arrays as they are, and the garbage collector frees them. Built-in functions
    # do that nothing sooner than methods could, which counts for tiny bricks.
    borrow = take = staticmethod(np.asarray)  # type: ignore[assignment]
    free = staticmethod(id)  # type: ignore[assignment]

    def view(self, buffer: Stored) -> Array | None:
        return None if buffer.packed else buffer.array

    def image_layout(self) -> str:
        return self._layout

    def expose(self, buffer: Stored) -> Image:
        return buffer.expose()

    def adopt(self, buffer: Stored, image: Image) -> None:
        self._memory.disown(buffer.array)
        buffer.adopt(image)
        self._machine.packings += 1

    def slots_of(self, buffer: Stored) -> Array:
        buffer.packed = buffer.array.ndim == 3
        return buffer.expose().data.reshape(len(buffer.array), -1)

    def pack_slot(self, array: Array, slot: Array) -> None:
        Stored(slot.view(array.dtype).reshape(array.shape)).fill(array, packed=array.ndim == 3)

    def unpack_slot(self, slot: Array, spec: Spec) -> Array:
        array = np.empty(spec.storage_shape, spec.dtype.storage)
        Stored(slot.view(array.dtype).reshape(array.shape), packed=array.ndim == 3).read_into(array)
        return array

    def link_slots(
        self, graph: Graph, constants: Mapping[Value, Stored], layers: Mapping[Node, SlotLayer]
    ) -> SlotExecutable[Any] | None:
        if any(map(is_wide, graph.nodes)):
            return None
        return CpuSlotExecutable(self._machine, graph, constants, layers)

    def pooled_bytes(self) -> int:
        return self._memory.idle_bytes

    def trim(self) -> None:
        self._memory.trim()

    def runs_inline(self, graph: Graph) -> bool:
        """Return a user's reference, which stands in for a plugin's kernel, may block at any time."""
        return all(type(node.brick) in lowering.LOWERINGS for node in filter(is_wide, graph.nodes))

    def link(self, graph: Graph, constants: Mapping[Value, Stored]) -> Executable[Any]:
        if any(map(is_wide, graph.nodes)):
            return WideExecutable(self, graph, constants)
        return (SymbolicExecutable if graph.is_symbolic else CpuExecutable)(self._machine, graph, constants)
