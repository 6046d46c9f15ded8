"""Arithmetic on each pair of elements, with NumPy's broadcasting. Integers wrap around."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hwrt.bricks.base import Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import alike, as_floats, broadcast, promote
from hwrt.values.dtypes import Array, DType, bool_, float32
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Binary(Numeric):
    """A ufunc of two arrays, which are first brought to one dtype."""

    ufunc: ClassVar[np.ufunc]
    effort: ClassVar[int] = 1
    """About how many of a product's operations take as long as one element."""
    takes_bools: ClassVar[bool] = True

    def result_dtype(self, common: DType) -> DType:
        return common

    def infer(self, a: Spec, b: Spec) -> Spec:
        common = promote(a, b)
        require(self.takes_bools or common != bool_, "it does not take two bools; cast one to an integer")
        return Spec(broadcast(a.shape, b.shape), self.result_dtype(common))

    def reference(self, a: Array, b: Array) -> Array:
        result: Array = self.ufunc(*alike(a, b))
        return result

    def term_size(self, *inputs: Array) -> Array:
        return np.zeros(())

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(self.effort * self.infer(*inputs).size, super().cost(*inputs).bytes)


class Add(Binary):
    """`a + b`."""

    ufunc = np.add

    def term_size(self, *inputs: Array) -> Array:
        return np.abs(as_floats(inputs[0]))


class Subtract(Binary):
    """`a - b`."""

    ufunc, takes_bools = np.subtract, False

    def term_size(self, *inputs: Array) -> Array:
        return np.abs(as_floats(inputs[0]))


class Multiply(Binary):
    """`a * b`."""

    ufunc = np.multiply


class Divide(Binary):
    """`a / b`, in floats."""

    effort = 16

    def result_dtype(self, common: DType) -> DType:
        return float32

    def reference(self, a: Array, b: Array) -> Array:
        return as_floats(a) / as_floats(b)


class FloorDivide(Binary):
    """`a // b`. An integer over zero gives zero."""

    ufunc, effort, takes_bools = np.floor_divide, 400, False


class Remainder(Binary):
    """`a % b`, which has the sign of `b`. An integer over zero leaves zero."""

    ufunc, effort, takes_bools = np.remainder, 400, False


class Power(Binary):
    """`a ** b`. An integer to a negative power is cut to a whole number, as in PyTorch."""

    effort, takes_bools = 200, False

    def reference(self, a: Array, b: Array) -> Array:
        a, b = alike(a, b)
        if a.dtype.kind != "i":
            return a**b
        return np.where(b < 0, (np.abs(a) == 1) * a ** (b & 1), a ** np.maximum(b, 0))


class Maximum(Binary):
    """The larger of `a` and `b`, or NaN if either is."""

    ufunc = np.maximum


class Minimum(Binary):
    """The smaller of `a` and `b`, or NaN if either is."""

    ufunc = np.minimum
