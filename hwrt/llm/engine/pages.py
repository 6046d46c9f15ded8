"""The pages of a KV cache, and what one sequence holds of them.

A full page is known by a digest of its tokens and all before them. It is never written again, so any
number of sequences may read it. One that nobody reads stays until its room is needed.
"""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import anyio

PAGE_SIZE = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def window_pages(window: int, rows: int) -> int:
    """Return the most pages that a sequence needs in layers with this window, for a pass of `rows` rows."""
    return pages_for(window - 1) + pages_for(PAGE_SIZE - 1 + rows)


@dataclass
class PageTable:
    """A sequence's pages in one pool."""

    first: int = 0
    """The entry of its first page. The earlier ones have left the window."""
    pages: list[int] = field(default_factory=list)


@dataclass(eq=False)
class CachedSequence:
    """One sequence's pages and slot in the cache, and the digests by which it shares pages."""

    num_tokens: int
    """How many tokens it has, whether or not they have been computed."""
    prefix_root: bytes | None = None
    """The root of its page digests.

    Only sequences with the same root reuse each other's prefixes. Without one it reuses none.
    """
    has_state: bool = False
    """Whether it has recurrent state. Its pages are of no use without that, so it shares none."""
    tokens: list[int] = field(default_factory=list)
    slot: int | None = None
    """Its place among the running sequences, and in the recurrent state. It has none while it waits."""
    tables: list[PageTable] = field(default_factory=list)
    """Its pages in each pool."""
    num_computed: int = 0
    """How many of its tokens are in the cache."""
    capacity: int = 0
    """The `num_tokens` up to which it is known to lack no page."""
    max_rows: int | None = None
    """The most rows that it has in one pass, if that is fewer than a pass can have."""
    digests: list[bytes] = field(default_factory=list)
    """The digest of each page that its tokens fill, whether or not they have been computed."""
    branch_points: tuple[int, ...] = ()
    """The counts of its pages after which a later prompt is likely to differ from it."""
    is_exclusive: bool = False
    """Whether it runs with no other sequence beside it."""
    was_preempted: bool = False
    refusal: Exception | None = None
    """Why it left the queue without pages."""
    scheduled: anyio.Event = field(default_factory=anyio.Event)

    def update_tokens(self, tokens: list[int]) -> None:
        """Note that its tokens have grown to these."""
        self.tokens, self.num_tokens = tokens, len(tokens)
        if self.prefix_root is not None and not self.has_state:
            for end in range((len(self.digests) + 1) * PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
                before = self.digests[-1] if self.digests else self.prefix_root
                page = array("i", tokens[end - PAGE_SIZE : end]).tobytes()
                self.digests.append(hashlib.sha256(before + page).digest())

    def continues(self, other: "CachedSequence") -> bool:
        """Tell whether it starts with exactly the tokens that another has computed, and has more."""
        count = other.num_computed
        is_possible = self.prefix_root == other.prefix_root and count < self.num_tokens
        return is_possible and self.tokens[:count] == other.tokens[:count]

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
    """Allocates the pages of the layers that read every position, or of those that have a `window`."""

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size, self.window = size, window
        self.backed = size
        """How many of the lowest pages are allocated. Idle pages are evicted before a higher one is used."""
        self.touched = 0
        """One more than the highest page that has been used."""
        self.by_digest: dict[bytes, int] = {}
        self._free = list(range(size))  # A heap: the lowest pages are reused, so few are ever committed.
        self._refcounts = Counter[int]()
        self._digest_of: dict[int, bytes] = {}
        self._kept = OrderedDict[int, None]()
        """The full pages that nobody reads, from the one that has been idle for longest."""
        self._passed = OrderedDict[int, None]()
        """Like `_kept`, for those that left a window where no later prompt is expected to resume.

        They get at most half of the pool, so that one long sequence does not evict all other prefixes.
        """

    @property
    def used(self) -> int:
        return len(self._refcounts)

    @property
    def highest_used(self) -> int:
        return max(self._refcounts, default=-1)

    @property
    def idle(self) -> int:
        return len(self._kept) + len(self._passed)

    def first_entry(self, entry: int) -> int:
        """Return the first entry of a page table that is read by the rows whose page is at `entry`."""
        return 0 if self.window is None else max(entry - pages_for(self.window - 1), 0)

    def pages_needed(self, first: int, tokens: int, rows: int) -> int:
        """Return how many pages a sequence of `tokens` holds from entry `first` on, for passes of `rows`."""
        pages = pages_for(tokens) - first
        return pages if self.window is None else min(pages, window_pages(self.window, rows))

    def has_room(self, count: int, known: list[int]) -> bool:
        """Tell whether a sequence can get `count` pages, among which are the `known` full ones."""
        return count - sum(page in self._refcounts for page in known) <= self.size - self.used

    def allocate(self) -> int:
        has_too_many_passed = len(self._passed) > self.size // 2
        if self._free and not has_too_many_passed and (self._free[0] < self.backed or not self.idle):
            page = heapq.heappop(self._free)
            self.touched = max(self.touched, page + 1)
        else:
            page = next(iter(self._kept if self._kept and not has_too_many_passed else self._passed))
            del self.by_digest[self._digest_of.pop(page)]
        self.add_ref(page)
        return page

    def share(self, own: int, digest: bytes) -> int:
        """Open a full page to others. If it is there already, give up this copy and return that one."""
        page = self.by_digest.setdefault(digest, own)
        self._digest_of[page] = digest
        if page != own:
            self.add_ref(page)
            self.drop_ref(own)
        return page

    def add_ref(self, page: int) -> None:
        self._refcounts[page] += 1
        self._kept.pop(page, None)
        self._passed.pop(page, None)

    def drop_ref(self, page: int, is_passed: bool = False) -> None:
        self._refcounts[page] -= 1
        if not self._refcounts[page]:
            del self._refcounts[page]
            if page in self._digest_of:
                (self._passed if is_passed else self._kept)[page] = None
            else:
                heapq.heappush(self._free, page)
