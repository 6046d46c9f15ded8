"""The largest or smallest values along an axis, in order."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.layout import BroadcastTo, Concatenate
from hwrt.bricks.logic import Where
from hwrt.bricks.operands import axis_of, moved
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import require
from hwrt.values.sizes import Size
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class TopK(Brick):
    """The `k` largest values along `axis`, or else the smallest, best first, and their indices.

    Of equal values the earlier comes first, and NaN ranks as infinity. With the largest `k`, it sorts.
    """

    k: int
    axis: int = -1
    largest: bool = True

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        axis = axis_of(self.axis, x.ndim)
        require(
            isinstance(self.k, Integral | Size) and 0 <= self.k <= x.shape[axis],
            f"it cannot pick {self.k!r} of {x.shape[axis]} values",
        )
        shape = (*x.shape[:axis], self.k, *x.shape[axis + 1 :])
        return Spec(shape, moved(x.dtype)), Spec(shape, "int64")

    def reference(self, x: Array) -> tuple[Array, Array]:
        if DType.of(x.dtype).is_float:
            keys = np.where(np.isnan(x), np.inf, x)
            keys = -keys if self.largest else keys
        else:
            keys = ~x if self.largest else x
        order = np.argsort(keys, self.axis, kind="stable").take(np.arange(self.k), self.axis)
        return np.take_along_axis(x, order, self.axis), order.astype(np.int64, copy=False)

    def expand(self, x: Symbol) -> Any:
        """Pick a few values one by one, and put more through a sorting network."""
        axis = self.axis % x.ndim
        if x.spec.ragged:
            return NotImplemented
        length, before = x.shape[axis], (slice(None),) * axis
        places = np.arange(length).reshape(length, *[1] * (x.ndim - axis - 1))
        if not (self.k and x.size):
            return x[(*before, slice(self.k))], BroadcastTo(x.shape)(places)[(*before, slice(self.k))]
        keys = Where()(x == x, x, math.inf) if x.dtype.is_float else x
        keys = keys if self.largest else -keys if x.dtype.is_float else ~keys
        if self.k <= length.bit_length() ** 2 // 2:  # as many rounds as the network has
            found = _picked(keys, places, axis, self.k)
        else:
            found = _ordered(keys, BroadcastTo(x.shape)(places), axis)[(*before, slice(self.k))]
        flat = found * math.prod(x.shape[axis + 1 :])
        for other, own in enumerate(np.indices(x.shape, sparse=True)):
            if other != axis and own.size > 1:
                flat = flat + own * math.prod(x.shape[other + 1 :])
        return x.reshape(-1)[flat], found

    def tolerance(self, *inputs: Spec, precision: DType | None = None) -> float:
        return 0.0

    def cost(self, *inputs: Spec) -> Cost:
        picked = self.infer(*inputs)[0].size
        return Cost(16 * inputs[0].size + 1024 * picked, super().cost(*inputs).bytes)


def _picked(keys: Symbol, places: Array, axis: int, count: int) -> Any:
    """A key that was picked sinks to the least of its row, and `is_gone` tells it from the others there."""
    least, found = keys.min(axis, True), list[Symbol]()
    is_gone: Any = np.array(False)
    for _ in range(count):
        found.append(((keys == keys.max(axis, True)) & ~is_gone).argmax(axis, True))
        is_gone = (found[-1] == places) | is_gone
        keys = Where()(is_gone, least, keys)
    return Concatenate(axis)(*found)


def _ordered(keys: Symbol, places: Symbol, axis: int) -> Symbol:
    """Batcher's bitonic network, in the form whose pairs all face one way, which sorts any length."""
    at = np.arange(keys.shape[axis])
    for level in range(1, (len(at) - 1).bit_length() + 1):
        for flip in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            partners = np.where(at ^ flip < len(at), at ^ flip, at)
            their_keys, their_places = (each[(*[slice(None)] * axis, partners)] for each in (keys, places))
            is_beaten = Where()(keys == their_keys, their_places < places, keys < their_keys)
            swaps = is_beaten == (at < partners).reshape(-1, *[1] * (keys.ndim - axis - 1))
            keys, places = Where()(swaps, their_keys, keys), Where()(swaps, their_places, places)
    return places
