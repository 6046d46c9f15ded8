"""Attention and rotary embeddings. Where sequences have no padding, a loop takes them one at a time."""

import math
from collections.abc import Callable

import numpy as np

from hwrt import bricks
from hwrt.onnx.exporter.builder import BOOL, INT64, Builder, Dim, OnnxValue
from hwrt.onnx.exporter.reductions import extreme
from hwrt.onnx.exporter.translations import Translation, translates
from hwrt.onnx.exporter.windows import is_finite


def _safe_mixture(b: Builder, scores: OnnxValue, v: OnnxValue, weights: OnnxValue | None = None) -> OnnxValue:
    """Return `softmax(scores) @ v`, in which a key whose score is -inf has no effect, even if it is NaN."""
    softmax = weights or b.op("Softmax", scores, axis=-1)
    usual = softmax @ v

    def without_hidden_keys() -> OnnxValue:
        is_seen, is_nan = ~b.equal(scores, -math.inf), b.op("IsNaN", v)
        weights, is_infinite = b.where(is_seen.any([-1]), softmax, 0), b.op("IsInf", v)

        def meets(keys: OnnxValue, values: OnnxValue) -> OnnxValue:
            return keys.cast(v.dtype) @ values.cast(v.dtype) > 0

        sums = weights @ b.where(is_nan | is_infinite, 0, v)
        for infinity in (math.inf, -math.inf):
            sums = b.where(meets(is_seen, b.equal(v, infinity)), sums + infinity, sums)
        is_void = meets(is_seen, is_nan) | meets(is_seen & b.equal(weights, 0), is_infinite)
        return b.where(is_void, math.nan, sums)

    return b.branch(is_finite(b, usual), lambda: usual, without_hidden_keys)


