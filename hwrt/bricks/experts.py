"""The feed-forward layers of the experts that a router chose.

The weights of all experts are one stack, (experts, outputs, inputs), of which only the chosen are read.
`experts` is (rows, k), and an id of -1 in it is no expert: one whose output is zero.
Biases are optional. They follow the weights, one for each, as (experts, outputs).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.gated import GateActivation, GatedFeedForward, GatedLinear
from hwrt.bricks.operands import require_floats, require_in_range, require_integers
from hwrt.bricks.projections import Linear
from hwrt.bricks.routing import NO_EXPERT
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import require
from hwrt.values.spec import Spec


def _groups(experts: Array, count: int) -> Iterator[tuple[int, Array, Array]]:
    """Yield each expert that was chosen, with the rows that chose it and the slots in which they did."""
    require_in_range(experts[experts.astype(np.int64) != NO_EXPERT], count)
    for expert in np.unique(experts).tolist():
        if expert != NO_EXPERT:
            rows, slots = np.nonzero(experts == expert)
            yield expert, rows, slots


def _by_slot(function: Callable[..., Array], x: Array, experts: Array, *stacks: Array) -> Array:
    """Apply `function(rows, *weights)` for each route, and return (rows, k, outputs).

    `x` may have a row for each.
    """
    output = np.zeros((*experts.shape, stacks[-1].shape[1]), x.dtype)
    for expert, rows, slots in _groups(experts, len(stacks[0])):
        given = x[rows] if x.ndim == 2 else x[rows, slots]
        output[rows, slots] = function(given, *(stack[expert] for stack in stacks))
    return output


def _mixed(outputs: Array, gates: Array) -> Array:
    mixed: Array = (outputs * gates[..., None]).sum(1)
    return mixed


class _Experts(Brick):
    """A dense brick, applied to each row with the weights of each of its experts."""

    may_round_activations = True

    _first_stack: int
    """The inputs from this one on are stacks of weights, and then of biases."""
    _weights: int

    @property
    def _dense(self) -> Brick:
        raise NotImplementedError

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return ("biases",) if inputs[self._first_stack + self._weights :] else ()

    def _one_expert(self, x: Spec, experts: Spec, *rest: Spec) -> tuple[Spec, ...]:
        """Return the dense brick's inputs, for all routes and one expert's weights."""
        stacks = rest[self._first_stack - 2 :]
        require_integers(experts=experts)
        require(experts.ndim == 2, f"experts must be (rows, k), but is {experts}")
        require(x.shape[:-1] == experts.shape[: x.ndim - 1], f"{experts} does not route the rows of {x}")
        require(
            all(
                stack.ndim == 3 and stack.shape[0] == stacks[0].shape[0] for stack in stacks[: self._weights]
            ),
            "the weights must be stacks of (experts, outputs, inputs), with the same experts",
        )
        require(
            all(bias.ndim == 2 and bias.shape[0] == stacks[0].shape[0] for bias in stacks[self._weights :]),
            "the biases must be (experts, outputs), with the experts of the weights",
        )
        for gates in rest[: self._first_stack - 2]:
            require_floats(gates=gates)
            require(gates.shape == experts.shape, f"gates must have a weight for each route, but is {gates}")
        return Spec((experts.size, x.shape[-1]), x.dtype), *(Spec(s.shape[1:], s.dtype) for s in stacks)

    def _width(self, *inputs: Spec) -> int:
        width: int = self._dense.infer(*self._one_expert(*inputs)).shape[1]
        return width

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        mixing = inputs[1].shape[1] * precision.epsilon
        return self._dense.tolerance(*self._one_expert(*inputs), precision=precision) + mixing

    def cost(self, *inputs: Spec) -> Cost:
        """Count as many experts as routes at random would choose."""
        stacks, (rows, k) = inputs[self._first_stack :], inputs[1].shape
        chosen = 1 - (1 - min(k / max(stacks[0].shape[0], 1), 1)) ** rows
        unread = (1 - chosen) * sum(stack.nbytes for stack in stacks)
        operations = self._dense.cost(*self._one_expert(*inputs)).operations
        return Cost(operations, super().cost(*inputs).bytes - int(unread))

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        """Check the run in one portion, without the experts that no row chose."""
        x, experts, *rest = inputs
        gates, stacks = rest[: self._first_stack - 2], rest[self._first_stack - 2 :]
        chosen = [expert for expert, _, _ in _groups(experts, len(stacks[0]))]
        renumbered = np.where(np.isin(experts, chosen), np.searchsorted(chosen, experts), NO_EXPERT)
        yield Portion((x, renumbered, *gates, *(stack[chosen] for stack in stacks)))


@dataclass(frozen=True)
class ExpertGatedLinear(_Experts):
    """`GatedLinear` of each row by each of its experts: (rows, k, outputs)."""

    activation: GateActivation = "silu"
    limit: float = 7.0

    _first_stack, _weights = 2, 2

    @property
    def _dense(self) -> GatedLinear:
        return GatedLinear(self.activation, self.limit)

    def infer(self, x: Spec, experts: Spec, gate: Spec, up: Spec, *biases: Spec) -> Spec:
        _require_rank(x, 2, "(rows, inputs)")
        return Spec((*experts.shape, self._width(x, experts, gate, up, *biases)))

    def reference(self, x: Array, experts: Array, *stacks: Array) -> Array:
        return _by_slot(self._dense.reference, x, experts, *stacks)

    def term_size(self, *inputs: Array) -> Array:
        return _by_slot(self._dense.term_size, *inputs)


@dataclass(frozen=True)
class ExpertLinear(_Experts):
    """`Linear` of `x[row, slot]` by that slot's expert, summed over a row's slots with their `gates`."""

    _first_stack, _weights = 3, 1

    @property
    def _dense(self) -> Linear:
        return Linear()

    def infer(self, x: Spec, experts: Spec, gates: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        _require_rank(x, 3, "(rows, k, inputs)")
        return Spec((x.shape[0], self._width(x, experts, gates, weight, *([bias] if bias else []))))

    def reference(self, x: Array, experts: Array, gates: Array, *stacks: Array) -> Array:
        return _mixed(_by_slot(self._dense.reference, x, experts, *stacks), gates)

    def term_size(self, *inputs: Array) -> Array:
        return _mixed_size(self._dense, inputs)


@dataclass(frozen=True)
class ExpertFeedForward(_Experts):
    """`GatedFeedForward` of each row by each of its experts, summed with their `gates`."""

    activation: GateActivation = "silu"
    limit: float = 7.0

    _first_stack, _weights = 3, 3

    @property
    def _dense(self) -> GatedFeedForward:
        return GatedFeedForward(self.activation, self.limit)

    def infer(
        self, x: Spec, experts: Spec, gates: Spec, gate: Spec, up: Spec, down: Spec, *biases: Spec
    ) -> Spec:
        _require_rank(x, 2, "(rows, inputs)")
        return Spec((x.shape[0], self._width(x, experts, gates, gate, up, down, *biases)))

    def reference(self, x: Array, experts: Array, gates: Array, *stacks: Array) -> Array:
        return _mixed(_by_slot(self._dense.reference, x, experts, *stacks), gates)

    def expand(self, x: Symbol, experts: Symbol, gates: Symbol, *stacks: Symbol) -> Any:
        gate, up, down, *biases = stacks
        hidden = ExpertGatedLinear(self.activation, self.limit)(x, experts, gate, up, *biases[:2])
        return ExpertLinear()(hidden, experts, gates, down, *biases[2:])

    def term_size(self, *inputs: Array) -> Array:
        return _mixed_size(self._dense, inputs)


def _require_rank(x: Spec, rank: int, axes: str) -> None:
    require(x.ndim == rank, f"x must be {axes}, but is {x}")


def _mixed_size(dense: Any, inputs: Sequence[Array]) -> Array:
    """Estimate the size of the mixed terms.

    Different experts err independently. An expert in several slots of a row errs in step.
    """
    x, experts, gates, *stacks = inputs
    repeats = (experts[:, :, None] == experts[:, None, :]).sum(-1)
    sizes = _by_slot(dense.term_size, x, experts, *stacks)
    if stacks[-1].ndim == 2:  # The last biases of a row's experts may cancel, after each sum was rounded.
        sizes = np.hypot(sizes, _by_slot(lambda rows, bias: bias / 4, x, experts, stacks[-1]))
    return np.sqrt(_mixed(np.square(sizes), np.square(gates) * repeats))
