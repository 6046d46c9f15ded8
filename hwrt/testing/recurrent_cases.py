"""Cases for the bricks that carry a state from one step to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any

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


def _activation(draw: Draw, is_bounded: bool) -> Any:
    """Draw an activation. Gates that are not bounded could let the states grow until they overflow."""
    bounded = ["sigmoid", "tanh", "softsign", ("scaled_tanh", 0.9, 1.5), ("hard_sigmoid", 0.3, 0.4)]
    others = [
        "relu",
        "softplus",
        ("affine", 0.5, 0.1),
        ("leaky_relu", 0.2),
        ("thresholded_relu", 0.1),
        ("elu", 0.7),
    ]
    return draw.one(bounded if is_bounded else others)


def _layer(kind: type[bricks.Lstm | bricks.Gru | bricks.Rnn], draw: Draw) -> Drawn:
    direction: Any = draw.one(("forward", "reverse", "bidirectional"))
    batch_first = draw.one([False, True])
    ways, count = 1 + (direction == "bidirectional"), len(kind.usual_activations)
    activations = [
        _activation(draw, at % count == 0 and count > 1) for at in range(draw.one([1, ways]) * count)
    ]
    flags = {bricks.Lstm: ["input_forget"], bricks.Gru: ["linear_before_reset"]}.get(kind, [])
    brick = kind(
        direction,
        batch_first,
        draw.one([None, activations]),
        draw.one([None, None, 1.5]),
        **{name: draw.one([False, True]) for name in flags},
    )
    steps, batch = draw.one([(0, 2), (3, 0), (1, 1), (4, 1), (6, 3), (3, 13), (3, 50), (35, 3)])
    width, hidden = draw.size(), draw.size(most=130 if steps * batch < 20 else 17)
    rows, scale = kind.gates * hidden, draw.one([1, 1, 1e5])
    x = draw.array((batch, steps, width) if batch_first else (steps, batch, width), draw.one(FLOATS), scale)
    weight = draw.array(
        (ways, rows, width), draw.one(FLOATS if scale == 1 else FLOATS[:1]), (width + 1) ** -0.5 / scale
    )
    recurrence = draw.array((ways, rows, hidden), draw.one(FLOATS), (hidden + 1) ** -0.5 / 2)
    optional = [
        draw.array((ways, 2 * rows), draw.one(FLOATS), 0.3),
        *(draw.array((ways, batch, hidden), draw.one(FLOATS)) for _ in range(kind.states)),
        draw.random.integers(0, steps + 1, batch).astype(draw.one(INTEGERS)),
        *[draw.array((ways, 3 * hidden), draw.one(FLOATS), 0.3)] * (kind is bricks.Lstm),
    ]
    return brick, [x, weight, recurrence, *optional[: draw.one([*range(len(optional) + 1), 4, 5])]]


def _linear_attention(draw: Draw) -> Drawn:
    rows = draw.one([(1, 1), (2, 7), (1, 33), (3, 2), (2, 0), (0, 3)])
    (queries, keys, heads), dtype = draw.one([(1, 1, 1), (4, 2, 2), (2, 2, 6), (3, 1, 3)]), draw.one(FLOATS)
    depth, width, scale = draw.size(1, 33), draw.size(1, 129), draw.one([1, 1e5])
    inputs = [
        draw.array((*rows, queries, depth), dtype),
        draw.array((*rows, keys, depth), dtype, 0.7 * depth**-0.5),
        draw.array((*rows, heads, width), "float32", scale),
        draw.array((rows[0], heads, depth, width), draw.one(FLOATS)),
        draw.array((*rows, heads, draw.one([1, depth])), dtype, 0.05, -0.2),
        draw.array((*rows, heads), dtype, 0.1, 0.5),
    ]
    return bricks.LinearAttention(draw.one([1.0, 0.25]), draw.one([False, True])), inputs[
        : draw.one([5, 6, 6])
    ]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "LinearAttention": _linear_attention,
    "CausalConv1d": _causal_convolution,
    "GatedDeltaRule": _gated_delta_rule,
    **{kind.__name__: partial(_layer, kind) for kind in (bricks.Lstm, bricks.Gru, bricks.Rnn)},
}
