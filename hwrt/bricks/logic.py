"""Comparisons, operations on truth values and on bits, and the choice between two arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwrt.bricks.arithmetic import Binary
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Unary
from hwrt.bricks.operands import alike, broadcast, promote
from hwrt.values.dtypes import Array, DType, bool_
from hwrt.values.errors import require
from hwrt.values.spec import Spec


class _Predicate(Binary):
    compares = True

    def result_dtype(self, common: DType) -> DType:
        return bool_

    def reference(self, a: Array, b: Array) -> Array:
        are_integers = "f" not in (a.dtype.kind, b.dtype.kind)  # NumPy compares any two of those exactly.
        result: Array = self.ufunc(a, b) if are_integers else super().reference(a, b)
        return result


class _Logical(_Predicate):
    def promoted_inputs(self, *inputs: Spec) -> Sequence[int]:
        return ()


class Equal(_Predicate):
    """`a == b`."""

    ufunc = np.equal


class NotEqual(_Predicate):
    """`a != b`."""

    ufunc = np.not_equal


class Less(_Predicate):
    """`a < b`."""

    ufunc = np.less


class LessEqual(_Predicate):
    """`a <= b`."""

    ufunc = np.less_equal


class Greater(_Predicate):
    """`a > b`."""

    ufunc = np.greater


class GreaterEqual(_Predicate):
    """`a >= b`."""

    ufunc = np.greater_equal


class LogicalAnd(_Logical):
    """Whether neither is zero."""

    ufunc = np.logical_and


class LogicalOr(_Logical):
    """Whether either is not zero."""

    ufunc = np.logical_or


class LogicalNot(Unary):
    """Whether it is zero."""

    def result_dtype(self, given: DType) -> DType:
        return bool_

    def reference(self, x: Array) -> Array:
        result: Array = np.logical_not(x)
        return result


def _bits(dtype: DType) -> DType:
    require(not dtype.is_float, "it takes integers and bools only")
    return dtype


class _Bitwise(Binary):
    def result_dtype(self, common: DType) -> DType:
        return _bits(common)


class BitwiseAnd(_Bitwise):
    """`a & b`."""

    ufunc = np.bitwise_and


class BitwiseOr(_Bitwise):
    """`a | b`."""

    ufunc = np.bitwise_or


class BitwiseXor(_Bitwise):
    """`a ^ b`."""

    ufunc = np.bitwise_xor


class Invert(Unary):
    """`~x`: each bit of an integer, or the truth of a bool."""

    def result_dtype(self, given: DType) -> DType:
        return _bits(given)

    def reference(self, x: Array) -> Array:
        return ~x


@dataclass(frozen=True)
class Where(Brick):
    """`a` where `condition` is not zero, and `b` elsewhere."""

    def infer(self, condition: Spec, a: Spec, b: Spec) -> Spec:
        return Spec(broadcast(condition.shape, a.shape, b.shape), promote(a, b))

    def promoted_inputs(self, *inputs: Spec) -> Sequence[int]:
        return range(1, len(inputs))

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, *alike(a, b))

    def term_size(self, *inputs: Array) -> Array:
        return np.zeros(())

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(self.infer(*inputs).size, super().cost(*inputs).bytes)
