"""`GroupQueryAttention`, in which ONNX Runtime's files of language models keep their cache."""

import math
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.attention import attend, rotated, split_heads, stages
from hwrt.onnx.operators.fused_attention import thirds, written
from hwrt.onnx.operators.registry import Flag, Refused, operator
from hwrt.onnx.values import (
    Indices,
    Known,
    Value,
    add,
    along,
    apply,
    cast,
    counting,
    equal,
    ints,
    less,
    multiply,
    padded,
    reshape,
    sliced,
    subtract,
    take,
    where,
)

_INT64 = np.dtype(np.int64)


@operator("com.microsoft.GroupQueryAttention", outputs=4)
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Indices,
    total_sequence_length: Known,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Indices | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Refused = None,
    v_scale: Refused = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Flag = 1,
    do_rotary: Flag = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    sliding_window_cache: Flag = 0,
    smooth_softmax: Literal[-1, 0, 1] = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Value, ...]:
    """Each sequence has its own length, `seqlens_k` + 1. The new cache is no shorter than the old.

    A `sliding_window_cache` keeps its size, and drops its oldest entries.
    """
    require((past_key is None) == (past_value is None), "it needs both past_key and past_value, or neither")
    (batch, queries, width), [total] = q.shape, ints(total_sequence_length)
    width //= num_heads if k is not None else num_heads + 2 * kv_num_heads
    if k is None or v is None:
        q, k, v = thirds(q, [count * width for count in (num_heads, kv_num_heads, kv_num_heads)])
    if q_norm_weight is not None and k_norm_weight is not None:
        q = normalized_by_head(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
        k = normalized_by_head(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    lengths = add(cast(reshape(seqlens_k, (batch, 1)), _INT64), 1)
    is_prompt = query_seqlens is None and queries == total
    fresh = queries if query_seqlens is None else reshape(query_seqlens, (batch, 1))
    seen = np.zeros((1, 1), np.int64) if is_prompt else subtract(lengths, fresh)
    positions = add(seen, counting(queries))
    if do_rotary:
        assert cos_cache is not None and sin_cache is not None, "do_rotary needs cos_cache and sin_cache"
        places = positions if position_ids is None else position_ids
        if is_prompt and position_ids is not None:  # A prompt's positions count on from the first.
            places = add(positions, take(position_ids, np.array(0), None))
        cos, sin = (apply(bricks.Embedding(), places, x) for x in (cos_cache, sin_cache))
        q, k = (rotated(x, cos, sin, width, bool(rotary_interleaved)) for x in (q, k))

    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if sliding_window_cache:
        require(attention_bias is None, "it takes no attention_bias with a sliding cache")
        assert past_key is not None and past_value is not None, "a sliding cache needs a past"
        caches, room = (past_key, past_value), past_key.shape[2]
        require(0 < local_window_size <= room, f"its cache needs room for a window of {local_window_size}")
        before, after = (_dropped(count, room, local_window_size) for count in (seen, lengths))
        present = written(caches, (k, v), subtract(seen, before), room, subtract(after, before))
        k, v = written(caches, (k, v), subtract(seen, before), room + queries)
        places = add(counting(room + queries), along(before, 0, 4))
    else:
        length = total if past_key is None else max(total, past_key.shape[2])
        if is_prompt or past_key is None or past_value is None:
            present = [padded(x, 2, 0, length - x.shape[2]) for x in (k, v)]
        else:
            present = written((past_key, past_value), (k, v), seen, length)
        (k, v), places = (sliced(x, 2, slice(total)) for x in present), counting(total)

    ahead = subtract(places, reshape(positions, (positions.shape[0], 1, queries, 1)))
    allowed = [less(places, reshape(lengths, (batch, 1, 1, 1)))]
    allowed += [less(ahead, 1)] * causal
    if local_window_size > 0:
        allowed.append(less(-local_window_size, ahead))
    added = 0.0 if attention_bias is None else sliced(attention_bias, 3, slice(total))
    bias = where(reduce(lambda a, b: apply(bricks.LogicalAnd(), a, b), allowed), added, -math.inf)
    sinks = np.zeros(num_heads, np.float32) if head_sink is None and smooth_softmax == 1 else head_sink
    result = attend(q, k, v, bias, num_heads, scale or None, softcap, sinks)
    if not qk_output:
        return result, *present
    scores = stages(split_heads(q, num_heads), k, bias, scale or width**-0.5, softcap, sinks)
    return result, *present, scores[3] if qk_output == 2 else where(equal(bias, -math.inf), 0.0, scores[2])


def _dropped(count: Value, room: int, window: int) -> Value:
    """Return how many of `count` tokens have left a sliding cache. When it is full, it keeps one window."""
    step = room - window + 1
    excess = apply(bricks.Maximum(), subtract(count, room), 0)
    return multiply(apply(bricks.FloorDivide(), add(excess, step - 1), step), step)


def normalized_by_head(x: Value, weight: Value, epsilon: float) -> Value:
    heads = reshape(x, (*x.shape[:-1], x.shape[-1] // weight.size, weight.size))
    return reshape(apply(bricks.RmsNorm(epsilon), heads, weight), x.shape)
