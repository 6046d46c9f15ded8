"""Functions of one, two or three elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hwrt import Brick, bricks
from hwrt.onnx.exporter.builder import BOOL, Builder, OnnxValue
from hwrt.onnx.exporter.indexing import ordered
from hwrt.onnx.exporter.translations import Translation, arithmetic_for, translates, widened

_OF_FLOATS: dict[type[Brick], str] = {
    getattr(bricks, name): name
    for name in "Cos Erf Exp Log Reciprocal Sigmoid Sin Softplus Sqrt Tanh".split()  # noqa: SIM905
} | {bricks.Hardswish: "HardSwish"}
_FORMULAS: dict[type[Brick], Callable[[Builder, Any, OnnxValue], OnnxValue]] = {
    bricks.Rsqrt: lambda b, _, x: b.op("Reciprocal", b.op("Sqrt", x)),
    bricks.Silu: lambda b, _, x: x * b.op("Sigmoid", x),
    bricks.Hardsigmoid: lambda b, _, x: b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    bricks.LeakyRelu: lambda b, brick, x: b.op("LeakyRelu", x, alpha=float(brick.negative_slope)),
    bricks.Elu: lambda b, brick, x: b.op("Elu", x, alpha=float(brick.alpha)),
    bricks.Gelu: lambda b, brick, x: b.op("Gelu", x, approximate=brick.approximate),
}
_ARITHMETIC: dict[type[Brick], str] = {
    bricks.Add: "Add",
    bricks.Subtract: "Sub",
    bricks.Multiply: "Mul",
    bricks.Divide: "Div",
    bricks.BitwiseAnd: "BitwiseAnd",
    bricks.BitwiseOr: "BitwiseOr",
    bricks.BitwiseXor: "BitwiseXor",
}
_COMPARISONS: dict[type[Brick], str] = {
    bricks.Equal: "Equal",
    bricks.NotEqual: "Equal",
    bricks.Less: "Less",
    bricks.LessEqual: "LessOrEqual",
    bricks.Greater: "Greater",
    bricks.GreaterEqual: "GreaterOrEqual",
}


@translates(*_OF_FLOATS, *_FORMULAS)
def _function(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    kind, x = type(t.brick), x.cast(t.dtype)
    return b.op(_OF_FLOATS[kind], x) if kind in _OF_FLOATS else _FORMULAS[kind](b, t.brick, x)


@translates(bricks.Floor, bricks.Ceil, bricks.Round)
def _rounding(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return b.op(type(t.brick).__name__, x) if x.is_float else x


def _chosen(b: Builder, kind: str, x: OnnxValue, y: Any) -> OnnxValue:
    """Return the "Max" or the "Min". ONNX Runtime up to 1.30 gets those wrong for some large int64 values."""
    return b.where(x > y if kind == "Max" else x < y, x, y) if x.dtype == np.int64 else b.op(kind, x, y)


@translates(bricks.Abs)
def _abs(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return b.op("Abs", widened(x))


@translates(bricks.Sign)
def _sign(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    x = widened(x)
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype) if x.dtype == np.int64 else b.op("Sign", x)


@translates(bricks.Negative)
def _negative(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return b.op("Neg", x.cast(np.int64) if x.dtype == np.uint64 else widened(x))


@translates(bricks.Square)
def _square(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return (wide := widened(x)) * wide


@translates(bricks.Relu)
def _relu(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return b.op("Relu", x) if x.is_float else _chosen(b, "Max", widened(x), 0)


@translates(bricks.Clip)
def _clip(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    x = x.cast(arithmetic_for(t.dtype))
    if x.is_float:  # A limit that is left out would stand for the largest finite float.
        return b.op("Clip", x, *t.brick.limits)
    for kind, limit in (("Max", t.brick.min), ("Min", t.brick.max)):
        x = x if limit is None else _chosen(b, kind, x, limit)
    return x


@translates(bricks.Maximum, bricks.Minimum)
def _extreme(b: Builder, t: Translation, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    dtype = arithmetic_for(t.dtype)
    return _chosen(b, "Max" if type(t.brick) is bricks.Maximum else "Min", x.cast(dtype), y.cast(dtype))


@translates(*_ARITHMETIC)
def _arithmetic(b: Builder, t: Translation, *operands: OnnxValue) -> OnnxValue:
    return b.op(_ARITHMETIC[type(t.brick)], *(x.cast(arithmetic_for(t.dtype)) for x in operands))


@translates(*_COMPARISONS)
def _comparison(b: Builder, t: Translation, *operands: OnnxValue) -> OnnxValue:
    floats = [x.dtype for x in operands if x.is_float]
    common = np.result_type(*(floats or [x.dtype for x in operands]))
    kind, is_mixed = _COMPARISONS[type(t.brick)], common.kind == "f" and not floats
    if is_mixed or common == np.uint64:
        result = b.op(kind, *(ordered(b, x.cast(np.uint64)) for x in operands))
    else:
        result = b.op(kind, *(x.cast(arithmetic_for(common)) for x in operands))
    if is_mixed:  # No type holds both uint64 and a negative number, which is the lesser of the two.
        at = int(operands[1].dtype.kind == "i")
        is_negative = widened(operands[at]) < 0
        result = result | is_negative if kind.startswith(("Less", "Greater")[at]) else result & ~is_negative
    return ~result if type(t.brick) is bricks.NotEqual else result


@translates(bricks.LogicalAnd, bricks.LogicalOr, bricks.LogicalNot)
def _logical(b: Builder, t: Translation, *operands: OnnxValue) -> OnnxValue:
    return b.op(type(t.brick).__name__.removeprefix("Logical"), *(x.cast(BOOL) for x in operands))


@translates(bricks.Invert)
def _invert(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    return ~x if x.dtype == BOOL else b.op("BitwiseNot", widened(x))


@translates(bricks.Where)
def _where(b: Builder, t: Translation, condition: OnnxValue, *choices: OnnxValue) -> OnnxValue:
    dtype = np.int64 if t.dtype == np.uint64 else arithmetic_for(t.dtype)
    return b.where(condition.cast(BOOL), *(x.cast(dtype) for x in choices))


@translates(bricks.FloorDivide, bricks.Remainder)
def _division(b: Builder, t: Translation, *operands: OnnxValue) -> OnnxValue:
    x, y = (each.cast(arithmetic_for(t.dtype)) for each in operands)
    wants_quotient = type(t.brick) is bricks.FloorDivide
    if x.is_float:
        return _float_division(b, x, y, wants_quotient)

    def is_refused() -> OnnxValue:
        if wants_quotient and t.dtype.kind == "i":
            return b.equal(y, 0) | (b.equal(y, -1) & b.equal(x, np.iinfo(t.dtype).min))
        return b.equal(y, 0)

    divisor = b.unless(is_refused, t.brick.undefined_result, y, 1)
    if x.dtype == np.uint64:
        return x / divisor if wants_quotient else b.op("Mod", x, divisor)
    # Dividing the lowest integer by -1 traps on x86, even for the remainder.
    remainder = b.op("Mod", x, b.where(b.equal(divisor, -1), 1, divisor))
    if not wants_quotient:
        return remainder
    rounds_up = ~b.equal(remainder, 0) & b.op("Xor", x < 0, divisor < 0)
    return x / divisor - rounds_up.cast(x.dtype)


def _float_division(b: Builder, x: OnnxValue, y: OnnxValue, wants_quotient: bool) -> OnnxValue:
    """The quotient follows from the exact remainder. Flooring `x / y` is wrong where that rounds up."""
    remainder = b.op("Mod", x, y, fmod=1)
    has_wrong_sign = ~b.equal(remainder, 0) & b.op("Xor", remainder < 0, y < 0)
    if not wants_quotient:
        return b.where(has_wrong_sign, remainder + y, remainder)
    return b.where(b.equal(y, 0), x / y, b.op("Round", (x - remainder) / y - has_wrong_sign.cast(x.dtype)))


@translates(bricks.Power)
def _power(b: Builder, t: Translation, *operands: OnnxValue) -> OnnxValue:
    if t.dtype.kind == "f":
        return b.op("Pow", *(x.cast(t.dtype) for x in operands))
    # Runtimes compute `Pow` in floats, which loses the low bits. So the base is squared once for each bit.
    base, given = (x.cast(t.dtype).cast(np.int64) for x in operands)
    if t.dtype.kind == "i":
        given = b.unless(lambda: given < 0, t.brick.undefined_result, given, 0)
    result, bits = b.constant(1, np.int64), 8 * operands[1].dtype.itemsize
    if operands[1].array is not None and operands[1].array.min(initial=0) >= 0:
        bits = max(int(operands[1].array.max(initial=0)).bit_length(), 1)
    for bit in range(bits):
        is_unset = b.equal(b.op("BitwiseAnd", given, 1 << bit if bit < 63 else -1 << 63), 0)
        result, base = b.where(is_unset, result, result * base), base * base
    return result


@translates(bricks.Cast)
def _cast(b: Builder, t: Translation, x: OnnxValue) -> OnnxValue:
    target = t.brick.dtype
    if target.is_narrow_float:
        return x.cast(np.float64 if x.dtype == np.float64 else np.float32).cast(target.storage)
    if not (x.is_float and target.is_integer):
        return x
    low, high = t.brick.limits
    below = math.nextafter(low - 1, -math.inf) if low - 1 == low else low - 1
    is_exact = float(x.dtype.type(below)) == below

    def is_refused() -> OnnxValue:
        return b.op("Not", (x > below if is_exact else x >= low) & (x < high))

    held, allowed = np.iinfo(target.storage), b.unless(is_refused, t.brick.undefined_result, x, 0)
    return b.op("Clip", allowed, held.min, held.max) if held.bits == 8 else allowed
