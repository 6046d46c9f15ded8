"""`Attention` and `RotaryEmbedding`. They are traced in pieces, as older opsets write them."""

import math
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import is_nan
from hwrt.onnx.operators.layout import diagonals
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Indices,
    Value,
    add,
    along,
    apply,
    concatenate,
    counting,
    divide,
    is_float,
    less,
    matmul,
    multiply,
    padded,
    reshape,
    sliced,
    subtract,
    take,
    transpose,
    where,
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
    softmax_precision: int = 1,
) -> tuple[Value, ...]:
    is_flat = q.ndim == 3
    if is_flat:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    (_, heads, queries, width), seen = q.shape, 0
    if past_key is not None and past_value is not None:
        k, v, seen = concatenate([past_key, k], 2), concatenate([past_value, v], 2), past_key.shape[2]
    require(heads % k.shape[1] == 0, f"{heads} heads do not divide among {k.shape[1]} of keys")
    keys, groups = k.shape[2], heads // k.shape[1]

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
    biases = [where(each, 0.0, -math.inf) for each in allowed]
    if mask is not None:
        bias = mask if is_float(mask) else where(mask, 0.0, -math.inf)
        biases.append(padded(bias, bias.ndim - 1, 0, max(keys - bias.shape[-1], 0), -math.inf))

    def for_each_head(x: Value) -> Value:
        return x if groups == 1 else take(x, np.repeat(counting(x.shape[1]), groups), 1)

    scores = multiply(matmul(q, turned(for_each_head(k))), width**-0.5 if scale is None else scale)
    capped = multiply(apply(bricks.Tanh(), divide(scores, softcap)), softcap) if softcap > 0 else scores
    biased = add(capped, reduce(add, biases)) if biases else capped
    weights = apply(bricks.Softmax(), biased)
    if biases:  # A query that may see no key gives zeros.
        weights = where(is_nan(weights), 0.0, weights)
    result = matmul(weights, for_each_head(v))
    return (
        _merged(result) if is_flat else result,
        k,
        v,
        (scores, capped, biased, weights)[qk_matmul_output_mode],
    )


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
