"""Operators whose result has a size that depends on values. The host computes them."""

import math

import numpy as np

from hwrt import Array
from hwrt.bricks import require
from hwrt.onnx.limits import MAX_UNIQUE_VALUES
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Known, Value, axis_of, is_float, reserve, reshape, take


@operator("NonZero", on_host=1 << 15)
def non_zero(x: Known) -> Value:
    x = np.asarray(x)
    reserve(int(np.count_nonzero(x)) * max(x.ndim, 1))
    return np.array(np.nonzero(x), np.int64) if x.ndim else np.zeros((0, int(bool(x))), np.int64)


@operator("Compress", on_host=1 << 15)
def compress(x: Value, condition: Known, *, axis: int | None = None) -> Value:
    """A condition that is shorter or longer than the axis counts as far as both go."""
    require(condition.ndim == 1, "its condition must be a vector")
    x, axis = (reshape(x, (x.size,)), 0) if axis is None else (x, axis_of(axis, x.ndim))
    kept = np.asarray(condition)[: x.shape[axis]]
    reserve(int(np.count_nonzero(kept)))
    return (
        x.take(np.flatnonzero(kept), axis)
        if isinstance(x, np.ndarray)
        else take(x, np.flatnonzero(kept), axis)
    )


@operator("Unique", outputs=4, on_host=1 << 12)
def unique(x: Known, *, axis: int | None = None, sorted: Flag = 1) -> tuple[Value, ...]:
    """Return the distinct entries, where each is first, which one each entry is, and their counts."""
    require(x.size <= MAX_UNIQUE_VALUES, f"it sorts at most {MAX_UNIQUE_VALUES:,} values")
    x, axis = (np.asarray(x).reshape(-1), 0) if axis is None else (np.asarray(x), axis_of(axis, x.ndim))
    reserve(4 * x.shape[axis])
    rows = np.moveaxis(x, axis, 0).reshape(x.shape[axis], math.prod(x.shape[:axis] + x.shape[axis + 1 :]))
    _, first, inverse, counts = np.unique(_sort_keys(rows), True, True, True)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(each.astype(np.int64, copy=False) for each in (first, inverse, counts))


def _sort_keys(rows: Array) -> Array:
    """Return one value for each row, in the rows' order. That of a longer row is a string of bytes."""
    rows = rows.astype(np.float32) if is_float(rows) and rows.itemsize < 4 else rows
    if rows.shape[1] < 2:
        return rows[:, 0] if rows.shape[1] else np.zeros(len(rows), np.int8)
    ranks = np.unique(rows.reshape(-1), return_inverse=True)[1].astype(">u4")
    return ranks.view(f"V{4 * rows.shape[1]}")
