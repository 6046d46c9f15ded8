"""Cases for the bricks that carry a state from one token to the next."""

from collections.abc import Callable

import numpy as np

from hwrt import Array, bricks
from hwrt.testing.generators import FLOATS, INTEGERS, Draw, Drawn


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


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "CausalConv1d": _causal_convolution,
    "GatedDeltaRule": _gated_delta_rule,
}
