"""Gated feed-forward layers, such as SwiGLU and GeGLU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from hwrt.bricks.activations import Gelu, Sigmoid, Silu
from hwrt.bricks.arithmetic import Multiply
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Clip, Unary
from hwrt.bricks.operands import require_finite
from hwrt.bricks.projections import Linear, Projection, each_bias, projected_size
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

GateActivation = Literal["silu", "gelu", "gelu_tanh", "swiglu_oai"]

_UNARY: dict[str, Unary] = {"silu": Silu(), "gelu": Gelu(), "gelu_tanh": Gelu("tanh")}
_OAI_SLOPE = 1.702


@dataclass(frozen=True)
class GatedLinear(Projection):
    """`activation(x @ gate.T) * (x @ up.T)`. With two more inputs, each product gains a bias.

    "swiglu_oai" is gpt-oss's form. With `g` the first product clipped to at most `limit`, and `u` the second
    clipped to ±`limit`, it is `g * sigmoid(1.702 * g) * (u + 1)`. No other activation has a limit.
    """

    activation: GateActivation = "silu"
    limit: float = 7.0

    def infer(self, x: Spec, gate: Spec, up: Spec, *biases: Spec) -> Spec:
        known = get_args(GateActivation)
        require(self.activation in known, f"activation is {self.activation!r}, not one of {', '.join(known)}")
        require_finite(limit=self.limit)
        require(self.limit > 0, f"limit must be above 0, not {self.limit!r}")
        require(gate.shape == up.shape, f"gate and up must have one shape, but are {gate} and {up}")
        gate_bias, up_bias = each_bias(biases, 2)
        self._project(x, gate, gate_bias)
        return self._project(x, up, up_bias)

    def reference(self, x: Array, *weights: Array) -> Array:
        activated, ups = self._factors(*(Linear().reference(x, *weights[at::2]) for at in range(2)))
        hidden: Array = activated * ups
        return hidden

    def expand(self, x: Symbol, *weights: Symbol) -> Any:
        gates = Linear()(x, *weights[::2])
        if self.activation in _UNARY:
            return Multiply()(_UNARY[self.activation](gates), Linear()(x, *weights[1::2]))
        gates, ups = Clip(None, self.limit)(gates), Clip(-self.limit, self.limit)(Linear()(x, *weights[1::2]))
        return gates * Sigmoid()(gates * _OAI_SLOPE) * (ups + 1)

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return ("biases",) if inputs[3:] else ()

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the summed terms.

        Each factor's rounding is multiplied by the other factor, which rounding may have moved too.
        """
        x, *weights = inputs
        gate_size, up_size = projected_size(x, weights[0]), projected_size(x, weights[1])
        if biases := weights[2:]:  # Adding one rounds only once, but that shows where `u + 1` cancels.
            gate_size, up_size = np.hypot(gate_size, biases[0] / 16), np.hypot(up_size, biases[1] / 16)
        gates = Linear().reference(x, *weights[::2])
        activated, ups = self._factors(gates, Linear().reference(x, *weights[1::2]))
        # This is about the steepest slope nearby. The other activations turn sooner than silu.
        turn = 1 if self.activation == "silu" else _OAI_SLOPE
        slope = np.clip((turn * (gates + gate_size / 16) + 1) / 2, 0.1, 1.1)
        size: Array = np.hypot(gate_size * slope * np.hypot(ups, up_size / 16), up_size * activated)
        return size

    def cost(self, *inputs: Spec) -> Cost:
        return _with_gating(super().cost(*inputs), self.infer(*inputs))

    def _factors(self, gates: Array, ups: Array) -> tuple[Array, Array]:
        if self.activation in _UNARY:
            return _UNARY[self.activation].reference(gates), ups
        gates = np.minimum(gates, self.limit)
        return gates * Sigmoid().reference(_OAI_SLOPE * gates), np.clip(ups, -self.limit, self.limit) + 1


@dataclass(frozen=True)
class GatedFeedForward(Projection):
    """Llama's feed-forward layer: `GatedLinear`, then `Linear` by `down`. It takes three biases or none."""

    activation: GateActivation = "silu"
    limit: float = 7.0

    @property
    def gated(self) -> GatedLinear:
        return GatedLinear(self.activation, self.limit)

    def infer(self, x: Spec, gate: Spec, up: Spec, down: Spec, *biases: Spec) -> Spec:
        down_bias = each_bias(biases, 3)[2]
        return self._project(self.gated.infer(x, gate, up, *biases[:2]), down, down_bias)

    def reference(self, x: Array, gate: Array, up: Array, down: Array, *biases: Array) -> Array:
        return Linear().reference(self.gated.reference(x, gate, up, *biases[:2]), down, *biases[2:])

    def expand(self, x: Symbol, gate: Symbol, up: Symbol, down: Symbol, *biases: Symbol) -> Any:
        return Linear()(self.gated(x, gate, up, *biases[:2]), down, *biases[2:])

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return ("biases",) if inputs[4:] else ()

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the summed terms.

        The hidden values' errors add as if independent, or in step if that is beyond chance.
        """
        first, down = (*inputs[:3], *inputs[4:6]), inputs[3]
        sizes = self.gated.term_size(*first)
        independent, in_step = np.square(sizes) @ np.square(down).T, np.square(sizes @ down.T)
        inherited = np.maximum(independent, in_step - 4 * independent)
        size: Array = np.hypot(np.sqrt(inherited), projected_size(self.gated.reference(*first), down))
        return size

    def cost(self, *inputs: Spec) -> Cost:
        return _with_gating(super().cost(*inputs), self.gated.infer(*inputs[:3]))


def _with_gating(products: Cost, hidden: Spec) -> Cost:
    return Cost(products.operations + (Silu.effort + 1) * hidden.size, products.bytes)
