"""`Resize`, an axis at a time. The host works out which entries each output reads, and their weights."""

import math
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import Array
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Ints,
    Known,
    Like,
    Value,
    add,
    along,
    axes_of,
    counting,
    ints,
    is_float,
    multiply,
    padded,
    precision_of,
    reserve,
    reshape,
    take,
)

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_MOST_TAKEN = 4
"""With more taps than this, they are all taken at once."""


@operator("Resize")
def resize(
    x: Value,
    roi: Like = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    require(mode == "nearest" or is_float(x), "it interpolates only floats")
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    # The last axis comes first: its entries are taken one by one, and are fewest before the rest grow.
    for axis, (size, scale) in sorted(zip(chosen, targets, strict=True), reverse=True):
        length = x.shape[axis]
        if size == length and scale == 1:
            continue
        places = _places(length, size, scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = take(x, _nearest(places, nearest_mode).clip(0, length - 1).astype(np.int64), axis)
            continue
        narrowing = min(scale, 1.0) if antialias else 1.0
        reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
        reserve(4 * size * reach)
        taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, 1 + reach)[:, None]
        distance = np.abs(taps - places) * narrowing
        weights = np.maximum(1 - distance, 0) if mode == "linear" else _cubic(distance, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < length)
        x = _blend(x, axis, taps.clip(0, length - 1), (weights / weights.sum(0)).astype(precision_of(x)))
    return x


def _targets(
    lengths: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[tuple[int, float]]:
    """Return the size and the scale of each axis."""
    given = [each for each in (scales, sizes) if each is not None and each.size]
    require(
        [each.size for each in given] == [len(lengths)], "it needs either a scale or a size for each axis"
    )
    require((given[0] >= 0).all(), "a scale or a size is negative")
    if given[0] is scales:  # In float32, 10 × 0.7 is the 7 that was meant.
        return [
            (int(np.float32(n) * np.float32(s)), float(s)) for n, s in zip(lengths, given[0], strict=True)
        ]
    targets = [(size, size / n if n else 1.0) for n, size in zip(lengths, ints(given[0]), strict=True)]
    if policy == "stretch":
        return targets
    scale = (min if policy == "not_larger" else max)(scale for _, scale in targets)
    return [(int(scale * length + 0.5), scale) for length in lengths]


def _places(length: int, size: int, scale: float, mode: Coordinates) -> Array:
    """Return where each output lies among the inputs."""
    at = counting(size).astype(np.float64)
    if mode == "align_corners":
        return at * (length - 1) / max(size - 1, 1)
    if mode == "asymmetric":
        return at / scale
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if mode == "pytorch_half_pixel" and size == 1:
        return at
    shift = (length - size / scale) / 2 if mode == "half_pixel_symmetric" else 0
    return shift + (at + 0.5) / scale - 0.5


def _nearest(places: Array, rounding: Rounding) -> Array:
    """Return a scale such as 7 / 3 is not exact, which must not decide a tie."""
    halves = np.rint(2 * places) / 2
    places = np.where(np.abs(places - halves) <= 1.2e-7 * (np.abs(places) + 1), halves, places)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    rounded: Array = (np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor)(places + shift)
    return rounded


def _cubic(d: Array, a: float) -> Array:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _blend(x: Value, axis: int, taps: Array, weights: Array) -> Value:
    """Both tables are (taps, outputs)."""
    if len(taps) <= _MOST_TAKEN:
        terms = zip(taps, weights, strict=True)
        return reduce(
            add, (multiply(take(x, tap, axis), along(weight, axis, x.ndim)) for tap, weight in terms)
        )
    # Zero times a NaN is NaN, so a tap with no weight reads a zero that is put after the last entry.
    taken = take(padded(x, axis, 0, 1), np.where(weights == 0, x.shape[axis], taps), axis)
    return total(
        multiply(taken, reshape(weights, (*weights.shape, *[1] * (x.ndim - axis - 1)))), (axis,), False
    )
