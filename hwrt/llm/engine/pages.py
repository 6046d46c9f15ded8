"""Share the pages of a KV cache between sequences, and keep full ones for a later prompt that starts alike.

A full page is known by a digest of its tokens and all before them. It is never written again, so any
number of sequences may read it. One that nobody reads stays until its room is needed.
"""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from itertools import takewhile

import anyio

from hwrt import ContextLengthError
from hwrt.llm.failures import without_frames

PAGE_SIZE = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False)
class CachedSequence:
    """One sequence's pages in the KV cache, and the digests by which it shares them."""

    num_tokens: int
    """How many tokens it needs pages for."""
    pages: list[int] = field(default_factory=list)
    """Its page table. It is empty while the sequence waits."""
    num_computed: int = 0
    """How many of its tokens are in the cache."""
    prefix_root: bytes | None = None
    """The root of its page digests.

    Only sequences with the same root share pages. Without one it shares none.
    """
    digests: list[bytes] = field(default_factory=list)
    """The digest of each page that its tokens fill, whether or not they have been computed."""
    num_shared_pages: int = 0
    """How many of its first pages are open to others."""
    was_preempted: bool = False
    refusal: Exception | None = None
    """Why it left the queue without pages."""
    scheduled: anyio.Event = field(default_factory=anyio.Event)

    def update_tokens(self, tokens: list[int]) -> None:
        """Note that its tokens have grown to these."""
        self.num_tokens = len(tokens)
        if self.prefix_root is not None:
            for end in range((len(self.digests) + 1) * PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
                before = self.digests[-1] if self.digests else self.prefix_root
                page = array("i", tokens[end - PAGE_SIZE : end]).tobytes()
                self.digests.append(hashlib.sha256(before + page).digest())

    @property
    def reusable(self) -> int:
        """How many pages could come from others. The last token is computed, for the sake of its logits."""
        return min(len(self.digests), (self.num_tokens - 1) // PAGE_SIZE)

    @property
    def next_digest(self) -> bytes | None:
        """The digest of the page that it would compute next, if that could come from another sequence."""
        at = self.num_computed // PAGE_SIZE
        return self.digests[at] if at < self.reusable else None


class PagePool:
    """The block manager of a KV cache.

    Each sequence gets all the pages for its `room` at once, or waits with none.
    """

    def __init__(self, pages: int, most_sequences: int) -> None:
        self.size, self._free_slots = pages, most_sequences
        self._free = list(range(pages))  # A heap: the lowest pages are reused, so few are ever committed.
        self._refcounts = Counter[int]()
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._evictable = OrderedDict[int, None]()
        """The full pages that nobody reads, from the one that has been idle for longest."""
        self._waiting = deque[CachedSequence]()

    @property
    def used(self) -> int:
        return len(self._refcounts)

    @property
    def idle(self) -> int:
        return len(self._evictable)

    async def reserve(self, tokens: int) -> CachedSequence:
        """Wait for private pages, for a sequence that computes every token and is never preempted."""
        sequence = CachedSequence(tokens)
        await self.enter(sequence)
        return sequence

    async def enter(self, sequence: CachedSequence) -> None:
        """Queue a sequence, and wait for its pages.

        It starts after as many of its tokens as the cache has already.
        """
        if pages_for(sequence.num_tokens) > self.size:
            raise self._too_long(sequence)
        self._waiting.append(sequence)
        self.schedule()
        try:
            if not sequence.pages:
                await sequence.scheduled.wait()
        except BaseException:
            self.release(sequence)
            raise
        if sequence.refusal is not None:
            raise without_frames(sequence.refusal)

    def shrink(self, holder: CachedSequence, pages: int) -> None:
        """Start again with fewer pages and no cached prefixes. The `holder` gives up all the present ones."""
        self._free_pages(holder)
        self.size, self._free = pages, list(range(pages))
        for sequence in [each for each in self._waiting if pages_for(each.num_tokens) > pages]:
            self._refuse(sequence, self._too_long(sequence))
        self.schedule()

    def refuse_waiting(self, error: Exception) -> None:
        for sequence in list(self._waiting):
            self._refuse(sequence, error)

    def grow(self, sequence: CachedSequence) -> bool:
        """Allocate the pages that a running sequence lacks. Return whether there were enough."""
        lacking = pages_for(sequence.num_tokens) - len(sequence.pages)
        if lacking <= 0:
            return True
        if lacking > self.size - self.used:
            return False
        sequence.pages += [self._allocate() for _ in range(lacking)]
        return True

    def catch_up(self, sequence: CachedSequence) -> int:
        """Skip the pages that others have computed by now, and return how many tokens that saves."""
        before = sequence.num_computed
        while sequence.next_digest in self._by_digest:
            sequence.num_computed = (sequence.num_computed // PAGE_SIZE + 1) * PAGE_SIZE
            self.share(sequence)
        return sequence.num_computed - before

    def share(self, sequence: CachedSequence) -> None:
        """Open its full pages to others. For one that is there already, it gives up its own copy."""
        for at in range(
            sequence.num_shared_pages, min(sequence.num_computed // PAGE_SIZE, len(sequence.digests))
        ):
            digest, own = sequence.digests[at], sequence.pages[at]
            page = sequence.pages[at] = self._by_digest.setdefault(digest, own)
            self._digest_of[page], sequence.num_shared_pages = digest, at + 1
            if page != own:
                self._add_ref(page)
                self._drop_ref(own)

    def preempt(self, sequence: CachedSequence) -> None:
        """Take a sequence's pages away, and put it at the head of the queue."""
        self._free_pages(sequence)
        sequence.was_preempted = True
        self._waiting.appendleft(sequence)

    def release(self, sequence: CachedSequence) -> None:
        """Free a sequence's pages.

        A cancelled step may still write them, but their next user queues behind it.
        """
        if sequence.pages:
            self._free_pages(sequence)
        elif sequence.refusal is None:
            self._waiting.remove(sequence)
        self.schedule()

    def schedule(self) -> None:
        """Give pages to the sequences at the head of the queue, for as long as there are enough."""
        while self._waiting and self._free_slots:
            sequence = self._waiting[0]
            known = self._known_pages(sequence)
            if (
                pages_for(sequence.num_tokens) - sum(page in self._refcounts for page in known)
                > self.size - self.used
            ):
                return
            for page in known:
                self._add_ref(page)
            sequence.pages, sequence.num_shared_pages, sequence.num_computed = (
                known,
                len(known),
                len(known) * PAGE_SIZE,
            )
            self.grow(sequence)
            self._free_slots -= 1
            self._waiting.popleft().scheduled.set()

    def _refuse(self, sequence: CachedSequence, error: Exception) -> None:
        self._waiting.remove(sequence)
        sequence.refusal = error
        sequence.scheduled.set()

    def _too_long(self, sequence: CachedSequence) -> ContextLengthError:
        return ContextLengthError(
            f"{sequence.num_tokens:,} tokens do not fit a KV cache of {self.size * PAGE_SIZE:,}"
        )

    def _known_pages(self, sequence: CachedSequence) -> list[int]:
        digests = takewhile(self._by_digest.__contains__, sequence.digests[: sequence.reusable])
        return [self._by_digest[digest] for digest in digests]

    def _free_pages(self, sequence: CachedSequence) -> None:
        for page in reversed(sequence.pages):  # So a prefix is given up from its end, and stays usable.
            self._drop_ref(page)
        sequence.pages, sequence.num_computed, sequence.num_shared_pages = [], 0, 0
        self._free_slots += 1

    def _allocate(self) -> int:
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page = next(iter(self._evictable))
            del self._by_digest[self._digest_of.pop(page)]
        self._add_ref(page)
        return page

    def _add_ref(self, page: int) -> None:
        self._refcounts[page] += 1
        self._evictable.pop(page, None)

    def _drop_ref(self, page: int) -> None:
        self._refcounts[page] -= 1
        if not self._refcounts[page]:
            del self._refcounts[page]
            if page in self._digest_of:
                self._evictable[page] = None
            else:
                heapq.heappush(self._free, page)
