"""The record that a routing kernel marks, word by word. Each word is a uint32.

    header   epoch, request, device, overflow, poison, count
    bitmap   ⌈experts / 32⌉ words. Expert e is bit e % 32 of word e // 32.
    extras   counting, capacity, trace_at, rows, arrived
    counts   a word for each expert, if `counting`

A kernel marks a live row once its experts are final. For each id in range it sets the bit, and adds one to
the expert's word if `counting`. It adds the number of those ids to `count`, which stops at 2³² - 1 and then
sets `overflow`. Any other id sets `poison`.

The trace begins `trace_at` words after the record does, and has `capacity` entries: k ids, then the bits of
k float32 weights. Row r of a run goes to entry `rows + r` if there is one, and after the run `rows` has
grown by its live rows, up to 2³² - 1. Threads that share a run may count themselves in `arrived`, so that
the last moves `rows` on; it is zero between runs.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hwrt.values.dtypes import Array

EPOCH, REQUEST, DEVICE, OVERFLOW, POISON, COUNT = range(6)
HEADER_WORDS = 6
COUNTING, CAPACITY, TRACE_AT, ROWS, ARRIVED = range(5)
EXTRA_WORDS = 5
MOST = 2**32 - 1
MOST_EXPERTS = 1 << 16


class RouteCell(NamedTuple):
    """Where a routing node's record is: `offset` words into a buffer of uint32."""

    buffer: Any
    offset: int


def bitmap_words(experts: int) -> int:
    return -(-experts // 32)


def record_words(experts: int, counting: bool) -> int:
    return HEADER_WORDS + bitmap_words(experts) + EXTRA_WORDS + experts * counting


class Router(NamedTuple):
    """A routing node, as its record sees it."""

    experts: int
    k: int
    expert_bytes: int
    """The weights of one expert, in the bricks that follow these routes."""


class RecordLayout:
    """The records of several nodes in one buffer. Their traces come last, so one write clears the rest."""

    def __init__(self, routers: Mapping[str, Router], counting: bool, capacity: int) -> None:
        self.routers, self.counting, self.capacity = routers, counting, capacity
        sizes = [record_words(each.experts, counting) for each in routers.values()]
        sizes += [2 * each.k * capacity for each in routers.values()]
        *starts, self.words = accumulate(sizes, initial=0)
        self.offsets = dict(zip(routers, starts, strict=False))
        self._traces = dict(zip(routers, starts[len(routers) :], strict=True))

    def parts(self, words: Array, name: str) -> list[Array]:
        """Return views of one record's header, bitmap, extras and counts."""
        experts = self.routers[name].experts
        record = words[self.offsets[name] :][: record_words(experts, self.counting)]
        return np.split(record, list(accumulate((HEADER_WORDS, bitmap_words(experts), EXTRA_WORDS))))

    def entries(self, words: Array, name: str) -> Array:
        width = 2 * self.routers[name].k
        return words[self._traces[name] :][: self.capacity * width].reshape(-1, width)

    def blank(self, epoch: int, request: int, device: int) -> Array:
        """Return the words of a window that has just opened, without the traces."""
        words = np.zeros(min(self._traces.values()), np.uint32)
        for name, offset in self.offsets.items():
            header, _, extras, _ = self.parts(words, name)
            header[[EPOCH, REQUEST, DEVICE]] = epoch, request, device
            extras[[COUNTING, CAPACITY, TRACE_AT]] = self.counting, self.capacity, self._traces[name] - offset
        return words


def cpu_bitmap(routes: Any, experts: int) -> tuple[Array, bool]:
    """Return the bitmap of some expert ids, and whether any was out of range. Every backend must agree."""
    ids = np.asarray(routes, np.int64).ravel()
    valid = ids[(ids >= 0) & (ids < experts)]
    bitmap = np.zeros(bitmap_words(experts), np.uint32)
    np.bitwise_or.at(bitmap, valid // 32, (1 << valid % 32).astype(np.uint32))
    return bitmap, len(valid) < len(ids)


def mark_routes(words: Array, experts: int, routes: Array, gates: Array) -> None:
    """Mark one run's rows, in NumPy. `words` begins with the record."""
    bitmap, poison = cpu_bitmap(routes, experts)
    valid, extras = routes[routes >= 0], words[HEADER_WORDS + len(bitmap) :]
    count = int(words[COUNT]) + len(valid)
    words[HEADER_WORDS : HEADER_WORDS + len(bitmap)] |= bitmap
    words[COUNT] = min(count, MOST)
    words[OVERFLOW] |= count > MOST
    words[POISON] |= poison
    if extras[COUNTING]:
        extras[EXTRA_WORDS : EXTRA_WORDS + experts] += np.bincount(valid, minlength=experts).astype(np.uint32)

    capacity, first, width = int(extras[CAPACITY]), int(extras[ROWS]), 2 * routes.shape[1]
    entries = words[extras[TRACE_AT] :][: capacity * width].reshape(-1, width)[first : first + len(routes)]
    entries[:] = np.hstack([routes.view(np.uint32), gates.astype(np.float32, copy=False).view(np.uint32)])[
        : len(entries)
    ]
    extras[ROWS] = min(first + len(routes), MOST)
