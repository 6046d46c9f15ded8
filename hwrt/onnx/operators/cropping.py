"""Operators that cut out or turn round a part of an array."""

import numpy as np

from hwrt.bricks import require
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Indices,
    Ints,
    Known,
    Value,
    add,
    along,
    axes_of,
    cast,
    counting,
    ints,
    less,
    multiply,
    padded,
    reshape,
    subtract,
    take,
    where,
)


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Known, *, axes: Ints = ()) -> Value:
    """Of an odd difference, the end gets the larger part."""
    chosen, sizes = axes_of(axes or range(x.ndim), x.ndim), ints(shape)
    require(len(sizes) == len(chosen), "it needs a size for each axis")
    for axis, size in zip(chosen, sizes, strict=True):
        extra = size - x.shape[axis]
        before = extra // 2 if extra >= 0 else -(-extra // 2)
        x = padded(x, axis, before, extra - before)
    return x


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Indices, *, batch_axis: Flag = 1, time_axis: Flag = 0) -> Value:
    require(x.ndim > 1 and batch_axis != time_axis, "it needs one axis for the batch and one for time")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    require(lengths.shape == (batch,), "it needs a length for each of the batch")
    lengths = cast(lengths, np.dtype(np.int64))
    # Taking each length from the possible ones makes the device refuse any other.
    lengths = take(counting(steps + 1), where(less(lengths, 0), subtract(lengths, steps + 1), lengths), 0)
    lengths, times = along(lengths, batch_axis, 2), along(counting(steps), time_axis, 2)
    times = where(less(times, lengths), subtract(subtract(lengths, 1), times), times)
    members = along(counting(batch), batch_axis, 2)
    outer, inner = (times, members) if batch_axis else (members, times)
    return take(reshape(x, (batch * steps, *x.shape[2:])), add(multiply(outer, x.shape[1]), inner), 0)
