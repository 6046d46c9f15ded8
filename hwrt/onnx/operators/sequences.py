"""Lists of arrays, which exist only while a model is traced."""

import numpy as np

from hwrt.bricks import require
from hwrt.onnx.limits import MAX_NODES
from hwrt.onnx.operators.layout import concat, pieces, unsqueeze
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Known, Like, Value, axis_of, ints, reserve, sliced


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


@operator("SequenceInsert")
def insert(sequence: list[Value], x: Value, position: Known | None = None) -> list[Value]:
    count = len(_items(sequence))
    [at] = (count,) if position is None else ints(position)
    require(-count <= at <= count, f"position {at} is out of range for {count} tensors")
    return [*sequence[:at], *construct(x), *sequence[at:]]


@operator("SequenceAt")
def item(sequence: list[Value], position: Known) -> Value:
    count, [at] = len(_items(sequence)), ints(position)
    require(-count <= at < count, f"position {at} is out of range for {count} tensors")
    return sequence[at]


@operator("SequenceLength")
def length(sequence: Like) -> Value:
    return np.array(len(_items(sequence)), np.int64)


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, split: Known | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> list[Value]:
    axis = axis_of(axis, x.ndim)
    if split is not None and split.ndim:
        return list(pieces(x, axis, ints(split, MAX_NODES)))
    [size] = (1,) if split is None else ints(split)
    require(size > 0, "the parts must have a size")
    starts = range(0, x.shape[axis], size)
    return [sliced(x, axis, at if split is None and not keepdims else slice(at, at + size)) for at in starts]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: Flag = 0) -> Value:
    return concat(*(unsqueeze(x, np.array(axis)) if new_axis else x for x in _items(sequence)), axis=axis)
