"""Arithmetic on each pair of elements, with NumPy's broadcasting. Integers wrap around, as in NumPy."""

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


class Partial(Binary):
    """An operation that has no result for some pairs of integers. Those are an error."""

    takes_bools = False

    def is_undefined(self, a: Array, b: Array) -> Array:
        """Return which pairs of integers, of one dtype, have no result."""
        raise NotImplementedError

    def reference(self, a: Array, b: Array) -> Array:
        a, b = alike(a, b)
        if a.dtype.kind != "f" and a.size:
            require(not self.is_undefined(a, b).any(), self.undefined_result)
        return super().reference(a, b)


class FloorDivide(Partial):
    """`a // b`."""

    ufunc, effort = np.floor_divide, 400
    undefined_result = (
        "an integer was divided by zero, or the lowest of its dtype by -1. Replace such divisors first"
    )

    def is_undefined(self, a: Array, b: Array) -> Array:
        overflows = (a == np.iinfo(a.dtype).min) & (b == -1) if a.dtype.kind == "i" else False
        return np.asarray((b == 0) | overflows)


class Remainder(Partial):
    """`a % b`, which has the sign of `b`."""

    ufunc, effort = np.remainder, 400
    undefined_result = "an integer was divided by zero. Replace such divisors first"

    def is_undefined(self, a: Array, b: Array) -> Array:
        return np.asarray(b == 0)


class Power(Partial):
    """`a ** b`."""

    ufunc, effort = np.power, 200
    undefined_result = "an integer was raised to a negative power. Cast the base to a float first"

    def is_undefined(self, a: Array, b: Array) -> Array:
        return np.asarray(b < 0)


class Maximum(Binary):
    """The larger of `a` and `b`, or NaN if either is."""

    ufunc = np.maximum


class Minimum(Binary):
    """The smaller of `a` and `b`, or NaN if either is."""

    ufunc = np.minimum
