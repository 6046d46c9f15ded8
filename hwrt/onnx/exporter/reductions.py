"""Sums and extremes along axes."""

import math
from typing import Any

import numpy as np

from hwrt import bricks
from hwrt.onnx.exporter.builder import INT64, Builder, OnnxValue
from hwrt.onnx.exporter.indexing import ordered
from hwrt.onnx.exporter.translations import Translation, translates


@translates(bricks.Sum, bricks.Mean)
def _sum(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    axes, keepdims = t.brick.axes(x.ndim), bool(t.brick.keepdims)
    if t.dtype.kind != "f" and x.dtype.itemsize > 1:
        return _exact_sum(b, x.cast(INT64), axes).reshape(*t.dims)
    total = x.cast(t.dtype if t.dtype.kind == "f" else INT64).reduce("Sum", axes, keepdims)
    if type(t.brick) is bricks.Sum or not axes:
        return total
    sizes = [x.dims[axis] for axis in axes]
    if all(type(size) is int for size in sizes):  # `ReduceMean` of no values is undefined.
        return total / math.prod(sizes)
    return total / b.shape(sizes).reduce("Prod", [0], keepdims=False).cast(t.dtype)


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
    found = ordered(b, x).reduce(*options)
    return b.op("BitwiseXor", found, -1 << 63) if x.dtype == np.uint64 else found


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
