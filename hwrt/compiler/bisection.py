"""Find the nodes that keep a subgraph from compiling, by compiling ever smaller parts of it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby

from hwrt.graph.graph import Graph, Node
from hwrt.graph.segments import split
from hwrt.values.errors import UnsupportedError

MOST_COMPILES = 64
"""After this many tries, each part that has failed is declined whole."""

TracedNode = Sequence[Node]
"""The parts of one traced node, which stay together."""


@dataclass
class Bisection:
    """The search in one subgraph. `try_link` raises an `UnsupportedError` if a graph does not compile."""

    graph: Graph
    try_link: Callable[[Graph], Awaitable[None]]
    compiled: list[list[Node]] = field(default_factory=list)
    """Groups that compile apart, though they did not together."""
    failed: list[tuple[Node, str]] = field(default_factory=list)
    _tries: int = 0

    async def search(self, error: UnsupportedError) -> None:
        """Fill in `compiled` and `failed`, given the error of the whole."""
        traced = [list(parts) for _, parts in groupby(self.graph.nodes, lambda node: node.origin)]
        await self._halve(traced, str(error))
        # A failed node explains the failure. The others then get another try in as few groups as possible.
        self.compiled = [] if self.failed else self.compiled

    async def _halve(self, traced: Sequence[TracedNode], reason: str) -> None:
        if len(traced) == 1 or self._tries >= MOST_COMPILES:
            self.failed += [(parts[0], reason) for parts in traced]
            return
        for half in (traced[: len(traced) // 2], traced[len(traced) // 2 :]):
            nodes, self._tries = list(chain(*half)), self._tries + 1
            try:
                await self.try_link(self._part(set(nodes)))
                self.compiled.append(nodes)
            except UnsupportedError as error:
                await self._halve(half, str(error))

    def _part(self, nodes: set[Node]) -> Graph:
        placed = [("part" if node in nodes else "rest", node) for node in self.graph.nodes]
        return next(part for label, part in split(self.graph, placed) if label == "part")
