"""Which nodes have kernels. Each family's own module has its launches."""

from collections.abc import Callable

from hwrt import bricks
from hwrt.graph import Node
from hwrt.hardware import Lowering, LoweringTable, rank_refusal
from hwrt_cuda import (
    attention,
    elementwise,
    experts,
    layout,
    normalization,
    projections,
    ragged,
    reductions,
    windows,
)
from hwrt_cuda.epilogues import FUSED_PRODUCTS, apart
from hwrt_cuda.projections import PROJECTIONS, fast_family
from hwrt_cuda.steps import Lower, Target

_REFUSALS: dict[type[bricks.Brick], Callable[[Node], str | None]] = {
    bricks.Linear: projections.bias_refusal,
    bricks.PagedAttention: attention.cache_refusal,
    bricks.Slice: layout.slice_refusal,
    bricks.StoreKv: attention.cache_refusal,
    bricks.TopKRouter: experts.refusal,
    **dict.fromkeys(windows.LOWERINGS, windows.refusal),
}
_PARAMETERS: dict[type[bricks.Brick], tuple[str, ...]] = {
    bricks.MultiHeadAttention: ("heads", "scale", "fill", "softmax"),
    bricks.ScaledDotProductAttention: ("is_causal", "scale", "fill", "softmax"),
}
_FAMILIES = attention, elementwise, experts, layout, normalization, projections, ragged, reductions, windows

# `fusion.py` lowers the fast projections and the experts' products, which are not in this table.
LOWERINGS = LoweringTable[Lower](
    (kind, Lowering(lower, _PARAMETERS.get(kind), _REFUSALS.get(kind)))
    for family in _FAMILIES
    for kind, lower in family.LOWERINGS.items()
)
OPERATIONS = tuple(sorted(brick.__name__ for brick in LOWERINGS.keys() | PROJECTIONS | FUSED_PRODUCTS))


def refusal(node: Node, target: Target) -> str | None:
    if "float64" in node.dtypes and node.brick != bricks.Cast("float32"):
        return "it can only round float64 to float32"
    return next(filter(None, (_refusal(part, target) for part in apart(node))), None)


def _refusal(node: Node, target: Target) -> str | None:
    kind = type(node.brick)
    if kind in experts.EXPERT_PRODUCTS:
        return experts.refusal(node)
    if kind in PROJECTIONS and kind not in LOWERINGS:
        if not fast_family(node, target):
            return "its fused kernel does not take these operands"
        return rank_refusal(node)
    return LOWERINGS.refusal(node)
