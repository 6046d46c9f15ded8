"""Pools over any number of axes, from the bricks for two."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hwrt import Array, Spec, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.operators.windows import AutoPad, Axis, window_axes
from hwrt.onnx.values import (
    Ints,
    Known,
    Value,
    add,
    along,
    apply,
    cast,
    counting,
    divide,
    full,
    ints,
    is_float,
    multiply,
    padded,
    precision_of,
    reserve,
    reshape,
    resized,
    sliced,
    table,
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
    """An axis at a time, each entry of the image sums the taps that fall on it."""
    image: Any = Spec((1, 1, *ints(image_shape)))  # Only its shape is read.
    axes = window_axes(image, ints(block_shape), strides, dilations, pads, "NOTSET")
    count, taps = len(axes), [axis.taps for axis in axes]
    outer = (x.shape[0], x.shape[1] // math.prod(taps))
    x = reshape(x, (*outer, *taps, *(axis.windows() for axis in axes)))
    x = transpose(x, (0, 1, *(at for axis in range(2, 2 + count) for at in (axis, axis + count))))
    x = reshape(x, (*outer, *(axis.taps * axis.windows() for axis in axes)))
    for at, axis in enumerate(axes, 2):
        sources = table(_arrivals, (-(-axis.span // axis.stride), axis.length), np.int64, axis)
        x = total(take(padded(x, at, 0, 1), sources, at), (at,), False)
    return x


def _arrivals(axis: Axis) -> Array:
    """Return for each place a column of the taps that fall on it, numbered tap by tap. The rest are -1."""
    places, windows = np.arange(axis.length) + axis.before, axis.windows()
    window = places // axis.stride - np.arange(-(-axis.span // axis.stride))[:, None]
    tap, between = np.divmod(places - window * axis.stride, axis.dilation)
    falls = (window >= 0) & (window < windows) & (tap < axis.taps) & (between == 0)
    return np.where(falls, tap * windows + window, -1)


@operator("MaxPool", outputs=2)
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
    outputs: int,
) -> tuple[Value, ...]:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    result, ceil = x if is_float(x) else cast(x, np.dtype(np.float32)), ceil_mode * (auto_pad == "NOTSET")
    indices = [_indices_of_peaks(x, axes, ceil, storage_order)] if outputs > 1 else []
    if _fits_a_brick(axes):
        _, taps, steps, spacing, padding, _ = zip(*axes, strict=True)
        return typed_as(
            apply(bricks.MaxPool2d(taps, steps, _numbers(padding), spacing, bool(ceil)), result), x
        ), *indices
    for at, axis in enumerate(axes, 2):
        brick = bricks.MaxPool2d((axis.taps, 1), (axis.stride, 1), 0, (axis.dilation, 1))
        result = _slide(brick, result, at, axis, ceil, -math.inf)
    return typed_as(result, x), *indices


def _indices_of_peaks(x: Value, axes: list[Axis], ceil: int, is_by_column: int) -> Value:
    """Return where in the flattened input each window's first largest value is."""
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    windows = [axis.windows(ceil) for axis in axes]
    shape = (math.prod(axis.taps for axis in axes), math.prod(windows))
    reads = table(_flat_reads, shape, np.int64, axes, ceil, 0)
    best = apply(bricks.Argmax(1), take(reshape(x, (planes, area)), reads, 1))
    names = table(_flat_reads, shape, np.int64, axes, ceil, 1) if is_by_column else reads
    within = take(names, add(multiply(best, shape[1]), counting(shape[1])), None)
    return reshape(add(within, along(multiply(counting(planes), area), 0, 2)), (*x.shape[:2], *windows))


