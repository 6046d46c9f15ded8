"""ONNX Runtime's mixture of experts. Only the experts that a token chooses are read."""

import math
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.multiple_outputs import trace_all
from hwrt.onnx.operators.elementwise import swish
from hwrt.onnx.operators.products import grouped_product
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Value, add, apply, as_matrix, multiply, reshape, sliced

_ACTIVATIONS = {"relu": bricks.Relu(), "gelu": bricks.Gelu("tanh"), "silu": bricks.Silu()}


@operator("com.microsoft.MoE")
def mixture_of_experts(
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None,
    down: Value,
    down_bias: Value | None = None,
    up: Value | None = None,
    up_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Literal["relu", "gelu", "silu", "swiglu", "identity"] = "relu",
    k: int = 1,
    normalize_routing_weights: Flag = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Value:
    """With `swiglu_fusion` `first` has the rows of `up` too: in turns with its own, or after them."""
    rows = as_matrix(x, x.ndim - 1)
    experts, gates = trace_all(bricks.TopKRouter(k, bool(normalize_routing_weights)), logits)
    hidden = grouped_product(rows, first, experts, first_bias, transB=1)
    linear = None if up is None else grouped_product(rows, up, experts, up_bias, transB=1)
    if activation_type == "swiglu":
        require(linear is None if swiglu_fusion else linear is not None, "SwiGLU needs one linear projection")
        if linear is None:
            half = hidden.shape[2] // 2
            parts = (np.s_[::2], np.s_[1::2]) if swiglu_fusion == 1 else (np.s_[:half], np.s_[half:])
            hidden, linear = (sliced(hidden, 2, part) for part in parts)
        hidden = swish(apply(bricks.Clip(None, swiglu_limit), hidden), alpha=activation_alpha)
        linear = add(apply(bricks.Clip(-swiglu_limit, swiglu_limit), linear), activation_beta)
    elif activation_type != "identity":
        hidden = apply(_ACTIVATIONS[activation_type], hidden)
    hidden = hidden if linear is None else multiply(hidden, linear)
    biases = [] if down_bias is None else [down_bias]
    return reshape(apply(bricks.ExpertLinear(), hidden, experts, gates, down, *biases), x.shape)
