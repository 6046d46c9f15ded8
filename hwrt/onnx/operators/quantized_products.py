"""Matrix products and convolutions of 8-bit integers."""

from dataclasses import replace

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.bricks.operands import broadcast
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.quantization import (
    FLOAT32,
    quantize,
    quantize_dynamically,
    to_channels_first,
    zero_for,
)
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.operators.windows import AutoPad, window_axes
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    apply,
    broadcast_to,
    cast,
    divide,
    dtype_of,
    matmul,
    multiply,
    remembered,
    reshape,
    subtract,
    transpose,
)

_INT32 = np.dtype(np.int32)
_NO_BIAS = np.zeros((), np.int32)


def _is_by_column(parameter: Value) -> bool:
    return parameter.size == 1 or parameter.shape[-1] == parameter.size


def _by_row(parameter: Value) -> Value:
    return (
        reshape(parameter, (parameter.size, 1)) if parameter.ndim == 1 and parameter.size > 1 else parameter
    )


def _flat(parameter: Value) -> Value:
    return reshape(parameter, () if parameter.size == 1 else (parameter.size,))


def _product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None, *rest: Value) -> Value:
    """Return `a @ b` as `QuantizedLinear` gives it with the inputs `rest`."""
    require(a.ndim and b.ndim, "a scalar has no matrix product")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    weight = turned(b) if columns else reshape(b, (1, b.size))
    if b.ndim > 2:
        a, stack = reshape(a, (1, a.size)) if a.ndim == 1 else a, broadcast(a.shape[:-2], b.shape[:-2])
        a, weight = (broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, weight))
    zeros = (zero_for(a_zero, dtype_of(a)), zero_for(b_zero, dtype_of(b)))
    return reshape(apply(bricks.QuantizedLinear(), a, weight, *map(_flat, (*zeros, *rest))), shape)


@operator("MatMulInteger")
def integer_product(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a_zero, b_zero = zero_for(a_zero, dtype_of(a)), zero_for(b_zero, dtype_of(b))
    if a_zero.size == 1 and _is_by_column(b_zero):
        return _product(a, b, a_zero, b_zero)
    pairs = ((a, _by_row(a_zero)), (b, b_zero))
    return matmul(*(subtract(cast(x, _INT32), cast(zero, _INT32)) for x, zero in pairs))


def _scale(a_scale: Value, b_scale: Value, scale: Value | None = None) -> Value:
    """Return what one unit of the sums is worth, in steps of the output if that has a `scale`."""
    both = multiply(cast(a_scale, FLOAT32), cast(b_scale, FLOAT32))
    return both if scale is None else divide(both, cast(scale, FLOAT32))


@operator("QLinearMatMul")
def requantized_product(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    if a_scale.size == a_zero.size == 1 and _is_by_column(b_scale) and _is_by_column(b_zero):
        return _product(a, b, a_zero, b_zero, remembered(_scale, a_scale, b_scale, scale), _NO_BIAS, zero)
    return quantize(product_to_floats(a, b, a_scale, b_scale, a_zero, b_zero), scale, zero)


@operator("com.microsoft.MatMulIntegerToFloat")
def product_to_floats(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = cast(integer_product(a, b, a_zero, b_zero), FLOAT32)
    result = multiply(sums, remembered(_scale, _by_row(a_scale), b_scale))
    return result if bias is None else add(result, bias)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    rounded, a_scale, a_zero = quantize_dynamically(a)
    return product_to_floats(rounded, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    require(a.ndim == b.ndim == 2, "it multiplies two matrices")
    a, b = turned(a) if transA else a, turned(b) if transB else b
    factor, bias = remembered(_scale, multiply(a_scale, alpha), b_scale, scale), _NO_BIAS if c is None else c
    last = [] if scale is None else [zero_for(zero, dtype_of(a))]
    if _is_by_column(bias):
        return _product(a, b, a_zero, b_zero, factor, bias, *last)
    result = multiply(cast(add(_product(a, b, a_zero, b_zero), bias), FLOAT32), factor)
    return quantize(result, np.ones((), np.float32), *last) if last else result


def _convolution(
    x: Value, weight: Value, group: int, kernel_shape: Ints, *window: object
) -> bricks.QuantizedConv:
    require(kernel_shape in ((), weight.shape[2:]), f"the weight is not of the kernel's shape {kernel_shape}")
    axes = window_axes(x, weight.shape[2:], *window)  # type: ignore[arg-type]
    _, _, strides, dilations, before, after = zip(*axes, strict=True)
    return bricks.QuantizedConv(strides, tuple(zip(before, after, strict=True)), dilations, group)


def _filters(weight: Value) -> Value:
    weight = reshape(weight, (*weight.shape[:2], 1, weight.shape[2])) if weight.ndim == 3 else weight
    return transpose(weight, (0, *range(2, weight.ndim), 1))


@operator("ConvInteger")
def integer_conv(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    brick = _convolution(x, weight, group, kernel_shape, strides, dilations, pads, auto_pad)
    return apply(
        brick, x, _filters(weight), zero_for(x_zero, dtype_of(x)), zero_for(weight_zero, dtype_of(weight))
    )


@operator("QLinearConv")
@operator("com.microsoft.QLinearConv")
def requantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    channels_last: Flag = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    image = to_channels_first(x, channels_last)
    brick = _convolution(image, weight, group, kernel_shape, strides, dilations, pads, auto_pad)
    brick = replace(brick, channels_last=(bool(channels_last),) * 2)
    rest = (remembered(_scale, x_scale, weight_scale, scale), _NO_BIAS if bias is None else bias, zero)
    return apply(brick, x, _filters(weight), x_zero, weight_zero, *rest)
