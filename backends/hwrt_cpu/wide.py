"""Graphs with float64 or uint64 values. Those nodes run in NumPy, and the rest in the compiled kernels."""

import ctypes
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from hwrt import Array
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import (
    WIDE_DTYPES,
    Driver,
    Kernel,
    ReferenceKernel,
    RouteCell,
    SplicedExecutable,
    mark_routes,
)
from hwrt_cpu.buffers import Buffer, Stored


def is_wide(node: Node) -> bool:
    return not WIDE_DTYPES.isdisjoint(node.dtypes)


class _MarkingKernel(ReferenceKernel):
    """A reference kernel that also marks the record of a router that is armed."""

    def __init__(self) -> None:
        self.cells: Mapping[str, RouteCell] = {}

    def lower(self, node: Node, driver: Any) -> Kernel:
        reference = super().lower(node, driver)

        def kernel(*arrays: Array) -> None:
            reference(*arrays)
            if cell := self.cells.get(node.name):
                logits, *_, experts, gates = arrays
                mark_routes(cell.buffer.array[cell.offset :], logits.shape[1], experts, gates)

        return kernel


class WideExecutable(SplicedExecutable):
    """Takes and returns the driver's own buffers, as `CpuExecutable` does."""

    def __init__(self, driver: Driver[Any], graph: Graph, constants: Mapping[Value, Stored]) -> None:
        self._kernel = _MarkingKernel()
        super().__init__(driver, graph, constants, dict.fromkeys(filter(is_wide, graph.nodes), self._kernel))

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        self._kernel.cells = dict(cells)
        super().aim(cells)

    def _run(
        self,
        inputs: Sequence[Buffer],
        rows: dict[str, int],
        keep: bool,
        interrupt: ctypes.c_int,
        node_us: list[float] | None,
    ) -> Generator[int, None, Sequence[Buffer]]:
        given = [each if isinstance(each, Stored) else self.borrow(each) for each in inputs]
        outputs = yield from super()._run(given, rows, keep, interrupt, node_us)
        return outputs if keep else list(map(self.take, outputs))
