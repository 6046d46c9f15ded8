"""Bricks that only move values."""

from typing import Any

from hwrt import bricks
from hwrt.onnx.exporter.builder import END, Builder, Dim, OnnxValue
from hwrt.onnx.exporter.translations import Translation, translates


@translates(bricks.Reshape)
def _reshape(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return x.reshape(*t.dims)


@translates(bricks.BroadcastTo)
def _broadcast(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return x.expand(*t.dims)


@translates(bricks.Transpose)
def _transpose(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    axes = range(x.ndim)[::-1] if t.brick.axes is None else t.brick.axes
    return x.transpose(*(axis % x.ndim for axis in axes))


@translates(bricks.Concatenate)
def _concatenate(b: Builder, t: Translation, *parts: OnnxValue) -> OnnxValue:
    return b.concat(int(t.brick.axis), *(x.cast(t.dtype) for x in parts))


@translates(bricks.Slice)
def _slice(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    key = list(t.brick.key)
    gap = next((at for at, part in enumerate(key) if part is ...), len(key))
    key[gap : gap + 1] = [slice(None)] * (x.ndim - sum(part is not None and part is not ... for part in key))
    by_axis = list(enumerate(part for part in key if part is not None))
    cuts = [(axis, part) for axis, part in by_axis if _cuts(part)]
    if bounds := [(*_bounds(b, part, x.dims[axis]), axis, _held(part.step, 1)) for axis, part in cuts]:
        x = b.op("Slice", x, *map(b.shape, zip(*bounds, strict=True)))
    for axis, part in reversed(by_axis):
        x = x if isinstance(part, slice) else x.take(part, axis)
    kept = [part for part in key if part is None or isinstance(part, slice)]
    return x.unsqueeze(*(axis for axis, part in enumerate(kept) if part is None))


def _cuts(part: Any) -> bool:
    return isinstance(part, slice) and any(each is not None for each in (part.start, part.stop, part.step))


def _bounds(b: Builder, part: slice, size: Dim) -> tuple[Dim, Dim]:
    if part.step is None or part.step > 0:
        return _held(part.start, 0), _held(part.stop, END)
    start, stop = _held(part.start, -1), _held(part.stop, -END)
    if type(size) is int and type(start) is int:
        return start, stop
    # Going backwards from before the first item gives nothing in Python, but that item in ONNX.
    return start, b.where(b.shape([start]) + b.shape([size]) < 0, 0, b.shape([stop]))


def _held(index: Any, default: int) -> Any:
    return default if index is None else max(-END, min(index, END)) if type(index) is int else index