def _flat_reads(axes: list[Axis], ceil: int, is_by_column: int) -> Array:
    """Return the place in its plane of each tap of each window. One in the padding repeats a neighbour."""
    lengths, flat = [axis.length for axis in axes], np.zeros((1, 1), np.int64)
    for at, axis in enumerate(axes):
        starts = _starts(axis, ceil)
        taps = np.clip(np.arange(axis.taps)[:, None], -(starts // axis.dilation), None)
        taps = np.minimum(taps, (axis.length - 1 - starts) // axis.dilation)
        places = (starts + taps * axis.dilation).clip(0, axis.length - 1)
        places *= math.prod(lengths[:at] if is_by_column else lengths[at + 1 :])
        flat = (flat[:, None, :, None] + places[:, None]).reshape(len(flat) * axis.taps, -1)
    return flat


def _starts(axis: Axis, ceil: int) -> Array:
    return np.arange(axis.windows(ceil)) * axis.stride - axis.before


@operator("AveragePool")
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
    ceil, is_dilated = ceil_mode * (auto_pad == "NOTSET"), any(axis.dilation > 1 for axis in axes)
    if _fits_a_brick(axes) and not is_dilated:
        _, taps, steps, _, padding, _ = zip(*axes, strict=True)
        return apply(bricks.AvgPool2d(taps, steps, _numbers(padding), bool(ceil), bool(count_include_pad)), x)
    for at, axis in enumerate(axes, 2):
        x = _window_sums(x, at, axis, ceil)
        # ONNX's own case for dilated windows counts the taps beyond the padding too. ONNX Runtime does not.
        if count_include_pad and is_dilated:
            x = divide(x, float(axis.taps))
            continue
        reserve(axis.taps * x.shape[at])
        shares = table(_shares, (x.shape[at],), precision_of(x), axis, ceil, count_include_pad)
        x = multiply(x, along(shares, at, x.ndim))
    return x


def _shares(axis: Axis, ceil: int, counts_padding: int) -> Array:
    """Return one over the count of each window's taps."""
    low, high = (-axis.before, axis.length + axis.after) if counts_padding else (0, axis.length)
    places = np.add.outer(np.arange(axis.taps) * axis.dilation, _starts(axis, ceil))
    return np.asarray(1 / np.maximum(((places >= low) & (places < high)).sum(0), 1))


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    powers = _raised(x, p)
    for at, axis in enumerate(window_axes(x, kernel_shape, strides, dilations, pads, auto_pad), 2):
        powers = _window_sums(powers, at, axis, ceil_mode * (auto_pad == "NOTSET"))
    return _root(powers, p)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return _root(total(_raised(x, p), tuple(range(2, x.ndim)), True), p)


def _raised(x: Value, p: int) -> Value:
    require(p > 0, "p must be positive")
    return apply(bricks.Square(), x) if p == 2 else apply(bricks.Power(), apply(bricks.Abs(), x), float(p))


def _root(x: Value, p: int) -> Value:
    return apply(bricks.Sqrt(), x) if p == 2 else apply(bricks.Power(), x, 1 / p)


def _window_sums(x: Value, at: int, axis: Axis, ceil: int) -> Value:
    brick = bricks.Conv2d((axis.stride, 1), 0, (axis.dilation, 1))
    return _slide(brick, x, at, axis, ceil, 0.0, full((1, 1, axis.taps, 1), np.ones((), np.float32), x))


def _numbers(padding: Ints) -> tuple[int, int]:
    """Automatic padding depends on sizes. It has few values, so each may have a trace."""
    return int(padding[0]), int(padding[1])


def _fits_a_brick(axes: Sequence[Axis]) -> bool:
    return len(axes) == 2 and all(axis.before == axis.after <= axis.taps for axis in axes)


def _slide(
    brick: bricks.Brick, x: Value, at: int, axis: Axis, ceil: int, fill: float, *weight: Value
) -> Value:
    """Return a pool along one axis, as one down the columns of an image.

    The axes of a pool can be taken in turn.
    """
    image = padded(x, at, axis.before, axis.after + ceil * (axis.stride - 1), fill)
    image = reshape(image, (math.prod(x.shape[:at]), 1, image.shape[at], math.prod(x.shape[at + 1 :])))
    windows = axis.windows(ceil)
    return reshape(sliced(apply(brick, image, *weight), 2, slice(windows)), resized(x.shape, at, windows))


@operator("MaxRoiPool", on_host=0)
def max_roi_pool(x: Known, boxes: Known, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    """The host computes it, since each bin has a size of its own. A box starts with its image's index."""
    require(
        x.ndim == 4 and boxes.ndim == 2 and boxes.shape[1] == 5, "it needs images, and rows of five values"
    )
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, "it needs a count of bins for both axes")
    reserve(len(boxes) * (x.shape[1] + 64) * math.prod(pooled_shape))
    result, scaled = np.zeros((len(boxes), x.shape[1], *pooled_shape), x.dtype), boxes[:, 1:] * spatial_scale
    require(((boxes[:, 0] >= 0) & (boxes[:, 0] < len(x))).all(), "a box names an image that is not there")
    require(np.isfinite(scaled).all(), "a box is not finite")
    for out, image, edges in zip(
        result, boxes[:, 0], np.trunc(scaled + np.copysign(0.5, scaled)), strict=True
    ):
        rows, columns = (
            _bins(edges[at], edges[at + 2], pooled_shape[1 - at], x.shape[3 - at]) for at in (1, 0)
        )
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if (part := x[int(image), :, row, column]).size:
                out[:, i, j] = part.max((1, 2))
    return result


def _bins(first: float, last: float, count: int, length: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (
        np.float32(max(last - first + 1, 1)) / np.float32(count)
    )
    starts, ends = ((each + first).clip(0, length) for each in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return [slice(int(start), int(end)) for start, end in zip(starts, ends, strict=True)]
