"""Launches for the bricks that rescale rows."""

import math

from hwrt import bricks
from hwrt.graph import Node
from hwrt_cuda.steps import Launch, Lowerings, Target, threads_for


def _by_rows(kernel: str, width: int, node: Node, target: Target) -> Launch:
    blocks = target.blocks_for(node.input_specs[0].size, max(width, 1))
    return Launch.of(node, "normalization", kernel, blocks, threads_for(width // 4))


def _softmax(node: Node, target: Target) -> list[Launch]:
    x = node.input_specs[0]
    axis = vars(node.brick)["axis"] % x.ndim
    if axis == x.ndim - 1:
        launch = _by_rows("softmax_rows", x.shape[-1], node, target)
    else:
        blocks = target.blocks_for(x.size // max(x.shape[axis], 1))
        launch = Launch.of(node, "normalization", "softmax_columns", blocks)
    return [launch._replace(options=[type(node.brick) is bricks.LogSoftmax, axis])]


def _rms_norm(node: Node, target: Target) -> list[Launch]:
    launch = _by_rows("rms_norm", node.input_specs[0].shape[-1], node, target)
    return [launch._replace(parameters=[vars(node.brick)["eps"]])]


def _layer_norm(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.brick, bricks.LayerNorm)
    row = node.brick.row_shape(*node.input_specs)
    operands = [*node.inputs, *[None] * (3 - len(node.inputs)), *node.outputs]
    launch = _by_rows("layer_norm", math.prod(row), node, target)
    return [launch._replace(operands=operands, parameters=[node.brick.eps], options=[len(row)])]


LOWERINGS: Lowerings = {
    bricks.LayerNorm: _layer_norm,
    bricks.LogSoftmax: _softmax,
    bricks.RmsNorm: _rms_norm,
    bricks.Softmax: _softmax,
}
