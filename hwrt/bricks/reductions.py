"""Bricks that reduce axes to one value, as NumPy's functions of the same names do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hwrt.bricks.base import Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import as_floats, as_sizes, axis_of, promote
from hwrt.values.dtypes import Array, DType, float32, int64, uint64
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Reduction(Numeric):
    """The base of the bricks that reduce axes.

    `axis` is one axis, several, or `None` for all. With `keepdims` they stay, with a size of 1.
    """

    axis: int | Sequence[int] | None = None
    keepdims: bool = False

    needs_a_value: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.axis, Sequence):
            object.__setattr__(self, "axis", as_sizes("axis", self.axis))

    def axes(self, ndim: int) -> tuple[int, ...]:
        """Return the reduced axes, counted from the first and in order."""
        if self.axis is None:
            return tuple(range(ndim))
        axes = sorted(axis_of(axis, ndim) for axis in as_sizes("axis", self.axis))
        require(len(set(axes)) == len(axes), f"axis {self.axis} names an axis twice")
        return tuple(axes)

    def result_dtype(self, x: Spec) -> DType:
        return promote(x)

    def infer(self, x: Spec) -> Spec:
        require(not self.needs_a_value or self.reduction_length(x), "it needs at least one value")
        axes = self.axes(x.ndim)
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        kept = sizes if self.keepdims else [size for axis, size in enumerate(sizes) if axis not in axes]
        return Spec(kept, self.result_dtype(x))

    def reduction_length(self, *inputs: Spec) -> int:
        return math.prod(inputs[0].shape[axis] for axis in self.axes(inputs[0].ndim))

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(4 * inputs[0].size, super().cost(*inputs).bytes)


class Sum(Reduction):
    """The sum. Integers and bools give int64, and uint64 stays."""

    def result_dtype(self, x: Spec) -> DType:
        return promote(x) if x.dtype.is_float or x.dtype is uint64 else int64

    def reference(self, x: Array) -> Array:
        wide = np.float64 if x.dtype.kind == "f" else np.uint64 if x.dtype == np.uint64 else np.int64
        return np.asarray(x.sum(self.axes(x.ndim), wide, keepdims=bool(self.keepdims)))

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        """Allow for a sum in blocks or in pairs.

        A kernel must sum in blocks or in pairs. One chain over millions of terms would stall.
        """
        return precision.epsilon * (32 + min(self.reduction_length(*inputs) / 2, 1024))

    def term_size(self, *inputs: Array) -> Array:
        return np.sqrt(Sum.reference(self, np.square(as_floats(inputs[0]))))


class Mean(Sum):
    """The mean, in floats. That of no values is NaN."""

    def result_dtype(self, x: Spec) -> DType:
        return float32

    def reference(self, x: Array) -> Array:
        return super().reference(as_floats(x)) / np.float64(self.reduction_length(Spec.of(x)))

    def term_size(self, *inputs: Array) -> Array:
        return super().term_size(*inputs) / max(self.reduction_length(Spec.of(inputs[0])), 1)


class _Extreme(Reduction):
    needs_a_value = True

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        return precision.epsilon

    def term_size(self, *inputs: Array) -> Array:
        return np.zeros(())


def _range_of(x: Array) -> tuple[float, float]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


class Max(_Extreme):
    """The largest value, or NaN if there is one."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.max(x, self.axes(x.ndim), keepdims=self.keepdims, initial=_range_of(x)[0]))


class Min(_Extreme):
    """The smallest value, or NaN if there is one."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.min(x, self.axes(x.ndim), keepdims=self.keepdims, initial=_range_of(x)[1]))


class Argmax(Reduction):
    """The first index of the largest value, or of a NaN, along one axis or in the flattened array."""

    needs_a_value = True
    _find: ClassVar[str] = "argmax"

    def result_dtype(self, x: Spec) -> DType:
        require(not isinstance(self.axis, tuple), f"it takes one axis or None, not {self.axis}")
        return int64

    def reference(self, x: Array) -> Array:
        if not x.size:
            return np.zeros_like(Sum(self.axis, self.keepdims).reference(x), np.int64)
        return np.asarray(getattr(x, self._find)(self.axis, keepdims=self.keepdims))


class Argmin(Argmax):
    """The first index of the smallest value, or of a NaN, along one axis or in the flattened array."""

    _find = "argmin"
