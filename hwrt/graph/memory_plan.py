"""Lay a graph's intermediate values out in one block of scratch memory."""

from bisect import insort
from typing import NamedTuple

from hwrt.graph.graph import Graph, Value


class MemoryPlan(NamedTuple):
    """The offset of each intermediate value in one block of scratch memory, and that block's size."""

    offsets: dict[Value, int]
    size: int


def plan_memory(graph: Graph, alignment: int = 64) -> MemoryPlan:
    """Put each intermediate value in the first gap that fits, and reuse its place once it expires.

    A node's outputs never overlap its inputs. The graph's own outputs get no place: they belong to
    the caller, and must outlive the next run.
    """
    spans: dict[Value, tuple[int, int]] = {}
    taken: list[tuple[int, int]] = []
    outputs = set(graph.outputs)
    for node, expired in zip(graph.nodes, graph.expiring(), strict=True):
        for value in node.outputs:
            if value not in outputs:
                size = -(-value.spec.nbytes // alignment) * alignment
                start = _first_gap(taken, size)
                spans[value] = (start, start + size)
                insort(taken, spans[value])
        for value in expired:
            taken.remove(spans[value])
    size = max((end for _, end in spans.values()), default=0)
    return MemoryPlan({value: start for value, (start, _) in spans.items()}, size)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in taken:
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset
