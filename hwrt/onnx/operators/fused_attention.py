"""What ONNX Runtime's optimiser and its exporters make of attention."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.attention import attend, rotary_embedding, rotated, split_heads, stages
from hwrt.onnx.operators.layout import diagonals, pieces
from hwrt.onnx.operators.registry import Flag, Refused, operator
from hwrt.onnx.values import (
    Indices,
    Ints,
    Known,
    Value,
    add,
    along,
    apply,
    as_matrix,
    cast,
    concatenate,
    counting,
    full,
    ints,
    less,
    matmul,
    multiply,
    padded,
    remembered,
    reshape,
    sliced,
    subtract,
    table,
    take,
    where,
)

_INT64 = np.dtype(np.int64)


@operator("com.microsoft.Attention", outputs=2)
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Flag = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Flag = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Value, Value]:
    """The weights are those of the queries, the keys and the values side by side."""
    parts = remembered(_projections, weights, bias, qkv_hidden_sizes)
    qkv = [matmul(x, parts["weight", at]) for at in range(3)]
    return packed_attention(
        qkv if bias is None else [add(each, parts["bias", at]) for at, each in enumerate(qkv)],
        mask_index,
        past,
        attention_bias,
        past_sequence_length if past_present_share_buffer else None,
        num_heads=num_heads,
        do_rotary=do_rotary,
        mask_filter_value=mask_filter_value,
        rotary_embedding_dim=rotary_embedding_dim,
        scale=scale,
        unidirectional=unidirectional,
    )


def _projections(weights: Value, bias: Value | None, sizes: Ints) -> dict[tuple[str, int], Value]:
    given = {"weight": weights} | ({} if bias is None else {"bias": bias})
    return {(name, at): part for name, x in given.items() for at, part in enumerate(thirds(x, sizes))}


def thirds(x: Value, sizes: Sequence[int] = ()) -> tuple[Value, ...]:
    require(len(sizes) in (0, 3), "it needs a size for each of the queries, keys and values")
    return pieces(x, -1, list(sizes) or [x.shape[-1] // 3] * 3)


def packed_attention(
    qkv: Value | list[Value],
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    """Return the output of `com.microsoft.Attention` and its new cache, given the finished projections.

    Those are three arrays, or one with three equal parts in each row. The cache is keys and values, stacked.
    """
    q, k, v = qkv if isinstance(qkv, list) else thirds(qkv)
    cache = [] if past is None else [sliced(past, 0, at) for at in range(2)]
    if do_rotary:
        seen = 0 if past is None else past.shape[3] if past_length is None else reshape(past_length, ())
        width = rotary_embedding_dim or q.shape[2] // num_heads
        positions = reshape(cast(add(counting(q.shape[1]), seen), np.dtype(np.float32)), (1, q.shape[1], 1))
        angles = multiply(positions, (10000.0 ** -(np.arange(0, width, 2) / width)).astype(np.float32))
        cos, sin = apply(bricks.Cos(), angles), apply(bricks.Sin(), angles)
        q, k = (rotated(x, cos, sin, q.shape[2] // num_heads, False) for x in (q, k))
    masks = _Masks(mask_index, mask_filter_value, attention_bias, unidirectional)
    result, k, v, _ = _with_cache(q, k, v, cache, past_length, masks, num_heads, scale)
    is_stackable = k.shape == v.shape  # Otherwise the node has no such output.
    return result, concatenate([reshape(x, (1, *x.shape)) for x in (k, v if is_stackable else k)], 0)


class _Masks(NamedTuple):
    """What is added to the scores. Padding gets a finite number, so a row of padding alone is not NaN."""

    padding: Value | None
    filler: float
    bias: Value | None
    is_causal: int

    def summed(self, q: Value, keys: int, seen: Value | int) -> Value | None:
        """Return the padding's numbers plus the bias, as four axes."""
        terms = [] if self.bias is None else [self.bias]
        if self.padding is not None:
            terms.append(where(_unpadded(self.padding, q.shape[0], q.shape[1], keys, seen), 0.0, self.filler))
        return reduce(add, terms) if terms else None


def _unpadded(mask: Value, batch: int, queries: int, keys: int, seen: Value | int) -> Value:
    """Return which keys each query may see, from any of the forms of a padding mask."""
    if mask.ndim == 4:  # The same square for all lengths.
        rows = take(sliced(mask, 3, slice(keys)), add(counting(queries), seen), 2)
        return less(0, rows)
    if mask.ndim > 1:
        return reshape(
            less(0, mask), (mask.shape[0], 1, mask.shape[1] if mask.ndim == 3 else 1, mask.shape[-1])
        )
    require(mask.size in (batch, 2 * batch, 3 * batch + 2), "the mask has no length for each of the batch")
    places = counting(keys)
    before_end = less(places, along(sliced(mask, 0, slice(batch)), 0, 4))
    if mask.size != 2 * batch:
        return before_end
    starts = along(sliced(mask, 0, slice(batch, None)), 0, 4)
    return apply(bricks.LogicalAnd(), before_end, apply(bricks.GreaterEqual(), places, starts))


def _with_cache(
    q: Value,
    k: Value,
    v: Value,
    cache: Sequence[Value],
    past_length: Value | None,
    masks: _Masks,
    heads: int,
    scale: float,
) -> tuple[Value, Value, Value, Value | None]:
    """Return the output, all keys and values by head, and what was added to the scores.

    With a `past_length` the cache has room to spare, and keeps its size.
    """
    queries, end = q.shape[1], None
    seen: Value | int = cache[0].shape[2] if cache else 0
    by_head = [x if x.ndim == 4 else split_heads(x, heads) for x in (k, v)]
    if cache and past_length is not None:
        seen = start = cast(reshape(past_length, ()), _INT64)
        k, v = by_head = written(cache, by_head, start, cache[0].shape[2])
        end = add(start, queries)
    elif cache:
        k, v = by_head = [concatenate([old, new], 2) for old, new in zip(cache, by_head, strict=True)]
    keys = by_head[0].shape[2]
    bias = masks.summed(q, keys, seen)
    if end is not None:
        wide = 0.0 if bias is None else padded(bias, 3, 0, keys - bias.shape[3])
        bias = where(less(counting(keys), end), wide, -math.inf)
    if masks.is_causal and queries > 1:
        is_seen = apply(bricks.LessEqual(), diagonals(queries, keys), seen)
        bias = where(is_seen, 0.0 if bias is None else bias, -math.inf)
    return attend(q, k, v, bias, heads, scale or None), by_head[0], by_head[1], bias


def written(
    caches: Sequence[Value], news: Sequence[Value], start: Value, length: int, skipped: Value | None = None
) -> list[Value]:
    """Return `length` entries for each head: a cache's before `start`, then the new ones, then zeros.

    The first `skipped` of those are left out. Both are one number, or one for each of the batch.
    """
    (batch, heads, room, _), count = caches[0].shape, news[0].shape[2]
    places = counting(length) if skipped is None else add(counting(length), along(skipped, 0, 3))
    ahead, stride = subtract(places, along(start, 0, 3)), room + count + 1
    sources = where(less(ahead, 0), places, add(apply(bricks.Minimum(), ahead, count), room))
    sources = take(counting(stride), sources, 0)  # It refuses a start beyond the cache.
    rows = add(reshape(multiply(counting(batch * heads), stride), (batch, heads, 1)), sources)
    joined = (
        concatenate([cache, new, full((batch, heads, 1, new.shape[3]), 0, new)], 2)
        for cache, new in zip(caches, news, strict=True)
    )
    return [take(as_matrix(each, 3), rows, 0) for each in joined]


@operator("com.microsoft.MultiHeadAttention", outputs=4)
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Refused = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
    outputs: int,
) -> tuple[Value, ...]:
    """Keys and values that come by head are those of an earlier cross attention, and have their bias."""
    require((past_key is None) == (past_value is None), "it needs both past_key and past_value, or neither")
    if k is None:
        q, k, v = _unpacked(q)
    elif v is None:
        k, v = _unpacked(k)
    assert v is not None
    if bias is not None:
        width = q.shape[2]
        parts = remembered(_bias_parts, bias, width)
        q, k, v = (x if x.ndim == 4 else add(x, parts[at]) for at, x in enumerate((q, k, v)))
    cache = [x for x in (past_key, past_value) if x is not None]
    masks = _Masks(key_padding_mask, mask_filter_value, attention_bias, unidirectional)
    result, k, v, added = _with_cache(q, k, v, cache, past_sequence_length, masks, num_heads, scale)
    if outputs < 4:
        return result, k, v
    scores = stages(split_heads(q, num_heads), k, added, scale or k.shape[3] ** -0.5, 0.0)[2]
    return result, k, v, apply(bricks.Clip(float(np.finfo(np.float32).min), None), scores)


