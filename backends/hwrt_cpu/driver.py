"""The driver of `cpu`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hwrt.graph import Graph, Node, Value
from hwrt.hardware import (
    Driver,
    Executable,
    HardwareCapabilities,
    HardwareConfig,
    Image,
    MappingDriver,
    Section,
    host_cores,
    host_memory,
    processor_name,
)
from hwrt.values.dtypes import WIDE, Array, DType, bfloat16, float16
from hwrt.values.settings import AnyCase
from hwrt.values.spec import Spec
from hwrt_cpu import isa, library, lowering
from hwrt_cpu.buffers import Stored
from hwrt_cpu.executable import CpuExecutable, Machine
from hwrt_cpu.memory import MemoryPool
from hwrt_cpu.wide import WideExecutable, is_wide

POOL_BYTES = 256 << 20
"""The most freed memory that is kept for reuse. A small machine keeps a sixteenth of the process's share."""


class CpuOptions(Section):
    """The `[backends.cpu]` table."""

    threads: int | None = Field(None, ge=1, le=1024)
    """By default, the cores that the process may use, divided by `processes`."""
    isa: Annotated[Literal["scalar", "avx2", "avx512bw", "avx512", "neon"], AnyCase] | None = None
    """The widest vector path to use."""


class CpuDriver(Driver[Any], MappingDriver[Stored]):
    options = CpuOptions
    operations = tuple(brick.__name__ for brick in lowering.LOWERINGS)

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
            dtypes=frozenset(map(DType.of, library.DTYPES)) | WIDE,
            exact_weights=frozenset({float16, bfloat16}),
            memory_size=size,
            compute_units=threads,
            features=frozenset(
                {"attention-options", "ragged", "compiled", "routes", "timed", "float64", path}
                | (set() if path == "scalar" else {"vector"})
            ),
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

    # A run takes and gives arrays as they are. This returns its argument sooner than Python code could.
    borrow = take = staticmethod(np.asarray)  # type: ignore[assignment]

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

    def pooled_bytes(self) -> int:
        return self._memory.idle_bytes

    def trim(self) -> None:
        self._memory.trim()

    def runs_inline(self, graph: Graph) -> bool:
        """A user's reference, which stands in for a plugin's kernel, may block at any time."""
        return all(type(node.brick) in lowering.LOWERINGS for node in filter(is_wide, graph.nodes))

    def link(self, graph: Graph, constants: Mapping[Value, Stored]) -> Executable[Any]:
        if any(map(is_wide, graph.nodes)):
            return WideExecutable(self, graph, constants)
        return CpuExecutable(self._machine, graph, constants)
