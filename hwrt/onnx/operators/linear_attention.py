"""The recurrent layers of hybrid language models, whose state is an input and an output."""

from typing import Literal

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.multiple_outputs import trace_all
from hwrt.onnx.operators.grouped_queries import normalized_by_head
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.operators.windows import conv
from hwrt.onnx.values import Value, add, apply, broadcast_to, concatenate, full, multiply, reshape, sliced


@operator("com.microsoft.CausalConvWithState", outputs=2)
@operator("CausalConvWithState", outputs=2)
def causal_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    channels_last: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> tuple[Value, Value]:
    require(x.ndim == weight.ndim == 3 and dilation > 0, "it needs three axes, and a positive dilation")
    batch, channels, length = x.shape
    shape = (batch, channels, (weight.shape[2] - 1) * dilation)
    require(past_state is None or past_state.shape == shape, "the state is not what the kernel reaches")
    history = concatenate([full(shape, 0, x) if past_state is None else past_state, x], 2)
    result = conv(history, weight, bias, dilations=(dilation,), group=channels) if length else x
    result = result if activation == "none" else apply(bricks.Silu(), result)
    return result, sliced(history, 2, slice(length, None))


@operator("com.microsoft.LinearAttention", outputs=3)
@operator("LinearAttention", outputs=3)
def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    outputs: int,
) -> tuple[Value, ...]:
    require(
        ("gated" in update_rule, "delta" in update_rule) == (decay is not None, beta is not None),
        "a gated rule needs `decay` and a delta rule `beta`, and no other takes them",
    )
    heads = v_num_heads or kv_num_heads
    q, v = _by_head(q, q_num_heads), _by_head(v, heads)
    k = _by_head(
        k, k.shape[-1] // max(q.shape[3], 1)
    )  # ONNX Runtime's keys may have fewer than kv_num_heads.
    batch, tokens, _, width = k.shape
    state = full((batch, heads, width, v.shape[3]), 0, v) if past_state is None else past_state
    decay = full((batch, tokens, heads, 1), 0, v) if decay is None else _by_head(decay, heads)
    rates = [] if beta is None else [broadcast_to(beta, (batch, tokens, heads))]
    brick = bricks.LinearAttention(scale or width**-0.5, keeps_states=outputs > 2)
    result, *states = trace_all(brick, q, k, v, state, decay, *rates)
    return reshape(result, (batch, tokens, result.shape[2] * result.shape[3])), *states


@operator("com.microsoft.LinearAttentionGate", outputs=2)
def gates(a: Value, bias: Value, scale: Value, b: Value | None = None, *, outputs: int) -> tuple[Value, ...]:
    require(b is not None or outputs < 2, "it needs `b` to give beta")
    decay = multiply(apply(bricks.Softplus(), add(a, bias)), scale)
    return (decay,) if b is None else (decay, apply(bricks.Sigmoid(), b))


@operator("com.microsoft.GatedRMSNorm")
def gated_norm(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    opened = apply(bricks.Sigmoid() if activation == "sigmoid" else bricks.Silu(), gate)
    return multiply(normalized_by_head(x, scale, epsilon), opened)


def _by_head(x: Value, heads: int) -> Value:
    require(
        x.ndim == 3 and heads > 0 and x.shape[2] % heads == 0, f"a row does not divide into {heads} heads"
    )
    return reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
