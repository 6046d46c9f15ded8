"""Bricks that rescale each row by a sum over it."""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.operands import as_floats, require_floats
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Softmax(Brick):
    """Exponentials that sum to one along `axis`."""

    axis: int = -1

    def infer(self, x: Spec) -> Spec:
        require(
            isinstance(self.axis, Integral) and -x.ndim <= self.axis < x.ndim,
            f"axis {self.axis!r} is not one of the {x.ndim} axes of the input",
        )
        return Spec(x.shape)

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        weights: Array = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        weights /= weights.sum(self.axis, keepdims=True)
        return weights

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[self.axis]


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    """The logarithm of `Softmax`, exact even where that underflows."""

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        shifted: Array = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        shifted -= np.log(np.exp(shifted).sum(self.axis, keepdims=True))
        return shifted

    def term_size(self, *inputs: Array) -> Array:
        return np.ones(())


@dataclass(frozen=True)
class RmsNorm(Brick):
    """Scale each row to unit root mean square, then by `weight`."""

    eps: float = 1e-5

    def infer(self, x: Spec, weight: Spec) -> Spec:
        require_floats(x=x, weight=weight)
        require(0 <= self.eps < math.inf, f"eps must be finite and not negative, but is {self.eps}")
        require(x.ndim and weight.shape == x.shape[-1:], "weight must have one value for each of a row's")
        return Spec(x.shape)

    def reference(self, x: Array, weight: Array) -> Array:
        rms: Array = np.sqrt(np.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + self.eps)
        return x / rms * weight

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]
