"""Transposes that undo each other, or that move no value."""

from itertools import pairwise

from hwrt.bricks import Reshape, Transpose
from hwrt.graph.fusion.orders import axes_of
from hwrt.graph.fusion.rewriting import Draft, Replacement, Rules
from hwrt.graph.graph import Node
from hwrt.values.sizes import surely_equal


def _transposes(draft: Draft, node: Node) -> Replacement | None:
    """Two in a row are one, and one that moves only axes of size 1 is a reshape."""
    x, axes = node.inputs[0], axes_of(node)
    if earlier := draft.sole_maker(x, Transpose):
        x, axes = earlier.inputs[0], [axes_of(earlier)[axis] for axis in axes]
    longer = [axis for axis in axes if not surely_equal(x.spec.shape[axis], 1)]
    if not x.spec.ragged and all(a < b for a, b in pairwise(longer)):
        return Replacement(Reshape(node.outputs[0].spec.shape), x)
    return Replacement(Transpose(axes), x) if earlier else None


RULES: Rules = {Transpose: (_transposes,)}
