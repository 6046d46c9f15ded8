"""Choose the nodes of a plan that the next sample checks."""

import itertools
import random
from collections.abc import Sequence

from hwrt.graph.graph import Node
from hwrt.scheduling.costs import Kinds, load_of

_ENOUGH_BYTES = 1 << 20
_CHECK_US, _US_PER_BYTE, _US_PER_OPERATION = 400, 0.004, 0.0005
"""About what it takes to copy a node's values and recompute it in float64."""


class NodeSampler:
    """Takes the kinds of node in turn, so that a model's one logits step is checked as often as a layer."""

    def __init__(self, nodes: Sequence[Node], max_bytes: int) -> None:
        # To check a node with an expert cache, all of its experts would have to be read into memory.
        nodes = [
            x for x in nodes if bytes_of(x) <= max_bytes and not any(value.tiered_on for value in x.inputs)
        ]
        self._kinds = [[nodes[at] for at in members] for members in Kinds(nodes).members]
        self._turns, self._random = itertools.cycle(self._kinds), random.Random(0)
        self.upcoming: list[Node] = []
        """A node of each of the next few kinds."""
        self.cost_us = self.paid_us = 0.0
        """The estimated time to check those, and that of the ones that were taken last."""
        self.take()

    def one_of_each_kind(self) -> list[Node]:
        return list(map(self._random.choice, self._kinds))

    def take(self) -> list[Node]:
        taken, self.upcoming, size = self.upcoming, [], 0
        while len(self.upcoming) < len(self._kinds) and size < _ENOUGH_BYTES:
            self.upcoming.append(self._random.choice(next(self._turns)))
            size += bytes_of(self.upcoming[-1])
        self.paid_us = self.cost_us
        operations = sum(load_of(node).cost.operations for node in self.upcoming)
        self.cost_us = _CHECK_US * len(self.upcoming) + _US_PER_BYTE * size + _US_PER_OPERATION * operations
        return taken


def bytes_of(node: Node) -> int:
    return sum(value.spec.nbytes for value in (*node.inputs, *node.outputs))
