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
    broadcast_to,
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
    """A key that is masked has no effect, even if it is NaN, as the unused part of a cache may be."""
    require((past_key is None) == (past_value is None), "it needs both past_key and past_value, or neither")
    flat_keys = (k, v) if past_key is None else None
    if q.ndim == 3:
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    by_head = split_heads(q, q_num_heads) if q.ndim == 3 else q
    (_, heads, queries, width), seen = by_head.shape, 0
    if past_key is not None and past_value is not None:
        k, v, seen = concatenate([past_key, k], 2), concatenate([past_value, v], 2), past_key.shape[2]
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

    result = attend(widened(q, softmax_precision), *flat_keys or (k, v), bias, heads, scale, softcap)
    if outputs < 4:
        return typed_as(result, q), k, v
    scores = stages(widened(by_head, softmax_precision), k, bias, scale, softcap)[qk_matmul_output_mode]
    return typed_as(result, q), k, v, typed_as(scores, q)


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    q: Value, k: Value, v: Value, *, scale: float | None = None, softmax_precision: Type | None = None
) -> Value:
    """A node with modifiers instead becomes `flex_scores`, a softmax and `flex_output`."""
    require(q.ndim == k.ndim == v.ndim == 4, "it needs (batch, heads, tokens, width)")
    return typed_as(attend(widened(q, softmax_precision), k, v, None, q.shape[1], scale), q)


def flex_scores(
    q: Value, k: Value, *, scale: float | None = None, softmax_precision: Type | None = None
) -> Value:
    require(q.ndim == k.ndim == 4, "it needs (batch, heads, tokens, width)")
    scores = matmul(widened(q, softmax_precision), turned(_for_each_head(k, q.shape[1])))
    return multiply(scores, q.shape[3] ** -0.5 if scale is None else scale)


def flex_output(weights: Value, v: Value) -> Value:
    return typed_as(matmul(weights, _for_each_head(v, weights.shape[1])), v)


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    heads: int,
    scale: float | None,
    softcap: float = 0.0,
    sinks: Value | None = None,
) -> Value:
    """Return attention's output, laid out as `q` is: by head, or with the heads side by side in each row.

    `k` and `v` may have either layout too, and fewer heads. `bias` is added to the scores.
    """
    masks, is_plain = [] if bias is None else [bias], softcap <= 0 and sinks is None
    if is_plain and q.ndim == k.ndim == 3 and q.shape[2] == k.shape[2]:
        return apply(bricks.MultiHeadAttention(heads, scale), q, k, v, *masks)
    by_head = split_heads(q, heads) if q.ndim == 3 else q
    width = by_head.shape[3]
    if k.ndim == 3:
        k, v = (split_heads(x, k.shape[2] // width) for x in (k, v))
    require(heads % k.shape[1] == 0, f"{heads} heads do not divide among {k.shape[1]} of keys")
    if is_plain:
        result = apply(bricks.ScaledDotProductAttention(scale=scale), by_head, k, v, *masks)
    else:
        weights = stages(by_head, k, bias, width**-0.5 if scale is None else scale, softcap, sinks)[-1]
        result = matmul(weights, _without_unseen(v, bias, heads))
    return merge_heads(result) if q.ndim == 3 else result


def _as_bias(mask: Value, q: Value, keys: int) -> Value:
    """Return a mask of bools or numbers as floats to add. It hides the keys beyond its own."""
    if dtype_of(mask) == np.bool_:
        mask = where(mask, 0.0, -math.inf)
    bias = mask if is_float(mask) else cast(mask, precision_of(q))
    return padded(bias, bias.ndim - 1, 0, max(keys - bias.shape[-1], 0), -math.inf)


def stages(
    q: Value, k: Value, bias: Value | None, scale: float, softcap: float, sinks: Value | None = None
) -> tuple[Value, ...]:
    """Return the raw, capped and masked scores, and the weights. A query with no key has zero weights.

    `sinks` is one more score for each head, whose weight goes to no key.
    """
    scores = multiply(matmul(q, turned(_for_each_head(k, q.shape[1]))), scale)
    capped = multiply(apply(bricks.Tanh(), divide(scores, softcap)), softcap) if softcap > 0 else scores
    masked = capped if bias is None else where(equal(bias, -math.inf), -math.inf, add(capped, bias))
    if sinks is not None:
        every = concatenate([broadcast_to(along(sinks, 1, 4), (*masked.shape[:3], 1)), masked], 3)
        return scores, capped, masked, sliced(apply(bricks.Softmax(), every), 3, slice(1, None))
    weights = apply(bricks.Softmax(), masked)
    if bias is not None:
        weights = where(equal(largest(bias, (bias.ndim - 1,), True), -math.inf), 0.0, weights)
    return scores, capped, masked, weights


def _without_unseen(v: Value, bias: Value | None, heads: int) -> Value:
    """Return the values for each head, with zeros for the keys that no query sees."""
    v = _for_each_head(v, heads)
    if bias is None:
        return v
    bias = reshape(bias, (*[1] * (4 - bias.ndim), *bias.shape))
    return where(equal(turned(largest(bias, (2,), True)), -math.inf), 0.0, v)


def _for_each_head(x: Value, heads: int) -> Value:
    if heads == x.shape[1]:
        return x
    require(heads % x.shape[1] == 0, f"{heads} heads do not divide among {x.shape[1]} of keys")
    return take(x, apply(bricks.FloorDivide(), counting(heads), heads // x.shape[1]), 1)


def split_heads(x: Value, count: int) -> Value:
    require(count > 0 and x.shape[2] % count == 0, f"{x.shape[2]} values do not divide into {count} heads")
    return transpose(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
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
    require(x.ndim == 4 or (num_heads > 0 and x.shape[2] % num_heads == 0), "it needs the count of heads")
    width = x.shape[3] if x.ndim == 4 else x.shape[2] // num_heads
    if positions is not None:
        cos, sin = (apply(bricks.Embedding(), positions, table) for table in (cos, sin))
    cos, sin = (sliced(each, 2, slice((rotary_embedding_dim or width) // 2)) for each in (cos, sin))
    require(2 * cos.shape[2] == (rotary_embedding_dim or width), "it needs an angle for each pair")
    return rotated(x, cos, sin, width, bool(interleaved))


def rotated(x: Value, cos: Value, sin: Value, width: int, is_interleaved: bool) -> Value:
    """Rotate each head of `width` values, in either layout. The angles are (batch or 1, tokens, pairs)."""
    rows, pairs = math.prod(x.shape[:-1]), cos.shape[2]
    if x.ndim == 4:
        cos, sin = (reshape(each, (each.shape[0], 1, *each.shape[1:])) for each in (cos, sin))
    angles = (reshape(broadcast_to(each, (*x.shape[:-1], pairs)), (rows, pairs)) for each in (cos, sin))
    brick = bricks.Rope("neighbours" if is_interleaved else "halves", None if width == 2 * pairs else width)
    return reshape(apply(brick, reshape(x, (rows, x.shape[-1])), *angles), x.shape)
