"""Cases for the bricks that work along one axis: by index, in order, cumulatively or by frequency."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hwrt import Array, bricks
from hwrt.testing.generators import FLOATS, INTEGERS, PLAIN, Draw, Drawn


def _shape_and_axis(draw: Draw, least: int = 0) -> tuple[tuple[int, ...], int]:
    small = tuple(draw.random.integers(least, 6, draw.one([1, 2, 3, 4])).tolist())
    long = draw.one([(5003,), (3, 1100), (40, 3, 129)])
    shape = draw.one([small, small, (draw.size(least),), (draw.size(least, 65), draw.size(least, 65)), long])
    return shape, draw.one(range(-len(shape), len(shape)))


def _part(draw: Draw, shape: tuple[int, ...], axis: int) -> list[int]:
    """Draw a shape that lies within `shape`, but for any size on `axis`."""
    part = [draw.one([size, size, int(draw.random.integers(size + 1))]) for size in shape]
    part[axis] = draw.one([shape[axis], shape[axis], draw.size(most=17)])
    return part


def _indices(draw: Draw, shape: list[int], size: int) -> Array:
    held = np.iinfo(draw.one(INTEGERS))
    return draw.random.integers(max(-size, held.min), min(size, held.max), shape).astype(held.dtype)


def _take_along_axis(draw: Draw) -> Drawn:
    shape, axis = _shape_and_axis(draw, 1)
    indices = _indices(draw, _part(draw, shape, axis), shape[axis])
    return bricks.TakeAlongAxis(axis), [draw.stressful(shape, draw.one(PLAIN)), indices]


def _scatter(draw: Draw) -> Drawn:
    (shape, axis), dtype = _shape_and_axis(draw, 1), draw.one(PLAIN)
    part = _part(draw, shape, axis)
    reduction: Any = draw.one((None, None, "add", "multiply", "max", "min"))
    indices = _indices(draw, [draw.one([size, size, 1]) for size in part], shape[axis])
    other = draw.one([dtype, dtype, draw.one(FLOATS if dtype in FLOATS else INTEGERS)])
    if dtype in FLOATS and reduction in ("add", "multiply"):
        values = (
            partial(draw.array, scale=1e5) if reduction == "add" else partial(draw.array, scale=0.01, mean=1)
        )
        return bricks.Scatter(axis, reduction), [values(shape, dtype), indices, values(part, other)]
    return bricks.Scatter(axis, reduction), [
        draw.stressful(shape, dtype),
        indices,
        draw.stressful(part, other),
    ]


def _top_k(draw: Draw) -> Drawn:
    shape, axis = _shape_and_axis(draw)
    length = shape[axis]
    k = min(length, draw.one([0, 1, 1, 2, 5, 50, length // 2, length]))
    return bricks.TopK(k, axis, draw.one([False, True])), [draw.stressful(shape, draw.one(PLAIN))]


def _cumulative(kind: type[bricks.CumSum | bricks.CumProd], draw: Draw) -> Drawn:
    (shape, axis), dtype = _shape_and_axis(draw), draw.one(PLAIN)
    if dtype not in FLOATS:
        x = draw.stressful(shape, dtype)
    elif kind is bricks.CumSum:
        x = draw.array(shape, dtype, scale := draw.one([1e-3, 1, 1e5]), draw.one([0, scale]))
    else:
        x = draw.array(shape, dtype, 0.01, draw.one([1, -1]))
        x.flat[:1] = 65504
    return kind(axis, draw.one([False, True]), draw.one([False, True])), [x]


def _fft(draw: Draw) -> Drawn:
    samples = draw.one([draw.size(2), draw.size(2), draw.one([20, 400, 1024, 2310, 4099])])
    inverse, onesided = draw.one([(False, False), (False, True), (True, False), (True, True)])
    leading = draw.one([(1,), (0,), (2, 3), (17,), (35,)]) if samples < 1000 else (draw.one([1, 2]),)
    shape = (*leading, samples, 1 if onesided and not inverse else draw.one([1, 2, 2]))
    x = draw.array(shape, draw.one(FLOATS), scale := draw.one([1, 1e5]), draw.one([0, 0, scale]))
    return bricks.Fft(draw.one([None, None, draw.size(1)]), inverse, onesided), [x]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "TakeAlongAxis": _take_along_axis,
    "Scatter": _scatter,
    "TopK": _top_k,
    "CumSum": partial(_cumulative, bricks.CumSum),
    "CumProd": partial(_cumulative, bricks.CumProd),
    "Fft": _fft,
}
