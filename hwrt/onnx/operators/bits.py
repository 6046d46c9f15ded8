"""Operators on the bits of a value: shifts, reinterpretation, and codes that are packed into words."""

import math
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import Type, operator
from hwrt.onnx.values import (
    Known,
    Value,
    apply,
    axis_of,
    cast,
    dtype_of,
    equal,
    ints,
    less,
    multiply,
    padded,
    reshape,
    take,
    transpose,
    where,
)

_INT64, _UINT8, _UINT32 = np.dtype(np.int64), np.dtype(np.uint8), np.dtype(np.uint32)


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    """It multiplies or divides by a power of two. A count out of range leaves only the sign's fill."""
    dtype = dtype_of(x)
    require(dtype.kind in "iu", "it shifts integers")
    is_signed_right = dtype.kind == "i" and direction == "RIGHT"
    most = 8 * dtype.itemsize - 1 - is_signed_right  # The highest power of a signed type is negative.
    count = cast(count, _INT64)
    valid = apply(bricks.Clip(0, most), count)
    power = take(np.left_shift(1, np.arange(most + 1, dtype=dtype)), valid, 0)
    shifted = apply(bricks.Multiply() if direction == "LEFT" else bricks.FloorDivide(), x, power)
    fill = where(less(x, 0), np.array(-1, dtype), np.array(0, dtype)) if is_signed_right else 0
    return where(equal(count, valid), shifted, fill)


@operator("BitCast", on_host=1 << 16)
def bit_cast(x: Known, *, to: Type) -> Value:
    """The host does it, since a device may hold a dtype in another form, or change the bits of a NaN."""
    require(x.dtype.itemsize == to.itemsize, f"{x.dtype} and {to} differ in width")
    return np.asarray(np.asarray(x).view(np.uint8) != 0) if to == np.bool_ else np.asarray(x).view(to)


@operator("Pack")
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: Type = _UINT8,
    radix: int | None = None,
) -> Value:
    require(output_type in (_UINT8, _UINT32), "its words are uint8 or uint32")
    (radix, group_size, width), axis = _groups(bits, radix, group_size), axis_of(axis, x.ndim)
    groups = _numbers(cast(_swapped_with_last(x, axis), _INT64), radix, group_size)
    return _swapped_with_last(cast(_regrouped(groups, width, 8 * output_type.itemsize), output_type), axis)


@operator("Unpack")
def unpack(
    x: Value,
    count: Known,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Value:
    require(dtype_of(x) in (_UINT8, _UINT32), "its words are uint8 or uint32")
    (radix, group_size, width), axis = _groups(bits, radix, group_size), axis_of(axis, x.ndim)
    [length], word = ints(count), 8 * dtype_of(x).itemsize
    words = -(-length // group_size * width // word)
    require(length >= 0 and x.shape[axis] == words, "its words do not hold that count of codes")
    codes = _digits(_regrouped(cast(_swapped_with_last(x, axis), _INT64), word, width), radix, group_size)
    return _swapped_with_last(cast(padded(codes, x.ndim - 1, 0, length - codes.shape[-1]), _UINT8), axis)


def _groups(bits: int | None, radix: int | None, size: int | None) -> tuple[int, int, int]:
    """Return the radix of the codes, how many make a group, and the bits that a group takes."""
    if bits is not None:
        require(1 <= bits <= 8 and radix is size is None, "it takes 1 to 8 bits, and then no radix or groups")
        return 2**bits, 1, bits
    radix, size = radix or 0, size or 0
    require(
        2 <= radix <= 256 and 0 < size < 63 and radix**size < 2**63,
        "it needs bits, or a radix from 2 to 256 with a group that fits int64",
    )
    return radix, size, (radix**size - 1).bit_length()


def _swapped_with_last(x: Value, axis: int) -> Value:
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], axis
    return transpose(x, order)


def _regrouped(x: Value, old: int, new: int) -> Value:
    """Return a row's stream of bits in words of `new` bits, given it in words of `old`."""
    unit = math.gcd(old, new)
    return x if old == new else _numbers(_digits(x, 2**unit, old // unit), 2**unit, new // unit)


def _digits(x: Value, radix: int, count: int) -> Value:
    """Return each number of a row as `count` digits, from the lowest."""
    if count == 1:
        return x
    shifted = apply(bricks.FloorDivide(), reshape(x, (*x.shape, 1)), radix ** np.arange(count))
    return reshape(apply(bricks.Remainder(), shifted, radix), (*x.shape[:-1], x.shape[-1] * count))


def _numbers(digits: Value, radix: int, count: int) -> Value:
    """Undo `_digits`. Zeros complete the last number."""
    if count == 1:
        return digits
    *outer, length = digits.shape
    numbers = -(-length // count)
    groups = reshape(padded(digits, len(outer), 0, numbers * count - length), (*outer, numbers, count))
    return total(multiply(groups, radix ** np.arange(count)), (digits.ndim,), False)
