"""Guess a layer's routes from the input of the experts before it.

Each layer adds little to the residual stream, so a router mostly chooses the same for the previous layer's
input as for its own. A wrong guess costs a read, and changes no result.
"""

from collections.abc import Mapping

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.experts.slot_table import ABSENT
from hwrt.values.dtypes import Array


def routing_graph(node: Node, makers: Mapping[Value, Node], order: Mapping[Node, int]) -> Graph | None:
    """Return the nodes that choose the experts of an `ExpertFeedForward`, if they need only its rows."""
    x, experts = node.inputs[:2]
    found, wanted = set[Node](), [experts]
    while wanted:
        if (value := wanted.pop()) is x or value.is_constant:
            continue
        if (maker := makers.get(value)) is None or maker.written:
            return None
        if maker not in found:
            found.add(maker)
            wanted += maker.inputs
    return Graph((x,), tuple(sorted(found, key=order.__getitem__)), (experts,))


def likeliest_absent(guess: Array, slot_of: Array) -> list[int]:
    """List the absent experts among (rows, k) guessed routes: by their count of rows, and then by rank."""
    ids = guess.T.ravel()
    ids = ids[(slot_of[ids] == ABSENT) & (ids >= 0)]
    ranked: list[int] = list(dict.fromkeys(ids.tolist()))
    if len(guess) > 1 and ranked:
        counts = np.bincount(ids).tolist()
        ranked.sort(key=lambda expert: -counts[expert])
    return ranked
