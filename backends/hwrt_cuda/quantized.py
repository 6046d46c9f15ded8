"""Launches for the bricks of quantised integers."""

import math
from collections.abc import Sequence

import numpy as np

from hwrt import bricks
from hwrt.graph import Node, Value
from hwrt_cuda.elementwise import float_function
from hwrt_cuda.steps import SQUARE_SIDE, KernelLaunch, Lowerings, Target, threads_for

_WINDOW_AXES = 3


def _elementwise(node: Node, kernel: str, target: Target) -> KernelLaunch:
    """Return a launch whose options are the result's limits, and what each entry of a scale covers."""
    parameters, out = vars(node.brick), node.outputs[0].spec
    held = np.iinfo(out.dtype.storage if out.dtype.is_integer else np.int32)
    limits = parameters.get("limits") or (held.min, held.max)
    options = [*limits, parameters.get("axis", 0) % max(out.ndim, 1), parameters.get("block") or 0]
    return KernelLaunch.of(node, "quantization", kernel, target.blocks_for(out.size))._replace(
        options=options
    )


def _dynamic(node: Node, target: Target) -> list[KernelLaunch]:
    (x,), (out, *chosen) = node.inputs, node.outputs
    choice = KernelLaunch(
        "quantization", "choose_byte_scale", 1, threads_for(x.spec.size), [x, *chosen], chosen
    )
    rounding = _elementwise(node, "quantize_linear", target)
    return [choice, rounding._replace(operands=[x, *chosen, out], makes=[out])]


def _product(
    node: Node, kernel: str, squares: int, options: Sequence[int], target: Target
) -> list[KernelLaunch]:
    function, parameters = float_function(vars(node.brick)["activation"] or bricks.Cast("float32"))
    operands: list[Value] = [*node.outputs, *node.inputs]
    blocks = target.blocks_for(squares, 1)
    return [
        KernelLaunch(
            "quantized_products",
            kernel,
            blocks,
            256,
            operands,
            node.outputs,
            parameters,
            [function, *options],
        )
    ]


def _squares(node: Node, outputs: int, matrices: int) -> int:
    """Return how many squares cover the output, which is `matrices` products of `outputs` channels each."""
    rows = node.outputs[0].spec.size // max(outputs * matrices, 1)
    return matrices * math.ceil(outputs / SQUARE_SIDE) * math.ceil(rows / SQUARE_SIDE)


def _linear(node: Node, target: Target) -> list[KernelLaunch]:
    *stack, outputs, _ = node.input_specs[1].shape
    return _product(node, "quantized_linear", _squares(node, outputs, math.prod(stack)), [], target)


def _packed_linear(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.PackedLinear)
    squares = _squares(node, node.input_specs[1].shape[0], 1)
    return _product(node, "packed_linear", squares, [node.brick.bits, node.brick.block], target)


def _convolution(node: Node, target: Target) -> list[KernelLaunch]:
    brick, (x, weight, *_) = node.brick, node.input_specs
    assert isinstance(brick, bricks.QuantizedConv)
    shape = (x.shape[0], x.shape[-1], *x.shape[1:-1]) if brick.channels_last[0] else x.shape
    slides = [
        (each.taps, each.stride, each.dilation, each.before, each.length, each.windows)
        for each in brick.slides(shape, weight.shape)
    ]
    slides = [(1, 1, 1, 0, 1, 1)] * (_WINDOW_AXES - len(slides)) + slides
    options = [brick.groups, *map(bool, brick.channels_last), *(n for each in slides for n in each)]
    squares = _squares(node, weight.shape[0] // brick.groups, brick.groups)
    return _product(node, "quantized_convolution", squares, options, target)


LOWERINGS: Lowerings = {
    bricks.DequantizeLinear: lambda node, target: [_elementwise(node, "dequantize_linear", target)],
    bricks.DynamicQuantizeLinear: _dynamic,
    bricks.PackedLinear: _packed_linear,
    bricks.QuantizedAdd: lambda node, target: [_elementwise(node, "quantized_add", target)],
    bricks.QuantizedConv: _convolution,
    bricks.QuantizedLinear: _linear,
    bricks.QuantizeLinear: lambda node, target: [_elementwise(node, "quantize_linear", target)],
}
