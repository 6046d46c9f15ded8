"""Which bricks have a kernel, and what each kernel needs beyond its operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hwrt import bricks
from hwrt.graph import Node
from hwrt_cpu.library import LANES, MAX_RANK


class Lowering(NamedTuple):
    parameter: Callable[[Any, Node], float] = lambda brick, node: 0
    weights: tuple[int, ...] = ()
    """The inputs that are packed into panels, where they are constant."""
    refusal: Callable[[Node], str | None] = lambda node: None


def _axis(brick: bricks.Softmax, node: Node) -> int:
    return brick.axis % node.input_specs[0].ndim


def _integer_product(node: Node) -> str | None:
    return None if node.outputs[0].spec.dtype.is_float else "it multiplies matrices of floats only"


def _odd_pages(node: Node) -> str | None:
    return f"it needs a page size divisible by {LANES}" if node.input_specs[1].shape[3] % LANES else None


# By exact type: a subclass may have another reference. The kernel has the brick's name.
LOWERINGS: dict[type[bricks.Brick], Lowering] = {
    bricks.Add: Lowering(),
    bricks.Embedding: Lowering(),
    bricks.GatedLinear: Lowering(weights=(1, 2)),
    bricks.Linear: Lowering(weights=(1,)),
    bricks.LogSoftmax: Lowering(_axis),
    bricks.MatMul: Lowering(refusal=_integer_product),
    bricks.Multiply: Lowering(),
    bricks.PagedAttention: Lowering(
        lambda brick, node: brick.scale_for(node.input_specs[1].shape[2]), refusal=_odd_pages
    ),
    bricks.QkvProjection: Lowering(weights=(1, 2, 3)),
    bricks.RmsNorm: Lowering(lambda brick, node: brick.eps),
    bricks.Rope: Lowering(lambda brick, node: brick.pairs == "neighbours"),
    bricks.RopeAngles: Lowering(),
    bricks.Silu: Lowering(),
    bricks.Softmax: Lowering(_axis),
    bricks.StoreKv: Lowering(),
}


def refusal(node: Node) -> str | None:
    lowering = LOWERINGS.get(type(node.brick))
    if lowering is None:
        return "it has no kernel for this brick"
    if any(value.spec.ndim > MAX_RANK for value in (*node.inputs, *node.outputs)):
        return f"it takes at most {MAX_RANK} axes"
    return lowering.refusal(node)
