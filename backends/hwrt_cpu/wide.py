"""Graphs with float64 or uint64 values. Those nodes run in NumPy, and the rest in the compiled kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from hwrt.graph import Graph, Node, Value
from hwrt.hardware import Driver, Kernel, RouteCell
from hwrt.hardware.extra_kernel import ReferenceKernel
from hwrt.hardware.splicing import Spliced
from hwrt.values.dtypes import WIDE, Array
from hwrt.values.route_record import mark
from hwrt_cpu.buffers import Buffer, Stored


def is_wide(node: Node) -> bool:
    return not WIDE.isdisjoint(node.dtypes)


class _MarkingKernel(ReferenceKernel):
    """It also marks the record of a router that is armed."""

    def __init__(self) -> None:
        self.cells: Mapping[str, RouteCell] = {}

    def lower(self, node: Node, driver: Any) -> Kernel:
        reference = super().lower(node, driver)

        def kernel(*arrays: Array) -> None:
            reference(*arrays)
            if cell := self.cells.get(node.name):
                logits, experts, gates = arrays
                mark(cell.buffer.array[cell.offset :], logits.shape[1], experts, gates)

        return kernel


class WideExecutable(Spliced):
    """Takes and returns the driver's own buffers, as `CpuExecutable` does."""

    def __init__(self, driver: Driver[Any], graph: Graph, constants: Mapping[Value, Stored]) -> None:
        self._kernel = _MarkingKernel()
        super().__init__(driver, graph, constants, dict.fromkeys(filter(is_wide, graph.nodes), self._kernel))

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        self._kernel.cells = dict(cells)
        super().aim(cells)

    def _run(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, node_us: list[float] | None
    ) -> list[Buffer]:
        given = [each if isinstance(each, Stored) else self.borrow(each) for each in inputs]
        outputs = super()._run(given, rows, keep, node_us)
        return outputs if keep else list(map(self.take, outputs))
