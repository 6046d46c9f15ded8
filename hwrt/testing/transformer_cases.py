"""Cases for the bricks that transformers are made of."""

from collections.abc import Callable

import numpy as np

from hwrt import bricks
from hwrt.testing import attention_cases, projection_cases, recurrent_cases
from hwrt.testing.generators import FLOATS, INTEGERS, WEIGHTS, Draw, Drawn


def _rms_norm(draw: Draw) -> Drawn:
    width = draw.wide or draw.size()
    x = draw.array((*draw.leading(), width), draw.one(FLOATS), draw.one([1e-3, 1, 3000, 1e5]))
    return bricks.RmsNorm(draw.one([1e-6, 1e-2])), [x, draw.array((width,), draw.one(FLOATS))]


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


def _ragged_pool(draw: Draw) -> Drawn:
    shape, dtype, is_max = (draw.size(), draw.size()), draw.one(FLOATS), draw.one([False, True])
    x = draw.stressful(shape, dtype) if is_max else draw.array(shape, dtype, draw.one([1, 1e5]))
    bounds = draw.random.integers(0, shape[0] + 1, (2, draw.size(most=33))).astype(draw.one(INTEGERS[:3]))
    return bricks.RaggedPool("max" if is_max else "mean"), [x, *draw.one([bounds, *[np.sort(bounds, 0)] * 2])]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "Embedding": _embedding,
    "RmsNorm": _rms_norm,
    "RaggedPool": _ragged_pool,
    "RopeAngles": _rope_angles,
    "Rope": _rope,
    **projection_cases.CASES,
    **attention_cases.CASES,
    **recurrent_cases.CASES,
}
