"""Matrix products, and the layers that are made of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.activations import Silu
from hwrt.bricks.arithmetic import Add, Multiply
from hwrt.bricks.base import Brick, Numeric, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.layout import Reshape, Transpose
from hwrt.bricks.operands import alike, as_floats, broadcast, promote, require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float32, q8_0
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_PORTION_VALUES = 1 << 20


def _term_size(a: Array, b: Array) -> Array:
    """Return how large `a @ b` would be if the signs of its terms were random."""
    a, b = np.square(as_floats(a)), np.square(as_floats(b))
    rows, columns = a.sum(-1, keepdims=True), b.sum(-2 if b.ndim > 1 else 0, keepdims=True)
    size: Array = np.sqrt(rows @ columns / max(a.shape[-1], 1))
    return size


def _projected_size(x: Array, weight: Array) -> Array:
    """Like `_term_size` for `x @ weight.T`, but larger where an outlier coarsens its block's scale."""
    starts = np.arange(0, x.shape[-1], q8_0.block)
    peaks = np.maximum.reduceat(np.square(x), starts, -1)
    energies = np.add.reduceat(np.square(weight), starts, -1)
    evenly = np.square(x).sum(-1, keepdims=True) * energies.sum(-1) / max(x.shape[-1], 1)
    size: Array = np.sqrt(np.maximum(evenly, peaks @ energies.T / 9))  # An ordinary peak is under 3 sigma.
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


class _Projection(Brick):
    """Rows of activations against weights that are stored as (outputs, inputs).

    A kernel may round the activations to the weights' format, or to int8 blocks at the coarsest,
    and the tolerance allows for that.
    """

    may_round_activations = True

    def _project(self, x: Spec, weight: Spec) -> Spec:
        require_floats(x=x, weight=weight)
        require(
            weight.ndim == 2 and weight.shape[1:] == x.shape[-1:],
            f"weight must be (outputs, inputs) for rows of {x}, but is {weight}",
        )
        return Spec((*x.shape[:-1], weight.shape[0]))

    def _weights(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        return tuple(weight for weight in inputs[1:] if weight.ndim == 2)

    def reduction_length(self, *inputs: Spec) -> int:
        return sum(weight.shape[1] for weight in self._weights(inputs))

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        rounding = max(min(weight.dtype.epsilon, q8_0.epsilon) for weight in self._weights(inputs))
        return super().tolerance(*inputs, precision=precision) + 8 * rounding

    def cost(self, *inputs: Spec) -> Cost:
        x, weights = inputs[0], self._weights(inputs)
        rows = x.size // max(x.shape[-1], 1)
        return Cost(2 * rows * sum(weight.size for weight in weights), super().cost(*inputs).bytes)


@dataclass(frozen=True)
class Linear(_Projection):
    """`x @ weight.T`, plus `bias` if it is given."""

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        require_floats(bias=bias)
        require(bias is None or bias.shape == weight.shape[:1], "bias must have one value for each output")
        return self._project(x, weight)

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return x @ weight.T if bias is None else x @ weight.T + bias

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Any:
        return NotImplemented if bias is None else Add()(Linear()(x, weight), bias)

    def term_size(self, *inputs: Array) -> Array:
        return _projected_size(inputs[0], inputs[1])

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        x, weight, *bias = inputs
        rows = max(1, _PORTION_VALUES // max(Spec.of(weight).shape[1], 1))
        for first in range(0, len(weight), rows):
            span = slice(first, first + rows)
            yield Portion((x, weight[span], *(widen(each, np.float32)[span] for each in bias)), (..., span))


@dataclass(frozen=True)
class QkvProjection(_Projection):
    """Queries, keys and values: three `Linear`s of the same rows."""

    def infer(self, x: Spec, query: Spec, key: Spec, value: Spec) -> tuple[Spec, ...]:
        return tuple(self._project(x, weight) for weight in (query, key, value))

    def reference(self, x: Array, query: Array, key: Array, value: Array) -> tuple[Array, ...]:
        return x @ query.T, x @ key.T, x @ value.T

    def expand(self, x: Symbol, query: Symbol, key: Symbol, value: Symbol) -> Any:
        return Linear()(x, query), Linear()(x, key), Linear()(x, value)

    def term_size(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(_projected_size(inputs[0], weight) for weight in inputs[1:])


@dataclass(frozen=True)
class GatedLinear(_Projection):
    """`silu(x @ gate.T) * (x @ up.T)`."""

    def infer(self, x: Spec, gate: Spec, up: Spec) -> Spec:
        require(gate.shape == up.shape, f"gate and up must have one shape, but are {gate} and {up}")
        self._project(x, gate)
        return self._project(x, up)

    def reference(self, x: Array, gate: Array, up: Array) -> Array:
        hidden: Array = Silu().reference(x @ gate.T) * (x @ up.T)
        return hidden

    def expand(self, x: Symbol, gate: Symbol, up: Symbol) -> Any:
        return Multiply()(Silu()(Linear()(x, gate)), Linear()(x, up))

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the summed terms.

        Each factor's rounding is multiplied by the other factor, which rounding may have moved too.
        """
        x, gate, up = inputs
        gate_size, up_size, gates = _projected_size(x, gate), _projected_size(x, up), x @ gate.T
        slope = np.clip((gates + gate_size / 16 + 1) / 2, 0.1, 1.1)  # about the steepest of silu nearby
        by_gate = gate_size * slope * np.hypot(x @ up.T, up_size / 16)
        size: Array = np.hypot(by_gate, up_size * Silu().reference(gates))
        return size

    def cost(self, *inputs: Spec) -> Cost:
        return _with_gating(super().cost(*inputs), self.infer(*inputs))


@dataclass(frozen=True)
class GatedFeedForward(_Projection):
    """Llama's feed-forward layer: `GatedLinear`, then `Linear` by `down`."""

    def infer(self, x: Spec, gate: Spec, up: Spec, down: Spec) -> Spec:
        return self._project(GatedLinear().infer(x, gate, up), down)

    def reference(self, x: Array, gate: Array, up: Array, down: Array) -> Array:
        return GatedLinear().reference(x, gate, up) @ down.T

    def expand(self, x: Symbol, gate: Symbol, up: Symbol, down: Symbol) -> Any:
        return Linear()(GatedLinear()(x, gate, up), down)

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the summed terms.

        The hidden values' errors add as if independent, or in step if that is beyond chance.
        """
        *first, down = inputs
        sizes = GatedLinear().term_size(*first)
        independent, in_step = np.square(sizes) @ np.square(down).T, np.square(sizes @ down.T)
        inherited = np.maximum(independent, in_step - 4 * independent)
        size: Array = np.hypot(np.sqrt(inherited), _projected_size(GatedLinear().reference(*first), down))
        return size

    def cost(self, *inputs: Spec) -> Cost:
        return _with_gating(super().cost(*inputs), GatedLinear().infer(*inputs[:3]))


def _with_gating(products: Cost, hidden: Spec) -> Cost:
    return Cost(products.operations + (Silu.effort + 1) * hidden.size, products.bytes)
