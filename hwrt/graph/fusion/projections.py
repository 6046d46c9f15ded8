"""Projections, with the `RmsNorm` before them and the residual after them."""

from typing import cast

from hwrt.bricks import Add, FusedProjection, RmsNorm
from hwrt.bricks.fused_projection import PROJECTIONS
from hwrt.graph.fusion.rewriting import Draft, Replacement, Rules, either_way
from hwrt.graph.graph import Node


def _norm(draft: Draft, node: Node) -> Replacement | None:
    if (norm := draft.sole_maker(node.inputs[0], RmsNorm)) is None:
        return None
    (x, weight), eps = norm.inputs, cast(RmsNorm, norm.brick).eps
    return Replacement(FusedProjection(node.brick, eps), x, *node.inputs[1:], weight, stands_for=node)


def _residual(draft: Draft, node: Node) -> Replacement | None:
    for projected, added in either_way(node):
        if not (product := draft.sole_maker(projected, *_KINDS)) or added.spec != projected.spec:
            continue
        brick = product.brick
        if not isinstance(brick, FusedProjection):
            brick = FusedProjection(brick)
        if not brick.adds_residual:
            fused = FusedProjection(brick.projection, brick.eps, adds_residual=True)
            return Replacement(fused, *product.inputs, added, stands_for=product)
    return None


_KINDS = (*PROJECTIONS, FusedProjection)
RULES: Rules = {**dict.fromkeys(PROJECTIONS, (_norm,)), Add: (_residual,)}
