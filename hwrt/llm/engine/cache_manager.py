"""Share a cache between sequences: who waits, who holds which pages, and which prefixes are reused."""

import heapq
import operator
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from hwrt import ContextLengthError
from hwrt.llm.engine.cache_layout import Backing, CacheLayout
from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence, PagePool, PageTable, pages_for
from hwrt.llm.failures import without_frames

_KEPT_STATES_BYTES = 128 << 20
"""The most recurrent state that is kept for finished sequences, beyond that of the latest one."""


class PoolUsage(NamedTuple):
    """The tokens in a pool's pages: all of them, those that sequences hold, and those kept for a prefix."""

    size: int = 0
    used: int = 0
    kept: int = 0


class CacheManager:
    """The block manager of a model's cache.

    A sequence gets a slot and its pages in every pool at once, or waits with nothing. In a pool without a
    window it holds pages for all its tokens. In one with a window it holds those of the window and the next
    pass, so it needs no more of them later unless it gets more tokens or shares its pages.

    Recurrent state exists only for a sequence's end. So such a model shares no pages, and a finished sequence
    is kept whole instead, until a prompt continues it or its room is needed.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self._waiting = deque[CachedSequence]()
        self._start_empty(layout)

    def _start_empty(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.pools = [PagePool(size, window) for window, size in layout.pools.items()]
        self._free_slots = list(range(layout.slots))  # A heap, so that few states are ever committed.
        self._finished = deque[CachedSequence]()
        """The finished sequences that are kept for their recurrent state, oldest first."""
        self._is_held = False
        self._touched_slots = 0
        self.backing = layout.first_backing

    @property
    def backing(self) -> Backing:
        """What its owner has allocated. Cached prefixes are evicted before anything beyond that is used."""
        return *(pool.backed for pool in self.pools), self._backed_slots

    @backing.setter
    def backing(self, backing: Backing) -> None:
        self._backed_slots = backing[-1]
        for pool, pages in zip(self.pools, backing, strict=False):
            pool.backed = pages

    @property
    def touched(self) -> Backing:
        """The least backing that has all the pages and slots which sequences have been given."""
        return *(pool.touched for pool in self.pools), self._touched_slots

    def lacks_backing(self) -> bool:
        return any(map(operator.gt, self.touched, self.backing))

    def forget_released(self) -> None:
        """Leave out of `touched` the pages and slots beyond the backing that nobody holds any more."""
        for pool in self.pools:
            pool.touched = max(min(pool.touched, pool.backed), pool.highest_used + 1)
        held = set(range(self._touched_slots)).difference(self._free_slots)
        self._touched_slots = max(min(self._touched_slots, self._backed_slots), max(held, default=-1) + 1)

    def would_fit(self, backing: Backing) -> bool:
        """Tell whether the running sequences hold no more than a cache with this backing has."""
        held = *(usage.used // PAGE_SIZE for usage in self.usage()), self.used_slots
        return all(map(operator.le, held, backing))

    @property
    def used_slots(self) -> int:
        return self.layout.slots - len(self._free_slots) - len(self._finished)

    def usage(self) -> list[PoolUsage]:
        usages = []
        for at, pool in enumerate(self.pools):
            finished = sum(len(sequence.tables[at].pages) for sequence in self._finished)
            pages = pool.size, pool.used - finished, pool.idle + finished
            usages.append(PoolUsage(*(PAGE_SIZE * count for count in pages)))
        return usages

    async def reserve(self, tokens: int) -> CachedSequence:
        """Wait for private pages, for a sequence that computes every token and is never preempted."""
        sequence = CachedSequence(tokens)
        await self.enter(sequence)
        return sequence

    async def reserve_all(self) -> None:
        """Wait for the sequences that are queued ahead to finish, and admit no other until `restart`."""
        await self.enter(CachedSequence(0, is_exclusive=True))

    async def enter(self, sequence: CachedSequence) -> None:
        """Queue a sequence, and wait for its pages.

        It starts after as many of its tokens as the cache has already.
        """
        if self._is_too_long(sequence):
            raise self._too_long(sequence)
        self._waiting.append(sequence)
        self.schedule()
        try:
            if sequence.slot is None:
                await sequence.scheduled.wait()
        except BaseException:
            self.release(sequence)
            raise
        if sequence.refusal is not None:
            raise without_frames(sequence.refusal)

    def restart(self, layout: CacheLayout) -> None:
        """Start again after `reserve_all`, with another size and no cached prefixes."""
        self._start_empty(layout)
        for sequence in list(filter(self._is_too_long, self._waiting)):
            self._refuse(sequence, self._too_long(sequence))
        self.schedule()

    def refuse_waiting(self, error: Exception) -> None:
        for sequence in list(self._waiting):
            self._refuse(sequence, error)

    def grow(self, sequence: CachedSequence) -> bool:
        """Allocate the pages that a running sequence lacks. Return whether there were enough."""
        if sequence.num_tokens <= sequence.capacity:
            return True
        lacking = [
            (pool, table, self._pages_needed(pool, table, sequence) - len(table.pages))
            for pool, table in self._tables(sequence)
        ]
        while not all(pool.has_room(count, []) for pool, _, count in lacking):
            if not self._evict_finished():
                return False
        while self._finished and any(pool.used + count > pool.backed for pool, _, count in lacking):
            self._evict_finished()
        for pool, table, count in lacking:
            table.pages += [pool.allocate() for _ in range(count)]
        sequence.capacity = pages_for(sequence.num_tokens) * PAGE_SIZE
        return True

    def advance(self, sequence: CachedSequence, tokens: int) -> None:
        """Note that a pass has computed more of a sequence.

        Its full pages are opened to others, and it trades those that have left the window for its next ones.
        """
        before = sequence.num_computed // PAGE_SIZE
        sequence.num_computed += tokens
        if (full := sequence.num_computed // PAGE_SIZE) == before:
            return
        shared = range(before, min(full, len(sequence.digests)))
        for pool, table in self._tables(sequence):
            for entry in shared:
                at = entry - table.first
                table.pages[at] = pool.share(table.pages[at], sequence.digests[entry])
            self._slide(pool, table, sequence, full)
        self.grow(sequence)

    def catch_up(self, sequence: CachedSequence) -> int:
        """Skip the pages that others have computed by now, and return how many tokens that saves."""
        digest, before = sequence.next_digest, sequence.num_computed
        if digest is None or not all(digest in pool.by_digest for pool in self.pools):
            return 0
        if (known := self._known_pages(sequence)) * PAGE_SIZE <= before:
            return 0
        sequence.branch_points = (known, *sequence.branch_points[1:])
        for pool, table in self._tables(sequence):
            self._slide(pool, table, sequence, known)
            cached = self._cached_table(pool, sequence, known).pages
            for page in cached:
                pool.add_ref(page)
            for page in table.pages[: len(cached)]:
                pool.drop_ref(page)
            table.pages[: len(cached)] = cached
        sequence.num_computed = known * PAGE_SIZE
        return sequence.num_computed - before

    def limit_rows(self, sequence: CachedSequence, rows: int) -> None:
        """Take back the pages that a sequence can do without if it has at most `rows` rows in a pass."""
        sequence.max_rows = rows
        for pool, table in self._tables(sequence):
            while len(table.pages) > self._pages_needed(pool, table, sequence):
                pool.drop_ref(table.pages.pop())
        self.schedule()

    def preempt(self, sequence: CachedSequence) -> None:
        """Take a sequence's pages and slot away, and put it at the head of the queue."""
        self._free(sequence)
        sequence.was_preempted = True
        self._waiting.appendleft(sequence)

    def release(self, sequence: CachedSequence) -> None:
        """Free a sequence's pages and slot.

        A cancelled step may still write them, but their next user queues behind it.
        """
        if sequence.slot is not None:
            self._free(sequence)
        elif sequence.refusal is None:
            self._waiting.remove(sequence)
        self.schedule()

    def finish(self, sequence: CachedSequence) -> None:
        """Release a sequence whose last pass succeeded, or keep it for the sake of its recurrent state."""
        if not sequence.has_state or sequence.prefix_root is None:
            self.release(sequence)
            return
        self._finished.append(sequence)
        if (len(self._finished) - 1) * self.layout.state_bytes > _KEPT_STATES_BYTES:
            self._evict_finished()
        self.schedule()

    def schedule(self) -> None:
        """Start the sequences at the head of the queue, for as long as there is room."""
        while self._waiting and not self._is_held:
            if self._resume(sequence := self._waiting[0]) or self._start(sequence):
                self._waiting.popleft().scheduled.set()
            elif not self._evict_finished():
                return

    def _resume(self, sequence: CachedSequence) -> bool:
        """Give a sequence the state and the pages of the longest finished one that it continues, if any."""
        matches = filter(sequence.continues, self._finished)
        if (kept := max(matches, key=lambda each: each.num_computed, default=None)) is None:
            return False
        self._finished.remove(kept)
        sequence.slot, sequence.tables, sequence.num_computed = kept.slot, kept.tables, kept.num_computed
        if not (has_room := self.grow(sequence)):
            self._free(sequence)
        return has_room

    def _evict_finished(self) -> bool:
        """Free the oldest of the finished sequences, and return whether there was one."""
        if was_any := bool(self._finished):
            self._free(self._finished.popleft())
        return was_any

    def _start(self, sequence: CachedSequence) -> bool:
        if not self._free_slots or (sequence.is_exclusive and self.used_slots):
            return False
        if self._free_slots[0] >= self._backed_slots and self._finished:
            return False  # One of those is evicted instead.
        known = self._known_pages(sequence)
        tables = [self._cached_table(pool, sequence, known) for pool in self.pools]
        pairs = list(zip(self.pools, tables, strict=True))
        if not all(pool.has_room(self._pages_needed(pool, t, sequence), t.pages) for pool, t in pairs):
            return False
        for pool, table in pairs:
            for page in table.pages:
                pool.add_ref(page)
        if self.layout.window and not sequence.branch_points:
            # The end of what it has in common with earlier prompts, and the end of its own prompt.
            sequence.branch_points = (max(known, self._common_pages(sequence)), sequence.reusable)
        sequence.slot, sequence.tables = heapq.heappop(self._free_slots), tables
        self._touched_slots = max(self._touched_slots, sequence.slot + 1)
        sequence.num_computed, self._is_held = known * PAGE_SIZE, sequence.is_exclusive
        return self.grow(sequence)

    def _known_pages(self, sequence: CachedSequence) -> int:
        """Return the most pages that a sequence can skip, as each pool has what the next token reads."""
        if not self.pools:
            return 0
        first, last = self.pools[0], self.pools[-1]
        most = sequence.reusable if first.window else self._common_pages(sequence)
        if last.window is None:
            return most
        end = entry = most
        while entry > last.first_entry(end):
            entry -= 1
            if sequence.digests[entry] not in last.by_digest:
                end = entry
        return end

    def _common_pages(self, sequence: CachedSequence) -> int:
        """Return how many of a sequence's pages the first pool has, from the start and without a gap."""
        digests = sequence.digests[: sequence.reusable]
        return len(list(takewhile(self.pools[0].by_digest.__contains__, digests)))

    @staticmethod
    def _cached_table(pool: PagePool, sequence: CachedSequence, known: int) -> PageTable:
        first = pool.first_entry(known)
        return PageTable(first, [pool.by_digest[digest] for digest in sequence.digests[first:known]])

    @staticmethod
    def _slide(pool: PagePool, table: PageTable, sequence: CachedSequence, next_entry: int) -> None:
        """Give back the pages that the rows from `next_entry` on do not read."""
        if (first := pool.first_entry(next_entry)) == table.first:
            return
        for entry, page in enumerate(table.pages[: first - table.first], table.first):
            # One page more is kept, as a chat's next turn may differ in the last tokens of this prompt.
            is_wanted = any(pool.first_entry(end - 1) <= entry < end for end in sequence.branch_points)
            pool.drop_ref(page, is_passed=not is_wanted)
        del table.pages[: first - table.first]
        table.first, sequence.capacity = first, 0

    def _pages_needed(self, pool: PagePool, table: PageTable, sequence: CachedSequence) -> int:
        return pool.pages_needed(table.first, sequence.num_tokens, sequence.max_rows or self.layout.max_rows)

    def _tables(self, sequence: CachedSequence) -> Iterator[tuple[PagePool, PageTable]]:
        return zip(self.pools, sequence.tables, strict=True)

    def _free(self, sequence: CachedSequence) -> None:
        assert sequence.slot is not None
        for pool, table in self._tables(sequence):
            for page in reversed(table.pages):  # So a prefix is given up from its end, and stays usable.
                pool.drop_ref(page)
        heapq.heappush(self._free_slots, sequence.slot)
        sequence.slot, sequence.tables, sequence.num_computed, sequence.capacity = None, [], 0, 0
        self._is_held = False

    def _refuse(self, sequence: CachedSequence, error: Exception) -> None:
        self._waiting.remove(sequence)
        sequence.refusal = error
        sequence.scheduled.set()

    def _is_too_long(self, sequence: CachedSequence) -> bool:
        return pages_for(sequence.num_tokens) > pages_for(self.layout.tokens)

    def _too_long(self, sequence: CachedSequence) -> ContextLengthError:
        size = pages_for(self.layout.tokens) * PAGE_SIZE
        return ContextLengthError(f"{sequence.num_tokens:,} tokens do not fit a KV cache of {size:,}")
