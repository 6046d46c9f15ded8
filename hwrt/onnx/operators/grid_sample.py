"""Operators that read an image at places that the model computes."""

import itertools
import math
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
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
    reserve,
    reshape,
    sliced,
    subtract,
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
    """Each tap takes whole pixels, with their channels side by side."""
    batch, channels, *sizes = x.shape
    require(is_float(x) and 0 < len(sizes) <= 3, "it samples floats, over one to three axes")
    require(grid.shape == (batch, *grid.shape[1 : x.ndim - 1], len(sizes)), "the grid does not fit the image")
    axes = []
    for at, size in enumerate(sizes):  # The grid names the last axis first.
        place = sliced(grid, grid.ndim - 1, len(sizes) - 1 - at)
        place = add(multiply(place, (size - align_corners) / 2), (size - 1) / 2)
        axes.append(
            [
                (_inside(index, size, padding_mode, align_corners), weight)
                for index, weight in _taps(place, mode)
            ]
        )
    pixels = reshape(transpose(x, (0, *range(2, x.ndim), 1)), (batch * math.prod(sizes), channels))
    outside = pixels.shape[0]  # Zero times a NaN is NaN, so a tap outside the image reads a pixel of zeros.
    pixels = padded(pixels, 0, 0, 1) if padding_mode == "zeros" else pixels
    terms = []
    for taps in itertools.product(*axes):
        rows = along(counting(batch), 0, x.ndim - 1)
        for (index, _), size in zip(taps, sizes, strict=True):
            rows = add(multiply(rows, size), index)
        for index, _ in taps if padding_mode == "zeros" else ():
            rows = where(less(index, 0), outside, rows)
        weight = reduce(multiply, (weight for _, weight in taps))
        terms.append(multiply(take(pixels, rows, 0), reshape(weight, (*weight.shape, 1))))
    return transpose(typed_as(reduce(add, terms), x), (0, x.ndim - 1, *range(1, x.ndim - 1)))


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
    reserve(math.prod(sizes) * (len(sizes) + 1))
    lines = [
        2 * counting(n) / max(n - 1, 1) - 1 if align_corners else (2 * counting(n) + 1) / n - 1 for n in sizes
    ]
    places = np.meshgrid(*lines, indexing="ij")[::-1]
    points = np.stack([*places, np.ones(sizes)], -1).astype(precision_of(theta))
    return reshape(matmul(points.reshape(-1, len(sizes) + 1), turned(theta)), (batch, *sizes, len(sizes)))
