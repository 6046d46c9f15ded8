"""Pools over any number of axes, from the bricks for two."""

import math
from collections.abc import Sequence

import numpy as np

from hwrt import bricks
from hwrt.onnx.operators.indexing import arrivals
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.operators.windows import AutoPad, Axis, window_axes
from hwrt.onnx.values import (
    Ints,
    Known,
    Value,
    along,
    apply,
    cast,
    ints,
    is_float,
    multiply,
    padded,
    precision_of,
    reshape,
    resized,
    take,
    transpose,
    typed_as,
)


@operator("Col2Im")
def col_to_image(
    x: Value,
    image_shape: Known,
    block_shape: Known,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Return an axis at a time, each entry of the image sums the taps that fall on it."""
    image = np.broadcast_to(0, (1, 1, *ints(image_shape)))
    axes = window_axes(image, ints(block_shape), strides, dilations, pads, "NOTSET")
    count, taps = len(axes), [axis.taps for axis in axes]
    outer = (x.shape[0], x.shape[1] // math.prod(taps))
    x = reshape(x, (*outer, *taps, *(axis.windows() for axis in axes)))
    x = transpose(x, (0, 1, *(at for axis in range(2, 2 + count) for at in (axis, axis + count))))
    x = reshape(x, (*outer, *(axis.taps * axis.windows() for axis in axes)))
    for at, axis in enumerate(axes, 2):
        sources = arrivals(axis.reads().ravel(), axis.before + axis.length + axis.after)
        x = total(take(padded(x, at, 0, 1), sources[:, axis.before :][:, : axis.length], at), (at,), False)
    return x


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    result, ceil = x if is_float(x) else cast(x, np.dtype(np.float32)), ceil_mode * (auto_pad == "NOTSET")
    if _fits_a_brick(axes):
        _, taps, steps, spacing, padding, _ = zip(*axes, strict=True)
        return typed_as(apply(bricks.MaxPool2d(taps, steps, padding, spacing, bool(ceil)), result), x)
    for at, axis in enumerate(axes, 2):
        brick = bricks.MaxPool2d((axis.taps, 1), (axis.stride, 1), 0, (axis.dilation, 1))
        result = _slide(brick, result, at, axis, ceil, -math.inf)
    return typed_as(result, x)


# With all three, ONNX's test case counts the taps beyond the padding, and ONNX Runtime does not.
@operator("AveragePool", apart=("ceil_mode", "count_include_pad", "dilations"))
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    ceil = ceil_mode * (auto_pad == "NOTSET")
    if _fits_a_brick(axes) and all(axis.dilation == 1 for axis in axes):
        _, taps, steps, _, padding, _ = zip(*axes, strict=True)
        return apply(bricks.AvgPool2d(taps, steps, padding, bool(ceil), bool(count_include_pad)), x)
    for at, axis in enumerate(axes, 2):
        places, end = axis.reads(ceil), axis.before + axis.length
        counted = places < end + axis.after if count_include_pad else (places >= axis.before) & (places < end)
        brick, ones = (
            bricks.Conv2d((axis.stride, 1), 0, (axis.dilation, 1)),
            np.ones((1, 1, axis.taps, 1), "f4"),
        )
        shares = (1 / np.maximum(counted.sum(0), 1)).astype(precision_of(x))
        x = multiply(_slide(brick, x, at, axis, ceil, 0.0, ones), along(shares, at, x.ndim))
    return x


def _fits_a_brick(axes: Sequence[Axis]) -> bool:
    return len(axes) == 2 and all(axis.before == axis.after <= axis.taps for axis in axes)


def _slide(
    brick: bricks.Brick, x: Value, at: int, axis: Axis, ceil: int, fill: float, *weight: Value
) -> Value:
    """Return a pool along one axis, as one down the columns of an image.

    The axes of a pool can be taken in turn.
    """
    windows = axis.windows(ceil)
    length = (windows - 1) * axis.stride + axis.span
    image = padded(x, at, axis.before, length - axis.before - axis.length, fill)
    image = reshape(image, (math.prod(x.shape[:at]), 1, length, math.prod(x.shape[at + 1 :])))
    return reshape(apply(brick, image, *weight), resized(x.shape, at, windows))
