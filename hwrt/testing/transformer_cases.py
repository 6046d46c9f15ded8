"""Cases for the bricks that transformers are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hwrt import Array, Brick, DType, bricks
from hwrt.testing.generators import FLOATS, INTEGERS, WEIGHTS, Draw

Drawn = tuple[Brick, list[Array]]


def _rms_norm(draw: Draw) -> Drawn:
    width = draw.wide or draw.size()
    x = draw.array((*draw.leading(), width), draw.one(FLOATS), draw.one([1e-3, 1, 3000, 1e5]))
    return bricks.RmsNorm(draw.one([1e-6, 1e-2])), [x, draw.array((width,), draw.one(FLOATS))]


def _whole_blocks(size: int, dtypes: list[str]) -> int:
    return size + -size % max(DType.of(dtype).block for dtype in dtypes)


def _gating(draw: Draw) -> tuple[Any, float]:
    """Draw the activation of a gated product, and its limit."""
    activation = draw.one(["silu", "silu", "silu", "gelu", "gelu_tanh", "swiglu_oai"])
    return activation, draw.one([7.0, 0.5]) if activation == "swiglu_oai" else 7.0


def _projection(brick: Brick, count: int, draw: Draw) -> Drawn:
    first, mixed = draw.one(WEIGHTS), draw.one([False, False, True])
    dtypes = [first, *(draw.one(WEIGHTS) if mixed else first for _ in range(count - 1))]
    in_blocks = any(DType.of(dtype).block > 1 for dtype in dtypes) or draw.one([False, True])
    held = [*dtypes, *["q8_0"] * in_blocks]
    depth, width = draw.depth(held), draw.depth(held, most=1056)
    depth, width = (_whole_blocks(64, held), _whole_blocks(96, held)) if draw.wide else (depth, width)
    if type(brick) is bricks.GatedFeedForward:
        shapes = [(width, depth), (width, depth), (min(draw.wide, 8195) or draw.size(), width)]
    else:
        outputs = [min(draw.wide, 8195) or draw.size() for _ in dtypes]
        shapes = [(outputs[0 if type(brick) is bricks.GatedLinear else i], depth) for i in range(count)]
    leading = draw.one([draw.leading(), draw.leading(), (draw.size(1, 4),)])
    # The largest scale is beyond float16, which a kernel that rounds activations must allow for.
    x = draw.array(
        (*leading, depth), draw.one([*FLOATS, *["q8_0"] * in_blocks]), draw.one([1e-3, 1, 100, 1e5])
    )
    weights = [draw.array(shape, dtype, 0.1) for shape, dtype in zip(shapes, dtypes, strict=True)]
    biases = draw.one([[], [], [draw.array(shape[:1]) for shape in shapes]])
    if isinstance(brick, bricks.GatedLinear | bricks.GatedFeedForward):
        brick = type(brick)(*_gating(draw))
    return brick, [x, *weights, *biases]


def _grouped_linear(draw: Draw) -> Drawn:
    dtype, groups = draw.one(WEIGHTS), draw.one([1, 2, 5, 16, 0])
    depth, rows = draw.depth([dtype], most=512), draw.one([1, 1, 3, draw.size(most=129)])
    x = draw.array((rows, groups * depth), draw.one(FLOATS), draw.one([1e-3, 1, 100, 1e5]))
    return bricks.GroupedLinear(), [x, draw.array((groups, draw.size(most=129), depth), dtype, 0.1)]


def _embedding(draw: Draw) -> Drawn:
    dtype, rows, scale = draw.one(WEIGHTS), draw.size(1), draw.one([1, 1e5])
    indices = np.asarray(draw.random.integers(0, min(rows, 128), draw.leading())).astype(draw.one(INTEGERS))
    width = min(draw.wide, 4096) // 256 * 256 or draw.depth([dtype])
    table = draw.array((rows, width), dtype, scale)
    return bricks.Embedding(), [indices, table]


def _rope_angles(draw: Draw) -> Drawn:
    return bricks.RopeAngles(), [draw.random.integers(0, 200_000, draw.size()), draw.array((draw.size(),))]


def _rope(draw: Draw) -> Drawn:
    rows, heads, half = draw.size(), draw.size(most=3), draw.one([1, 3, 8, 20, 32])
    rows, heads, half = (3, draw.wide // 128, 64) if draw.wide else (rows, heads, half)
    head_dim = draw.one([None, None, None, 2 * half + 1, 8 * half])
    x = draw.array((rows, heads * (head_dim or 2 * half)), draw.one(FLOATS), draw.one([1, 1, 1e5]))
    turns = [draw.array((rows, half), draw.one(FLOATS)) for _ in range(2)]
    return bricks.Rope(draw.one(("halves", "neighbours")), head_dim), [x, *turns]


def _paged(draw: Draw) -> tuple[int, list[Array]]:
    """Return the width of a row of keys, then keys, values, positions, sequences and the page table."""
    kv_heads, head_dim, page_size = draw.size(1, 3), draw.one([2, 16, 22, 64, 128]), draw.one([16, 32, 48])
    # Latent attention has one wide KV head, whose values are shorter than its keys.
    other_sizes = [(kv_heads, head_dim, 20), (1, 576, 512)]
    kv_heads, head_dim, value_dim = draw.one([*[(kv_heads, head_dim, head_dim)] * 8, *other_sizes])
    lengths = [draw.one([1, 2, 15, 16, 17, 33, 70, 255, 256, 257, 600]) for _ in range(draw.size(1, 3))]
    width, dtype = -(-max(lengths) // page_size), draw.one(FLOATS)
    table = draw.random.permutation(width * len(lengths)).reshape(len(lengths), width)
    slots = [
        (position, sequence)
        for sequence, length in enumerate(lengths)
        for position in range(max(0, length - draw.one([0, 1, 1, 5, 60])), length)
    ]
    rows = np.array(slots, np.int32).reshape(-1, 2)
    positions, sequences = draw.one([rows, draw.random.permutation(rows)]).T
    keys = draw.array((table.size, kv_heads, head_dim, page_size), dtype)
    values = draw.array((table.size, kv_heads, page_size, value_dim), dtype, draw.one([1, 1, 1e5]))
    return kv_heads * head_dim, [keys, values, positions, sequences, table]


def _store_kv(draw: Draw) -> Drawn:
    width, cache = _paged(draw)
    widths = width, cache[1].shape[1] * cache[1].shape[3]
    k, v = (draw.array((len(cache[2]), each), scale=draw.one([1, 1, 1e-6, 1e5])) for each in widths)
    return bricks.StoreKv(), [k, v, *cache]


def _paged_attention(draw: Draw) -> Drawn:
    width, cache = _paged(draw)
    group = draw.one([1, 3, 7, 50 if width < 50 else 4])
    q = draw.array((len(cache[2]), width * group), scale=draw.one([1, 8]))
    window = draw.one([*[None] * 5, 1, 7, 32, 100, 300])
    softcap, heads = draw.one([None, None, None, None, 2.0, 50.0]), group * cache[0].shape[1]
    sinks = draw.one([[], [], [], [draw.array((heads,), draw.one(FLOATS), draw.one([1, 30]))]])
    if window:
        _forget_unseen_pages(window, *cache)
    return bricks.PagedAttention(draw.one([None, 0.3]), window, softcap), [q, *cache, *sinks]


def _forget_unseen_pages(window: int, keys: Array, *cache: Array) -> None:
    """Put -1 in the page table before each sequence's window, as those pages may have been given away."""
    _, positions, sequences, table = cache
    for sequence in np.unique(sequences):
        first = max(0, int(positions[sequences == sequence].min()) + 1 - window)
        table[sequence, : first // keys.shape[3]] = -1


def _recurrent_rows(draw: Draw) -> tuple[int, Array, Array]:
    """Return a count of slots, and each row's position and slot. Some sequences start, and others go on."""
    count = draw.one([1, 3, 5])
    lengths = [draw.one([0, 1, 1, 1, 2, 3, 17, 70]) for _ in range(count)]
    slots = np.repeat(draw.random.permutation(count + 1)[:count], lengths)
    positions = np.concatenate([np.arange(n) + draw.one([0, 1, 900]) for n in lengths])
    order = draw.one([*[np.arange(len(slots))] * 3, draw.random.permutation(len(slots))])
    return count + 1, positions[order].astype(np.int32), slots[order].astype(draw.one(INTEGERS))


def _causal_convolution(draw: Draw) -> Drawn:
    count, positions, slots = _recurrent_rows(draw)
    channels, taps = min(draw.wide, 4099) or draw.size(), draw.one([1, 2, 3, 3, 4, 4, 9])
    x = draw.array((len(slots), channels), draw.one(FLOATS), draw.one([1, 1, 1e5]))
    weight, state = draw.array((taps, channels), draw.one(FLOATS)), draw.array((count, taps - 1, channels))
    bias = draw.one([[], [draw.array((channels,), draw.one(FLOATS))]])
    return bricks.CausalConv1d(draw.one([None, "silu"])), [x, weight, state, positions, slots, *bias]


def _gated_delta_rule(draw: Draw) -> Drawn:
    count, positions, slots = _recurrent_rows(draw)
    key_heads, rows = draw.size(1, 3), len(slots)
    heads, key_dim = key_heads * draw.size(1, 3), draw.one([1, 8, 22, 64, 128])
    value_dim = draw.one([1, 16, 20, 80, 128])
    scale = draw.one([1, 1, 1e-3, 1e5])
    qkv = draw.array((rows, 2 * key_heads * key_dim + heads * value_dim), draw.one(FLOATS), scale)
    log_decay = -draw.random.exponential(draw.one([0.01, 1, 30]), (rows, heads)).astype(np.float32)
    beta = draw.random.random((rows, heads), np.float32)
    state = draw.array((count, heads, key_dim, value_dim), scale=scale * key_dim**-0.5)
    brick = bricks.GatedDeltaRule(draw.one(("neighbours", "tiled")))
    return brick, [qkv, log_decay, beta, state, positions, slots]


def _attention(draw: Draw) -> Drawn:
    batch, kv_heads, group = draw.one([(), (), (2,), (0,), (2, 1)]), draw.size(1, 2), draw.size(1, 3)
    heads, shared = draw.one([*[((*batch, kv_heads * group), (*batch, kv_heads))] * 4, ((), ())])
    queries, keys = draw.size(most=129), draw.one([draw.size(), draw.size(), 600])
    dim, dtype = draw.one([1, 8, 22, 64, 80]), draw.one(FLOATS)
    q = draw.array((*heads, queries, dim), dtype, draw.one([1, 1, 8]))
    k = draw.array((*shared, keys, dim), dtype)
    v = draw.array((*shared, keys, draw.one([dim, dim, 17])), dtype, draw.one([1, 1e5]))
    shape = draw.one(
        [(queries, keys), (*heads, queries, keys), (keys,), (*heads[:1], *[1] * len(heads), keys)]
    )
    masks = _masks(draw, shape)
    brick = bricks.ScaledDotProductAttention(draw.one([False, True]), draw.one([None, 0.3]))
    return brick, [q, k, v, *draw.one(masks)]


def _masks(draw: Draw, shape: tuple[int, ...]) -> list[list[Array]]:
    seen = draw.random.random(shape) < draw.one([0.02, 0.7])
    hidden = draw.one([-np.inf, -np.inf, -1e4, -1e9, float(np.finfo(np.float32).min)])
    return [[], [], [seen], [np.where(seen, draw.array(shape), hidden).astype(np.float32)]]


def _multi_head_attention(draw: Draw) -> Drawn:
    batch, heads, dim = draw.one([1, 1, 2, 3, 0]), draw.size(1, 4), draw.one([1, 8, 22, 32, 64])
    queries, keys, dtype = draw.size(most=129), draw.one([draw.size(), draw.size(), 600]), draw.one(FLOATS)
    q = draw.array((batch, queries, heads * dim), dtype, draw.one([1, 1, 8]))
    k = draw.array((batch, keys, heads * dim), dtype)
    v = draw.array((batch, keys, heads * draw.one([dim, dim, 17])), dtype, draw.one([1, 1e5]))
    shape = draw.one([(queries, keys), (batch, heads, queries, keys), (batch, 1, 1, keys), (heads, 1, 1)])
    masks = _masks(draw, shape)
    return bricks.MultiHeadAttention(heads, draw.one([None, 0.3])), [q, k, v, *draw.one(masks)]


def _within_sequences(draw: Draw, group: int) -> tuple[int, list[Array]]:
    """Return the count of heads, then q, k, v and the sequences. `group` heads share a KV head."""
    kv_heads, dim, dtype = draw.size(1, 3), draw.one([1, 8, 22, 32, 64, 80]), draw.one(FLOATS)
    lengths = [draw.size(), *(draw.size(most=65) for _ in range(draw.one([0, 1, 4])))]
    # A number that comes back after another starts a sequence of its own.
    sequences = np.repeat(np.arange(len(lengths)) % 3, draw.random.permutation(lengths))
    q = draw.array((len(sequences), group * kv_heads * dim), dtype, draw.one([1, 1, 8]))
    k, v = (draw.array((len(sequences), kv_heads * dim), dtype, scale) for scale in (1, draw.one([1, 1e5])))
    return group * kv_heads, [q, k, v, sequences.astype(draw.one(INTEGERS))]


def _ragged_attention(draw: Draw) -> Drawn:
    heads, inputs = _within_sequences(draw, draw.one([1, 1, 1, 2, 3]))
    bias = draw.one([[], [draw.array((heads, draw.one([1, 7, 257])), draw.one(FLOATS))]])
    is_causal, window = draw.one([False, False, False, True]), draw.one([*[None] * 5, 1, 9, 65])
    return bricks.RaggedAttention(heads, draw.one([None, 0.3]), is_causal, window), [*inputs, *bias]


def _disentangled_attention(draw: Draw) -> Drawn:
    heads, inputs = _within_sequences(draw, 1)
    count, width = draw.one([1, 6, 33, 128]), inputs[0].shape[1]
    tables = [draw.array((count, width), draw.one(FLOATS)) for _ in range(2)]
    buckets = draw.random.integers(0, count, draw.one([1, 7, 257, 1023])).astype(draw.one(INTEGERS))
    buckets = draw.one([buckets, np.sort(buckets)[::-1]])
    return bricks.DisentangledAttention(heads, draw.one([None, 0.3])), [*inputs, *tables, buckets]


def _ragged_pool(draw: Draw) -> Drawn:
    shape, dtype, is_max = (draw.size(), draw.size()), draw.one(FLOATS), draw.one([False, True])
    x = draw.stressful(shape, dtype) if is_max else draw.array(shape, dtype, draw.one([1, 1e5]))
    bounds = draw.random.integers(0, shape[0] + 1, (2, draw.size(most=33))).astype(draw.one(INTEGERS[:3]))
    return bricks.RaggedPool("max" if is_max else "mean"), [x, *draw.one([bounds, *[np.sort(bounds, 0)] * 2])]


def _router(draw: Draw) -> Drawn:
    count = draw.size(1)
    logits = draw.stressful((draw.size(), count), draw.one(FLOATS))
    brick = bricks.TopKRouter(min(draw.one([1, 2, 8, 8, 33]), count), draw.one([True, False]))
    scores = draw.random.random(logits.shape, np.float32) * draw.one([1, 1, 1, 0])
    return brick, [logits, *draw.one([[], [], [scores]])]


def _top_groups(draw: Draw) -> Drawn:
    groups, size = draw.one([1, 2, 8, 8, 35]), draw.one([2, 3, 16, 32, 37])
    logits = draw.stressful((draw.size(), groups * size), draw.one(FLOATS))
    return bricks.TopGroups(groups, min(draw.one([1, 3, 4, 33]), groups)), [logits]


def _experts(brick: Brick, draw: Draw) -> Drawn:
    dtypes = [draw.one(WEIGHTS)] * 2
    dtypes.append(draw.one([dtypes[0], dtypes[0], draw.one(WEIGHTS)]))
    depth, inner = draw.depth(dtypes[:1], most=512), draw.depth(dtypes[2:], most=512)
    count, k, rows = draw.one([1, 2, 5, 33]), draw.one([1, 2, 3, 8]), draw.one([1, 1, draw.size(most=129)])
    experts = draw.random.integers(draw.one([0, 0, -1]), count, (rows, k)).astype(draw.one(INTEGERS[:2]))
    gates = draw.array((rows, k), draw.one(FLOATS))
    shapes = [(inner, depth), (inner, depth), (draw.size(), inner)]
    gate, up, down = (draw.array((count, *s), dtype, 0.1) for s, dtype in zip(shapes, dtypes, strict=True))
    shape = (rows, k, inner) if type(brick) is bricks.ExpertLinear else (rows, depth)
    x = draw.array(shape, draw.one(FLOATS), draw.one([1e-3, 1, 100, 1e5]))
    biases = draw.one([[], [], [draw.array((count, s[0]), draw.one(FLOATS)) for s in shapes]])
    rest: dict[type, list[Array]] = {
        bricks.ExpertGatedLinear: [gate, up, *biases[:2]],
        bricks.ExpertLinear: [gates, down, *biases[2:]],
        bricks.ExpertFeedForward: [gates, gate, up, down, *biases],
    }
    if isinstance(brick, bricks.ExpertGatedLinear | bricks.ExpertFeedForward):
        brick = type(brick)(*_gating(draw))
    return brick, [x, experts, *rest[type(brick)]]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "Embedding": _embedding,
    "RmsNorm": _rms_norm,
    "Linear": partial(_projection, bricks.Linear(), 1),
    "QkvProjection": partial(_projection, bricks.QkvProjection(), 3),
    "GatedLinear": partial(_projection, bricks.GatedLinear(), 2),
    "GatedFeedForward": partial(_projection, bricks.GatedFeedForward(), 3),
    "GroupedLinear": _grouped_linear,
    "TopKRouter": _router,
    "TopGroups": _top_groups,
    "ExpertGatedLinear": partial(_experts, bricks.ExpertGatedLinear()),
    "ExpertLinear": partial(_experts, bricks.ExpertLinear()),
    "ExpertFeedForward": partial(_experts, bricks.ExpertFeedForward()),
    "RaggedAttention": _ragged_attention,
    "DisentangledAttention": _disentangled_attention,
    "RaggedPool": _ragged_pool,
    "RopeAngles": _rope_angles,
    "Rope": _rope,
    "StoreKv": _store_kv,
    "PagedAttention": _paged_attention,
    "CausalConv1d": _causal_convolution,
    "GatedDeltaRule": _gated_delta_rule,
    "ScaledDotProductAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
