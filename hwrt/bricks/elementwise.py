"""Bricks that work on each element alone, with NumPy's broadcasting."""

from dataclasses import dataclass

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.operands import as_floats, broadcast, promote
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec


class _Arithmetic(Brick):
    def infer(self, a: Spec, b: Spec) -> Spec:
        return Spec(broadcast(a.shape, b.shape), promote(a, b))


@dataclass(frozen=True)
class Add(_Arithmetic):
    """`a + b`."""

    def reference(self, a: Array, b: Array) -> Array:
        return a + b

    def term_size(self, *inputs: Array) -> Array:
        return np.abs(as_floats(inputs[0]))


@dataclass(frozen=True)
class Multiply(_Arithmetic):
    """`a * b`."""

    def reference(self, a: Array, b: Array) -> Array:
        return a * b


@dataclass(frozen=True)
class Silu(Brick):
    """`x * sigmoid(x)`."""

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape)

    def reference(self, x: Array) -> Array:
        x = as_floats(x)
        inverse_sigmoid: Array = 1 + np.exp(-x)
        return x / inverse_sigmoid

    def term_size(self, *inputs: Array) -> Array:
        # Far below zero the result underflows in float32, well before it does in float64.
        return np.full((), 1e-6)
