"""Layers that mix tokens through a state of a fixed size, in place of attention."""

from typing import Any, Literal, NamedTuple

from hwrt.bricks.activations import Sigmoid, Silu, Softplus
from hwrt.bricks.arithmetic import Multiply
from hwrt.bricks.layers.basic import linear, norm_heads
from hwrt.bricks.layers.weights import Weights, weights_then_biases
from hwrt.bricks.naming import scope
from hwrt.bricks.projections import QkvProjection
from hwrt.bricks.recurrent import CausalConv1d, GatedDeltaRule


class RecurrentCache(NamedTuple):
    """A layer's state tensors, and the position and the slot of each row of a pass."""

    states: tuple[Any, ...]
    positions: Any
    slots: Any


def _convolve(x: Any, w: Weights, cache: RecurrentCache, activation: Literal["silu"] | None = None) -> Any:
    """Apply `CausalConv1d` over the layer's first state."""
    weight, *bias = weights_then_biases(w)
    inputs = cache.states[0], cache.positions, cache.slots
    return CausalConv1d(activation)(x, weight, *inputs, *bias, name=w.step("conv"))


def short_convolution(x: Any, w: Weights, cache: RecurrentCache) -> Any:
    """Apply LFM2's gated convolution: `out_proj(c * conv(b * x))`, where b, c and x are projections."""
    b, c, x = QkvProjection()(x, *weights_then_biases(w.b_proj, w.c_proj, w.x_proj), name=w.step("in_proj"))
    h = _convolve(Multiply()(b, x, name=w.step("conv_input")), w.conv, cache)
    return linear(Multiply()(c, h, name=w.step("conv_gated")), w.out_proj, "out_proj")


def gated_delta_net(x: Any, w: Weights, cache: RecurrentCache, rule: GatedDeltaRule, eps: float) -> Any:
    """Apply Gated DeltaNet. Its states are that of the convolution, and that of the `rule`.

    The logarithm of a head's decay is `w.decay_rate * softplus(a + w.dt_bias)`.
    """
    qkv, b, a = QkvProjection()(
        x, *weights_then_biases(w.in_proj_qkv, w.in_proj_b, w.in_proj_a), name=w.step("in_proj")
    )
    z = linear(x, w.in_proj_z, "in_proj_z")
    qkv = _convolve(qkv, w.conv, cache, "silu")
    with scope(w.step("gates")):
        log_decay, beta = Softplus()(a + w.dt_bias) * w.decay_rate, Sigmoid()(b)
    h = rule(qkv, log_decay, beta, cache.states[1], cache.positions, cache.slots, name=w.step("delta_rule"))
    h = norm_heads(h, w.norm, eps, "delta")
    with scope(w.step("delta_gated")):
        h = h * Silu()(z)
    return linear(h, w.out_proj, "out_proj")