def _repeated(b: Builder, x: OnnxValue, axis: int, heads: int, wanted: int) -> OnnxValue:
    """Repeat each of the `heads` along an axis, so that there are as many as `wanted`."""
    if heads == wanted:
        return x
    return x.take(b.constant(np.arange(wanted) // (wanted // heads), INT64), axis)


@translates(bricks.ScaledDotProductAttention)
def _attention(
    b: Builder, t: Translation, q: OnnxValue, k: OnnxValue, v: OnnxValue, mask: OnnxValue | None = None
) -> OnnxValue:
    brick, ndim, queries, keys = t.brick, q.ndim, q.dims[-2], k.dims[-2]
    if keys == 0:
        return b.full(t.dims, 0, t.dtype)
    if ndim > 2:
        k, v = (_repeated(b, x, ndim - 3, x.dims[-3], q.dims[-3]) for x in (k, v))
    scores = q @ k.transpose(*range(ndim - 2), ndim - 1, ndim - 2) * float(brick.scale_for(q.dims[-1]))
    if mask is not None and mask.dtype == BOOL:
        scores = b.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + mask
        if not math.isnan(brick.fill_limit):
            scores = b.where(mask.cast(np.float32) <= brick.fill_limit, mask, scores)
    if brick.is_causal:
        scores = b.where(b.counting(keys) <= b.counting(queries).unsqueeze(1), scores, -math.inf)
    if brick.softmax == "safe":
        return _safe_mixture(b, scores, v)
    usual = (weights := b.op("Softmax", scores, axis=-1)) @ v
    if brick.softmax == "plain":
        return usual
    return b.branch(
        is_finite(b, usual), lambda: usual, lambda: b.where(b.op("IsNaN", weights), 0, weights) @ v
    )


Scores = Callable[[OnnxValue, OnnxValue, OnnxValue, OnnxValue], OnnxValue]
"""Changes one sequence's scores, given also its queries, its keys, and each key's distance from a query."""


def _by_head(x: OnnxValue, rows: Dim, width: int, dim: int) -> OnnxValue:
    return x.reshape(rows, width // dim, dim).transpose(1, 0, 2)


def _within_sequences(b: Builder, t: Translation, change: Scores, *inputs: OnnxValue) -> OnnxValue:
    q, k, v, sequences = inputs
    (rows, width), heads = q.dims, int(t.brick.heads)
    dim, labels = width // heads, sequences.cast(INT64)
    changes = b.op("NonZero", ~b.equal(labels.slice(0, 1), labels.slice(0, 0, -1))).squeeze(0)
    bounds = b.concat(0, b.shape([0]), changes + 1, b.shape([rows]))

    def attend(number: OnnxValue) -> list[OnnxValue]:
        start, end = bounds.take(number), bounds.take(number + 1)
        own_q, own_k, own_v = (
            _repeated(b, _by_head(x.slice(0, start, end), -1, x.dims[1], dim), 0, x.dims[1] // dim, heads)
            for x in (q, k, v)
        )
        places = b.counting(end - start)
        scores = own_q @ own_k.transpose(0, 2, 1) * float(t.brick.scale_for(width))
        mixed = _safe_mixture(b, change(scores, own_q, own_k, places - places.unsqueeze(1)), own_v)
        return [mixed.transpose(1, 0, 2).reshape(-1, width)]

    count = b.op("Min", b.length(changes) + 1, b.shape([rows]))
    return b.loop(count, attend, [b.full([0, width], 0, t.dtype)])[0]


def _by_distance(b: Builder, table: OnnxValue, size: int, distances: OnnxValue) -> OnnxValue:
    return table.take(b.op("Clip", distances + size // 2, 0, size - 1), -1)


@translates(bricks.RaggedAttention)
def _ragged_attention(b: Builder, t: Translation, *inputs: OnnxValue) -> OnnxValue:
    def change(scores: OnnxValue, q: OnnxValue, k: OnnxValue, distances: OnnxValue) -> OnnxValue:
        for bias in inputs[4:]:
            added = _by_distance(b, bias, bias.dims[1], distances)
            scores = b.where(b.equal(added, -math.inf), added, scores + added)
        if t.brick.window:
            scores = b.where(b.op("Abs", distances) < min(t.brick.window, 1 << 62), scores, -math.inf)
        return b.where(distances <= 0, scores, -math.inf) if t.brick.is_causal else scores

    return _within_sequences(b, t, change, *inputs[:4])


@translates(bricks.DisentangledAttention)
def _disentangled_attention(b: Builder, t: Translation, *inputs: OnnxValue) -> OnnxValue:
    (count, width), heads = inputs[4].dims, int(t.brick.heads)
    queries, keys = (_by_head(x, count, width, width // heads).transpose(0, 2, 1) for x in inputs[4:6])
    buckets = b.indices(inputs[6], count)

    def change(scores: OnnxValue, q: OnnxValue, k: OnnxValue, distances: OnnxValue) -> OnnxValue:
        chosen = _by_distance(b, buckets, inputs[6].dims[0], distances).expand(heads, 1, 1)
        by_query = b.op("GatherElements", q @ keys, chosen, axis=2)
        by_key = b.op("GatherElements", (k @ queries).transpose(0, 2, 1), chosen, axis=1)
        return scores + (by_query + by_key) * float(t.brick.scale_for(width))

    return _within_sequences(b, t, change, *inputs[:4])


@translates(bricks.RaggedPool)
def _ragged_pool(b: Builder, t: Translation, x: OnnxValue, *bounds: OnnxValue) -> OnnxValue:
    (rows, width), zeros = x.dims, b.full([1, x.dims[1]], 0, t.dtype)
    starts, ends = (
        b.indices(each, rows + 1 if type(rows) is int else b.shape([rows]) + 1) for each in bounds
    )

    def pool(number: OnnxValue) -> list[OnnxValue]:
        start, end = starts.take(number), ends.take(number)

        def of_rows() -> OnnxValue:
            own = x.slice(0, start, end)
            return extreme(b, own, "Max", (0,), True) if t.brick.mode == "max" else own.reduce("Mean", [0])

        return [b.branch(start < end, of_rows, lambda: zeros)]

    return b.loop(t.dims[0], pool, [b.full([0, width], 0, t.dtype)])[0]


@translates(bricks.PagedAttention)
def _paged_attention(b: Builder, t: Translation, *inputs: OnnxValue) -> OnnxValue:
    q, keys, values, positions, sequences, table, *sinks = inputs
    brick, (pages, kv_heads, dim, page_size), entries = t.brick, keys.dims, table.dims[1]
    positions, sequences = b.indices(positions, entries * page_size), b.indices(sequences, table.dims[0])
    firsts = b.op("Max", positions + (1 - min(brick.window or 1 << 62, 1 << 62)), 0)
    columns = b.counting(entries)
    is_read = (columns >= (firsts / page_size).unsqueeze(1)) & (
        columns <= (positions / page_size).unsqueeze(1)
    )
    lines = b.indices(b.where(is_read, table.cast(INT64).take(sequences), 0), pages)

    def attend(row: OnnxValue) -> list[OnnxValue]:
        first, last = firsts.take(row), positions.take(row)
        own = lines.take(row).reshape(-1).slice(0, skipped := first / page_size, last / page_size + 1)
        start, end = first - skipped * page_size, last + 1 - skipped * page_size
        k = keys.take(own).transpose(1, 2, 0, 3).reshape(kv_heads, dim, -1).slice(2, start, end)
        v = values.take(own).transpose(1, 0, 2, 3).reshape(kv_heads, -1, values.dims[3]).slice(1, start, end)
        scores = q.take(row).reshape(kv_heads, -1, dim) @ k * float(brick.scale_for(dim))
        if brick.softcap is not None:
            scores = b.op("Tanh", scores / float(brick.softcap)) * float(brick.softcap)
        weights = b.op("Softmax", b.concat(2, scores, *(x.reshape(kv_heads, -1, 1) for x in sinks)), axis=-1)
        return [(weights.slice(2, 0, end - start) @ v).reshape(1, -1)]

    return b.loop(q.dims[0], attend, [b.full([0, t.dims[1]], 0, t.dtype)])[0]


@translates(bricks.LinearAttention)
def _linear_attention(b: Builder, t: Translation, *inputs: OnnxValue) -> list[OnnxValue]:
    q, k, v, state, log_decay, *beta = inputs
    (batch, tokens, heads, width), depth, most = v.dims, k.dims[3], t.dims[2]
    k, q = _repeated(b, k, 2, k.dims[2], heads), _repeated(b, q, 2, q.dims[2], most)

    def step(token: OnnxValue, state: OnnxValue) -> list[OnnxValue]:
        at = token.reshape()
        key, value = k.take(at, 1).unsqueeze(2), v.take(at, 1).unsqueeze(2)
        state = state * b.op("Exp", log_decay.take(at, 1)).unsqueeze(3)
        for share in beta:
            value = share.take(at, 1).unsqueeze(2, 3) * (value - key @ state)
        state = state + key.transpose(0, 1, 3, 2) * value
        read = q.take(at, 1).reshape(batch, heads, most // heads, depth) @ state * float(t.brick.scale)
        return [read.reshape(1, batch, most, width), *[state.unsqueeze(0)] * t.brick.keeps_states, state]

    shapes = [(0, batch, most, width), *[(0, batch, heads, depth, width)] * t.brick.keeps_states]
    output, *states, last = b.loop(tokens, step, [b.full(dims, 0, t.dtype) for dims in shapes], [state])
    return [output.transpose(1, 0, 2, 3), last, *(each.transpose(1, 0, 2, 3, 4) for each in states)]


@translates(bricks.RopeAngles)
def _rope_angles(b: Builder, t: Translation, positions: OnnxValue, frequencies: OnnxValue) -> list[OnnxValue]:
    """The angles are large, so whole turns are taken off in float64."""
    angles = positions.cast(np.float64).unsqueeze(1) * frequencies.cast(np.float64)
    reduced = (angles - b.op("Round", angles / math.tau) * math.tau).cast(t.dtype)
    return [b.op("Cos", reduced), b.op("Sin", reduced)]


@translates(bricks.Rope)
def _rope(b: Builder, t: Translation, x: OnnxValue, cos: OnnxValue, sin: OnnxValue) -> OnnxValue:
    (rows, width), half = x.dims, cos.dims[1]
    dim = t.brick.head_dim_for(half)
    heads, is_partial = x.reshape(rows, width // dim, dim), dim != 2 * half
    pair, axis = ((2, half), 2) if t.brick.pairs == "halves" else ((half, 2), 3)
    pairs = (heads.slice(2, 0, 2 * half) if is_partial else heads).reshape(rows, width // dim, *pair)
    first, second = pairs.slice(axis, 0, 1), pairs.slice(axis, 1)
    cos, sin = cos.unsqueeze(1, axis), sin.unsqueeze(1, axis)
    turned = b.concat(axis, first * cos - second * sin, second * cos + first * sin)
    if is_partial:
        turned = b.concat(2, turned.reshape(rows, width // dim, 2 * half), heads.slice(2, 2 * half))
    return turned.reshape(rows, width)
