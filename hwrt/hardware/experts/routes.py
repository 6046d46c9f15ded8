"""The routes of one layer in one pass, which are computed in any order and summed in a fixed one."""

from collections.abc import Collection, Iterator
from functools import lru_cache

import numpy as np

from hwrt.bricks.operands import require_in_range
from hwrt.bricks.routing import NO_EXPERT
from hwrt.hardware.experts.pool import SlotPool
from hwrt.values.dtypes import Array


@lru_cache(16)
def _row_starts(rows: int, k: int) -> Array:
    return np.arange(rows)[:, None] * k


def needed_experts(experts: Array, count: int) -> set[int]:
    needed = set(experts.ravel().tolist()) - {NO_EXPERT}
    if needed and not 0 <= min(needed) <= max(needed) < count:
        require_in_range(np.array(list(needed)), count)
    return needed


class LayerRoutes:
    """A layer's inputs, as a list of routes in which each row's experts ascend.

    `cpu` adds a row's gated outputs one by one in that order, and so does `mixed`. The sum therefore has the
    bits of the resident model, whichever experts had to be waited for.
    """

    def __init__(self, x: Array, experts: Array, gates: Array) -> None:
        self._x, (self._rows, self._k) = x, experts.shape
        order = experts.argsort(kind="stable")
        if self._rows > 1:
            order += _row_starts(self._rows, self._k)
        self.experts, self._gates = experts.take(order.ravel()), gates.take(order.ravel())
        self._has_void = bool((self.experts == NO_EXPERT).any())
        self._outputs: Array | None = None

    def fits_one_call(self, pool: SlotPool) -> bool:
        return not self._has_void and 0 < len(self.experts) <= pool.most_routes

    def compute_all(self, pool: SlotPool, slot_of: Array) -> Array:
        """Return the output of a layer that `fits_one_call`, and whose experts all have slots."""
        self._outputs = pool.compute(self._x.repeat(self._k, 0), slot_of.take(self.experts), self._gates)
        return self.mixed()

    def use_memory(self, outputs: Array) -> None:
        """Take room for an output of each route, ahead of `compute`."""
        self._outputs = outputs
        if self._has_void:  # A gate of NaN must still spoil its row.
            void = np.flatnonzero(self.experts == NO_EXPERT)
            outputs[void] = 0 * self._gates[void, None] + np.float32(0)

    def compute(self, pool: SlotPool, slot_of: Array) -> Iterator[None]:
        """Compute the routes to the experts that have a slot. Yield between calls to the driver."""
        assert self._outputs is not None
        slots = slot_of[self.experts]
        routes = (slots >= 0).nonzero()[0]
        if len(routes) > pool.most_routes:  # An expert's routes stay together, so it is read once.
            routes = routes[slots[routes].argsort(kind="stable")]
        for start in range(0, len(routes), pool.most_routes):
            some = routes[start : start + pool.most_routes]
            self._outputs[some] = pool.compute(self._x[some // self._k], slots[some], self._gates[some])
            yield

    def split_off(self, experts: Collection[int]) -> tuple[Array, Array, Array]:
        """Leave out the routes to some experts, and return the inputs of a layer that has only those."""
        is_taken = np.isin(self.experts, list(experts))
        shape, taken = (self._rows, self._k), np.where(is_taken, self.experts, NO_EXPERT)
        self.experts, self._has_void = np.where(is_taken, NO_EXPERT, self.experts), True
        return self._x, taken.reshape(shape), self._gates.reshape(shape)

    def mixed(self) -> Array:
        assert self._outputs is not None
        mixed: Array = np.add.reduce(self._outputs.reshape(self._rows, self._k, self._outputs.shape[1]), 1)
        return mixed
