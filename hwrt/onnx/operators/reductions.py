"""Operators that reduce axes, or run along one."""

import math
from collections.abc import Callable

import numpy as np

from hwrt import bricks
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Ints,
    Known,
    Value,
    add,
    apply,
    axes_of,
    axis_of,
    cast,
    dtype_of,
    equal,
    full,
    ints,
    is_float,
    known,
    less,
    one_int,
    padded,
    reshape,
    sliced,
    subtract,
    typed_as,
    where,
)

Reduce = Callable[[Value, Ints, bool], Value]


def _reduction(name: str) -> Callable[[Reduce], Reduce]:
    def register(function: Reduce) -> Reduce:
        @operator(name)
        def reduce(
            x: Value, axes: Known | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
        ) -> Value:
            chosen = () if axes is None else axes_of(ints(axes), x.ndim)
            if not (chosen or noop_with_empty_axes):
                chosen = tuple(range(x.ndim))
            return typed_as(function(x, chosen, bool(keepdims)), x)

        return function

    return register


def _left(x: Value, axes: Ints, keep: bool) -> Ints:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)


@_reduction("ReduceSum")
def total(x: Value, axes: Ints, keep: bool) -> Value:
    return apply(bricks.Sum(axes, keep), x) if axes else x


@_reduction("ReduceMean")
def mean(x: Value, axes: Ints, keep: bool) -> Value:
    if axes and x.size and not is_float(x):
        return _integer_mean(x, axes, keep)
    return apply(bricks.Mean(axes, keep), x) if axes else x


def _integer_mean(x: Value, axes: Ints, keep: bool) -> Value:
    """Return the exact mean, cut towards zero. Each value is divided first, since their sum may overflow."""
    count = math.prod(x.shape[axis] for axis in axes)
    x = x if dtype_of(x) == np.uint64 else cast(x, np.dtype(np.int64))
    wholes, rests = (
        total(apply(brick, x, count), axes, keep) for brick in (bricks.FloorDivide(), bricks.Remainder())
    )
    floor = add(wholes, apply(bricks.FloorDivide(), rests, count))
    rounds_up = apply(bricks.LogicalAnd(), less(floor, 0), apply(bricks.Remainder(), rests, count))
    return where(rounds_up, add(floor, 1), floor)


@_reduction("ReduceMax")
def largest(x: Value, axes: Ints, keep: bool) -> Value:
    return _extreme(bricks.Max(axes, keep), x, axes, keep)


@_reduction("ReduceMin")
def smallest(x: Value, axes: Ints, keep: bool) -> Value:
    return _extreme(bricks.Min(axes, keep), x, axes, keep)


def _extreme(brick: bricks.Max | bricks.Min, x: Value, axes: Ints, keep: bool) -> Value:
    if x.size:
        return apply(brick, x) if axes else x
    of_nothing = type(brick)().reference(np.zeros(0, np.float32 if is_float(x) else dtype_of(x)))
    return full(_left(x, axes, keep), of_nothing, x)


@_reduction("ReduceProd")
def product(x: Value, axes: Ints, keep: bool) -> Value:
    shape = _left(x, axes, keep)
    if not x.size:
        return full(shape, 1, x)
    for axis in axes:
        x = sliced(apply(bricks.CumProd(axis), x), axis, slice(-1, None))
    return reshape(x, shape)


@_reduction("ReduceL1")
def l1(x: Value, axes: Ints, keep: bool) -> Value:
    return total(apply(bricks.Abs(), x), axes, keep)


@_reduction("ReduceSumSquare")
def sum_square(x: Value, axes: Ints, keep: bool) -> Value:
    return total(apply(bricks.Square(), x), axes, keep)


@_reduction("ReduceL2")
def l2(x: Value, axes: Ints, keep: bool) -> Value:
    return apply(bricks.Sqrt(), sum_square(_as_floats(x), axes, keep))


def _as_floats(x: Value) -> Value:
    """Sums and squares of integers may overflow where their root or their logarithm does not."""
    return x if is_float(x) else cast(x, np.dtype(np.float64))


@_reduction("ReduceLogSum")
def log_sum(x: Value, axes: Ints, keep: bool) -> Value:
    return apply(bricks.Log(), total(_as_floats(x), axes, keep))


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: Ints, keep: bool) -> Value:
    x = _as_floats(x)
    peak = largest(x, axes, True)
    peak = where(less(apply(bricks.Abs(), peak), math.inf), peak, 0.0)
    return reshape(
        add(log_sum(apply(bricks.Exp(), subtract(x, peak)), axes, True), peak), _left(x, axes, keep)
    )


def _search(name: str, brick: type[bricks.Argmax]) -> None:
    @operator(name)
    def search(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
        axis = axis_of(axis, x.ndim)
        found = apply(brick(axis, bool(keepdims)), _reversed(x, axis) if select_last_index else x)
        return subtract(known([x.shape[axis] - 1], (), np.int64), found) if select_last_index else found


_search("ArgMax", bricks.Argmax)
_search("ArgMin", bricks.Argmin)


def _reversed(x: Value, axis: int) -> Value:
    return sliced(x, axis, slice(None, None, -1))


def _running(name: str, brick: type[bricks.CumSum | bricks.CumProd]) -> None:
    @operator(name)
    def run_along(x: Value, axis: Known, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
        at = axis_of(one_int(axis), x.ndim)
        return typed_as(apply(brick(at, bool(exclusive), bool(reverse)), x), x)


_running("CumSum", bricks.CumSum)
_running("CumProd", bricks.CumProd)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """Each round adds the sums from twice as far back, so it takes a logarithmic number of them."""
    axis, reach = axis_of(axis, x.ndim), 1
    while reach < x.shape[axis]:
        earlier = padded(x, axis, reach, -reach, -math.inf)
        peak = apply(bricks.Maximum(), x, earlier)
        gap = subtract(apply(bricks.Minimum(), x, earlier), peak)
        x, reach = where(equal(gap, gap), add(peak, apply(bricks.Softplus(), gap)), peak), 2 * reach
    return x


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, tuple(range(2, x.ndim)), True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return largest(x, tuple(range(2, x.ndim)), True)
