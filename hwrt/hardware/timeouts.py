"""Timeouts that do not count the time for which the process was paused.

A stopped process, a frozen virtual machine or a blocked loop shows as one sleep that ends late. So a timeout
is counted in short sleeps, and a pause of any length uses up only one of them.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from hwrt.hardware.loop import Loop

_TICKS = 32


class Ticker:
    """One timeout for many calls, each with its own start."""

    def __init__(self, seconds: float, loop: Loop) -> None:
        self.interval, self._now = seconds / _TICKS, loop.now
        self._ticks = deque([*[-math.inf] * _TICKS, loop.now()], maxlen=_TICKS + 1)

    async def tick(self) -> float:
        """Sleep once, and return a time on the loop's clock. What started by then has timed out."""
        await anyio.sleep(self.interval)
        self._ticks.append(self._now())
        return self._ticks[0]


@contextmanager
def time_limit(seconds: float) -> Iterator[anyio.CancelScope]:
    """Like `anyio.move_on_after`, but a pause of the process does not count."""
    scope, counting = anyio.CancelScope(), anyio.CancelScope()

    async def count() -> None:
        with counting:
            for _ in range(_TICKS):
                await anyio.sleep(seconds / _TICKS)
            scope.cancel()

    Loop().spawn(count)
    try:
        with scope:
            yield scope
    finally:
        counting.cancel()
