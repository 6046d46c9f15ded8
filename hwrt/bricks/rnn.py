"""The classic recurrent layers, over whole sequences. Their weights are laid out as ONNX has them.

`x` is (steps, batch, inputs), and the output is (steps, batch, directions × hidden). With `batch_first`, the
first two axes of both change places. With g gates:

    weight       (directions, g × hidden, inputs)
    recurrence   (directions, g × hidden, hidden)
    bias         (directions, 2 × g × hidden): that of the weight, and then that of the recurrence
    each state   (directions, batch, hidden), before the first step, or after the last
    lengths      (batch,)

A sequence has only its first `lengths` steps, so the reverse direction starts at the last of those. Beyond
them its output is zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from hwrt.bricks.activations import Elu, LeakyRelu, Relu, Sigmoid, Softplus
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Clip, Tanh
from hwrt.bricks.indexing import Take
from hwrt.bricks.layout import BroadcastTo, Concatenate
from hwrt.bricks.logic import Where
from hwrt.bricks.operands import require_floats, require_in_range, require_integers
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

Activation: TypeAlias = str | tuple[str, float] | tuple[str, float, float]
"""A name, or a name with its alpha and its beta."""


def apply_brick(brick: Brick, *inputs: Any) -> Any:
    """Apply a brick to symbols or to arrays, so that the reference and the expansion share their code."""
    return brick(*inputs) if any(isinstance(x, Symbol) for x in inputs) else brick.reference(*inputs)


RNN_ACTIVATIONS: Mapping[str, tuple[float, ...]] = {
    **dict.fromkeys(("sigmoid", "tanh", "relu", "softsign", "softplus"), ()),
    "affine": (1.0, 0.0),
    "leaky_relu": (0.01,),
    "thresholded_relu": (1.0,),
    "scaled_tanh": (1.0, 1.0),
    "hard_sigmoid": (0.2, 0.5),
    "elu": (1.0,),
}
"""Each activation with the defaults of its alpha and beta. Kernels know one by its index here."""

_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "sigmoid": lambda x: apply_brick(Sigmoid(), x),
    "tanh": lambda x: apply_brick(Tanh(), x),
    "relu": lambda x: apply_brick(Relu(), x),
    "softsign": lambda x: x / (abs(x) + 1),
    "softplus": lambda x: apply_brick(Softplus(), x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leaky_relu": lambda x, alpha: apply_brick(LeakyRelu(alpha), x),
    "thresholded_relu": lambda x, alpha: apply_brick(Where(), x > alpha, x, np.zeros((), np.float32)),
    "scaled_tanh": lambda x, alpha, beta: apply_brick(Tanh(), x * beta) * alpha,
    "hard_sigmoid": lambda x, alpha, beta: apply_brick(Clip(0, 1), x * alpha + beta),
    "elu": lambda x, alpha: apply_brick(Elu(alpha), x),
}
_DIRECTIONS = ("forward", "reverse", "bidirectional")
_NUDGE = 2.0**-20
"""The relative change of the inputs by which a check finds how much the steps magnify an error."""


def _complete(activation: Activation) -> tuple[Any, ...]:
    """Return an activation as its name and all of its parameters."""
    name, *given = (activation,) if isinstance(activation, str) else activation
    require(name in RNN_ACTIVATIONS, f"the activation {name!r} is not one of {', '.join(RNN_ACTIVATIONS)}")
    defaults = RNN_ACTIVATIONS[name]
    require(
        len(given) <= len(defaults) and all(isinstance(x, Real) and math.isfinite(x) for x in given),
        f"the activation {name} takes {len(defaults)} finite parameters, not {given}",
    )
    return name, *map(float, given), *defaults[len(given) :]


class _Direction(NamedTuple):
    """What the steps of one direction share."""

    recurrence: Any
    """Transposed, as (hidden, gates × hidden)."""
    bias: Any
    peepholes: Any
    activations: Sequence[Callable[[Any], Any]]


@dataclass(frozen=True)
class RecurrentLayer(Brick):
    """The base of `Lstm`, `Gru` and `Rnn`.

    `activations` replaces the usual ones, for all directions or for each in turn. `clip` limits each gate's
    sum to ±`clip` before its activation.
    """

    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    batch_first: bool = False
    activations: Sequence[Activation] | None = None
    clip: float | None = None

    unrolls = True

    gates: ClassVar[int]
    states: ClassVar[int] = 1
    usual_activations: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if isinstance(self.activations, list | tuple):
            frozen = tuple(tuple(each) if isinstance(each, list) else each for each in self.activations)
            object.__setattr__(self, "activations", frozen)

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def all_activations(self) -> list[tuple[Any, ...]]:
        """Return the activations of each direction in turn, each as its name and its parameters."""
        given, count = (
            self.usual_activations if self.activations is None else self.activations,
            len(self.usual_activations),
        )
        require(
            isinstance(given, tuple) and len(given) in (count, count * self.directions),
            f"activations must list {count} for all directions or for each, not {given!r}",
        )
        return list(map(_complete, given)) * (count * self.directions // len(given))

    def activation_codes(self) -> list[int]:
        """Return for a kernel each activation's index, and the bits of its alpha and its beta in float32."""
        codes = []
        for name, *parameters in self.all_activations():
            bits = np.array([*parameters, 0, 0][:2], np.float32).view(np.uint32)
            codes += [list(RNN_ACTIVATIONS).index(name), *bits.tolist()]
        return codes

    def _specs(self, x: Spec, weight: Spec, recurrence: Spec, *optional: Spec | None) -> tuple[Spec, ...]:
        bias, *states, lengths = optional
        require(self.direction in _DIRECTIONS, f"direction is {self.direction!r}, not one of {_DIRECTIONS}")
        require(self.clip is None or self.clip > 0, f"clip must be above 0, not {self.clip!r}")
        self.all_activations()
        require_floats(x=x, weight=weight, recurrence=recurrence, bias=bias)
        require(x.ndim == recurrence.ndim == 3, "x and the recurrence must have three axes")
        ways, hidden, batch = self.directions, recurrence.shape[2], x.shape[0 if self.batch_first else 1]
        rows, state = self.gates * hidden, Spec((ways, batch, hidden))
        require(recurrence.shape[:2] == (ways, rows), f"the recurrence must be ({ways}, {rows}, {hidden})")
        require(
            weight.shape == (ways, rows, x.shape[2]), f"the weight must be ({ways}, {rows}, {x.shape[2]})"
        )
        require(bias is None or bias.shape == (ways, 2 * rows), f"the bias must be ({ways}, {2 * rows})")
        for each in states:
            require_floats(state=each)
            require(each is None or each.shape == state.shape, f"a state must be ({ways}, batch, {hidden})")
        if lengths is not None:
            require_integers(lengths=lengths)
            require(lengths.shape == (batch,), "each sequence of the batch needs one length")
        return Spec((*x.shape[:2], ways * hidden)), *[state] * self.states

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        x, lengths = inputs[0], inputs[4 + self.states : 5 + self.states]
        if lengths:
            require_in_range(lengths[0], x.shape[bool(self.batch_first)] + 1)
        return self._run(*inputs)

    def expand(self, *inputs: Symbol) -> Any:
        """Unroll the steps."""
        x, at = inputs[0], 4 + self.states
        if any(each.spec.ragged for each in inputs):
            return NotImplemented
        parts = [each.astype("float32") if each.dtype.is_narrow_float else each for each in inputs]
        if parts[at:]:  # `Take` checks them, but would count a negative one back.
            limit, lengths = x.shape[bool(self.batch_first)] + 1, parts[at].astype("int64")
            parts[at] = Take()(np.arange(limit), Where()(lengths < 0, lengths - limit, lengths))
        return self._run(*parts)

    def _run(self, x: Any, weight: Any, recurrence: Any, *optional: Any) -> tuple[Any, ...]:
        given_or_none: list[Any] = [*optional, *[None] * (self.states + 3 - len(optional))]
        bias, *firsts, lengths, peepholes = given_or_none
        x = x.transpose(1, 0, 2) if self.batch_first else x
        (steps, batch, _), (_, rows, hidden) = x.shape, recurrence.shape
        functions, count = list(map(_bound, self.all_activations())), len(self.usual_activations)
        zero = np.zeros((), x.dtype.storage if isinstance(x, Symbol) else x.dtype)
        zeros = (
            BroadcastTo((batch, hidden))(zero)
            if isinstance(x, Symbol)
            else np.zeros((batch, hidden), x.dtype)
        )
        outputs, lasts = [], []
        for way in range(self.directions):
            given = self._projected(x, weight, way)
            given = given if bias is None else given + bias[way, :rows]
            own = _Direction(
                recurrence[way].T,
                None if bias is None else bias[way, rows:],
                None if peepholes is None else peepholes[way].reshape(3, hidden),
                functions[way * count : (way + 1) * count],
            )
            states, shown = [zeros if first is None else first[way] for first in firsts], []
            order = -1 if way or self.direction == "reverse" else 1
            for step in range(steps)[::order]:
                new = self._step(own, given[step], *states)
                output = new[0]
                if lengths is not None:
                    is_on = (lengths > step)[:, None]
                    output = apply_brick(Where(), is_on, output, zero)
                    new = [apply_brick(Where(), is_on, *pair) for pair in zip(new, states, strict=True)]
                states = list(new)
                shown.append(output[None])
            outputs.append(apply_brick(Concatenate(), *shown[::order] or [zeros[None][:0]]))
            lasts.append([state[None] for state in states])
        output = apply_brick(Concatenate(2), *outputs)
        ends = (apply_brick(Concatenate(), *each) for each in zip(*lasts, strict=True))
        return output.transpose(1, 0, 2) if self.batch_first else output, *ends

    def _projected(self, x: Any, weight: Any, way: int) -> Any:
        """Return all steps' products with one direction's weight."""
        steps, batch, width = x.shape
        return (x.reshape(steps * batch, width) @ weight[way].T).reshape(steps, batch, weight.shape[1])

    def _step(self, own: _Direction, given: Any, *states: Any) -> Sequence[Any]:
        """Return the next states, from one step's product with the weight."""
        raise NotImplementedError

    def _clipped(self, sums: Any) -> Any:
        return sums if self.clip is None else apply_brick(Clip(-self.clip, self.clip), sums)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[2] + inputs[2].shape[2]

    def term_size(self, *inputs: Array) -> tuple[Array, ...]:
        """Return for each sequence the size of its results, plus how much its steps magnify a small error.

        A recurrence may damp its rounding errors or let them grow, so that is measured.
        """
        random, exact = np.random.default_rng(0), self.reference(*inputs)
        batch_axes, parts = [int(not self.batch_first), *[1] * self.states], [np.abs(each) for each in exact]
        for _ in range(2):
            nudged = (
                x * (1 + _NUDGE * random.choice([-1, 1], x.shape)) if x.dtype.kind == "f" else x
                for x in inputs
            )
            for part, right, found in zip(parts, exact, self._run(*nudged), strict=True):
                part += np.abs(found - right) / _NUDGE
        sizes = [
            np.moveaxis(np.nan_to_num(part, posinf=0), axis, 0).max((1, 2), initial=0)
            for part, axis in zip(parts, batch_axes, strict=True)
        ]
        size = np.max(sizes, 0)
        return tuple(size[:, None] if axis else size[:, None, None] for axis in batch_axes)

    def cost(self, *inputs: Spec) -> Cost:
        (x, weight, recurrence), rows = inputs[:3], inputs[0].shape[0] * inputs[0].shape[1]
        by_row = 2 * (weight.size + recurrence.size) + Tanh.effort * recurrence.shape[0] * recurrence.shape[1]
        # Each step reads the recurrence again, which takes as long as a few more rows would.
        waits = 8 * x.shape[bool(self.batch_first)] * recurrence.size
        return Cost(rows * by_row + waits, super().cost(*inputs).bytes)


