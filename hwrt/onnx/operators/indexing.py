"""Operators that read and write by index. Their bricks refuse an index that is out of range."""

import math
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import (
    Indices,
    Ints,
    Known,
    Value,
    add,
    along,
    apply,
    as_matrix,
    axis_of,
    broadcast_to,
    cast,
    counting,
    divide,
    dtype_of,
    equal,
    full,
    ints,
    is_float,
    known,
    less,
    multiply,
    precision_of,
    reserve,
    reshape,
    resized,
    sliced,
    table,
    take,
    typed_as,
    where,
)

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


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
    return apply(bricks.TakeAlongAxis(axis_of(axis, x.ndim)), x, indices)


@operator("GatherND")
def gather_nd(x: Value, indices: Indices, *, batch_dims: int = 0) -> Value:
    rows, depth = _rows(x.shape, indices, batch_dims), batch_dims + indices.shape[-1]
    return take(reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), rows, 0)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Indices, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    require(updates.shape == indices.shape, "it needs an update for each index")
    return _scatter(x, indices, updates, axis_of(axis, x.ndim), reduction)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Indices, updates: Value, *, reduction: Reduction = "none") -> Value:
    rows, depth = _rows(x.shape, indices, 0), indices.shape[-1]
    require(updates.shape == (*rows.shape, *x.shape[depth:]), "it needs an update for each tuple of indices")
    old, new = as_matrix(x, depth), as_matrix(updates, rows.ndim)
    return reshape(_scatter(old, along(rows, 0, 2), new, 0, reduction), x.shape)


def _scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: Reduction) -> Value:
    if reduction == "mean":
        return _scatter_mean(x, indices, updates, axis)
    combine = None if reduction == "none" else "multiply" if reduction == "mul" else reduction
    return apply(bricks.Scatter(axis, combine), x, indices, updates)


def _scatter_mean(x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Each value is divided before the sum, which could overflow. An integer's mean is rounded down."""

    def total(first: Value, added: Value) -> Value:
        return apply(bricks.Scatter(axis, "add"), first, indices, added)

    wide = precision_of(x) if is_float(x) else np.dtype(np.uint64 if dtype_of(x) == np.uint64 else np.int64)
    counts = total(*(broadcast_to(np.ones((), wide), each.shape) for each in (x, updates)))
    shared = apply(bricks.TakeAlongAxis(axis), counts, broadcast_to(indices, updates.shape))
    if is_float(x):
        return total(divide(x, counts), divide(updates, shared))
    wholes, rests = (
        total(apply(brick, cast(x, wide), counts), apply(brick, cast(updates, wide), shared))
        for brick in (bricks.FloorDivide(), bricks.Remainder())
    )
    return typed_as(add(wholes, apply(bricks.FloorDivide(), rests, counts)), x)


@operator("TensorScatter")
def tensor_scatter(
    past: Value,
    update: Value,
    write_indices: Indices | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = axis_of(axis, past.ndim)
    require(axis > 0, "the sequence cannot be the batch's axis")
    capacity = past.shape[axis]
    require(
        update.ndim == past.ndim
        and resized(update.shape, axis, capacity) == past.shape
        and update.shape[axis] <= capacity,
        "the update must have the shape of the cache, with no more entries than it",
    )
    places = reshape(counting(update.shape[axis]), resized((1,) * past.ndim, axis, update.shape[axis]))
    if write_indices is not None and update.size:
        require(write_indices.shape == past.shape[:1], "it needs a write index for each sequence")
        starts, size = (
            along(cast(write_indices, np.dtype(np.int64)), 0, past.ndim),
            known([capacity], (), np.int64),
        )
        if mode == "circular":
            places = apply(bricks.Remainder(), add(apply(bricks.Remainder(), starts, size), places), size)
        else:
            places = add(_not_counting_back(starts, capacity), places)
    return apply(bricks.Scatter(axis), past, places, update)


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Indices,
    output_shape: Known | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    rank = x.ndim - 2
    pads, strides = pads or (0,) * (2 * rank), strides or (1,) * rank
    require(len(kernel_shape) == len(strides) == rank and len(pads) == 2 * rank, "the window's rank differs")
    require(indices.shape == x.shape, "it needs an index for each value")
    axes = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    sizes = ((size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes)
    shape = (*x.shape[:2], *sizes) if output_shape is None else ints(output_shape)
    require(len(shape) == x.ndim and all(size >= 0 for size in shape), f"it cannot give the shape {shape}")
    size = math.prod(shape)
    places = _not_counting_back(reshape(cast(indices, np.dtype(np.int64)), (x.size,)), size)
    return reshape(apply(bricks.Scatter(), full((size,), 0, x), places, reshape(x, (x.size,))), shape)


def _not_counting_back(indices: Value, size: int) -> Value:
    """Return the indices, with each negative one moved so far that a brick refuses it too."""
    return where(
        less(indices, 0), apply(bricks.Minimum(), indices, known([-1 - 2 * size], (), np.int64)), indices
    )


def _multiples(count: int, step: int) -> Value:
    if not step:
        return broadcast_to(np.zeros((), np.int64), (count,))
    return table(np.arange, (count,), np.int64, 0, count * step, step)


def _rows(shape: Ints, indices: Value, batch: int) -> Value:
    """Return the row of each tuple of indices, among the axes that the tuples and the batch span."""
    last = indices.ndim - 1
    require(0 <= batch <= last and indices.shape[:batch] == shape[:batch], "the batch axes differ")
    spanned = shape[: batch + indices.shape[-1]]
    require(len(spanned) == batch + indices.shape[-1], "the indices name more axes than the data has")
    if batch == 0 and len(spanned) == 1:  # The brick that gets these checks them.
        return reshape(indices, indices.shape[:-1])
    count = math.prod(shape[:batch])
    starts = _multiples(count, math.prod(spanned[batch:]))
    rows = reshape(starts, (*shape[:batch], *[1] * (last - batch)))
    for at in range(batch, len(spanned)):  # `Take` checks each index against its own axis.
        offsets = _multiples(spanned[at], math.prod(spanned[at + 1 :]))
        rows = add(rows, take(offsets, sliced(indices, last, at - batch), 0))
    return broadcast_to(rows, indices.shape[:-1])


@operator("NonZero")
def non_zero(x: Known) -> Value:
    reserve(x.size * max(x.ndim, 1))
    return np.argwhere(x).T.astype(np.int64, copy=False)


@operator("OneHot")
def one_hot(indices: Value, depth: Known, values: Value, *, axis: int = -1) -> Value:
    axis, count = axis_of(axis, indices.ndim + 1), depth.item()
    require(count >= 0, f"the depth cannot be {count}")
    count = count if isinstance(count, int) else int(count)
    indices = reshape(cast(indices, np.dtype(np.int64)), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    indices = add(indices, multiply(cast(less(indices, 0), np.dtype(np.int64)), count))
    is_hot = equal(indices, along(counting(count), axis, indices.ndim))
    return where(is_hot, sliced(values, 0, 1), sliced(values, 0, 0))
