"""Bricks on integers with scales and zero points, which stay in the model as they are."""

from dataclasses import replace
from typing import Any

import numpy as np

from hwrt import DType, bricks
from hwrt.graph import Node, Value
from hwrt.onnx.exporter.builder import Builder, Inexpressible, OnnxValue
from hwrt.onnx.exporter.translations import Translation, translate, translates
from hwrt.onnx.exporter.windows import window_attributes


@translates(bricks.QuantizeLinear, bricks.DequantizeLinear)
def _affine(b: Builder, t: Translation, x: OnnxValue, scale: OnnxValue, zero: OnnxValue) -> OnnxValue:
    brick, attributes = t.brick, {}
    if zero.dtype == np.int32:
        raise Inexpressible("ONNX's quantised integers of 32 bits have no zero point")
    if t.specs[1].size == 1:
        scale, zero = scale.reshape(), zero.reshape()
    else:
        attributes = {"axis": int(brick.axis) % x.ndim, "block_size": int(brick.block or 0)}
    result = b.op(type(brick).__name__, x, scale, zero, dtype=t.dtype, **attributes)
    return b.op("Clip", result, *brick.limits) if getattr(brick, "limits", None) else result


def _unsigned(b: Builder, x: OnnxValue) -> OnnxValue:
    """Shift int8 up by 128. Without VNNI, x86 kernels saturate products of uint8 with int8."""
    if x.dtype == np.uint8:
        return x
    if x.array is not None:
        return b.constant(x.array.view(np.uint8) ^ np.uint8(128))
    shifted = (x.cast(np.int32) + 128).cast(np.uint8)
    shifted.dims = x.dims
    return shifted


@translates(bricks.QuantizedLinear)
def _linear(b: Builder, t: Translation, *inputs: OnnxValue) -> OnnxValue:
    x, weight, x_zero, weight_zero = (_unsigned(b, each) for each in inputs[:4])
    ndim, x_zero = weight.ndim, x_zero.reshape()
    if x.dims[-1] == 0:
        return _finished(b, t, b.full(t.dims, 0, np.int32), 0, *inputs[4:])
    if t.specs[3].size == 1:
        weight_zero = weight_zero.reshape()
    elif ndim > 2:
        weight_zero = weight_zero.expand(*weight.dims[:-2], 1, weight.dims[-2])
    turned = weight.transpose(*range(ndim - 2), ndim - 1, ndim - 2)
    sums = b.op("MatMulInteger", x, turned, x_zero, weight_zero, dtype=np.int32)
    return _finished(b, t, sums, 0, *inputs[4:])


@translates(bricks.QuantizedConv)
def _convolution(b: Builder, t: Translation, *inputs: OnnxValue) -> OnnxValue:
    x, weight, x_zero, weight_zero = (_unsigned(b, each) for each in inputs[:4])
    brick, last, shape = t.brick, x.ndim - 1, list(t.specs[0].shape)
    if brick.channels_last[0]:
        x, shape = x.transpose(0, last, *range(1, last)), [shape[0], shape[-1], *shape[1:-1]]
    if weight.dims[-1] == 0:
        return _finished(
            b, t, b.full(t.dims, 0, np.int32), 0 if brick.channels_last[1] else last - 1, *inputs[4:]
        )
    attributes: dict[str, Any] = window_attributes(brick.slides(shape, t.specs[1].shape))
    filters = weight.reshape(weight.dims[0], *weight.dims[-last:]).transpose(0, last, *range(1, last))

    def convolved(filters: OnnxValue, *zero: OnnxValue) -> OnnxValue:
        operands = x, filters, x_zero.reshape(), *zero
        return b.op("ConvInteger", *operands, dtype=np.int32, group=int(brick.groups), **attributes)

    zeros = weight_zero.array
    if t.specs[3].size == 1 or (zeros is not None and (zeros == zeros[0]).all()):
        sums = convolved(filters, weight_zero.reshape() if zeros is None else b.constant(zeros.flat[0]))
    else:  # Runtimes take one zero point for all of the filters.
        by_channel = weight_zero.cast(np.int32).unsqueeze(*range(1, last))
        sums = convolved(filters) - convolved(b.full(filters.dims, 1, np.uint8)) * by_channel
    if brick.channels_last[1]:
        return _finished(b, t, sums.transpose(0, *range(2, last + 1), 1), 0, *inputs[4:])
    return _finished(b, t, sums, last - 1, *inputs[4:])


def _finished(b: Builder, t: Translation, sums: OnnxValue, axes_after: int, *rest: OnnxValue) -> OnnxValue:
    """Apply the scale, the bias, the residual, the activation and the rounding that a product may have."""
    if not rest:
        return sums
    scale, bias = (x.reshape(-1, *[1] * axes_after) if x.ndim else x for x in rest[:2])
    result = sums.cast(np.float32) * scale + bias if bias.is_float else (sums + bias).cast(np.float32) * scale
    result = sum((residual for residual in rest[2:] if residual.is_float), result)
    if t.brick.activation is not None:
        floats = (Value(replace(t.output, dtype=DType.of("float32"))),)
        [result] = translate(b, Node(b.scope, t.brick.activation, floats, floats), [result])
    if t.dtype.kind == "f":
        return result
    return b.op("QuantizeLinear", result, 1, rest[2].reshape(), dtype=t.dtype)