def _bound(activation: tuple[Any, ...]) -> Callable[[Any], Any]:
    name, *parameters = activation
    return lambda x: _FUNCTIONS[name](x, *parameters)


def _recur(own: _Direction, h: Any, columns: slice = slice(None)) -> Any:
    sums = h @ own.recurrence[:, columns]
    return sums if own.bias is None else sums + own.bias[columns]


@dataclass(frozen=True)
class Lstm(RecurrentLayer):
    """A layer of long short-term memory. It gives the output, and the last `h` and `c`.

    The gates are in the order input, output, forget, cell. With s for a gate's two products and biases, and
    the activations F, G and H, by default sigmoid, tanh and tanh:

        i, f = F(s_i + p_i * c), F(s_f + p_f * c)
        c = f * c + i * G(s_c)
        h = F(s_o + p_o * c) * H(c)

    `peepholes` is (directions, 3 × hidden), and holds p_i, p_o and p_f. With `input_forget`, f is `1 - i`.
    """

    input_forget: bool = False

    gates, states, usual_activations = 4, 2, ("sigmoid", "tanh", "tanh")

    def infer(
        self,
        x: Spec,
        weight: Spec,
        recurrence: Spec,
        bias: Spec | None = None,
        h: Spec | None = None,
        c: Spec | None = None,
        lengths: Spec | None = None,
        peepholes: Spec | None = None,
    ) -> tuple[Spec, ...]:
        specs = self._specs(x, weight, recurrence, bias, h, c, lengths)
        require_floats(peepholes=peepholes)
        shape = (self.directions, 3 * recurrence.shape[2])
        require(peepholes is None or peepholes.shape == shape, f"the peepholes must be {shape}")
        return specs

    def _step(self, own: _Direction, given: Any, *states: Any) -> Sequence[Any]:
        (h, c), (gate_function, cell_function, output_function) = states, own.activations
        sums = (given + _recur(own, h)).reshape(h.shape[0], 4, h.shape[1])

        def gate(at: int, c: Any) -> Any:
            total = sums[:, at] if own.peepholes is None else sums[:, at] + own.peepholes[at] * c
            return gate_function(self._clipped(total))

        taken = gate(0, c)
        c = (1 - taken if self.input_forget else gate(2, c)) * c + taken * cell_function(
            self._clipped(sums[:, 3])
        )
        return gate(1, c) * output_function(c), c


