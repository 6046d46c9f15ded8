"""`Resize`, an axis at a time. The host works out which entries each output reads, and their weights."""

import math
from functools import lru_cache, reduce
from typing import Literal, NamedTuple

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Ints,
    Known,
    Value,
    add,
    along,
    axes_of,
    dtype_of,
    ints,
    is_float,
    multiply,
    padded,
    precision_of,
    reshape,
    sliced,
    table,
    take,
    where,
)

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_MOST_TAKEN = 4
"""With more taps than this, they are all taken at once."""


class _Axis(NamedTuple):
    """How one axis is resized. Its scale is a ratio, so that sizes in it can stay symbolic."""

    length: int
    size: int
    ratio: tuple[float, float]
    coordinates: Coordinates
    region: tuple[float, float]


@operator("Resize")
def resize(
    x: Value,
    roi: Known | None = None,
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
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    edges = roi.ravel().tolist() if crops and roi is not None else []
    require(not crops or len(edges) == 2 * len(chosen), "it needs a start and an end for each axis")
    regions = list(zip(edges, edges[len(chosen) :], strict=False)) or [(0.0, 1.0)] * len(chosen)
    masks = []
    # The last axis comes first: its entries are taken one by one, and are fewest before the rest grow.
    for at, (size, ratio), region in sorted(zip(chosen, targets, regions, strict=True), reverse=True):
        axis = _Axis(x.shape[at], size, ratio, coordinate_transformation_mode, region)
        if ratio[0] == ratio[1] and size == axis.length and region == (0, 1):
            continue
        if mode == "nearest":
            x = take(x, table(_nearest, (size,), np.int64, axis, nearest_mode), at)
        else:
            x = _blend(x, at, axis, _Filter(mode == "cubic", cubic_coeff_a, antialias, exclude_outside))
        if crops:
            masks.append(along(table(_is_outside, (size,), bool, axis), at, x.ndim))
    for is_outside in masks:
        x = where(is_outside, np.array(extrapolation_value).astype(dtype_of(x)), x)
    return x


def _targets(
    lengths: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[tuple[int, tuple[float, float]]]:
    """Return the size and the ratio of each axis."""
    given = [each for each in (scales, sizes) if each is not None and each.size]
    require(
        [each.size for each in given] == [len(lengths)], "it needs either a scale or a size for each axis"
    )
    if given[0] is scales:
        factors = [float(each) for each in given[0].ravel().tolist()]
        require(all(0 <= each < math.inf for each in factors), "a scale is negative or not finite")
        return [
            (n * int(s) if s.is_integer() else bricks.size_from_sizes(_scaled, n, s), (s, 1))
            for n, s in zip(lengths, factors, strict=True)
        ]
    wanted = ints(given[0])
    require(all(size >= 0 for size in wanted), "a size is negative")
    ratios = [(size, n) if n else (1, 1) for n, size in zip(lengths, wanted, strict=True)]
    if policy == "stretch":
        return list(zip(wanted, ratios, strict=True))
    up, down = ratios[0]
    for size, n in ratios[1:]:
        if (size * down < up * n) == (policy == "not_larger"):
            up, down = size, n
    return [((2 * up * n + down) // (2 * down), (up, down)) for n in lengths]


def _scaled(length: int, scale: float) -> int:
    """In float32, 10 × 0.7 is the 7 that was meant."""
    return int(np.float32(length) * np.float32(scale))


def _places(axis: _Axis) -> Array:
    """Return where each output lies among the inputs."""
    length, size, (up, down), mode, (start, end) = axis
    at, scale = np.arange(size, dtype=np.float64), up / down or 1.0
    if mode == "tf_crop_and_resize":
        return (start + (end - start) * (at / (size - 1) if size > 1 else at + 0.5)) * (length - 1)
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


def _snapped(places: Array) -> Array:
    """A scale such as 7 / 3 is not exact, which must not decide a tie."""
    halves = np.rint(2 * places) / 2
    return np.where(np.abs(places - halves) <= 1.2e-7 * (np.abs(places) + 1), halves, places)


def _is_outside(axis: _Axis) -> Array:
    places = _snapped(_places(axis))
    return (places < 0) | (places > axis.length - 1)


def _nearest(axis: _Axis, rounding: Rounding) -> Array:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    whole = np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor
    return np.asarray(whole(_snapped(_places(axis)) + shift).clip(0, axis.length - 1))


class _Filter(NamedTuple):
    """How the entries around a place are weighed."""

    is_cubic: bool
    cubic_coefficient: float
    antialias: int
    excludes_outside: int

    def narrowing(self, up: float, down: float) -> float:
        return up / down if self.antialias and 0 < up < down else 1.0

    def reach(self, up: float, down: float) -> int:
        """Return how many entries it reads on each side."""
        return math.ceil((1 + self.is_cubic) / self.narrowing(up, down))


@lru_cache(1)
def _tables(weighing: _Filter, axis: _Axis) -> tuple[Array, Array]:
    """Return two tables of (taps, outputs). A run asks for one and then for the other."""
    places, reach = _places(axis), weighing.reach(*axis.ratio)
    taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = np.abs(taps - places) * weighing.narrowing(*axis.ratio)
    weights = (
        _cubic(distance, weighing.cubic_coefficient) if weighing.is_cubic else np.maximum(1 - distance, 0)
    )
    if weighing.excludes_outside:
        weights *= (taps >= 0) & (taps < axis.length)
    sums = weights.sum(0)
    return taps.clip(0, axis.length - 1), weights / np.where(sums == 0, 1, sums)


def _taps(weighing: _Filter, axis: _Axis) -> Array:
    """Zero times a NaN is NaN, so among many taps one with no weight reads a zero after the last entry."""
    taps, weights = _tables(weighing, axis)
    return taps if len(taps) <= _MOST_TAKEN else np.where(weights == 0, axis.length, taps)


def _weights(weighing: _Filter, axis: _Axis) -> Array:
    return _tables(weighing, axis)[1]


def _cubic(d: Array, a: float) -> Array:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _blend(x: Value, at: int, axis: _Axis, weighing: _Filter) -> Value:
    ratio = axis.ratio if weighing.antialias else (1, 1)
    shape = (count := 2 * bricks.size_from_sizes(_Filter.reach, weighing, *ratio), axis.size)
    taps = table(_taps, shape, np.int64, weighing, axis)
    weights = table(_weights, shape, precision_of(x), weighing, axis)
    if count <= _MOST_TAKEN:
        terms = ((sliced(taps, 0, tap), sliced(weights, 0, tap)) for tap in range(count))
        return reduce(add, (multiply(take(x, tap, at), along(weight, at, x.ndim)) for tap, weight in terms))
    taken = take(padded(x, at, 0, 1), taps, at)
    return total(multiply(taken, reshape(weights, (*shape, *[1] * (x.ndim - at - 1)))), (at,), False)
