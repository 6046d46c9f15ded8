"""Operators that make constants, read shapes, and move values."""

import itertools
import math
from typing import Literal

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.limits import MAX_NODES
from hwrt.onnx.operators.registry import Flag, Type, operator
from hwrt.onnx.values import (
    Ints,
    Known,
    Like,
    Value,
    along,
    apply,
    as_matrix,
    axes_of,
    axis_of,
    broadcast_to,
    cast,
    concatenate,
    counting,
    dtype_of,
    equal,
    ints,
    is_float,
    is_whole,
    known,
    padded,
    reshape,
    resized,
    sliced,
    subtract,
    table,
    take,
    transpose,
    where,
)


@operator("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
) -> Value:
    for array in (value, sparse_value):
        if array is not None:
            return array
    for given, dtype in ((value_int, "i8"), (value_ints, "i8"), (value_float, "f4"), (value_floats, "f4")):
        if given is not None:
            return np.array(given, dtype)
    raise ValueError("it has no value")


@operator("ConstantOfShape")
def constant_of_shape(shape: Known, *, value: Array | None = None) -> Value:
    return broadcast_to(np.zeros((), np.float32) if value is None else value.reshape(()), ints(shape))


@operator("Range")
def arange(start: Known, limit: Known, delta: Known, *, stash_type: Literal[1] = 1) -> Value:
    first, last, step = (each.item() for each in (start, limit, delta))
    require(step, "its step is zero")
    if is_float(start) and not all(type(x) is bricks.Size or x.is_integer() for x in (first, last, step)):
        count = bricks.size_from_sizes(_steps_between, first, last, step)
    else:
        first, last, step = (x if type(x) is bricks.Size else int(x) for x in (first, last, step))
        count = max(-((first - last) // step), 0)
        is_exact = all(type(x) is bricks.Size or abs(x) < 1 << 50 for x in (first, last, step))
        if is_exact and not is_float(start):  # NumPy counts the steps in floats. An export makes it a Range.
            return table(np.arange, (count,), start.dtype, first, first + count * step, step)
    return table(_progression, (max(count, 0),), start.dtype, first, step, max(count, 0))


def _steps_between(first: float, last: float, step: float) -> int:
    return math.ceil((last - first) / step)


def _progression(first: float, step: float, count: int) -> Array:
    return np.arange(count) * step + first


@operator("EyeLike")
def eye_like(x: Like, *, dtype: Type | None = None, k: int = 0) -> Value:
    require(x.ndim == 2, "it takes a matrix")
    return cast(equal(diagonals(*x.shape), k), dtype_of(x) if dtype is None else dtype)


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: Flag = 1) -> Value:
    beside = bricks.GreaterEqual() if upper else bricks.LessEqual()
    return where(apply(beside, diagonals(*x.shape[-2:]), 0 if k is None else reshape(k, ())), x, 0)


def diagonals(rows: int, columns: int) -> Value:
    """Return how far right of the main diagonal each entry of a matrix is."""
    return subtract(counting(columns), along(counting(rows), 0, 2))


@operator("Shape")
def shape_of(x: Like, *, start: int = 0, end: int | None = None) -> Value:
    return known(sizes := x.shape[start:end], (len(sizes),), np.int64)


@operator("Size")
def size_of(x: Like) -> Value:
    return known([x.size], (), np.int64)


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Reshape")
def reshape_to(x: Value, shape: Known, *, allowzero: Flag = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))]
    require(all(size >= -1 for size in sizes), "a size is negative")
    unknown = [axis for axis, size in enumerate(sizes) if size < 0]
    if len(unknown) == 1 and (rest := -math.prod(sizes)) and x.size % rest == 0:
        sizes[unknown[0]] = x.size // rest
    elif len(unknown) == 1 and not (rest or x.size):  # As in ONNX Runtime, the empty axes are left out.
        held, asked = (math.prod(size or 1 for size in each) for each in (x.shape, sizes))
        sizes[unknown[0]] = held // -asked
    return reshape(x, sizes)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return as_matrix(x, axis if axis == x.ndim else axis_of(axis, x.ndim))


@operator("Squeeze")
def squeeze(x: Value, axes: Known | None = None) -> Value:
    gone = () if axes is None else axes_of(ints(axes), x.ndim)
    gone = gone or tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    require(all(x.shape[axis] == 1 for axis in gone), "it drops only axes of size 1")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Known) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(ints(axes), x.ndim + axes.size)):
        shape.insert(axis, 1)
    return reshape(x, shape)


