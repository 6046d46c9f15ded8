"""Lay a graph's intermediate values out in one block of scratch memory."""

from bisect import insort
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from hwrt.graph.graph import Graph, Value
from hwrt.values.pacing import give_way
from hwrt.values.sizes import Size, Sizes, as_examples


class MemoryPlan(NamedTuple):
    """The offset of each intermediate value in one block of scratch memory, and that block's size."""

    offsets: dict[Value, int]
    size: int


@as_examples()
def plan_memory(graph: Graph, alignment: int = 64, views: Mapping[Value, Value] = {}) -> MemoryPlan:
    """Put each intermediate value in the first gap that fits, and reuse its place once it expires.

    A node's outputs never overlap its inputs, but each of the `views` has the place of the intermediate value
    that it maps to. The graph's own outputs get no place: they belong to the caller, and must outlive the
    next run.
    """
    spans: dict[Value, tuple[int, int]] = {}
    taken: list[tuple[int, int]] = []
    for made, expired in _lifetimes(graph, views):
        for value in made:
            size = -(-value.spec.nbytes // alignment) * alignment
            start = _first_gap(taken, size)
            spans[value] = (start, start + size)
            insort(taken, spans[value])
        for value in expired:
            taken.remove(spans[value])
    size = max((end for _, end in spans.values()), default=0)
    offsets = {value: start for value, (start, _) in spans.items()}
    return MemoryPlan(offsets | {view: offsets[whole] for view, whole in views.items()}, size)


class SymbolicMemoryPlan:
    """Like `plan_memory`, for a graph with symbolic sizes.

    Each value has a block, which it shares with values that are not live at the same time. A run lays the
    blocks end to end, each as large as its largest value is then.
    """

    @as_examples()
    def __init__(self, graph: Graph, alignment: int = 64, views: Mapping[Value, Value] = {}) -> None:
        self._alignment = alignment
        self.blocks: dict[Value, int] = {}
        self._sizes: list[dict[Hashable, int]] = []
        """For each block, the different sizes of its values."""
        largest: list[int] = []
        free: list[int] = []
        for made, expired in _lifetimes(graph, views):
            for value in made:
                size = value.spec.nbytes
                key, example = (size.terms, size.example) if isinstance(size, Size) else (size, size)
                # A block that has had this very size grows no larger at any other sizes.
                misfits = {at: (key not in self._sizes[at], abs(largest[at] - example)) for at in free}
                if free:
                    free.remove(block := min(free, key=misfits.__getitem__))
                else:
                    block = len(largest)
                    largest.append(0)
                    self._sizes.append({})
                self.blocks[value], self._sizes[block][key] = block, size
                largest[block] = max(largest[block], example)
            free += (self.blocks[value] for value in expired)
        self.blocks |= {view: self.blocks[whole] for view, whole in views.items()}

    def offsets(self, rows: dict[str, int]) -> list[int]:
        """Return where each block starts in a run, and then where the last one ends."""
        assert isinstance(rows, Sizes)
        offsets, alignment = [0], self._alignment
        for sizes in self._sizes:
            offsets.append(offsets[-1] - max(map(rows.of, sizes.values())) // -alignment * alignment)
        return offsets


def _lifetimes(graph: Graph, views: Mapping[Value, Value]) -> Iterator[tuple[list[Value], list[Value]]]:
    """Yield for each node the values that need a place from then on, and those that need none after it."""
    outputs, holders = set(graph.outputs), Counter(views.values())
    for node, expired in zip(graph.nodes, graph.expiring(), strict=True):
        give_way()
        ended = []
        for value in expired:
            holders[whole := views.get(value, value)] -= 1
            if holders[whole] < 0:
                ended.append(whole)
        yield [value for value in node.outputs if value not in outputs and value not in views], ended


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in taken:
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset
