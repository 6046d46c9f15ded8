"""Bricks that rescale values by sums over their row or their channel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick, Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Rsqrt
from hwrt.bricks.operands import as_floats, as_sizes, axis_of, require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Softmax(Numeric):
    """Exponentials that sum to one along `axis`."""

    axis: int = -1

    def infer(self, x: Spec) -> Spec:
        axis_of(self.axis, x.ndim)
        return Spec(x.shape)

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        weights: Array = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        weights /= weights.sum(self.axis, keepdims=True)
        return weights

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[self.axis]

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(64 * inputs[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    """The logarithm of `Softmax`, exact even where that underflows or rounds to 1."""

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        shifted: Array = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        weights = np.exp(shifted)
        ones = weights == 1  # The first of these would swallow the small ones in a sum.
        others = (weights - ones).sum(self.axis, keepdims=True)
        shifted -= np.log1p(others + (ones.sum(self.axis, x.dtype, keepdims=True) - 1))
        return shifted

    def term_size(self, *inputs: Array) -> Array:
        return np.ones(())


def _require_eps(eps: object) -> None:
    require(
        isinstance(eps, Real) and 0 <= float(eps) < math.inf,
        f"eps must be finite and not negative, but is {eps!r}",
    )


@dataclass(frozen=True)
class RmsNorm(Brick):
    """Scale each row to unit root mean square, then by `weight`."""

    eps: float = 1e-5

    def infer(self, x: Spec, weight: Spec) -> Spec:
        require_floats(x=x, weight=weight)
        _require_eps(self.eps)
        require(x.ndim and weight.shape == x.shape[-1:], "weight must have one value for each of a row's")
        return Spec(x.shape)

    def reference(self, x: Array, weight: Array) -> Array:
        rms: Array = np.sqrt(np.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + self.eps)
        return x / rms * weight

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(8 * inputs[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class LayerNorm(Brick):
    """Bring each row to zero mean and unit variance, then apply `weight` and `bias` if they are given.

    A row is the last axes of `x`: `normalized_shape`, or else the weight's shape, or else the last axis.
    """

    eps: float = 1e-5
    normalized_shape: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.normalized_shape is not None:
            object.__setattr__(self, "normalized_shape", as_sizes("normalized_shape", self.normalized_shape))

    def row_shape(self, x: Spec, weight: Spec | None = None, bias: Spec | None = None) -> tuple[int, ...]:
        if self.normalized_shape is not None:
            return as_sizes("normalized_shape", self.normalized_shape)
        return x.shape[-1:] if weight is None else weight.shape

    def infer(self, x: Spec, weight: Spec | None = None, bias: Spec | None = None) -> Spec:
        require_floats(x=x, weight=weight, bias=bias)
        _require_eps(self.eps)
        row = self.row_shape(x, weight)
        require(row and x.shape[-len(row) :] == row, f"the shape of x must end in that of a row, {row}")
        require(all(each.shape == row for each in (weight, bias) if each), f"weight and bias must be {row}")
        return Spec(x.shape)

    def reference(self, x: Array, *affine: Array) -> Array:
        centred, deviation = self._moments(x, *affine)
        result = centred / deviation
        for apply, values in zip((np.multiply, np.add), affine, strict=False):
            result = apply(result, values)
        return result

    def reduction_length(self, *inputs: Spec) -> int:
        return math.prod(self.row_shape(*inputs))

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the summed terms.

        The mean's rounding counts for more as the row's spread is smaller.
        """
        x, *affine = inputs
        centred, deviation = self._moments(x, *affine)
        size: Array = (np.abs(x - centred) / deviation + 1) * (np.abs(affine[0]) if affine else 1)
        return size

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(16 * inputs[0].size, super().cost(*inputs).bytes)

    def _moments(self, x: Array, *affine: Array) -> tuple[Array, Array]:
        row = self.row_shape(*map(Spec.of, (x, *affine)))
        axes, count = tuple(range(-len(row), 0)), max(math.prod(row), 1)
        centred = x - x.sum(axes, keepdims=True) / count
        return centred, np.sqrt(np.square(centred).sum(axes, keepdims=True) / count + self.eps)


@dataclass(frozen=True)
class BatchNorm(Brick):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with one of each for each channel on axis 1."""

    eps: float = 1e-5

    def infer(self, x: Spec, mean: Spec, variance: Spec, weight: Spec, bias: Spec) -> Spec:
        require_floats(x=x, mean=mean, variance=variance, weight=weight, bias=bias)
        _require_eps(self.eps)
        require(x.ndim >= 2, "x must be (batch, channels, ...)")
        require(
            all(each.shape == x.shape[1:2] for each in (mean, variance, weight, bias)),
            f"mean, variance, weight and bias must have one value for each of {x.shape[1]} channels",
        )
        return Spec(x.shape)

    def reference(self, x: Array, mean: Array, variance: Array, weight: Array, bias: Array) -> Array:
        factor = weight / np.sqrt(variance + self.eps)
        result: Array = (x - _by_channel(mean, x)) * _by_channel(factor, x) + _by_channel(bias, x)
        return result

    def expand(self, x: Symbol, mean: Symbol, variance: Symbol, weight: Symbol, bias: Symbol) -> Any:
        factor = weight * Rsqrt()(variance + float(self.eps))
        return (x - _by_channel(mean, x)) * _by_channel(factor, x) + _by_channel(bias, x)

    def term_size(self, *inputs: Array) -> Array:
        return np.asarray(_by_channel(np.abs(inputs[4]), inputs[0]))

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(3 * inputs[0].size, super().cost(*inputs).bytes)


def _by_channel(values: Any, x: Array | Symbol) -> Any:
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2))
