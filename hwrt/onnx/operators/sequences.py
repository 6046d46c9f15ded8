"""Lists of arrays. They exist while a model is traced, and on the host between its parts."""

import math

import numpy as np

from hwrt.bricks import require
from hwrt.onnx.limits import MAX_SEQUENCE_LENGTH, MAX_VALUE_BYTES
from hwrt.onnx.operators.layout import concat, pieces, unsqueeze
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import SMALL, Known, Like, Value, axis_of, ints, reserve, sliced


def _items(sequence: list[Value]) -> list[Value]:
    require(isinstance(sequence, list), "it takes a sequence")
    reserve(len(sequence))
    return sequence


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct")
def construct(first: Value, *others: Value) -> list[Value]:
    require(not any(isinstance(x, list) for x in (first, *others)), "a sequence holds only tensors")
    return [first, *others]


@operator("SequenceInsert", on_host=math.inf)
def insert(sequence: list[Value], x: Value, position: Known | None = None) -> list[Value]:
    count = len(_items(sequence))
    [at] = (count,) if position is None else ints(position)
    require(-count <= at <= count, f"position {at} is out of range for {count} tensors")
    require(count < MAX_SEQUENCE_LENGTH, f"a sequence holds at most {MAX_SEQUENCE_LENGTH:,} tensors")
    longer = sequence.copy()
    longer.insert(at, *construct(x))
    return longer


@operator("SequenceErase", on_host=math.inf)
def erase(sequence: list[Value], position: Known | None = None) -> list[Value]:
    count, [at] = len(_items(sequence)), (-1,) if position is None else ints(position)
    require(-count <= at < count, f"position {at} is out of range for {count} tensors")
    shorter = sequence.copy()
    del shorter[at]
    return shorter


@operator("SequenceAt", on_host=math.inf)
def item(sequence: list[Value], position: Known) -> Value:
    count, [at] = len(_items(sequence)), ints(position)
    require(-count <= at < count, f"position {at} is out of range for {count} tensors")
    return sequence[at]


@operator("SequenceLength")
def length(sequence: Like) -> Value:
    return np.array(len(_items(sequence)), np.int64)


@operator("SplitToSequence", on_host=512)
def split_to_sequence(
    x: Value, split: Known | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> list[Value]:
    axis = axis_of(axis, x.ndim)
    if split is not None and split.ndim:
        return list(pieces(x, axis, ints(split, MAX_SEQUENCE_LENGTH)))
    [size] = (1,) if split is None else ints(split)
    require(size > 0, "the parts must have a size")
    starts = range(0, x.shape[axis], size)
    require(len(starts) <= MAX_SEQUENCE_LENGTH, f"a sequence holds at most {MAX_SEQUENCE_LENGTH:,} tensors")
    parts = (at if split is None and not keepdims else slice(at, at + size) for at in starts)
    if isinstance(x, np.ndarray) and len(starts) > SMALL:
        return [x[(*[slice(None)] * axis, part, ...)] for part in parts]
    return [sliced(x, axis, part) for part in parts]


@operator("ConcatFromSequence", on_host=1 << 16)
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: Flag = 0) -> Value:
    arrays = [x for x in _items(sequence) if isinstance(x, np.ndarray)]
    if (
        len(arrays) == len(sequence) > SMALL
    ):  # A loop has collected them, and each count would be a new brick.
        require(
            sum(x.nbytes for x in arrays) <= MAX_VALUE_BYTES,
            f"it passes the limit of {MAX_VALUE_BYTES:,} bytes",
        )
        return (np.stack if new_axis else np.concatenate)(arrays, axis)
    require(sequence, "the sequence is empty")
    return concat(*(unsqueeze(x, np.array(axis)) if new_axis else x for x in sequence), axis=axis)