def _bias_parts(bias: Value, width: int) -> dict[int, Value]:
    return dict(enumerate(thirds(bias, (width, width, bias.size - 2 * width))))


def _unpacked(x: Value) -> Sequence[Value]:
    """Return the arrays that are packed as (batch, tokens, heads, count, width), or side by side."""
    if x.ndim == 3:
        return thirds(x)
    batch, tokens, heads, count, width = x.shape
    return [reshape(sliced(x, 3, at), (batch, tokens, heads * width)) for at in range(count)]


@operator("com.microsoft.RotaryEmbedding")
def fused_rotary_embedding(
    x: Value,
    positions: Indices,
    cos: Value,
    sin: Value,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A single position is that of the first token. ONNX Runtime does not use `scale` either."""
    if positions.ndim < 2:
        tokens = x.shape[-2]
        positions = reshape(add(counting(tokens), reshape(positions, ())), (1, tokens))
    heads = num_heads or (x.shape[1] if x.ndim == 4 else x.shape[2] // (2 * cos.shape[1]))
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@operator("com.microsoft.MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Value,
    positions: Indices,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Ints,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a position in time, in height and in width, and each pair turns by one of those."""
    pairs = np.arange(
        rotary_embedding_dim // 2 if 0 < rotary_embedding_dim < 2 * cos.shape[1] else cos.shape[1]
    )
    require(len(mrope_section) == 3 and sum(mrope_section) == len(pairs), "its sections are not the pairs")
    require(positions.ndim == 3 and positions.shape[0] == 3, "it needs three positions for each token")
    if mrope_layout:
        sections = np.where(pairs < 3 * np.array(mrope_section)[pairs % 3], pairs % 3, 0)
    else:
        sections = np.searchsorted(np.cumsum(mrope_section), pairs, "right")

    def chosen(angles: Value) -> Value:
        rows = sliced(apply(bricks.Embedding(), positions, angles), 3, slice(len(pairs)))
        time, height, width = (sliced(rows, 0, at) for at in range(3))
        result = where(sections == 0, time, where(sections == 1, height, width))
        return result if scale == 1 else multiply(result, scale)

    heads = num_heads or (x.shape[1] if x.ndim == 4 else x.shape[2] // (2 * cos.shape[1]))
    return rotary_embedding(
        x,
        chosen(cos),
        chosen(sin),
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@operator("com.microsoft.RelativePositionBias")
def relative_position_bias(
    biases: Value, query_length: Known, key_length: Known, *, max_distance: int, is_bidirectional: Flag = 0
) -> Value:
    """Return T5's bias for each head, query and key. The table's values lie in memory head by head."""
    (buckets, heads), [queries], [keys] = biases.shape, ints(query_length), ints(key_length)
    by_distance = table(
        _buckets, (queries + keys - 1,), _INT64, queries, keys, buckets, max_distance, is_bidirectional
    )
    chosen = take(by_distance, add(diagonals(queries, keys), queries - 1), 0)
    return reshape(take(reshape(biases, (heads, buckets)), chosen, 1), (1, heads, queries, keys))


def _buckets(queries: int, keys: int, buckets: int, furthest: int, is_bidirectional: int) -> Array:
    """Return the bucket of each distance from a query to a key. Far ones share, on a logarithmic scale."""
    ahead, buckets = np.arange(1 - queries, keys), buckets >> is_bidirectional
    distance, exact = np.abs(ahead) if is_bidirectional else np.maximum(-ahead, 0), buckets // 2
    share = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / np.float32(
        math.log(furthest / exact)
    )
    far = np.minimum(exact + (share * (buckets - exact)).astype(np.int64), buckets - 1)
    return np.asarray(np.where(distance < exact, distance, far) + buckets * is_bidirectional * (ahead > 0))
