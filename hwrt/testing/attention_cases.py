"""Cases for attention over plain arrays, ragged rows and the paged cache."""

from collections.abc import Callable

import numpy as np

from hwrt import Array, bricks
from hwrt.testing.generators import FLOATS, INTEGERS, Draw, Drawn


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


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "RaggedAttention": _ragged_attention,
    "DisentangledAttention": _disentangled_attention,
    "StoreKv": _store_kv,
    "PagedAttention": _paged_attention,
    "ScaledDotProductAttention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
