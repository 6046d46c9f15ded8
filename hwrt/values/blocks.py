"""The block formats of GGUF, byte for byte: their records, and rounding to and from float32.

An encoder takes values of shape (..., block) to records of shape (...), and a decoder takes them back.
In every format `scale` is the block's float16 factor, and `values` holds the low bits of its integers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

Q8_0 = np.dtype([("scale", "<f2"), ("values", "i1", (32,))])

# The low halves of the bytes are the block's first 16 values, plus 8, and the high halves its last 16.
Q4_0 = np.dtype([("scale", "<f2"), ("values", "u1", (16,))])

# The same, plus 16, with the fifth bit of value i as bit i of `high`.
Q5_0 = np.dtype([("scale", "<f2"), ("high", "u1", (4,)), ("values", "u1", (16,))])

# Eight groups of 32 values, each `scale * step * integer - offset * minimum`. `groups` packs their steps
# and minima, of six bits each. Every 32 bytes hold one group in their low halves and the next in their high.
Q4_K = np.dtype([("scale", "<f2"), ("offset", "<f2"), ("groups", "u1", (12,)), ("values", "u1", (128,))])

# The same, with the fifth bit of value i of group g as bit g of `high[i]`.
Q5_K = np.dtype(
    [
        ("scale", "<f2"),
        ("offset", "<f2"),
        ("groups", "u1", (12,)),
        ("high", "u1", (32,)),
        ("values", "u1", (128,)),
    ]
)

# Sixteen groups of 16 values, each `scale * step * (integer - 32)`, with their steps in `groups`. Each half
# of the block has its low four bits spread over 64 bytes of `values`, and its high two over 32 of `high`.
Q6_K = np.dtype([("values", "u1", (128,)), ("high", "u1", (64,)), ("groups", "i1", (16,)), ("scale", "<f2")])


class Split(NamedTuple):
    """Values as `integers * scales - offsets`, where each scale and offset is for a group of neighbours."""

    integers: Array
    scales: Array
    offsets: Array | None = None


def encode_q8_0(blocks: Array) -> Array:
    """Quantise as GGUF does, to the bit: the largest value maps to ±127, and halves round away from zero."""
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    scaled = blocks * _inverse(scale)
    scaled += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled)
    return _records(Q8_0, scale, values=scaled)


def _split_q8_0(records: Array) -> Split:
    return Split(records["values"], _factor(records["scale"]))


def encode_q4_0(blocks: Array) -> Array:
    scale, integers = _centred(blocks, 8)
    return _records(Q4_0, scale, values=_stack(integers, bits=4, run=16))


def _split_q4_0(records: Array) -> Split:
    return Split(_spread(records["values"], bits=4, run=16).view(np.int8) - 8, _factor(records["scale"]))


def encode_q5_0(blocks: Array) -> Array:
    scale, integers = _centred(blocks, 16)
    high = np.packbits(integers >> 4, -1, "little")
    return _records(Q5_0, scale, high=high, values=_stack(integers, bits=4, run=16))


def _split_q5_0(records: Array) -> Split:
    integers = _spread(records["values"], bits=4, run=16)
    integers |= np.unpackbits(records["high"], -1, bitorder="little") * np.uint8(16)
    return Split(integers.view(np.int8) - 16, _factor(records["scale"]))


def encode_q4_k(blocks: Array) -> Array:
    scale, fields, integers = _ranged(blocks, 15)
    return _records(Q4_K, scale, **fields, values=_stack(integers, bits=4, run=32))


def _split_q4_k(records: Array) -> Split:
    return _from_ranges(records, _spread(records["values"], bits=4, run=32))


def encode_q5_k(blocks: Array) -> Array:
    scale, fields, integers = _ranged(blocks, 31)
    high = _stack(integers >> 4, bits=1, run=32)
    return _records(Q5_K, scale, **fields, high=high, values=_stack(integers, bits=4, run=32))


def _split_q5_k(records: Array) -> Split:
    integers = _spread(records["values"], bits=4, run=32)
    integers |= _spread(records["high"], bits=1, run=32) * np.uint8(16)
    return _from_ranges(records, integers)


def encode_q6_k(blocks: Array) -> Array:
    """Quantise to Q6_K.

    Each group's value furthest from zero maps to about -32, and the largest step to ±127.
    """
    groups = _split(blocks, 16)
    wanted = _peak(groups)[..., 0] / np.float32(-32)
    scale, steps = _multiples(np.abs(wanted), 127)
    steps = np.copysign(steps, wanted)
    scaled = np.rint(groups * _inverse(scale * steps)[..., None]).clip(-32, 31)
    integers = (scaled + 32).astype(np.uint8).reshape(blocks.shape)
    high = _stack(integers >> 4, bits=2, run=32)
    return _records(Q6_K, scale, groups=steps, high=high, values=_stack(integers, bits=4, run=64))


def _split_q6_k(records: Array) -> Split:
    integers = _spread(records["values"], bits=4, run=64)
    integers |= _spread(records["high"], bits=2, run=32) * np.uint8(16)
    return Split(integers.view(np.int8) - 32, _factor(records["scale"]) * records["groups"])


SPLITS: dict[np.dtype[Any], Callable[[Array], Split]] = {
    Q8_0: _split_q8_0,
    Q4_0: _split_q4_0,
    Q5_0: _split_q5_0,
    Q4_K: _split_q4_k,
    Q5_K: _split_q5_k,
    Q6_K: _split_q6_k,
}


def decode(records: Array) -> Array:
    integers, scales, offsets = SPLITS[records.dtype](records)
    values: Array = _split(integers, integers.shape[-1] // scales.shape[-1]) * scales[..., None]
    if offsets is not None:
        values -= offsets[..., None]
    return values.reshape(integers.shape)


def _centred(blocks: Array, half: int) -> tuple[Array, Array]:
    """Round as GGUF does, to the bit: the value furthest from zero maps to `-half`, which is stored as 0."""
    scale = _peak(blocks) / np.float32(-half)
    integers = (blocks * _inverse(scale) + np.float32(half + 0.5)).astype(np.uint8)
    return scale, np.minimum(integers, 2 * half - 1)


def _ranged(blocks: Array, top: int) -> tuple[Array, dict[str, Array], Array]:
    """Return integers up to `top` that span each group's range.

    llama.cpp's search for a closer fit is left out.
    """
    groups = _split(blocks, 32)
    offset, minima = _multiples(np.maximum(-groups.min(-1), 0), 63)
    raised = groups + (offset * minima)[..., None]
    scale, steps = _multiples(np.maximum(raised.max(-1), 0) / np.float32(top), 63)
    integers = np.rint(raised * _inverse(scale * steps)[..., None]).clip(0, top).astype(np.uint8)
    both = np.stack([steps, minima], -2).astype(np.uint8)
    first, last = (part.reshape(*blocks.shape[:-1], 8) for part in np.split(both, 2, -1))
    packed = np.concatenate([first | last >> 4 << 6, _stack(last, bits=4, run=4)], -1)
    return scale, {"offset": offset[..., 0], "groups": packed}, integers.reshape(blocks.shape)


def _from_ranges(records: Array, integers: Array) -> Split:
    """Unpack groups that have a step and a minimum.

    Eight bytes hold the steps, then the minima, of the first four groups, and the top two bits of those of
    the last four, whose low bits share the other four bytes.
    """
    head, tail = np.split(records["groups"], [8], -1)
    first, last = head & 63, _spread(tail, bits=4, run=4) | head >> 6 << 4
    steps, minima = (np.concatenate([first[..., half], last[..., half]], -1) for half in np.s_[:4, 4:])
    return Split(
        integers.view(np.int8), _factor(records["scale"]) * steps, _factor(records["offset"]) * minima
    )


def _multiples(sizes: Array, top: int) -> tuple[Array, Array]:
    """Return a float16 unit, and for each size the count of units that covers it, which is at most `top`."""
    wanted = sizes.max(-1, keepdims=True) / np.float32(top)
    unit = wanted.astype(np.float16)
    unit = np.nextafter(unit, np.float16(65504), out=unit, where=unit < wanted).astype(np.float32)
    return unit, np.minimum(np.ceil(sizes * _inverse(unit)), top)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Split each `run` bytes into several runs of small integers, from the lowest bits up."""
    shifts = range(0, 8, bits)
    # Eight bytes at a time, where there are so many. The mask drops what a shift takes from a neighbour.
    word = np.dtype(f"<u{min(run, 8)}")
    words = _split(np.ascontiguousarray(packed), run).view(word)
    spread = np.empty((*words.shape[:-1], len(shifts), words.shape[-1]), word)
    for at, shift in enumerate(shifts):
        spread[..., at, :] = words >> shift
    integers = spread.view(np.uint8).reshape(*packed.shape[:-1], packed.shape[-1] * len(shifts))
    integers &= (1 << bits) - 1
    return integers


def _stack(integers: Array, bits: int, run: int) -> Array:
    """Return the inverse of `_spread`, for the low `bits` of each integer."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = _split(_split(integers & (1 << bits) - 1, run * len(shifts)), run)
    packed: Array = np.bitwise_or.reduce(runs << shifts, -2)
    return packed.reshape(*integers.shape[:-1], integers.shape[-1] // len(shifts))


def _split(array: Array, size: int) -> Array:
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)


def _peak(values: Array) -> Array:
    return np.take_along_axis(values, np.abs(values).argmax(-1, keepdims=True), -1)


def _inverse(scale: Array) -> Array:
    inverse: Array = np.divide(1, scale, out=np.zeros_like(scale), where=np.abs(scale) > 1e-30)
    return inverse


def _factor(halves: Array) -> Array:
    return halves.astype(np.float32)[..., None]


def _records(layout: np.dtype[Any], scale: Array, **fields: Array) -> Array:
    records = np.empty(scale.shape[:-1], layout)
    for name, value in {"scale": scale[..., 0], **fields}.items():
        records[name] = value
    return records
