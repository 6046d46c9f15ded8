"""Cases for the bricks that transformers are made of."""

from collections.abc import Callable
from functools import partial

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
    bias = draw.one([[], [], [draw.array(shapes[0][:1])]]) if count == 1 else []
    return brick, [x, *weights, *bias]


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
    x = draw.array((rows, heads * 2 * half), draw.one(FLOATS), draw.one([1, 1, 1e5]))
    turns = [draw.array((rows, half), draw.one(FLOATS)) for _ in range(2)]
    return bricks.Rope(draw.one(("halves", "neighbours"))), [x, *turns]


def _paged(draw: Draw) -> tuple[int, list[Array]]:
    """Return the width of a row of keys, then keys, values, positions, sequences and the page table."""
    kv_heads, head_dim, page_size = draw.size(1, 3), draw.one([2, 16, 22, 64, 128]), draw.one([16, 32, 48])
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
    values = draw.array((table.size, kv_heads, page_size, head_dim), dtype, draw.one([1, 1, 1e5]))
    return kv_heads * head_dim, [keys, values, positions, sequences, table]


def _store_kv(draw: Draw) -> Drawn:
    width, cache = _paged(draw)
    k, v = (draw.array((len(cache[2]), width), scale=draw.one([1, 1, 1e-6, 1e5])) for _ in range(2))
    return bricks.StoreKv(), [k, v, *cache]


def _paged_attention(draw: Draw) -> Drawn:
    width, cache = _paged(draw)
    group = draw.one([1, 3, 7, 50 if width < 50 else 4])
    q = draw.array((len(cache[2]), width * group), scale=draw.one([1, 8]))
    return bricks.PagedAttention(draw.one([None, 0.3])), [q, *cache]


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


def _ragged_attention(draw: Draw) -> Drawn:
    heads, dim, dtype = draw.size(1, 3), draw.one([1, 8, 22, 32, 64, 80]), draw.one(FLOATS)
    lengths = [draw.size(), *(draw.size(most=65) for _ in range(draw.one([0, 1, 4])))]
    # A number that comes back after another starts a sequence of its own.
    sequences = np.repeat(np.arange(len(lengths)) % 3, draw.random.permutation(lengths))
    q, k, v = (
        draw.array((len(sequences), heads * dim), dtype, scale)
        for scale in (draw.one([1, 1, 8]), 1, draw.one([1, 1e5]))
    )
    bias = draw.one([[], [draw.array((heads, draw.one([1, 7, 257])), draw.one(FLOATS))]])
    brick = bricks.RaggedAttention(heads, draw.one([None, 0.3]))
    return brick, [q, k, v, sequences.astype(draw.one(INTEGERS)), *bias]


def _ragged_pool(draw: Draw) -> Drawn:
    shape, dtype, is_max = (draw.size(), draw.size()), draw.one(FLOATS), draw.one([False, True])
    x = draw.stressful(shape, dtype) if is_max else draw.array(shape, dtype, draw.one([1, 1e5]))
    bounds = draw.random.integers(0, shape[0] + 1, (2, draw.size(most=33))).astype(draw.one(INTEGERS[:3]))
    return bricks.RaggedPool("max" if is_max else "mean"), [x, *draw.one([bounds, *[np.sort(bounds, 0)] * 2])]


def _router(draw: Draw) -> Drawn:
    count = draw.size(1)
    logits = draw.stressful((draw.size(), count), draw.one(FLOATS))
    return bricks.TopKRouter(min(draw.one([1, 2, 8, 8, 33]), count), draw.one([True, False])), [logits]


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
    rest: dict[type, list[Array]] = {
        bricks.ExpertGatedLinear: [gate, up],
        bricks.ExpertLinear: [gates, down],
        bricks.ExpertFeedForward: [gates, gate, up, down],
    }
    return brick, [x, experts, *rest[type(brick)]]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "Embedding": _embedding,
    "RmsNorm": _rms_norm,
    "Linear": partial(_projection, bricks.Linear(), 1),
    "QkvProjection": partial(_projection, bricks.QkvProjection(), 3),
    "GatedLinear": partial(_projection, bricks.GatedLinear(), 2),
    "GatedFeedForward": partial(_projection, bricks.GatedFeedForward(), 3),
    "TopKRouter": _router,
    "ExpertGatedLinear": partial(_experts, bricks.ExpertGatedLinear()),
    "ExpertLinear": partial(_experts, bricks.ExpertLinear()),
    "ExpertFeedForward": partial(_experts, bricks.ExpertFeedForward()),
    "RaggedAttention": _ragged_attention,
    "RaggedPool": _ragged_pool,
    "RopeAngles": _rope_angles,
    "Rope": _rope,
    "StoreKv": _store_kv,
    "PagedAttention": _paged_attention,
    "ScaledDotProductAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
