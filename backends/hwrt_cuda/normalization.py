"""Launches for the bricks that rescale rows."""

import math

from hwrt import bricks
from hwrt.graph import Node
from hwrt_cuda.steps import WARP, KernelLaunch, Lowerings, Target, power_of_two, threads_for

_LEAST_SHARE = 16  # Fewer of a column's values are not worth another thread.


def _by_rows(kernel: str, width: int, node: Node, target: Target) -> KernelLaunch:
    blocks = target.blocks_for(node.input_specs[0].size, max(width, 1))
    return KernelLaunch.of(node, "normalization", kernel, blocks, threads_for(width // 4))


def _softmax(node: Node, target: Target) -> list[KernelLaunch]:
    x = node.input_specs[0]
    logarithm, axis = type(node.brick) is bricks.LogSoftmax, vars(node.brick)["axis"] % x.ndim
    if axis == x.ndim - 1:
        return [_by_rows("softmax_rows", x.shape[-1], node, target)._replace(options=[logarithm])]
    columns = x.size // max(x.shape[axis], 1)
    together = max(256 // power_of_two(x.shape[axis] // _LEAST_SHARE), min(WARP, power_of_two(columns)))
    launch = KernelLaunch.of(node, "normalization", "softmax_columns", target.blocks_for(columns, together))
    return [launch._replace(options=[logarithm, axis, together])]


def _rms_norm(node: Node, target: Target) -> list[KernelLaunch]:
    launch = _by_rows("rms_norm", node.input_specs[0].shape[-1], node, target)
    return [launch._replace(parameters=[vars(node.brick)["eps"]])]


def _layer_norm(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.LayerNorm)
    row = node.brick.row_shape(*node.input_specs)
    operands = [*node.inputs, *[None] * (3 - len(node.inputs)), *node.outputs]
    launch = _by_rows("layer_norm", math.prod(row), node, target)
    return [launch._replace(operands=operands, parameters=[node.brick.eps], options=[len(row)])]


def _batch_norm(node: Node, target: Target) -> list[KernelLaunch]:
    launch = KernelLaunch.of(node, "normalization", "batch_norm", target.blocks_for(node.input_specs[0].size))
    return [launch._replace(parameters=[vars(node.brick)["eps"]])]


LOWERINGS: Lowerings = {
    bricks.BatchNorm: _batch_norm,
    bricks.LayerNorm: _layer_norm,
    bricks.LogSoftmax: _softmax,
    bricks.RmsNorm: _rms_norm,
    bricks.Softmax: _softmax,
}
