"""Launches for the bricks that sum or search along axes, or over windows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hwrt import bricks
from hwrt.hardware import broadcast_strides
from hwrt_opencl.steps import LANES, Operand, Source, Step, groups_for, record, typed, walk

_NORMALIZATION, _WINDOWS = Source("normalization"), Source("windows")
_MANY_OUTPUTS = 4096
"""So many keep a device busy with one work-item each."""


def total(brick: bricks.Sum, x: Operand, out: Operand) -> Iterator[Step]:
    yield _reduce("sum", brick, x, out, not out.dtype.is_float, int(type(brick) is bricks.Mean))


def extreme(brick: bricks.Max | bricks.Min | bricks.Argmax, x: Operand, out: Operand) -> Iterator[Step]:
    wants_least, ends = isinstance(brick, bricks.Min | bricks.Argmin), (0, 1)
    if x.dtype.is_integer:
        held = np.iinfo(x.dtype.storage)
        ends = held.min, held.max
    far_end = ((-math.inf, math.inf) if x.dtype.is_float else ends)[wants_least]
    wants_index = isinstance(brick, bricks.Argmax)
    yield _reduce("extreme", brick, x, out, not x.dtype.is_float, int(wants_least), int(wants_index), far_end)


def _reduce(kernel: str, brick: Any, x: Operand, out: Operand, integers: bool, *rest: float) -> Step:
    reduced, steps = brick.axes(len(x.shape)), broadcast_strides(x.shape)
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    walks = (walk([x.shape[a] for a in axes], [steps[a] for a in axes]) for axes in (kept, reduced))
    is_shared = brick.reduction_length(x.spec) >= LANES and (
        out.size < _MANY_OUTPUTS or any(steps[axis] == 1 for axis in reduced)
    )
    lanes = LANES if is_shared else 1
    arguments = lanes, *walks, *typed(x), *typed(out), *rest
    return Step(Source.for_numbers("reductions", integers), kernel, groups_for(out.size * lanes), arguments)


def softmax(brick: bricks.Softmax, x: Operand, out: Operand) -> Iterator[Step]:
    length, *inner = x.shape[brick.axis :]
    arguments = length, math.prod(inner), int(type(brick) is bricks.LogSoftmax), x, out
    yield Step(_NORMALIZATION, "softmax", x.size // max(length, 1), arguments)


def normalize(brick: bricks.RmsNorm | bricks.LayerNorm, *operands: Operand) -> Iterator[Step]:
    x, *affine, out = operands
    length, centres = (
        brick.reduction_length(*(each.spec for each in (x, *affine))),
        type(brick) is bricks.LayerNorm,
    )
    weight, bias, *_ = *affine, None, None
    arguments = length, int(centres), float(brick.eps), x, *typed(weight), *typed(bias), out
    yield Step(_NORMALIZATION, "normalize_rows", x.size // max(length, 1), arguments)


def convolve(brick: bricks.Conv2d, x: Operand, weight: Operand, *rest: Operand) -> Iterator[Step]:
    *bias, out = rest
    outputs, channels, *_ = weight.shape
    slides = map(_slide, brick.slides(x.spec, weight.spec))
    arguments = (
        out.size,
        *slides,
        outputs,
        int(brick.groups),
        channels,
        x,
        weight,
        next(iter(bias), None),
        out,
    )
    yield Step(_WINDOWS, "convolve", groups_for(out.size), arguments)


def pool(brick: bricks.MaxPool2d | bricks.AvgPool2d, x: Operand, out: Operand) -> Iterator[Step]:
    is_max = isinstance(brick, bricks.MaxPool2d)
    counts_padding = isinstance(brick, bricks.AvgPool2d) and bool(brick.count_include_pad)
    arguments = out.size, *map(_slide, brick.slides(x.spec)), int(is_max), int(counts_padding), x, out
    yield Step(_WINDOWS, "pool", groups_for(out.size), arguments)


def _slide(axis: Any) -> bytes:
    return record(axis.length, axis.taps, axis.stride, axis.dilation, axis.before, axis.after, axis.windows)
