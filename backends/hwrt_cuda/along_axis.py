"""Launches for the bricks that work along one axis: by index, cumulatively or in order."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import KernelLaunch, Lowerings, Target, power_of_two, threads_for

_REDUCTIONS = (None, "add", "multiply", "max", "min")
_LEAST_PIECE = 16  # of a line, for one thread of a cumulative brick


def _axis(node: Node) -> int:
    return int(vars(node.brick)["axis"]) % node.input_specs[0].ndim


def _take_along_axis(node: Node, target: Target) -> list[KernelLaunch]:
    blocks = target.blocks_for(node.outputs[0].spec.size)
    return [KernelLaunch.of(node, "along_axis", "take_along_axis", blocks)._replace(options=[_axis(node)])]


def _scatter(node: Node, target: Target) -> list[KernelLaunch]:
    (x, _, updates), (out,) = node.input_specs, node.outputs
    cells, options = (
        Value(Spec((x.size,), "int64")),
        [_axis(node), _REDUCTIONS.index(vars(node.brick)["reduction"])],
    )
    operands, blocks = [*node.inputs, out, cells], target.blocks_for(max(x.size, updates.size))
    first = KernelLaunch("along_axis", "scatter_start", blocks, 256, operands, [out, cells], options=options)
    return [first, *(first._replace(kernel=f"scatter_{part}", makes=()) for part in ("updates", "finish"))]


def _cumulative(node: Node, target: Target) -> list[KernelLaunch]:
    brick, (x,), axis = node.brick, node.input_specs, _axis(node)
    assert isinstance(brick, bricks.CumSum | bricks.CumProd)
    lines = max(1, math.prod(x.shape[:axis] + x.shape[axis + 1 :]))
    to_fill = 256 * target.multiprocessors // lines
    team = power_of_two(min(256, to_fill, x.shape[axis] // _LEAST_PIECE))
    kernel = "cumulative_floats" if x.dtype.is_float else "cumulative_integers"
    options = [axis, type(brick) is bricks.CumProd, bool(brick.exclusive), bool(brick.reverse), team]
    return [
        KernelLaunch.of(node, "along_axis", kernel, target.blocks_for(lines * team))._replace(options=options)
    ]


def _top_k(node: Node, target: Target) -> list[KernelLaunch]:
    (x,), axis = node.input_specs, _axis(node)
    blocks = target.blocks_for(x.size // max(x.shape[axis], 1), 1)
    lists = Value(Spec((blocks, 2, x.shape[axis]), "int64"))
    operands, makes = [*node.inputs, *node.outputs, lists], [*node.outputs, lists]
    threads, options = threads_for(x.shape[axis] // 8), [axis, bool(vars(node.brick)["largest"])]
    return [KernelLaunch("along_axis", "top_k", blocks, threads, operands, makes, options=options)]


LOWERINGS: Lowerings = {
    **dict.fromkeys((bricks.CumSum, bricks.CumProd), _cumulative),
    bricks.Scatter: _scatter,
    bricks.TakeAlongAxis: _take_along_axis,
    bricks.TopK: _top_k,
}
