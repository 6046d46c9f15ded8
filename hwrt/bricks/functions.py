"""The usual functions of one element."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from hwrt.bricks.base import Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.error_function import erf
from hwrt.bricks.operands import as_floats
from hwrt.values.dtypes import Array, DType, bool_, float32
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Unary(Numeric):
    """A function of each element, in floats."""

    function: ClassVar[Callable[..., Array]]
    effort: ClassVar[int] = 1
    """About how many of a product's operations take as long as one element."""

    def result_dtype(self, given: DType) -> DType:
        return float32

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, self.result_dtype(x.dtype))

    def reference(self, x: Array) -> Array:
        return type(self).function(as_floats(x))

    def term_size(self, *inputs: Array) -> Array:
        return np.zeros(())

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(self.effort * inputs[0].size, super().cost(*inputs).bytes)


class Exact(Unary):
    """A function that keeps integers as they are."""

    def result_dtype(self, given: DType) -> DType:
        require(given != bool_, "it does not take bools; cast them to integers")
        return float32 if given.is_float else given

    def reference(self, x: Array) -> Array:
        return type(self).function(x)


class Negative(Exact):
    """`-x`."""

    function = np.negative


class Abs(Exact):
    """`|x|`."""

    function = np.abs


class Sign(Exact):
    """-1, 0 or 1, and NaN for NaN."""

    function = np.sign


class Square(Exact):
    """`x * x`."""

    function = np.square


class _Rounding(Exact):
    def reference(self, x: Array) -> Array:
        return super().reference(x) if x.dtype.kind == "f" else x


class Floor(_Rounding):
    """The whole number at or below."""

    function = np.floor


class Ceil(_Rounding):
    """The whole number at or above."""

    function = np.ceil


class Round(_Rounding):
    """The nearest whole number, and of two the even one."""

    function = np.rint


class Reciprocal(Unary):
    """`1 / x`, in floats."""

    function, effort = np.reciprocal, 16


class Sqrt(Unary):
    """The square root."""

    function, effort = np.sqrt, 16


class Rsqrt(Unary):
    """`1 / sqrt(x)`."""

    effort = 32

    def reference(self, x: Array) -> Array:
        result: Array = 1 / np.sqrt(as_floats(x))
        return result


class Exp(Unary):
    """`e ** x`."""

    function, effort = np.exp, 40


class Log(Unary):
    """The natural logarithm."""

    function, effort = np.log, 60


class Tanh(Unary):
    """The hyperbolic tangent."""

    function, effort = np.tanh, 60


class Erf(Unary):
    """The error function."""

    function, effort = erf, 80


class _Wave(Unary):
    effort = 60

    def term_size(self, *inputs: Array) -> Array:
        return np.minimum(np.abs(as_floats(inputs[0])), 0.1)  # The angle is reduced, with rounding.


class Sin(_Wave):
    """The sine."""

    function = np.sin


class Cos(_Wave):
    """The cosine."""

    function = np.cos


@dataclass(frozen=True)
class Clip(Unary):
    """Each value, brought within [min, max]. Integers stay integers if the limits are ones that they hold."""

    min: float | None = None
    max: float | None = None

    @property
    def limits(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max

    def result_dtype(self, given: DType) -> DType:
        low, high = self.limits
        require(
            isinstance(low, Real) and isinstance(high, Real) and low <= high,
            f"[{self.min!r}, {self.max!r}] holds no number",
        )
        if not given.is_integer:
            return float32
        held = np.iinfo(given.storage)
        limits = [limit for limit in (self.min, self.max) if limit is not None]
        fit = all(isinstance(each, int | np.integer) and held.min <= each <= held.max for each in limits)
        return given if fit else float32

    def reference(self, x: Array) -> Array:
        x = as_floats(x) if self.result_dtype(DType.of(x.dtype)).is_float else x
        x = x if self.min is None else np.maximum(x, x.dtype.type(self.min))
        return x if self.max is None else np.minimum(x, x.dtype.type(self.max))
