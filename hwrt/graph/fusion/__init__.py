"""Replace groups of nodes by single bricks that do the same in fewer passes over memory.

`fuse` rewrites a traced graph, and knows no device. `fuse_segment` rewrites the nodes that one device is
about to link. A fused node keeps the nodes that it replaced, for a device that cannot run it.
"""

from collections.abc import Callable

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.quantization import Quantized
from hwrt.graph.fusion import (
    activations,
    attention,
    chains,
    dequantized,
    integer_products,
    norms,
    padding,
    products,
    projections,
    views,
)
from hwrt.graph.fusion.channel_order import with_channels_last
from hwrt.graph.fusion.folding import Folds
from hwrt.graph.fusion.rewriting import Draft
from hwrt.graph.graph import Graph, Node
from hwrt.graph.sizing import symbolically

__all__ = ["Folds", "fuse", "fuse_segment"]


@np.errstate(all="ignore")
def fuse(graph: Graph, folds: Folds, spares: Callable[[Brick], bool]) -> Graph:
    """Return the graph with groups of nodes fused.

    Each sweep finds what the later ones would break up. The bricks that it `spares` stay as they are.
    """
    if len(graph.nodes) == 1 and not graph.constants:
        return graph
    draft = Draft(graph, folds, lambda node: node.is_named or spares(node.brick))
    draft.sweep(activations.RULES, takes_float64=True)
    draft.sweep(norms.SOFTMAXES, takes_float64=True)
    draft.sweep(norms.RULES)
    draft.sweep(attention.WITH_HEADS)
    draft.sweep(attention.PLAIN)
    draft.sweep(padding.RULES)
    if is_quantized := any(isinstance(node.brick, Quantized) for node in graph.nodes):
        draft.sweep(dequantized.RULES)
        draft.sweep(integer_products.RULES)
    draft.sweep(products.RULES, takes_float64=True)
    draft.sweep(products.CONVOLUTIONS)
    draft.sweep(views.RULES, takes_float64=True)
    draft.sweep(chains.SQUARES)
    draft.sweep(chains.RULES, backwards=True)
    return with_channels_last(draft.graph(), draft.may_fuse) if is_quantized else draft.graph()


def fuse_segment(graph: Graph, spares: Callable[[Node], bool], takes: Callable[[Node], bool]) -> Graph:
    """Return a segment with the groups fused that its device `takes`, whether their nodes are named or not.

    Checks and observers go on seeing the traced nodes. A value that one of them wants is among the segment's
    outputs, so it is never inside a group. Each fused node has the name and the origin of its product.
    """
    draft = Draft(graph, Folds(), spares, takes)
    with symbolically(graph.nodes):
        draft.sweep(projections.RULES)
    return draft.graph()
