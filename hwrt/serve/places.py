"""The bound on how much a server has taken on."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from hwrt.serve.refusals import Refusal


class Places:
    """A request holds a place from its first byte to its last. It counts once for each of its choices."""

    def __init__(self, limit: int) -> None:
        self.limit, self.taken = limit, 0
        self._held = set[Place]()

    @contextmanager
    def hold(self) -> Iterator["Place"]:
        place = Place(self)
        place.widen(1)
        self._held.add(place)
        try:
            with place.scope:
                yield place
        finally:
            self.taken -= place.width
            self._held.remove(place)
        if place.scope.cancelled_caught:
            raise Refusal(503, "shutting_down", "the server shut down before the answer was complete")

    def clear(self) -> None:
        """End every request that holds one."""
        for place in self._held:
            place.scope.cancel()


class Place:
    def __init__(self, places: Places) -> None:
        self._places, self.width, self.scope = places, 0, anyio.CancelScope()

    def widen(self, width: int) -> None:
        places, more = self._places, width - self.width
        if places.taken + more > places.limit:
            raise Refusal(
                429, "queue_full", f"the server is full at {places.limit:,} requests. Try again soon"
            )
        places.taken += more
        self.width = width
