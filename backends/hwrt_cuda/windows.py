"""Launches for convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hwrt import bricks
from hwrt.graph import Node
from hwrt.hardware import Slide
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target

_MAX_EXTENT = 2**30  # Kernels count a side's pixels and a filter's taps in 32 bits.
_LEAST_FILTERS = 4  # With fewer in a group, a square's patches would hardly be reused.


def refusal(node: Node) -> str | None:
    extents = [slide.before + slide.length + slide.after for slide in _slides(node)]
    if max(*extents, node.brick.reduction_length(*node.input_specs)) > _MAX_EXTENT:
        return "it takes at most 2³⁰ pixels a side, and as many taps a window"
    return None


def _slides(node: Node) -> Sequence[Slide]:
    assert isinstance(node.brick, bricks.Conv1d | bricks.Conv2d | bricks.MaxPool2d | bricks.AvgPool2d)
    return node.brick.slides(*node.input_specs[:2])


def _launch(node: Node, kernel: str, blocks: int, *options: int) -> list[KernelLaunch]:
    x, *affine = node.inputs
    slides = [
        n for each in _slides(node) for n in (each.taps, each.stride, each.dilation, each.before, each.after)
    ]
    operands = [x, *node.outputs, *affine]
    launch = KernelLaunch("windows", kernel, blocks, 256, operands, node.outputs, options=[*slides, *options])
    if isinstance(node.brick, bricks.Conv1d):  # The kernels see an image of one row.
        flat = {at: each.spec for at, each in enumerate(operands[:3]) if each.spec.ndim < 4}
        views = {at: replace(x, shape=(*x.shape[:-1], 1, x.shape[-1])) for at, x in flat.items()}
        launch = launch._replace(views=views)
    return [launch]


def _convolve(node: Node, target: Target) -> list[KernelLaunch]:
    size, groups = node.outputs[0].spec.size, vars(node.brick)["groups"]
    outputs, channels, *_ = node.input_specs[1].shape
    if outputs // groups < _LEAST_FILTERS or (channels == 1 and groups > 1):
        return _launch(node, "convolve_directly", target.blocks_for(size), groups)
    squares = groups * math.ceil(outputs // groups / SQUARE_SIDE) * math.ceil(size // outputs / SQUARE_SIDE)
    return _launch(node, "convolve_squares", target.blocks_for(squares, 1), groups)


def _pool(node: Node, target: Target) -> list[KernelLaunch]:
    by_warps = node.brick.reduction_length(*node.input_specs) >= WARP
    blocks = target.blocks_for(node.outputs[0].spec.size * (WARP if by_warps else 1))
    if isinstance(node.brick, bricks.AvgPool2d):
        return _launch(node, "average_pool", blocks, by_warps, bool(node.brick.count_include_pad))
    return _launch(node, "max_pool", blocks, by_warps)


LOWERINGS: Lowerings = {
    bricks.AvgPool2d: _pool,
    bricks.Conv1d: _convolve,
    bricks.Conv2d: _convolve,
    bricks.MaxPool2d: _pool,
}
