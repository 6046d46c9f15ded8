"""Rows of activations against a layer's weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.arithmetic import Add
from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float32, q8_0
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_PORTION_VALUES = 1 << 20


def projected_size(x: Array, weight: Array, block: int = q8_0.block) -> Array:
    """Return how large `x @ weight.T` would be if the signs of its terms were random.

    It is larger where an outlier coarsens its block's scale.
    """
    starts = np.arange(0, x.shape[-1], block)
    peaks = np.maximum.reduceat(np.square(x), starts, -1)
    energies = np.add.reduceat(np.square(weight), starts, -1)
    evenly = np.square(x).sum(-1, keepdims=True) * energies.sum(-1) / max(x.shape[-1], 1)
    size: Array = np.sqrt(np.maximum(evenly, peaks @ energies.T / 9))  # An ordinary peak is under 3 sigma.
    return size


class Projection(Brick):
    """Rows of activations against weights that are stored as (outputs, inputs).

    A kernel may round the activations to the weights' format, or to int8 blocks at the coarsest,
    and the tolerance allows for that.
    """

    may_round_activations = True

    def _project(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        require_floats(x=x, weight=weight, bias=bias)
        require(bias is None or bias.shape == weight.shape[:1], "bias must have one value for each output")
        require(
            weight.ndim == 2 and weight.shape[1:] == x.shape[-1:],
            f"weight must be (outputs, inputs) for rows of {x}, but is {weight}",
        )
        return Spec((*x.shape[:-1], weight.shape[0]))

    def _weights(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        return tuple(weight for weight in inputs[1:] if weight.ndim >= 2)

    def reduction_length(self, *inputs: Spec) -> int:
        return sum(weight.shape[-1] for weight in self._weights(inputs))

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        rounding = max(min(weight.dtype.epsilon, q8_0.epsilon) for weight in self._weights(inputs))
        return super().tolerance(*inputs, precision=precision) + 8 * rounding

    def cost(self, *inputs: Spec) -> Cost:
        x, weights = inputs[0], self._weights(inputs)
        rows = x.size // max(x.shape[-1], 1)
        return Cost(2 * rows * sum(weight.size for weight in weights), super().cost(*inputs).bytes)


@dataclass(frozen=True)
class Linear(Projection):
    """`x @ weight.T`, plus `bias` if it is given."""

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        return self._project(x, weight, bias)

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return x @ weight.T if bias is None else x @ weight.T + bias

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Any:
        return NotImplemented if bias is None else Add()(Linear()(x, weight), bias)

    def term_size(self, *inputs: Array) -> Array:
        return projected_size(inputs[0], inputs[1])

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        x, weight, *bias = inputs
        rows = max(1, _PORTION_VALUES // max(Spec.of(weight).shape[1], 1))
        for first in range(0, len(weight), rows):
            span = slice(first, first + rows)
            yield Portion((x, weight[span], *(widen(each, np.float32)[span] for each in bias)), (..., span))


def each_bias(biases: Sequence[Any], count: int) -> Sequence[Any]:
    """Return a bias or `None` for each of `count` weights."""
    require(len(biases) in (0, count), f"it takes a bias for each of its {count} weights, or none")
    return biases or [None] * count


@dataclass(frozen=True)
class QkvProjection(Projection):
    """Queries, keys and values: three `Linear`s of the same rows, with three biases or none."""

    def infer(self, x: Spec, query: Spec, key: Spec, value: Spec, *biases: Spec) -> tuple[Spec, ...]:
        pairs = zip((query, key, value), each_bias(biases, 3), strict=True)
        return tuple(self._project(x, *pair) for pair in pairs)

    def reference(self, x: Array, *weights: Array) -> tuple[Array, ...]:
        return tuple(Linear().reference(x, *weights[at::3]) for at in range(3))

    def expand(self, x: Symbol, *weights: Symbol) -> Any:
        return tuple(Linear()(x, *weights[at::3]) for at in range(3))

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return ("biases",) if inputs[4:] else ()

    def term_size(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(projected_size(inputs[0], weight) for weight in inputs[1:4])


@dataclass(frozen=True)
class GroupedLinear(Projection):
    """A `Linear` for each of the equal parts of a row, as for each head of attention.

    `x` is (rows, groups × inputs), `weight` is (groups, outputs, inputs), and the result is (rows, groups ×
    outputs).
    """

    def infer(self, x: Spec, weight: Spec) -> Spec:
        require_floats(x=x, weight=weight)
        require(x.ndim == 2 and weight.ndim == 3, "x must be a matrix, and weight (groups, outputs, inputs)")
        groups, outputs, inputs = weight.shape
        require(x.shape[1] == groups * inputs, f"rows of x must hold {groups} groups of {inputs} values")
        return Spec((x.shape[0], groups * outputs))

    def reference(self, x: Array, weight: Array) -> Array:
        return _by_group(Linear().reference, x, weight)

    def term_size(self, *inputs: Array) -> Array:
        return _by_group(projected_size, *inputs)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(2 * inputs[0].shape[0] * inputs[1].size, super().cost(*inputs).bytes)


def _by_group(function: Callable[[Array, Array], Array], x: Array, weight: Array) -> Array:
    groups, outputs, inputs = weight.shape
    parts, result = x.reshape(len(x), groups, inputs), np.empty((len(x), groups, outputs), x.dtype)
    for group in range(groups):
        result[:, group] = function(parts[:, group], weight[group])
    return result.reshape(len(x), groups * outputs)
