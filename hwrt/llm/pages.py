"""Share the pages of a KV cache between sequences."""

import heapq
import math
from dataclasses import dataclass

import anyio

from hwrt import ContextLengthError

PAGE_SIZE = 32


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


@dataclass(eq=False)
class CachedSequence:
    pages: list[int]
    length: int = 0
    """How many of its tokens are in the cache."""


class PagePool:
    """Gives each sequence, in turn, all the pages that it may need, so no two can deadlock."""

    def __init__(self, pages: int, most_sequences: int) -> None:
        self._size, self._places = pages, most_sequences
        self._free = list(range(pages))  # A heap: the lowest pages are reused, so few are ever committed.
        self._turn = anyio.Lock()
        self._released = anyio.Event()

    async def reserve(self, tokens: int) -> CachedSequence:
        count = pages_for(tokens)
        if count > self._size:
            raise ContextLengthError(f"{tokens:,} tokens do not fit a KV cache of {self._size * PAGE_SIZE:,}")
        async with self._turn:
            while count > len(self._free) or not self._places:
                self._released = anyio.Event()
                await self._released.wait()
        self._places -= 1
        return CachedSequence([heapq.heappop(self._free) for _ in range(count)])

    def release(self, sequence: CachedSequence) -> None:
        """Safe while a cancelled step still writes the pages: their next user queues behind it."""
        for page in sequence.pages:
            heapq.heappush(self._free, page)
        sequence.pages = []
        self._places += 1
        self._released.set()
