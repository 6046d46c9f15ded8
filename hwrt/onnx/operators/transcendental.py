"""Functions of one element that have no brick, in forms that stay precise near zero and far from it."""

import math

import numpy as np

from hwrt import bricks
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import Value, add, apply, divide, dtype_of, equal, less, multiply, subtract, where

_HUGE = 2.0**28
"""From here on, `x * x + 1` is `x * x` even in float64."""


@operator("Tan")
def tan(x: Value) -> Value:
    return divide(apply(bricks.Sin(), x), apply(bricks.Cos(), x))


@operator("Atan")
def atan(x: Value) -> Value:
    """The angle is brought within an eighth of a turn and halved twice, where a short series is enough."""
    size = apply(bricks.Abs(), x)
    t = apply(bricks.Minimum(), size, divide(1.0, size))
    for _ in range(2):
        t = divide(t, add(apply(bricks.Sqrt(), add(multiply(t, t), 1.0)), 1.0))
    square = multiply(t, t)
    last, *terms = (4 * (-1) ** n / (2 * n + 1) for n in range(11 if dtype_of(x) == np.float64 else 4, 0, -1))
    series = multiply(square, last)
    for term in terms:
        series = multiply(add(series, term), square)
    angle = multiply(add(series, 4.0), t)
    return multiply(where(less(1.0, size), subtract(math.pi / 2, angle), angle), apply(bricks.Sign(), x))


@operator("Asin")
def asin(x: Value) -> Value:
    return atan(divide(x, apply(bricks.Sqrt(), multiply(subtract(1.0, x), add(x, 1.0)))))


@operator("Acos")
def acos(x: Value) -> Value:
    return multiply(atan(apply(bricks.Sqrt(), divide(subtract(1.0, x), add(x, 1.0)))), 2.0)


@operator("Expm1")
def expm1(x: Value) -> Value:
    t = apply(bricks.Tanh(), multiply(x, 0.5))
    near = divide(add(t, t), subtract(1.0, t))
    return where(less(apply(bricks.Abs(), x), 0.5), near, subtract(apply(bricks.Exp(), x), 1.0))


@operator("Log1p")
def log1p(x: Value) -> Value:
    """The quotient corrects for the rounding of `x + 1`."""
    rounded = add(x, 1.0)
    result = multiply(apply(bricks.Log(), rounded), divide(x, subtract(rounded, 1.0)))
    return where(apply(bricks.LogicalOr(), equal(rounded, 1.0), equal(x, math.inf)), x, result)


@operator("Cosh")
def cosh(x: Value) -> Value:
    """`exp(x)` overflows a little before half of it does, so it is made from its root."""
    root = apply(bricks.Exp(), multiply(apply(bricks.Abs(), x), 0.5))
    half = multiply(multiply(root, 0.5), root)
    return add(half, divide(0.25, half))


@operator("Sinh")
def sinh(x: Value) -> Value:
    return multiply(apply(bricks.Tanh(), x), cosh(x))


@operator("Asinh")
def asinh(x: Value) -> Value:
    size = apply(bricks.Abs(), x)
    square = multiply(size, size)
    excess = add(size, divide(square, add(apply(bricks.Sqrt(), add(square, 1.0)), 1.0)))
    return multiply(_unless_huge(size, log1p(excess)), apply(bricks.Sign(), x))


@operator("Acosh")
def acosh(x: Value) -> Value:
    above = subtract(x, 1.0)
    root = multiply(apply(bricks.Sqrt(), above), apply(bricks.Sqrt(), add(x, 1.0)))
    return _unless_huge(x, log1p(add(above, root)))


def _unless_huge(x: Value, result: Value) -> Value:
    return where(less(_HUGE, x), add(apply(bricks.Log(), x), math.log(2)), result)


@operator("Atanh")
def atanh(x: Value) -> Value:
    size = apply(bricks.Abs(), x)
    twice = log1p(divide(add(size, size), subtract(1.0, size)))
    return where(less(1.0, size), math.nan, multiply(twice, multiply(apply(bricks.Sign(), x), 0.5)))
