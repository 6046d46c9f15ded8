"""Activations, as `torch.nn.functional` defines them."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwrt.bricks.error_function import erfc
from hwrt.bricks.functions import Exact, Unary
from hwrt.bricks.operands import as_floats, require_finite
from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import require


class Relu(Exact):
    """`max(x, 0)`."""

    def reference(self, x: Array) -> Array:
        return np.maximum(x, 0)


@dataclass(frozen=True)
class LeakyRelu(Unary):
    """`x`, times `negative_slope` below zero."""

    negative_slope: float = 0.01

    def result_dtype(self, given: DType) -> DType:
        require_finite(negative_slope=self.negative_slope)
        return float32

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        return np.where(x > 0, x, x * self.negative_slope)


class _Exponential(Unary):
    effort = 60

    def term_size(self, *inputs: Array) -> Array:
        # Far below zero the result underflows in float32, well before it does in float64.
        return np.full((), 1e-6)


class Sigmoid(_Exponential):
    """`1 / (1 + exp(-x))`."""

    def reference(self, x: Array) -> Array:
        result: Array = 1 / (1 + np.exp(-as_floats(x)))
        return result


class Silu(_Exponential):
    """`x * sigmoid(x)`."""

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        inverse_sigmoid: Array = 1 + np.exp(-x)
        return x / inverse_sigmoid


class Softplus(_Exponential):
    """`log(1 + exp(x))`."""

    effort = 120

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
        return result


@dataclass(frozen=True)
class Elu(_Exponential):
    """`x`, or `alpha * (exp(x) - 1)` below zero."""

    alpha: float = 1.0

    def result_dtype(self, given: DType) -> DType:
        require_finite(alpha=self.alpha)
        return float32

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        return np.where(x > 0, x, self.alpha * np.expm1(np.minimum(x, 0)))


class _Gated(Unary):
    """`x` times a gate from 0 to 1. The gate's rounding is relative to 1, not to its own size."""

    effort = 4

    def term_size(self, *inputs: Array) -> Array:
        return np.minimum(np.abs(as_floats(inputs[0])), 1) / 4


@dataclass(frozen=True)
class Gelu(_Gated):
    """`x` times the normal distribution's mass below it, or with "tanh" the usual approximation."""

    approximate: Literal["none", "tanh"] = "none"

    effort = 100

    def result_dtype(self, given: DType) -> DType:
        require(
            self.approximate in ("none", "tanh"), f"approximate is {self.approximate!r}, not none or tanh"
        )
        return float32

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        if self.approximate == "none":
            return x * (erfc(x * -math.sqrt(0.5)) / 2)
        inverse_gate: Array = 1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return x / inverse_gate


class Hardsigmoid(_Gated):
    """`x / 6 + 1 / 2`, brought within [0, 1]."""

    def reference(self, x: Array) -> Array:
        result: Array = np.clip(as_floats(x) + 3, 0, 6) / 6
        return result


class Hardswish(_Gated):
    """`x * hardsigmoid(x)`."""

    def reference(self, x: Array) -> Array:
        return as_floats(x) * Hardsigmoid().reference(x)
