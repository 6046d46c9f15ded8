"""Matrix products, as NumPy has them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.arithmetic import Multiply
from hwrt.bricks.base import Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.layout import Reshape, Transpose
from hwrt.bricks.operands import alike, as_floats, broadcast, promote
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


def _term_size(a: Array, b: Array) -> Array:
    """Return how large `a @ b` would be if the signs of its terms were random."""
    a, b = np.square(as_floats(a)), np.square(as_floats(b))
    rows, columns = a.sum(-1, keepdims=True), b.sum(-2 if b.ndim > 1 else 0, keepdims=True)
    size: Array = np.sqrt(rows @ columns / max(a.shape[-1], 1))
    return size


@dataclass(frozen=True)
class MatMul(Numeric):
    """`a @ b` as in NumPy: vectors, matrices, and stacks of matrices that broadcast."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        require(a.ndim and b.ndim, "a scalar has no matrix product; use Multiply")
        depth = b.shape[-2:][0]
        require(a.shape[-1] == depth, f"the inner sizes {a.shape[-1]} and {depth} differ")
        columns = b.shape[-1:] if b.ndim > 1 else ()
        return Spec((*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), promote(a, b))

    def reference(self, a: Array, b: Array) -> Array:
        return np.matmul(*alike(a, b))

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def term_size(self, *inputs: Array) -> Array:
        return _term_size(*inputs)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(2 * self.infer(*inputs).size * inputs[0].shape[-1], super().cost(*inputs).bytes)


@dataclass(frozen=True)
class Dot(Numeric):
    """`np.dot`: the sum over the last axis of `a` and the one before the last of `b`, or its only one."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        if not (a.ndim and b.ndim):
            return Multiply().infer(a, b)
        if b.ndim <= 2:
            return MatMul().infer(a, b)
        one = MatMul().infer(a, Spec(b.shape[-2:], b.dtype))
        return Spec((*a.shape[:-1], *b.shape[:-2], b.shape[-1]), one.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(np.dot(*alike(a, b)))

    def expand(self, a: Symbol, b: Symbol) -> Any:
        if not (a.ndim and b.ndim):
            return Multiply()(a, b)
        if b.ndim <= 2:
            return MatMul()(a, b)
        if b.spec.ragged:
            return NotImplemented  # Its rows cannot leave the first axis.
        *stack, depth, columns = b.shape
        if a.spec.ragged and not math.prod((*a.shape[1:-1], *stack, columns)):
            return NotImplemented  # A reshape cannot tell how many empty rows there are.
        by_depth = Transpose((b.ndim - 2, *range(b.ndim - 2), b.ndim - 1))(b)
        flat = MatMul()(a, Reshape((depth, math.prod(stack) * columns))(by_depth))
        rows = (-1, *a.shape[1:-1]) if a.spec.ragged else a.shape[:-1]
        return Reshape((*rows, *stack, columns))(flat)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1] if all(spec.ndim for spec in inputs) else 1

    def term_size(self, *inputs: Array) -> Array:
        return np.sqrt(self.reference(*(np.square(as_floats(x)) for x in inputs)))

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(
            2 * self.infer(*inputs).size * self.reduction_length(*inputs), super().cost(*inputs).bytes
        )
