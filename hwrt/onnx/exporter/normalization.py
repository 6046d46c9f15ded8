"""Softmax and the norms."""

from hwrt import bricks
from hwrt.onnx.exporter.builder import Builder, OnnxValue
from hwrt.onnx.exporter.translations import Translation, translates


@translates(bricks.Softmax, bricks.LogSoftmax)
def _softmax(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return b.op(type(t.brick).__name__, x.cast(t.dtype), axis=int(t.brick.axis))


@translates(bricks.RmsNorm)
def _rms_norm(b: Builder, t: Translation, x: OnnxValue, weight: OnnxValue) -> OnnxValue:
    return x / b.op("Sqrt", b.op("Pow", x, 2).reduce("Mean", [-1]) + float(t.brick.eps)) * weight


@translates(bricks.LayerNorm)
def _layer_norm(b: Builder, t: Translation, x: OnnxValue, *affine: OnnxValue) -> OnnxValue:
    axes = len(t.brick.row_shape(*t.specs))
    affine = affine or (b.full(x.dims[-axes:], 1, x.dtype),)
    return b.op("LayerNormalization", x, *affine, axis=-axes, epsilon=float(t.brick.eps))
