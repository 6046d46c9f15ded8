"""The driver of `simd`. It holds narrow floats as float32, so BLAS takes its arrays as they are."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from hwrt import Array, BrokenReferenceError, Spec
from hwrt.bricks import StoreKv
from hwrt.graph import Graph, Node
from hwrt.hardware import (
    BUILT_IN_DTYPES,
    WIDE_DTYPES,
    Driver,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    Kernel,
    RouteCell,
    host_cores,
    host_memory,
    host_zeros,
    mark_routes,
    pack,
    widen,
)

_FEATURES = frozenset[str](
    {
        *(Feature.CONCURRENT_LINK, Feature.FLOAT64, Feature.RAGGED, Feature.REENTRANT, Feature.REFERENCE),
        *(Feature.ROUTES, Feature.SYMBOLIC_SIZES, Feature.VECTOR, Feature.ZERO_COPY),
    }
)


@dataclass(eq=False)
class Buffer:
    """A tensor's values, as the references take them."""

    spec: Spec
    filled: Array | None = None
    """Made on first use: a kernel's result replaces it, so an output never needs its zeros."""
    blocks: Array | None = None
    """A block format's own bytes, which rounding the values again would not always give back."""

    @property
    def values(self) -> Array:
        if self.filled is None:
            dtype = "float32" if self.spec.dtype.is_narrow_float else self.spec.dtype
            self.filled = host_zeros(Spec(self.spec.shape, dtype))
        return self.filled

    def stored(self, copy: bool) -> Array:
        """Return the values in the spec's own dtype."""
        with np.errstate(all="ignore"):
            return (self.values if self.blocks is None else self.blocks).astype(
                self.spec.dtype.storage, copy=copy
            )


class SimdDriver(Driver[Buffer]):
    """Runs any brick by calling its NumPy reference."""

    operations = ("*",)

    def __init__(self, config: HardwareConfig) -> None:
        super().__init__(config)
        self.capabilities = HardwareCapabilities(
            f"NumPy {np.__version__}",
            dtypes=BUILT_IN_DTYPES | WIDE_DTYPES,
            memory_size=host_memory(),
            compute_units=host_cores(),
            features=_FEATURES,
            exact_weights=BUILT_IN_DTYPES,
        )

    def supports(self, node: Node) -> str | None:
        if any(value.spec.dtype.block > 1 for value in node.written):
            return "it cannot write a block format in place"
        return "its reference would trace the expansion again in each run" if node.brick.is_foreign else None

    def footprint(self, spec: Spec) -> int:
        if not spec.dtype.is_narrow_float:
            return spec.nbytes
        return 4 * spec.size + (spec.nbytes if spec.dtype.block > 1 else 0)

    def allocate(self, spec: Spec) -> Buffer:
        blocks = host_zeros(spec) if spec.dtype.block > 1 else None
        return Buffer(spec, blocks=blocks)

    def write(self, buffer: Buffer, array: Array, at: int) -> None:
        values = widen(array, np.float32)
        buffer.values[slice(at, at + len(values)) if values.ndim else ()] = values
        if buffer.blocks is not None:
            first = at // buffer.spec.dtype.block if array.ndim == 1 else at
            buffer.blocks[first : first + len(array)] = array

    def read(self, buffer: Buffer) -> Array:
        return buffer.stored(copy=True)

    def borrow(self, array: Array) -> Buffer:
        return Buffer(Spec.of(array), widen(array, np.float32))

    def take(self, buffer: Buffer) -> Array:
        return buffer.stored(copy=False)

    def view(self, buffer: Buffer) -> Array | None:
        return buffer.values if buffer.values.dtype == buffer.spec.dtype.storage else None

    def runs_inline(self, graph: Graph) -> bool:
        """A user's reference may block at any time, however quick it has been."""
        return all(type(node.brick).__module__.startswith("hwrt.bricks.") for node in graph.nodes)

    def lower(self, node: Node) -> Kernel:
        return partial(_run_reference, node)


def _run_reference(node: Node, *buffers: Buffer, record: RouteCell | None = None) -> None:
    inputs, outputs = buffers[: len(node.inputs)], buffers[len(node.inputs) :]
    arrays = [buffer.values.view() for buffer in inputs]
    for position, array in enumerate(arrays):
        array.flags.writeable = position in node.brick.writes
    with np.errstate(all="ignore"):
        results = _evaluate(node, arrays)
        found, expected = [result.shape for result in results], [buffer.spec.shape for buffer in outputs]
        if found != expected:
            raise BrokenReferenceError(
                f"its reference gave the shapes {found}, but its infer gave {expected}"
            )
        for buffer, result in zip(outputs, results, strict=True):
            _fill(buffer, result)
    if record is not None:
        routes, gates = (buffer.values for buffer in outputs)
        mark_routes(record.buffer.values[record.offset :], inputs[0].spec.shape[1], routes, gates)


def _evaluate(node: Node, arrays: list[Array]) -> tuple[Array, ...]:
    """Call a node's reference.

    What is written in place is rounded to its tensor's dtype, so that a read shows what kernels see.
    """
    specs = node.input_specs
    narrow = [at for at in node.brick.writes if arrays[at].dtype != specs[at].dtype.storage]
    if narrow and type(node.brick) is StoreKv:  # Rounding the new rows spares a pass over the cache.
        rows = [arrays[at].astype(specs[at + 2].dtype.storage).astype(np.float32) for at in (0, 1)]
        return node.brick.evaluate(*rows, *arrays[2:])
    results = node.brick.evaluate(*arrays)
    for at in narrow:
        arrays[at][...] = arrays[at].astype(specs[at].dtype.storage)
    return results


def _fill(buffer: Buffer, result: Array) -> None:
    """Store a copy of a result.

    A reference may return an input, one array twice, or an array that it keeps.
    """
    dtype = buffer.spec.dtype
    if dtype.block > 1:
        buffer.blocks = pack(result.astype(np.float32), dtype)
    stored = result.astype(dtype.storage, order="C") if buffer.blocks is None else buffer.blocks
    buffer.filled = widen(stored, np.float32)
