"""Operators that read and write by index. All end in `Take`, which refuses an index that is out of range."""

import math
from typing import Literal

import numpy as np

from hwrt import Array
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import largest, product, smallest, total
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import (
    Indices,
    Ints,
    Known,
    Value,
    add,
    along,
    as_matrix,
    axis_of,
    broadcast_to,
    cast,
    concatenate,
    counting,
    equal,
    full,
    less,
    multiply,
    reserve,
    reshape,
    sliced,
    take,
    typed_as,
    where,
)

Reduction = Literal["none", "add", "mul", "max", "min"]


@operator("Gather")
def gather(x: Value, indices: Indices, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, np.ndarray) and indices.ndim == 0 and indices.dtype.kind == "i":
        index, size = indices.item(), x.shape[axis]
        require(-size <= index < size, f"index {index} is out of range for size {size}")
        return x[index, ...] if isinstance(x, np.ndarray) and axis == 0 else sliced(x, axis, index)
    return take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Indices, *, axis: int = 0) -> Value:
    return take(x, _elements(x.shape, indices, axis), None)


@operator("GatherND")
def gather_nd(x: Value, indices: Indices, *, batch_dims: int = 0) -> Value:
    rows, depth = _rows(x.shape, indices, batch_dims), batch_dims + indices.shape[-1]
    return take(reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), rows, 0)


@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Known, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    require(updates.shape == indices.shape, "it needs an update for each index")
    return _scatter(x, x.ndim, _elements(x.shape, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Known, updates: Value, *, reduction: Reduction = "none") -> Value:
    return _scatter(x, indices.shape[-1], _rows(x.shape, indices, 0), updates, reduction)


def _scatter(x: Value, depth: int, rows: Value, updates: Value, reduction: Reduction) -> Value:
    """Each row of the result is taken from `x` or from the updates, by a table that the host makes."""
    require(isinstance(rows, np.ndarray), "its indices are too large to be computed before the run")
    old = as_matrix(x, depth)
    own = counting(old.shape[0])
    both = concatenate([old, reshape(updates, (rows.size, old.shape[1]))], 0)
    if reduction == "none":
        own[np.ravel(rows)] = counting(rows.size) + len(own)
        return reshape(take(both, own, 0), x.shape)
    sources = arrivals(np.concatenate([own, np.ravel(rows)]), len(own))
    if reduction in ("max", "min"):
        sources = np.where(sources < 0, own, sources)
    else:
        both = concatenate([both, full((1, old.shape[1]), int(reduction == "mul"), x)], 0)
    reduce = {"add": total, "mul": product, "max": largest, "min": smallest}[reduction]
    return reshape(typed_as(reduce(take(both, sources, 0), (0,), False), x), x.shape)


def arrivals(targets: Array, count: int) -> Array:
    """Return, for each of `count` places, a column of its positions in `targets`, padded with -1."""
    reserve(count)
    order, sizes = np.argsort(targets, kind="stable"), np.bincount(targets, minlength=count)
    reserve((depth := int(sizes.max(initial=1))) * count)
    table = np.full((depth, count), -1)
    table[counting(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes), targets[order]] = order
    return table


def _offsets(shape: Ints, axis: int) -> Array:
    """Return where each entry of an axis starts in the flattened array.

    An index into this table is checked.
    """
    return counting(shape[axis]) * math.prod(shape[axis + 1 :])


def _elements(shape: Ints, indices: Value, axis: int) -> Value:
    axis = axis_of(axis, len(shape))
    require(indices.ndim == len(shape), "the indices must have as many axes as the data")
    flat = take(_offsets(shape, axis), indices, 0)
    for other, size in enumerate(indices.shape):
        require(
            other == axis or size <= shape[other], f"the indices are longer than the data on axis {other}"
        )
        if other != axis and size > 1:
            flat = add(flat, along(_offsets(shape, other)[:size], other, len(shape)))
    return flat


def _rows(shape: Ints, indices: Value, batch: int) -> Value:
    """Return the row of each tuple of indices, among the axes that the tuples and the batch span."""
    last = indices.ndim - 1
    require(0 <= batch <= last and indices.shape[:batch] == shape[:batch], "the batch axes differ")
    spanned = shape[: batch + indices.shape[-1]]
    require(len(spanned) == batch + indices.shape[-1], "the indices name more axes than the data has")
    starts = counting(math.prod(shape[:batch])) * math.prod(spanned[batch:])
    rows = reshape(starts, (*shape[:batch], *[1] * (last - batch)))
    for at in range(indices.shape[-1]):
        rows = add(rows, take(_offsets(spanned, batch + at), sliced(indices, last, at), 0))
    return broadcast_to(rows, indices.shape[:-1])


@operator("NonZero")
def non_zero(x: Known) -> Value:
    reserve(x.size * max(x.ndim, 1))
    return np.argwhere(x).T.astype(np.int64, copy=False)


@operator("OneHot")
def one_hot(indices: Value, depth: Known, values: Value, *, axis: int = -1) -> Value:
    axis, count = axis_of(axis, indices.ndim + 1), int(depth.item())
    indices = reshape(cast(indices, np.dtype(np.int64)), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    indices = add(indices, multiply(cast(less(indices, 0), np.dtype(np.int64)), count))
    is_hot = equal(indices, along(counting(count), axis, indices.ndim))
    return where(is_hot, sliced(values, 0, 1), sliced(values, 0, 0))
