"""The bounds on how much a server has taken on."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from hwrt.serve.refusals import Refusal

_SMALL_BODY = 64 << 10
"""So much of a body is buffered for each connection, whether it is read or not."""


@dataclass
class Share:
    """The places of one model, which no other model's requests can take."""

    name: str
    limit: int
    taken: int = 0


class Places:
    """A request holds a place from its first byte to its last. It counts once for each of its choices.

    It counts for its model once its body has been read, since only that names the model.
    """

    def __init__(self, names: Iterable[str], limit_of_each: int) -> None:
        self.shares = {name: Share(name, limit_of_each) for name in names}
        self.limit, self.taken = limit_of_each * len(self.shares), 0
        self.most_connections = math.inf
        """How many connections may hold places. The server's others are left for probes and refusals."""
        self._held = set[Place]()

    @contextmanager
    def hold(self, body_size: int | None) -> Iterator["Place"]:
        """A small body is read even in a crowd, which may all be for another model."""
        may_pass = len(self.shares) > 1 and body_size is not None and body_size <= _SMALL_BODY
        if self.taken >= self.limit and not may_pass:
            raise _full("the server", self.limit)
        if len(self._held) >= self.most_connections:
            raise _full("the server", len(self._held))
        place = Place(self)
        self.taken += place.width
        self._held.add(place)
        try:
            with place.scope:
                yield place
        finally:
            self.taken -= place.width
            if place.share:
                place.share.taken -= place.width
            self._held.remove(place)
            place.is_held = False
        if place.scope.cancelled_caught:
            raise Refusal(503, "shutting_down", "the server shut down before the answer was complete")

    def clear(self) -> None:
        """End every request that holds one."""
        for place in self._held:
            place.scope.cancel()


class Place:
    def __init__(self, places: Places) -> None:
        self._places, self.width, self.scope = places, 1, anyio.CancelScope()
        self.share: Share | None = None
        self.is_held = True

    def move_to(self, share: Share, width: int) -> None:
        if share.taken + width > share.limit:
            raise _full(share.name, share.limit)
        share.taken += width
        self._places.taken += width - self.width
        self.share, self.width = share, width


def _full(what: str, limit: int) -> Refusal:
    return Refusal(429, "queue_full", f"{what} is full at {limit:,} requests. Try again soon")