@operator("Transpose")
def permute(x: Value, *, perm: Ints | None = None) -> Value:
    return transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: Known) -> Value:
    return broadcast_to(x, bricks.broadcast_shapes(x.shape, ints(shape)))


@operator("Tile")
def tile(x: Value, repeats: Known) -> Value:
    require(repeats.size == x.ndim, "it needs a count for each axis")
    for axis, count in enumerate(ints(repeats)):
        if count != 1:
            outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
            copies = broadcast_to(reshape(x, (outer, 1, inner)), (outer, count, inner))
            x = reshape(copies, resized(x.shape, axis, count * x.shape[axis]))
    return x


@operator("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    if all(isinstance(x, np.ndarray) and x.ndim == 1 and x.size <= 8 for x in (first, *others)):  # a shape
        return np.concatenate([first, *others], axis)
    return concatenate([first, *others], axis_of(axis, first.ndim))


@operator("Split", outputs=None)
def split_into(
    x: Value, split: Known | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    if split is not None:
        return pieces(x, axis, ints(split, MAX_NODES))
    length = x.shape[axis_of(axis, x.ndim)]
    require(
        num_outputs == outputs or (num_outputs is None and length % outputs == 0), "the parts are unequal"
    )
    size = -(-length // outputs)
    return pieces(x, axis, [max(0, min(size, length - at * size)) for at in range(outputs)])


def pieces(x: Value, axis: int, sizes: Ints | list[int]) -> tuple[Value, ...]:
    axis = axis_of(axis, x.ndim)
    require(sum(sizes) == x.shape[axis] and all(n >= 0 for n in sizes), "the parts do not add up to the axis")
    edges = itertools.accumulate(sizes, initial=0)
    return tuple(sliced(x, axis, slice(start, end)) for start, end in itertools.pairwise(edges))


@operator("Slice")
def slice_of(
    x: Value, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> Value:
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        axes_of(range(starts.size) if axes is None else ints(axes), x.ndim),
        ints(starts),
        ints(ends),
        (1,) * starts.size if steps is None else ints(steps),
        strict=True,
    ):
        key[axis] = _clamped(start, end, step, x.shape[axis])
    return x if all(map(is_whole, key, x.shape)) else apply(bricks.Slice(tuple(key)), x)


def _clamped(start: int, end: int, step: int, size: int) -> slice:
    """Unlike Python, ONNX brings a start before the first entry up to it, whichever way the steps go."""
    require(step, "a step is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first = min(max(start + size, 0) if start < 0 else start, high)
    last = max(end + size, low) if end < 0 else min(end, high)
    if (last - first) * step <= 0:
        return slice(0, 0, 1)
    if abs(step) > 1 and abs(step) >= abs(last - first):
        return slice(first, first + 1, 1)
    return slice(None) if is_whole(part := slice(first, None if last < 0 else last, step), size) else part


@operator("Pad")
def pad(
    x: Value,
    pads: Known,
    fill: Value | None = None,
    axes: Known | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    amounts, chosen = ints(pads), range(x.ndim) if axes is None else axes_of(ints(axes), x.ndim)
    require(len(amounts) == 2 * len(chosen), "it needs two pads for each axis")
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if mode == "constant":
            x = padded(x, axis, before, after, 0 if fill is None or not fill.size else reshape(fill, ()))
            continue
        x = padded(x, axis, min(before, 0), min(after, 0))
        if before > 0 or after > 0:
            require(x.shape[axis], f"an empty axis cannot be padded in the mode {mode}")
            sizes = x.shape[axis], max(before, 0), max(after, 0)
            x = take(x, table(_padded_indices, (sum(sizes),), np.int64, *sizes, mode), axis)
    return x


def _padded_indices(size: int, before: int, after: int, mode: Literal["reflect", "edge", "wrap"]) -> Array:
    return np.pad(np.arange(size), (before, after), mode)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, depth, height, width = x.shape
    block, channels = (blocksize, blocksize), depth // blocksize**2
    if mode == "DCR":
        x = transpose(reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = transpose(reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    x = transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(x, (batch, channels * blocksize**2, height, width))