class _OneState(RecurrentLayer):
    def infer(
        self,
        x: Spec,
        weight: Spec,
        recurrence: Spec,
        bias: Spec | None = None,
        h: Spec | None = None,
        lengths: Spec | None = None,
    ) -> tuple[Spec, ...]:
        return self._specs(x, weight, recurrence, bias, h, lengths)


@dataclass(frozen=True)
class Gru(_OneState):
    """A layer of gated recurrent units. It gives the output and the last `h`.

    The gates are in the order update, reset, new. With W and R for a gate's two products with their biases,
    and the activations F and G, by default sigmoid and tanh:

        z, r = F(W_z(x) + R_z(h)), F(W_r(x) + R_r(h))
        h = z * h + (1 - z) * G(W_n(x) + r * R_n(h))

    That is PyTorch's form. Without `linear_before_reset`, the last term is `R_n(r * h)`.
    """

    linear_before_reset: bool = True

    gates, usual_activations = 3, ("sigmoid", "tanh")

    def _step(self, own: _Direction, given: Any, *states: Any) -> Sequence[Any]:
        (h,), (gate_function, new_function) = states, own.activations
        hidden = h.shape[1]
        first, last = slice(2 * hidden), slice(2 * hidden, None)
        gates = gate_function(self._clipped(given[:, first] + _recur(own, h, first)))
        kept, reset = gates[:, :hidden], gates[:, hidden:]
        past = reset * _recur(own, h, last) if self.linear_before_reset else _recur(own, reset * h, last)
        return [kept * h + (1 - kept) * new_function(self._clipped(given[:, last] + past))]


@dataclass(frozen=True)
class Rnn(_OneState):
    """A plain layer, `h = F(W(x) + R(h))`, by default with tanh. It gives the output and the last `h`."""

    gates, usual_activations = 1, ("tanh",)

    def _step(self, own: _Direction, given: Any, *states: Any) -> Sequence[Any]:
        return [own.activations[0](self._clipped(given + _recur(own, states[0])))]
