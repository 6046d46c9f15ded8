"""Launches for attention, its cache, and the rotation that comes before it."""

import math
from collections.abc import Iterator

from hwrt import Brick, bricks
from hwrt.hardware import broadcast_strides
from hwrt_opencl.steps import FAULT, Operand, Source, Step, groups_for, typed, walk

_ROTARY = Source("rotary")


def rope_angles(
    brick: Brick, positions: Operand, frequencies: Operand, cos: Operand, sin: Operand
) -> Iterator[Step]:
    arguments = cos.size, frequencies.size, positions, frequencies, cos, sin
    yield Step(_ROTARY, "rope_angles", groups_for(cos.size), arguments)


def rope(brick: bricks.Rope, x: Operand, cos: Operand, sin: Operand, out: Operand) -> Iterator[Step]:
    arguments = x.size // 2, x.shape[1] // 2, cos.shape[1], int(brick.pairs == "halves"), x, cos, sin, out
    yield Step(_ROTARY, "rope", groups_for(x.size // 2), arguments)


def store_kv(
    brick: Brick, k: Operand, v: Operand, keys: Operand, values: Operand, *places: Operand
) -> Iterator[Step]:
    arguments = k.size, *keys.shape, *places[-1].shape, k, v, keys, *typed(values), *places, FAULT
    yield Step(Source("moving"), "store_kv", groups_for(k.size), arguments)


def attend_pages(
    brick: bricks.PagedAttention, q: Operand, keys: Operand, values: Operand, *rest: Operand
) -> Iterator[Step]:
    (_, heads, dim, _), (*_, table, _) = keys.shape, rest
    sharers, scale = q.shape[1] // (heads * dim), float(brick.scale_for(dim))
    arguments = sharers, scale, *keys.shape, *table.shape, q, keys, values, *rest, FAULT
    yield Step(_attention(keys), "attend_pages", q.size // dim, arguments)


def attend(
    brick: bricks.ScaledDotProductAttention, q: Operand, k: Operand, v: Operand, *rest: Operand
) -> Iterator[Step]:
    *masks, out = rest
    (*lines, dim), keys, mask = q.shape, k.shape[-2], next(iter(masks), None)
    *line_steps, key_step = broadcast_strides(() if mask is None else mask.shape, len(lines) + 1)
    sharers = q.shape[-3] // k.shape[-3] if len(lines) > 1 else 1
    arguments = (
        *(
            sharers,
            float(brick.scale_for(dim)),
            brick.fill_limit,
            brick.softmax_number,
            int(bool(brick.is_causal)),
            lines[-1],
            keys,
            dim,
            v.shape[-1],
        ),
        *(q, k, v, walk(lines, line_steps), key_step, *typed(mask), out),
    )
    yield Step(_attention(k), "attend", math.prod(lines), arguments)


def _attention(keys: Operand) -> Source:
    return Source("attention", f"-D CACHE={keys.dtype.name.upper()}")
