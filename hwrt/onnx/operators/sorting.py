"""`TopK`, from comparisons: a few values are picked one by one, and more go through a sorting network."""

import math

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import is_nan
from hwrt.onnx.operators.indexing import gather_elements
from hwrt.onnx.operators.reductions import largest as peak_of
from hwrt.onnx.operators.reductions import smallest as floor_of
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Known,
    Value,
    along,
    apply,
    axis_of,
    broadcast_to,
    concatenate,
    counting,
    equal,
    ints,
    is_float,
    less,
    sliced,
    take,
    where,
)


@operator("TopK", outputs=2)
def top_k(x: Value, k: Known, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> tuple[Value, Value]:
    """Of equal values the earlier comes first. NaN ranks as infinity."""
    axis, [count] = axis_of(axis, x.ndim), ints(k)
    length = x.shape[axis]
    require(0 <= count <= length, f"it cannot pick {count} of {length} values")
    keys = where(is_nan(x), math.inf, x) if is_float(x) else x
    keys = keys if largest else apply(bricks.Negative() if is_float(x) else bricks.Invert(), keys)
    places = along(counting(length), axis, x.ndim)
    if not count or not x.size:
        found = sliced(broadcast_to(places, x.shape), axis, slice(count))
    elif count <= length.bit_length() ** 2 // 2:  # as many rounds as the network has
        found = _picked(keys, places, axis, count)
    else:
        found = sliced(_ordered(keys, broadcast_to(places, x.shape), axis), axis, slice(count))
    return gather_elements(x, found, axis=axis), found


def _picked(keys: Value, places: Value, axis: int, count: int) -> Value:
    """Return a key that was picked sinks to the least of its row, and is told from those by `is_gone`."""
    least, found = floor_of(keys, (axis,), True), list[Value]()
    is_gone: Value = np.array(False)
    for _ in range(count):
        is_best = where(is_gone, np.array(False), equal(keys, peak_of(keys, (axis,), True)))
        found.append(apply(bricks.Argmax(axis, True), is_best))
        is_gone = apply(bricks.LogicalOr(), is_gone, equal(places, found[-1]))
        keys = where(is_gone, least, keys)
    return concatenate(found, axis)


def _ordered(keys: Value, places: Value, axis: int) -> Value:
    """Batcher's bitonic network, in the form whose pairs all face one way, which sorts any length."""
    at = counting(keys.shape[axis])
    for level in range(1, (len(at) - 1).bit_length() + 1):
        for flip in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            partners = counting(len(at)) ^ flip
            partners = np.where(partners < len(at), partners, at)
            their_keys, their_places = take(keys, partners, axis), take(places, partners, axis)
            is_beaten = where(equal(keys, their_keys), less(their_places, places), less(keys, their_keys))
            swaps = equal(is_beaten, along(at < partners, axis, keys.ndim))
            keys, places = where(swaps, their_keys, keys), where(swaps, their_places, places)
    return places
