"""Admission control: the limits on a server's unfinished requests, in all and for each model."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import anyio

from hwrt import Limiter
from hwrt.serve.errors import ApiError

_SMALL_BODY = 64 << 10
"""This much of a body is buffered for each connection, whether it is read or not."""


class ModelQuota(Limiter):
    """The request slots of one model, which no other model's requests can take."""

    def __init__(self, name: str, limit: int) -> None:
        super().__init__(limit)
        self.name = name


class RequestSlot:
    """What one request holds, from its first byte to its last."""

    def __init__(self) -> None:
        self.width, self.scope = 1, anyio.CancelScope()
        self.quota: ModelQuota | None = None
        self.is_held = True

    def move_to(self, quota: ModelQuota, width: int) -> None:
        """Count the request for its model, once for each of its choices. Raise if the model is full."""
        if not quota.try_acquire(width):
            raise _full(quota.name, quota.limit)
        self.quota, self.width = quota, width


class Admission:
    """Refuses requests beyond the limits. A request counts for its model once its body has named that."""

    def __init__(self, names: Iterable[str], limit_of_each: int) -> None:
        self.quotas = {name: ModelQuota(name, limit_of_each) for name in names}
        self.limit = limit_of_each * len(self.quotas)
        self.most_connections = math.inf
        """How many connections may hold slots. The server's others are left for probes and for errors."""
        self._held = set[RequestSlot]()

    @property
    def taken(self) -> int:
        return sum(slot.width for slot in self._held)

    @contextmanager
    def hold(self, body_size: int | None) -> Iterator[RequestSlot]:
        """Give the block a slot. A small body is read even at the limit, as its model may still have room."""
        may_pass = len(self.quotas) > 1 and body_size is not None and body_size <= _SMALL_BODY
        if not may_pass and self.taken >= self.limit:
            raise _full("the server", self.limit)
        if len(self._held) >= self.most_connections:
            raise _full("the server", len(self._held))
        self._held.add(slot := RequestSlot())
        try:
            with slot.scope:
                yield slot
        finally:
            if slot.quota:
                slot.quota.release(slot.width)
            self._held.remove(slot)
            slot.is_held = False
        if slot.scope.cancelled_caught:
            raise ApiError(503, "shutting_down", "the server shut down before the answer was complete")

    def cancel_all(self) -> None:
        """End every request that holds a slot."""
        for slot in self._held:
            slot.scope.cancel()


def _full(what: str, limit: int) -> ApiError:
    return ApiError(429, "queue_full", f"{what} is full at {limit:,} requests. Try again soon")
