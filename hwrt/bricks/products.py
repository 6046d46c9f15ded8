"""Matrix products, and the layers that are made of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.elementwise import Multiply, Silu
from hwrt.bricks.operands import as_floats, broadcast, promote, require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import require
from hwrt.values.spec import Spec


def _term_size(a: Array, b: Array) -> Array:
    """How large `a @ b` would be if the signs of its terms were random."""
    a, b = np.square(as_floats(a)), np.square(as_floats(b))
    rows, columns = a.sum(-1, keepdims=True), b.sum(-2 if b.ndim > 1 else 0, keepdims=True)
    size: Array = np.sqrt(rows @ columns / max(a.shape[-1], 1))
    return size


@dataclass(frozen=True)
class MatMul(Brick):
    """`a @ b` as in NumPy: vectors, matrices, and stacks of matrices that broadcast."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        require(a.ndim and b.ndim, "a scalar has no matrix product; use Multiply")
        depth = b.shape[-2:][0]
        require(a.shape[-1] == depth, f"the inner sizes {a.shape[-1]} and {depth} differ")
        columns = b.shape[-1:] if b.ndim > 1 else ()
        return Spec((*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), promote(a, b))

    def reference(self, a: Array, b: Array) -> Array:
        return a @ b

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def term_size(self, *inputs: Array) -> Array:
        return _term_size(*inputs)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(2 * self.infer(*inputs).size * inputs[0].shape[-1], super().cost(*inputs).bytes)


class _Projection(Brick):
    """Rows of activations against weights that are stored as (outputs, inputs).

    A kernel may round the activations to the weights' format, and the tolerance allows for that.
    """

    def _project(self, x: Spec, weight: Spec) -> Spec:
        require_floats(x=x, weight=weight)
        require(
            weight.ndim == 2 and weight.shape[1:] == x.shape[-1:],
            f"weight must be (outputs, inputs) for rows of {x}, but is {weight}",
        )
        return Spec((*x.shape[:-1], weight.shape[0]))

    def reduction_length(self, *inputs: Spec) -> int:
        return sum(weight.shape[1] for weight in inputs[1:])

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        rounding = sum(weight.dtype.epsilon for weight in inputs[1:])
        return super().tolerance(*inputs, precision=precision) + 8 * rounding

    def cost(self, *inputs: Spec) -> Cost:
        x, *weights = inputs
        rows = x.size // max(x.shape[-1], 1)
        return Cost(2 * rows * sum(weight.size for weight in weights), super().cost(*inputs).bytes)


@dataclass(frozen=True)
class Linear(_Projection):
    """`x @ weight.T`."""

    def infer(self, x: Spec, weight: Spec) -> Spec:
        return self._project(x, weight)

    def reference(self, x: Array, weight: Array) -> Array:
        return x @ weight.T

    def term_size(self, *inputs: Array) -> Array:
        return _term_size(inputs[0], inputs[1].T)


@dataclass(frozen=True)
class QkvProjection(_Projection):
    """Queries, keys and values: three `Linear`s of the same rows."""

    def infer(self, x: Spec, query: Spec, key: Spec, value: Spec) -> tuple[Spec, ...]:
        return tuple(self._project(x, weight) for weight in (query, key, value))

    def reference(self, x: Array, query: Array, key: Array, value: Array) -> tuple[Array, ...]:
        return x @ query.T, x @ key.T, x @ value.T

    def expand(self, x: Symbol, query: Symbol, key: Symbol, value: Symbol) -> Any:
        return Linear()(x, query), Linear()(x, key), Linear()(x, value)

    def term_size(self, *inputs: Array) -> Array:
        sizes = _term_size(inputs[0], np.concatenate(inputs[1:]).T)
        return np.asarray(sizes.max(-1, keepdims=True, initial=0))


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
        x, gate, up = inputs  # Each factor's rounding is multiplied by the other factor.
        size: Array = _term_size(x, gate.T) * np.abs(x @ up.T) + _term_size(x, up.T) * np.abs(x @ gate.T)
        return size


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
        *first, down = inputs
        return _term_size(np.abs(GatedLinear().reference(*first)) + GatedLinear().term_size(*first), down.T)
