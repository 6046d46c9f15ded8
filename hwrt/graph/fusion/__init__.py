"""Replace groups of nodes by single bricks that do the same in fewer passes over memory.

It knows no device. A fused node keeps the nodes that it replaced, for a device that cannot run it.
"""

from collections.abc import Callable

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.graph.fusion import activations, attention, chains, norms, products
from hwrt.graph.fusion.folding import Folds
from hwrt.graph.fusion.rewriting import Draft
from hwrt.graph.graph import Graph

__all__ = ["Folds", "fuse"]


@np.errstate(all="ignore")
def fuse(graph: Graph, folds: Folds, spares: Callable[[Brick], bool]) -> Graph:
    """Return the graph with groups of nodes fused.

    Each sweep finds what the later ones would break up. The bricks that it `spares` stay as they are.
    """
    if len(graph.nodes) == 1 and not graph.constants:
        return graph
    draft = Draft(graph, folds, spares)
    draft.sweep(activations.RULES, takes_float64=True)
    draft.sweep(norms.RULES)
    draft.sweep(attention.WITH_HEADS)
    draft.sweep(attention.PLAIN)
    draft.sweep(products.RULES, takes_float64=True)
    draft.sweep(products.BARE_CONVOLUTIONS)
    draft.sweep(chains.RULES, backwards=True)
    return draft.graph()
