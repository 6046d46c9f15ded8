"""Which nodes have kernels. Each family's own module has its launches."""

from collections.abc import Callable

from hwrt import bricks
from hwrt.graph import Node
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
from hwrt_cuda.steps import MAX_RANK, Lowerings, Target

# By exact type: a subclass may have another reference. `fusion.py` lowers the fast projections
# and the experts' products.
LOWERINGS: Lowerings = {
    **attention.LOWERINGS,
    **elementwise.LOWERINGS,
    **experts.LOWERINGS,
    **layout.LOWERINGS,
    **normalization.LOWERINGS,
    **projections.LOWERINGS,
    **ragged.LOWERINGS,
    **reductions.LOWERINGS,
    **windows.LOWERINGS,
}
OPERATIONS = tuple(sorted(brick.__name__ for brick in LOWERINGS.keys() | PROJECTIONS | FUSED_PRODUCTS))

_LIMITS: dict[type[bricks.Brick], Callable[[Node], str | None]] = {
    bricks.Linear: projections.bias_refusal,
    bricks.PagedAttention: attention.cache_refusal,
    bricks.Slice: layout.slice_refusal,
    bricks.StoreKv: attention.cache_refusal,
    **dict.fromkeys([bricks.TopKRouter, *experts.EXPERT_PRODUCTS], experts.refusal),
    **dict.fromkeys(windows.LOWERINGS, windows.refusal),
}


def refusal(node: Node, target: Target) -> str | None:
    if "float64" in node.dtypes and node.brick != bricks.Cast("float32"):
        return "it can only round float64 to float32"
    return next(filter(None, (_refusal(part, target) for part in apart(node))), None)


def _refusal(node: Node, target: Target) -> str | None:
    kind = type(node.brick)
    if kind not in LOWERINGS and kind not in experts.EXPERT_PRODUCTS and not fast_family(node, target):
        return (
            "its fused kernel does not take these operands"
            if kind in PROJECTIONS
            else "it has no kernel for this brick"
        )
    if any(value.spec.ndim > MAX_RANK for value in (*node.inputs, *node.outputs)):
        return f"it takes at most {MAX_RANK} axes"
    return _LIMITS[kind](node) if kind in _LIMITS else None
