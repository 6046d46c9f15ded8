"""Convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hwrt import bricks
from hwrt.hardware import Slide
from hwrt.onnx.exporter.builder import Builder, OnnxValue
from hwrt.onnx.exporter.translations import Translation, translates


def window_attributes(slides: Sequence[Slide]) -> dict[str, Any]:
    return {
        "kernel_shape": [int(each.taps) for each in slides],
        "strides": [int(each.stride) for each in slides],
        "dilations": [int(each.dilation) for each in slides],
        "pads": [int(each.before) for each in slides] + [int(each.after) for each in slides],
    }


def _batched(x: OnnxValue, ndim: int, apply: Callable[[OnnxValue], OnnxValue]) -> OnnxValue:
    return apply(x) if x.ndim == ndim else apply(x.unsqueeze(0)).squeeze(0)


@translates(bricks.Conv1d, bricks.Conv2d)
def _convolution(b: Builder, t: Translation, x: OnnxValue, weight: OnnxValue, *bias: OnnxValue) -> OnnxValue:
    slides = t.brick.slides(*t.specs[:2])
    if type(t.brick) is bricks.Conv1d:
        slides, weight = slides[1:], weight.reshape(*weight.dims[:2], weight.dims[-1])
    if weight.dims[1] == 0:
        return sum((each.unsqueeze(*range(1, 1 + len(slides))) for each in bias), b.full(t.dims, 0, t.dtype))
    attributes: dict[str, Any] = window_attributes(slides) | {"group": int(t.brick.groups)}
    return _batched(x, 2 + len(slides), lambda x: b.op("Conv", x, weight, *bias, **attributes))


def _pooled(b: Builder, kind: str, x: OnnxValue, slides: Sequence[Slide], fill: float) -> OnnxValue:
    """Pool with explicit padding, which has room for the windows that `ceil_mode` adds."""
    reaches = [(each.windows - 1) * each.stride + each.dilation * (each.taps - 1) + 1 for each in slides]
    after = [reach - each.before - each.length for each, reach in zip(slides, reaches, strict=True)]
    pads = b.shape([0, 0, *(each.before for each in slides), 0, 0, *after])
    attributes = window_attributes([each._replace(before=0, after=0) for each in slides])
    return b.op(kind, b.op("Pad", x, pads, fill), **attributes)


def _is_plain(slides: Sequence[Slide]) -> bool:
    """Whether each window has a pixel. Runtimes agree on such pooling if it does not round up."""
    return all(
        each.before < each.taps and (each.dilation == 1 or not each.before) and not each.ceil_mode
        for each in slides
    )


@translates(bricks.MaxPool2d)
def _max_pool(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    slides = t.brick.slides(t.specs[0])

    def largest(x: OnnxValue) -> OnnxValue:
        if _is_plain(slides):
            return b.op("MaxPool", x, **window_attributes(slides))
        return _pooled(b, "MaxPool", x, slides, -math.inf)

    def with_nan_and_infinity(x: OnnxValue) -> OnnxValue:
        ranks = b.where(b.op("IsNaN", x), 2, (x > -math.inf).cast(x.dtype))
        rank = _pooled(b, "MaxPool", ranks, slides, 0)
        return b.where(rank > 1, math.nan, b.where(rank > 0, largest(x), -math.inf))

    def pooled(x: OnnxValue) -> OnnxValue:
        if not _is_plain(slides):
            return with_nan_and_infinity(x)
        usual = largest(x)
        return b.branch(is_finite(b, x), lambda: usual, lambda: with_nan_and_infinity(x))

    return _batched(x, 4, pooled)


def is_finite(b: Builder, x: OnnxValue) -> OnnxValue:
    """Return whether the sum of all values is finite, which is a quick test that each of them is."""
    return b.op("Abs", b.op("ReduceSum", x, keepdims=0)) < math.inf


@translates(bricks.AvgPool2d)
def _average_pool(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    slides, counts_padding = t.brick.slides(t.specs[0]), bool(t.brick.count_include_pad)

    def pooled(x: OnnxValue) -> OnnxValue:
        if _is_plain(slides):
            return b.op("AveragePool", x, count_include_pad=int(counts_padding), **window_attributes(slides))
        counted = [
            each._replace(length=each.before + each.length + each.after, before=0, after=0)
            if counts_padding
            else each
            for each in slides
        ]
        ones = b.full([1, 1, *(each.length for each in counted)], 1, x.dtype)
        shares = _pooled(b, "AveragePool", ones, counted, 0)
        for axis, each in enumerate(slides, 2):
            shares = shares.slice(axis, 0, each.windows)
        return _pooled(b, "AveragePool", x, slides, 0) / shares

    return _batched(x, 4, pooled)


@translates(bricks.RoiAlign)
def _roi_align(b: Builder, t: Translation, x: OnnxValue, boxes: OnnxValue, images: OnnxValue) -> OnnxValue:
    brick = t.brick
    is_sound = ~(b.op("IsNaN", boxes) | b.op("IsInf", boxes)).any([1])
    pooled = b.op(
        "RoiAlign",
        *(x, b.where(is_sound, boxes, 0), b.indices(images, x.dims[0])),
        coordinate_transformation_mode="half_pixel" if brick.aligned else "output_half_pixel",
        mode="max" if brick.mode == "max" else "avg",
        output_height=brick.output_size[0],
        output_width=brick.output_size[1],
        sampling_ratio=brick.sampling_ratio,
        spatial_scale=float(np.float32(brick.spatial_scale)),
    )
    return b.where(is_sound.unsqueeze(2, 3), pooled, 0)
