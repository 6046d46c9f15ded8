"""Operators on each element."""

import math
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import Brick, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.registry import Flag, Type, operator
from hwrt.onnx.values import (
    Like,
    Value,
    add,
    apply,
    cast,
    divide,
    dtype_of,
    equal,
    is_float,
    less,
    multiply,
    precision_of,
    remembered,
    subtract,
    typed_as,
    where,
)


def _unary(name: str, brick: Brick) -> None:
    @operator(name)
    def unary(x: Value) -> Value:
        return typed_as(apply(brick, x), x)


def _binary(name: str, brick: Brick) -> None:
    @operator(name)
    def binary(a: Value, b: Value) -> Value:
        return apply(brick, a, b)


def _variadic(name: str, brick: Brick) -> None:
    @operator(name)
    def variadic(first: Value, *others: Value) -> Value:
        return reduce(lambda a, b: apply(brick, a, b), others, first)


for _name in [
    "Abs",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Log",
    "Reciprocal",
    "Relu",
    "Round",
    "Sigmoid",
    "Sign",
    "Sin",
    "Softplus",
    "Sqrt",
    "Tanh",
]:
    _unary(_name, getattr(bricks, _name)())
_unary("BitwiseNot", bricks.Invert())
_unary("HardSwish", bricks.Hardswish())
_unary("Neg", bricks.Negative())
_unary("Not", bricks.LogicalNot())

for _name in ("Add", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Greater", "Less"):
    _binary(_name, getattr(bricks, _name)())
_binary("And", bricks.LogicalAnd())
_binary("GreaterOrEqual", bricks.GreaterEqual())
_binary("LessOrEqual", bricks.LessEqual())
_binary("Mul", bricks.Multiply())
_binary("Or", bricks.LogicalOr())
_binary("Sub", bricks.Subtract())
_binary("Xor", bricks.NotEqual())

_variadic("Max", bricks.Maximum())
_variadic("Min", bricks.Minimum())
_variadic("Sum", bricks.Add())


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return divide(reduce(add, others, first), 1.0 + len(others))


@operator("Div")
def div(a: Value, b: Value) -> Value:
    """Integers are rounded towards zero."""
    if is_float(a) or is_float(b):
        return divide(a, b)
    require(not isinstance(b, np.ndarray) or b.all(), "it divides an integer by zero")
    floor = apply(bricks.FloorDivide(), a, b)
    return where(_rounds_away(a, b, apply(bricks.Remainder(), a, b)), add(floor, 1), floor)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    if fmod and is_float(a):
        size = apply(bricks.Remainder(), apply(bricks.Abs(), a), apply(bricks.Abs(), b))
        return where(less(a, 0), apply(bricks.Negative(), size), size)
    rest = apply(bricks.Remainder(), a, b)
    return where(_rounds_away(a, b, rest), subtract(rest, b), rest) if fmod else rest


def _rounds_away(a: Value, b: Value, rest: Value) -> Value:
    """Return where the floor of `a / b` is further from zero than the quotient is."""
    return apply(bricks.LogicalAnd(), rest, apply(bricks.NotEqual(), less(a, 0), less(b, 0)))


@operator("Pow")
def power(x: Value, exponent: Value) -> Value:
    """The result has the type of `x`, whatever that of the exponent is."""
    if is_float(x):
        exponent = exponent if is_float(exponent) else cast(exponent, precision_of(x))
        return typed_as(apply(bricks.Power(), x, exponent), x)
    is_whole = isinstance(exponent, np.ndarray) and ((exponent >= 0) & (exponent % 1 == 0)).all()
    if is_float(exponent) and not is_whole:
        return typed_as(apply(bricks.Power(), x, exponent), x)
    exponent = cast(exponent, np.dtype(np.int64))  # A float would round a large result.
    if is_whole:
        return typed_as(apply(bricks.Power(), x, exponent), x)
    is_negative = less(exponent, 0)  # Then the result is cut to zero, unless `x` is 1 or -1.
    result = apply(bricks.Power(), x, where(is_negative, apply(bricks.BitwiseAnd(), exponent, 1), exponent))
    vanishes = apply(bricks.LogicalAnd(), is_negative, apply(bricks.NotEqual(), apply(bricks.Abs(), x), 1))
    return typed_as(where(vanishes, 0, result), x)


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return apply(bricks.NotEqual(), x, x)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Value:
    below, above = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return apply(bricks.LogicalOr(), equal(x, below), equal(x, above))


@operator("Where")
def choose(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, np.ndarray) and condition.size == 1 and dtype_of(a) == dtype_of(b):
        chosen = a if condition else b
        if chosen.shape == bricks.broadcast_shapes(condition.shape, a.shape, b.shape):
            return chosen
    return where(condition, a, b)


@operator("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    known = [limit.item() if isinstance(limit, np.ndarray) else limit for limit in (low, high)]
    if is_float(x) and all(limit is None or isinstance(limit, float) for limit in known):
        brick = bricks.Clip(*known)  # type: ignore[arg-type]
        if brick.limits[0] <= brick.limits[1]:
            return apply(brick, x)
    x = x if low is None else apply(bricks.Maximum(), x, low)
    return x if high is None else apply(bricks.Minimum(), x, high)


@operator("Cast")
def cast_to(x: Value, *, to: Type, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes are for 8-bit floats alone."""
    return cast(x, to)


@operator("CastLike")
def cast_like(x: Value, like: Like, *, saturate: int = 1, round_mode: str = "up") -> Value:
    result: Value = remembered(cast, x, dtype_of(like))
    return result


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return apply(bricks.Gelu(approximate), x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return apply(bricks.LeakyRelu(alpha), x)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return where(less(x, 0), multiply(x, slope), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(less(alpha, x), x, 0.0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(bricks.Elu(alpha), x)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return multiply(elu(x, alpha=alpha), gamma)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(less(x, 0), multiply(add(apply(bricks.Exp(), divide(x, alpha)), -1.0), alpha), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5 and dtype_of(x) != np.float64:
        return apply(bricks.Hardsigmoid(), x)
    return apply(bricks.Clip(0.0, 1.0), add(multiply(x, alpha), beta))


@operator("Mish")
def mish(x: Value) -> Value:
    return multiply(x, apply(bricks.Tanh(), apply(bricks.Softplus(), x)))


@operator("Softsign")
def softsign(x: Value) -> Value:
    return divide(x, add(apply(bricks.Abs(), x), 1.0))


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(bricks.Silu(), x) if alpha == 1 else multiply(x, apply(bricks.Sigmoid(), multiply(x, alpha)))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return typed_as(where(less(x, -lambd), add(x, bias), where(less(lambd, x), subtract(x, bias), 0.0)), x)


@operator("SwiGLU")
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    require(gate.shape == x.shape, "its inputs must have one shape")
    return multiply(swish(gate, alpha=alpha), x)


@operator("GeGLU")
def geglu(gate: Value, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    require(gate.shape == x.shape, "its inputs must have one shape")
    return multiply(gelu(gate, approximate=approximate), x)
