"""Bricks that read and write by index, and that sort."""

import math

import numpy as np

from hwrt import bricks
from hwrt.onnx.exporter.builder import INT64, Builder, OnnxValue, Rows
from hwrt.onnx.exporter.translations import Translation, arithmetic_for, translates, widened

_REDUCTIONS = {None: "none", "add": "add", "multiply": "mul", "max": "max", "min": "min"}


@translates(bricks.Embedding)
def _embedding(b: Builder, t: Translation, indices: OnnxValue, table: OnnxValue) -> OnnxValue:
    return table.take(b.indices(indices, table.dims[0]))


@translates(bricks.Take)
def _take(b: Builder, t: Translation, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    if (axis := t.brick.axis) is not None:
        return x.take(b.indices(indices, x.dims[axis], from_the_end=True), int(axis))
    flat = x.reshape(-1)
    size = b.length(flat) if any(type(dim) is Rows for dim in x.dims) else math.prod(x.dims)
    return flat.take(b.indices(indices, size, from_the_end=True))


@translates(bricks.TakeAlongAxis)
def _take_along_axis(b: Builder, t: Translation, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    axis = int(t.brick.axis)
    return b.op("GatherElements", x, b.indices(indices, x.dims[axis], from_the_end=True), axis=axis)


@translates(bricks.Scatter)
def _scatter(b: Builder, t: Translation, x: OnnxValue, indices: OnnxValue, updates: OnnxValue) -> OnnxValue:
    axis, dtype = int(t.brick.axis), arithmetic_for(t.dtype)
    if any(type(dim) is int and dim == 0 for dim in updates.dims):
        return x
    places = b.indices(indices, x.dims[axis], from_the_end=True).expand(*updates.dims)

    def scattered(x: OnnxValue, updates: OnnxValue, reduction: str) -> OnnxValue:
        return b.op("ScatterElements", x, places, updates, axis=axis, reduction=reduction)

    x, updates = x.cast(dtype), updates.cast(dtype)
    result = scattered(x, updates, _REDUCTIONS[t.brick.reduction])
    if not (x.is_float and t.brick.reduction in ("max", "min")):
        return result
    nans = scattered(b.op("IsNaN", x).cast(np.int32), b.op("IsNaN", updates).cast(np.int32), "max")
    return b.where(nans > 0, math.nan, result)


def top_k(b: Builder, x: OnnxValue, k: int, axis: int = -1, largest: bool = True) -> list[OnnxValue]:
    """Return the values and their indices. Of equal values the earlier comes first."""
    return b.ops("TopK", [x, b.shape([k])], [x.dtype, INT64], axis=axis, largest=int(largest))


@translates(bricks.TopK)
def _top_k(b: Builder, t: Translation, x: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
    keys = b.where(b.op("IsNaN", x), math.inf, x) if x.is_float else ordered(b, x)
    _, order = top_k(b, keys, t.brick.k, int(t.brick.axis), t.brick.largest)
    return b.op("GatherElements", x, order, axis=int(t.brick.axis)), order


def ordered(b: Builder, x: OnnxValue) -> OnnxValue:
    """Return signed integers that are in the same order as these integers."""
    return b.op("BitwiseXor", x.cast(INT64), -1 << 63) if x.dtype == np.uint64 else widened(x)
