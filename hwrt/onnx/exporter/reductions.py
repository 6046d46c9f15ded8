"""Sums and extremes along axes."""

import math
from typing import Any

import numpy as np

from hwrt import bricks
from hwrt.onnx.exporter.builder import INT64, Builder, OnnxValue
from hwrt.onnx.exporter.indexing import ordered
from hwrt.onnx.exporter.translations import Translation, arithmetic_for, translates

_LONGEST_CHAIN = 2048
"""The most floats that are added in one `ReduceSum`, which the bricks' tolerance allows for."""


@translates(bricks.Sum, bricks.Mean)
def _sum(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    axes, keepdims = t.brick.axes(x.ndim), bool(t.brick.keepdims)
    if t.dtype.kind != "f" and x.dtype.itemsize > 1:
        return _exact_sum(b, x.cast(INT64), axes).reshape(*t.dims)
    x, sizes = x.cast(t.dtype if t.dtype.kind == "f" else INT64), [x.dims[axis] for axis in axes]
    is_fixed = all(type(size) is int for size in sizes)
    if not x.is_float or (is_fixed and math.prod(sizes) <= _LONGEST_CHAIN):
        total = x.reduce("Sum", axes, keepdims)
    else:
        total = _sum_in_blocks(b, x, axes).reshape(*t.dims)
    if type(t.brick) is bricks.Sum or not axes:
        return total
    if is_fixed:  # `ReduceMean` of no values is undefined.
        return total / math.prod(sizes)
    return total / b.shape(sizes).reduce("Prod", [0], keepdims=False).cast(t.dtype)


def _sum_in_blocks(b: Builder, x: OnnxValue, axes: tuple[int, ...]) -> OnnxValue:
    """Sum one axis at a time, and a long one in blocks. A runtime may add all the terms in one chain."""
    dims = list(x.dims)
    for axis in reversed(axes):
        size = dims.pop(axis)
        if type(size) is not int or size > _LONGEST_CHAIN:
            # There are about as many blocks as each has terms, so a short axis gains little padding.
            length = b.shape([size])
            block = b.op("Sqrt", length.cast(np.float32)).cast(INT64) + 1
            count = (length + block - 1) / block
            padded = b.op("Pad", x, b.shape([0, count * block - length]), 0, b.shape([axis]))
            x = padded.reshape(*dims[:axis], count, block, *dims[axis:]).reduce("Sum", [axis + 1], False)
        x = x.reduce("Sum", [axis], keepdims=False)
    return x


def _exact_sum(b: Builder, x: OnnxValue, axes: tuple[int, ...]) -> OnnxValue:
    """Take the last of the running sums. ONNX Runtime's `ReduceSum` adds integers up as floats."""
    for axis in axes:
        padded = b.op("Pad", x, b.shape([1, 0]), 0, b.shape([axis]))
        x = b.op("CumSum", padded, axis).slice(axis, -1)
    return x


def extreme(b: Builder, x: OnnxValue, kind: str, axes: tuple[int, ...], keepdims: bool) -> OnnxValue:
    """Return the "Max" or the "Min" of floats. ONNX does not say what a NaN among them gives."""
    return b.where(b.op("IsNaN", x).any(axes, keepdims), math.nan, x.reduce(kind, axes, keepdims))


@translates(bricks.Max, bricks.Min)
def _extreme(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    options = type(t.brick).__name__, t.brick.axes(x.ndim), bool(t.brick.keepdims)
    if x.is_float:
        return extreme(b, x, *options)
    if arithmetic_for(x.dtype) == np.int32:
        return x.cast(np.int32).reduce(*options)
    for axis in options[1]:  # ONNX Runtime up to 1.30 reduces some large int64 values wrongly.
        x = b.op("GatherElements", x, b.op(f"Arg{options[0]}", ordered(b, x), axis=axis), axis=axis)
    return x.reshape(*t.dims)


@translates(bricks.Argmax, bricks.Argmin)
def _arg_extreme(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    x, axis = (x.reshape(-1), 0) if t.brick.axis is None else (x, int(t.brick.axis))
    kind = "ArgMax" if type(t.brick) is bricks.Argmax else "ArgMin"
    found = b.op(kind, x if x.is_float else ordered(b, x), axis=axis)
    if x.is_float:
        is_nan = b.op("IsNaN", x)
        found = b.where(is_nan.any([axis]), b.op("ArgMax", is_nan.cast(np.int32), axis=axis), found)
    return found.reshape(*t.dims)


@translates(bricks.CumSum)
def _running_sum(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    options: dict[str, Any] = {"exclusive": int(t.brick.exclusive), "reverse": int(t.brick.reverse)}
    return b.op("CumSum", x.cast(t.dtype if x.is_float else INT64), b.scalar(t.brick.axis), **options)
