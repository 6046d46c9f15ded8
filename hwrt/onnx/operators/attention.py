"""`Attention` and `RotaryEmbedding`."""

import math
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.layout import diagonals
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.reductions import largest
from hwrt.onnx.operators.registry import Flag, Type, operator
from hwrt.onnx.values import (
    Indices,
    Value,
    add,
    along,
    apply,
    cast,
    concatenate,
    counting,
    divide,
    dtype_of,
    equal,
    is_float,
    less,
    matmul,
    multiply,
    padded,
    precision_of,
    reshape,
    sliced,
    subtract,
    take,
    transpose,
    typed_as,
    where,
    widened,
)


@operator("Attention", outputs=4)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Type | None = None,
    outputs: int,
) -> tuple[Value, ...]:
    """Return a key that is masked has no effect, even if it is NaN, as the unused part of a cache may be."""
    require((past_key is None) == (past_value is None), "it needs both past_key and past_value, or neither")
    is_flat = q.ndim == 3
    if is_flat:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    (_, heads, queries, width), seen = q.shape, 0
    if past_key is not None and past_value is not None:
        k, v, seen = concatenate([past_key, k], 2), concatenate([past_value, v], 2), past_key.shape[2]
    require(heads % k.shape[1] == 0, f"{heads} heads do not divide among {k.shape[1]} of keys")
    keys, scale = k.shape[2], width**-0.5 if scale is None else scale

    allowed = []
    if lengths is not None:
        allowed.append(less(counting(keys), along(lengths, 0, 4)))
    if is_causal or left_window_size >= 0 or right_window_size >= 0:
        offset = seen if lengths is None else subtract(along(lengths, 0, 4), queries)
        ahead = subtract(diagonals(queries, keys), offset)
        if is_causal or right_window_size >= 0:
            allowed.append(apply(bricks.LessEqual(), ahead, 0 if is_causal else right_window_size))
        if left_window_size >= 0:
            allowed.append(apply(bricks.GreaterEqual(), ahead, -left_window_size))
    bias = None if mask is None else _as_bias(mask, q, keys)
    for each in allowed:
        bias = where(each, 0.0 if bias is None else bias, -math.inf)

    wide_q, shown = widened(q, softmax_precision), []
    if softcap > 0 or outputs == 4:
        stages = _stages(wide_q, k, bias, scale, softcap)
        shown = [typed_as(stages[qk_matmul_output_mode], q)]
    if softcap > 0:
        result = matmul(stages[-1], _without_unseen(v, bias, heads))
    else:
        masks = [] if bias is None else [bias]
        result = apply(bricks.ScaledDotProductAttention(scale=scale), wide_q, k, v, *masks)
    return typed_as(_merged(result) if is_flat else result, q), k, v, *shown


def _as_bias(mask: Value, q: Value, keys: int) -> Value:
    """Return a mask of bools or numbers as floats to add. It hides the keys beyond its own."""
    if dtype_of(mask) == np.bool_:
        mask = where(mask, 0.0, -math.inf)
    bias = mask if is_float(mask) else cast(mask, precision_of(q))
    return padded(bias, bias.ndim - 1, 0, max(keys - bias.shape[-1], 0), -math.inf)


def _stages(q: Value, k: Value, bias: Value | None, scale: float, softcap: float) -> tuple[Value, ...]:
    """Return the raw, capped and masked scores, and the weights. A query with no key has zero weights."""
    scores = multiply(matmul(q, turned(_for_each_head(k, q.shape[1]))), scale)
    capped = multiply(apply(bricks.Tanh(), divide(scores, softcap)), softcap) if softcap > 0 else scores
    if bias is None:
        return scores, capped, capped, apply(bricks.Softmax(), capped)
    masked = where(equal(bias, -math.inf), -math.inf, add(capped, bias))
    sees_none = equal(largest(bias, (bias.ndim - 1,), True), -math.inf)
    return scores, capped, masked, where(sees_none, 0.0, apply(bricks.Softmax(), masked))


def _without_unseen(v: Value, bias: Value | None, heads: int) -> Value:
    """Return the values for each head, with zeros for the keys that no query sees."""
    v = _for_each_head(v, heads)
    if bias is None:
        return v
    bias = reshape(bias, (*[1] * (4 - bias.ndim), *bias.shape))
    return where(equal(turned(largest(bias, (2,), True)), -math.inf), 0.0, v)


def _for_each_head(x: Value, heads: int) -> Value:
    return x if heads == x.shape[1] else take(x, np.repeat(counting(x.shape[1]), heads // x.shape[1]), 1)


def _heads(x: Value, count: int) -> Value:
    require(count > 0 and x.shape[2] % count == 0, f"{x.shape[2]} values do not divide into {count} heads")
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _merged(x: Value) -> Value:
    batch, heads, tokens, width = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Indices | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _heads(x, num_heads) if x.ndim == 3 else x
    width = rotary_embedding_dim or heads.shape[3]
    if positions is not None:
        cos, sin = (apply(bricks.Embedding(), positions, table) for table in (cos, sin))
    cos, sin = (reshape(each, (each.shape[0], 1, each.shape[1], width // 2)) for each in (cos, sin))
    parts = (
        (slice(0, width, 2), slice(1, width, 2))
        if interleaved
        else (slice(width // 2), slice(width // 2, width))
    )
    a, b = (sliced(heads, 3, part) for part in parts)
    pair = [subtract(multiply(a, cos), multiply(b, sin)), add(multiply(a, sin), multiply(b, cos))]
    if interleaved:
        pair = [
            reshape(concatenate([reshape(each, (*a.shape, 1)) for each in pair], 4), (*a.shape[:3], width))
        ]
    result = concatenate([*pair, sliced(heads, 3, slice(width, None))], 3)
    return _merged(result) if x.ndim == 3 else result
