"""Operators that read an image at places that the model computes."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.operators.windows import Axis, window_axes
from hwrt.onnx.values import (
    Indices,
    Ints,
    Known,
    Value,
    add,
    along,
    apply,
    cast,
    counting,
    equal,
    ints,
    is_float,
    less,
    matmul,
    multiply,
    padded,
    precision_of,
    reshape,
    sliced,
    subtract,
    table,
    take,
    transpose,
    typed_as,
    where,
)

Padding = Literal["zeros", "border", "reflection"]


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: Flag = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    batch, _, *sizes = x.shape
    require(is_float(x) and 0 < len(sizes) <= 3, "it samples floats, over one to three axes")
    require(grid.shape == (batch, *grid.shape[1 : x.ndim - 1], len(sizes)), "the grid does not fit the image")
    places = []
    for at, size in enumerate(sizes):  # The grid names the last axis first.
        scale, centre = (
            table(np.divide, (), precision_of(grid), n, 2) for n in (size - align_corners, size - 1)
        )
        places.append(add(multiply(sliced(grid, grid.ndim - 1, len(sizes) - 1 - at), scale), centre))
    sampled = _sampled(x, places, mode, padding_mode, align_corners)
    return transpose(sampled, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _sampled(x: Value, places: Sequence[Value], mode: str, padding_mode: Padding, is_aligned: int) -> Value:
    """Return the images at these places, as (batch, places…, channels). Each tap takes whole pixels."""
    batch, channels, *sizes = x.shape
    axes = [
        [(_inside(index, size, padding_mode, is_aligned), weight) for index, weight in _taps(place, mode)]
        for place, size in zip(places, sizes, strict=True)
    ]
    pixels = reshape(transpose(x, (0, *range(2, x.ndim), 1)), (batch * math.prod(sizes), channels))
    outside = pixels.shape[0]  # Zero times a NaN is NaN, so a tap outside the image reads a pixel of zeros.
    pixels = padded(pixels, 0, 0, 1) if padding_mode == "zeros" else pixels
    terms = []
    for taps in itertools.product(*axes):
        rows = along(counting(batch), 0, places[0].ndim)
        for (index, _), size in zip(taps, sizes, strict=True):
            rows = add(multiply(rows, size), index)
        for index, _ in taps if padding_mode == "zeros" else ():
            rows = where(less(index, 0), outside, rows)
        weight = reduce(multiply, (weight for _, weight in taps))
        terms.append(multiply(take(pixels, rows, 0), reshape(weight, (*weight.shape, 1))))
    return typed_as(reduce(add, terms), x)


def _taps(place: Value, mode: str) -> list[tuple[Value, Value]]:
    """Return the index and the weight of each entry that a place reads on one axis."""
    whole = apply(bricks.Round() if mode == "nearest" else bricks.Floor(), place)
    index, part = cast(whole, np.dtype(np.int64)), subtract(place, whole)
    if mode == "nearest":
        return [(index, np.array(1, np.float32))]
    rest = subtract(1.0, part)
    if mode.endswith("linear"):
        return [(index, rest), (add(index, 1), part)]

    def near(d: Value) -> Value:  # Keys' cubic with a = -0.75, within 1 of the place
        return add(multiply(multiply(add(multiply(d, 1.25), -2.25), d), d), 1.0)

    far = multiply(multiply(part, rest), -0.75)
    weights = (multiply(far, rest), near(part), near(rest), multiply(far, part))
    return [(add(index, step), weight) for step, weight in enumerate(weights, -1)]


def _inside(index: Value, size: int, padding: Padding, is_aligned: int) -> Value:
    """Return the entry that an index reads, or -1 for the zeros around the image."""
    if padding == "reflection":
        period = max(2 * (size - is_aligned), 1)
        index = apply(bricks.Remainder(), index, period)
        return apply(bricks.Minimum(), index, subtract(period - 1 + is_aligned, index))
    nearest = apply(bricks.Minimum(), apply(bricks.Maximum(), index, 0), size - 1)
    return nearest if padding == "border" else where(equal(index, nearest), index, -1)


@operator("AffineGrid")
def affine_grid(theta: Value, size: Known, *, align_corners: Flag = 0) -> Value:
    batch, _, *sizes = ints(size)
    points = table(_points, (math.prod(sizes), len(sizes) + 1), precision_of(theta), sizes, align_corners)
    return reshape(matmul(points, turned(theta)), (batch, *sizes, len(sizes)))


def _points(sizes: list[int], is_aligned: int) -> Array:
    """Return each pixel's place from -1 to 1, with the last axis first, and then a one."""
    lines = [
        2 * np.arange(n) / max(n - 1, 1) - 1 if is_aligned else (2 * np.arange(n) + 1) / n - 1 for n in sizes
    ]
    return np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1).reshape(
        -1, len(sizes) + 1
    )


@operator("DeformConv")
def deformable_conv(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Each tap of each window is sampled at its own place, and one product applies the weights."""
    require(kernel_shape in ((), weight.shape[2:]), f"the weight is not of the kernel's shape {kernel_shape}")
    axes = window_axes(x, weight.shape[2:], strides, dilations, pads, "NOTSET")
    (batch, channels, *sizes), outputs = x.shape, weight.shape[0]
    require(len(axes) <= 3, "it samples over one to three axes")
    require(
        min(group, offset_group) > 0
        and channels == weight.shape[1] * group
        and channels % offset_group == outputs % group == 0,
        "the channels do not divide into its groups",
    )
    windows, taps = [axis.windows() for axis in axes], math.prod(weight.shape[2:])
    require(
        offsets.shape == (batch, offset_group * taps * len(axes), *windows),
        "it needs an offset on each axis for each tap of each window",
    )
    images, area = batch * offset_group, math.prod(windows)
    offsets = reshape(offsets, (images, taps, len(axes), area))
    places = [
        add(sliced(offsets, 2, at), table(_tap_places, (taps, area), precision_of(x), axes, at))
        for at in range(len(axes))
    ]
    sampled = _sampled(reshape(x, (images, channels // offset_group, *sizes)), places, "linear", "zeros", 0)
    sampled = sampled if mask is None else multiply(sampled, reshape(mask, (images, taps, area, 1)))
    depth = weight.shape[1] * taps
    columns = reshape(transpose(sampled, (0, 3, 1, 2)), (batch, group, depth, area))
    result = matmul(reshape(weight, (group, outputs // group, depth)), columns)
    result = reshape(result, (batch, outputs, *windows))
    return result if bias is None else add(result, along(bias, 1, x.ndim))


def _tap_places(axes: list[Axis], at: int) -> Array:
    """Return where on one axis each tap of each window lies before it is moved."""
    taps = np.indices([axis.taps for axis in axes])[at].ravel()
    windows = np.indices([axis.windows() for axis in axes])[at].ravel()
    return np.asarray(np.add.outer(taps * axes[at].dilation, windows * axes[at].stride - axes[at].before))


@operator("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    images: Indices,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    given = coordinate_transformation_mode
    brick = bricks.RoiAlign(
        (output_height, output_width),
        spatial_scale,
        max(sampling_ratio, 0),
        aligned=opset >= 16 if given is None else given == "half_pixel",
        mode="mean" if mode == "avg" else "max",
    )
    return apply(brick, x, boxes, images)
