"""The concurrency limiter that jobs, generations, requests and launches all use."""

import heapq
import itertools
from collections.abc import Callable

import anyio


class Limiter:
    """Lets at most `limit` holders in at a time. Use it on one event loop, with `async with` or by hand.

    Waiters get in by their `order`, lowest first, and then by arrival. With a `refusal`, `acquire` raises
    the error that it returns instead of waiting. A waiter that is cancelled holds nothing.
    """

    def __init__(self, limit: int, refusal: Callable[[], Exception] | None = None) -> None:
        self.limit, self.taken = limit, 0
        self._refusal = refusal
        self._heap: list[tuple[tuple[float, ...], int]] = []
        self._waiters: dict[int, anyio.Event] = {}
        self._tickets = itertools.count()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    def try_acquire(self, count: int = 1) -> bool:
        """Take `count` slots if that many are free, and return whether they were."""
        if self.taken + count > self.limit:
            return False
        self.taken += count
        return True

    async def acquire(self, order: tuple[float, ...] = ()) -> None:
        """Take one slot. If one is free, this returns without yielding to other tasks."""
        if self.try_acquire():
            return
        if self._refusal is not None:
            raise self._refusal()
        ticket = next(self._tickets)
        granted = self._waiters[ticket] = anyio.Event()
        heapq.heappush(self._heap, (order, ticket))
        try:
            await granted.wait()
        except BaseException:
            if self._waiters.pop(ticket, None) is None:
                self.release()
            elif len(self._heap) > 2 * len(self._waiters):
                self._heap = sorted(each for each in self._heap if each[1] in self._waiters)
            raise

    def release(self, count: int = 1) -> None:
        """Give slots back. They pass straight to the first waiters, so no newcomer gets ahead of those."""
        self.taken -= count
        while self._heap and self.taken < self.limit:
            if (granted := self._waiters.pop(heapq.heappop(self._heap)[1], None)) is not None:
                self.taken += 1
                granted.set()
