"""Operators that quantise and dequantise, and those that do one step of float work between the two."""

from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from hwrt import Brick, bricks
from hwrt.bricks import Symbol, require
from hwrt.onnx.multiple_outputs import trace_all
from hwrt.onnx.operators import pooling, reductions
from hwrt.onnx.operators.registry import OPERATORS, Flag, operator
from hwrt.onnx.operators.windows import AutoPad
from hwrt.onnx.tensors import NARROW_INTEGERS, STORAGE, limits_of
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    apply,
    axis_of,
    cast,
    concatenate,
    divide,
    dtype_of,
    is_float,
    multiply,
    shared,
    transpose,
    where,
)

IntegerCode = Literal[0, 2, 3, 4, 5, 21, 22, 25, 26]
"""Unset, or an integer type of 2 to 16 bits."""
FloatCode = Literal[0, 1, 10, 16]

FLOAT32 = np.dtype(np.float32)


def on_device(brick: Brick, *operands: Value) -> Any:
    """Like `apply`, but never folded: the result would be a float copy of a quantised weight."""
    return trace_all(brick, *operands)


def zero_for(zero: Value | None, dtype: np.dtype[Any], shape: Ints = ()) -> Value:
    """Return a zero point that may have been left out."""
    return np.broadcast_to(shared(np.zeros((), dtype)), shape).view(dtype) if zero is None else zero


@operator("QuantizeLinear")
@operator("com.microsoft.QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: IntegerCode = 0,
    precision: FloatCode = 0,
    saturate: int = 1,
) -> Value:
    """The division is in float32 at any `precision`. `saturate` is for 8-bit floats alone."""
    named = (STORAGE | NARROW_INTEGERS)[output_dtype or TensorProto.UINT8]
    zero = zero_for(zero, named, scale.shape)
    held = dtype_of(zero)
    require(
        not output_dtype or (held, limits_of(held)) == (named, limits_of(named)),
        "its zero point is not of its output_dtype",
    )
    x, scale = (each if is_float(each) else cast(each, FLOAT32) for each in (x, scale))
    return apply(bricks.QuantizeLinear(axis, block_size or None, limits_of(held)), x, scale, zero)


@operator("DequantizeLinear")
@operator("com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: FloatCode = 0,
) -> Value:
    """Biases and the like are folded. A weight stays in integers, for fusion to hand to its product."""
    brick = bricks.DequantizeLinear(axis, block_size or None)
    step = apply if x.ndim < 2 or (isinstance(x, np.ndarray) and x.size == 1) else on_device
    result: Value = step(brick, x, scale, zero_for(zero, dtype_of(x), scale.shape))
    return result


@operator("DynamicQuantizeLinear", outputs=3)
def quantize_dynamically(x: Value) -> tuple[Value, ...]:
    brick = bricks.DynamicQuantizeLinear()
    return tuple(brick(x) if isinstance(x, Symbol) else brick.evaluate(x))


class Coded(NamedTuple):
    """Integers with their scale and zero point."""

    values: Value
    scale: Value
    zero: Value | None

    def floats(self) -> Value:
        return dequantize(*self)

    def encode(self, result: Value, scale: Value, zero: Value | None) -> Value:
        """Quantise a result, by default to the dtype of these integers."""
        return quantize(result, scale, zero_for(zero, dtype_of(self.values)))


def _binary(name: str, function: Any) -> None:
    @operator(f"com.microsoft.{name}")
    def run(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        first = Coded(a, a_scale, a_zero)
        return first.encode(function(first.floats(), dequantize(b, b_scale, b_zero)), scale, zero)


_binary("QLinearAdd", add)
_binary("QLinearMul", multiply)


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None) -> Value:
    given = Coded(x, x_scale, x_zero)
    return given.encode(apply(bricks.Sigmoid(), given.floats()), scale, zero)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    given = Coded(x, x_scale, x_zero)
    return given.encode(apply(bricks.LeakyRelu(alpha), given.floats()), scale, zero)


@operator("com.microsoft.QLinearSoftmax")
def softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, axis: int = -1, opset: int
) -> Value:
    """As in ONNX Runtime, a probability of 1 is a whole number of steps, rounded down."""
    result = OPERATORS["Softmax"].function(dequantize(x, x_scale, x_zero), axis=axis, opset=opset)
    return quantize(result, divide(1.0, apply(bricks.Floor(), divide(1.0, scale))), zero)


@operator("com.microsoft.QLinearWhere")
def choose(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    chosen = where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(chosen, scale, zero)


@operator("com.microsoft.QLinearConcat")
def concat(scale: Value, zero: Value, first: Value, *others: Value, axis: int) -> Value:
    inputs = (first, *others)
    require(len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
    parts = [quantize(dequantize(*inputs[at : at + 3]), scale, zero) for at in range(0, len(inputs), 3)]
    return concatenate(parts, axis_of(axis, first.ndim))


def to_channels_first(x: Value, channels_last: int) -> Value:
    return transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1))) if channels_last else x


def to_channels_last(x: Value, channels_last: int) -> Value:
    return transpose(x, (0, *range(2, x.ndim), 1)) if channels_last else x


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: Flag = 0
) -> Value:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return quantize(reductions.mean(dequantize(x, x_scale, x_zero), axes, True), scale, zero)


@operator("com.microsoft.QLinearAveragePool")
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    given = Coded(to_channels_first(x, channels_last), x_scale, x_zero)
    result = pooling.average_pool(
        given.floats(),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return to_channels_last(given.encode(result, scale, zero), channels_last)


@operator("com.microsoft.NhwcMaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    [result] = pooling.max_pool(
        to_channels_first(x, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
        outputs=1,
    )
    return to_channels_last(result, 1)
