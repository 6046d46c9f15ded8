"""Read and write dependencies, which keep calls that share a tensor in the order in which they were made.

A device's queue is not enough for that. It runs jobs by priority, and a job may first have to be linked, or
to pass through other devices.
"""

from collections.abc import Set
from dataclasses import dataclass, field

import anyio

from hwrt.values.memory import Tensor

NOTHING: frozenset[Tensor] = frozenset()


@dataclass(eq=False, slots=True)
class Dependency:
    """One call's position among the calls that use its tensors.

    `async with` waits for the earlier calls that conflict with it, and releases the position on exit.
    """

    tracker: "Dependencies"
    uses: Set[Tensor]
    writes: Set[Tensor]
    earlier: list["Dependency"] = field(default_factory=list)
    """The nearest conflicts that it has still to wait for. If it gives up, later calls wait for them."""
    _is_released: bool = False
    _released: anyio.Event | None = None

    async def __aenter__(self) -> None:
        await self.wait()

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    async def wait(self) -> None:
        passed = set[Dependency]()
        try:
            while self.earlier:
                await self.earlier[-1].wait_until_released()
                if (other := self.earlier.pop()) not in passed:
                    passed.add(other)
                    self.earlier += other.earlier
        except BaseException:
            self.release()
            raise

    async def wait_until_released(self) -> None:
        if not self._is_released:
            self._released = self._released or anyio.Event()
            await self._released.wait()

    def narrow(self, uses: Set[Tensor], writes: Set[Tensor]) -> bool:
        """Keep the position for a subset of the tensors, and return whether these are a subset.

        A call that needs more must release this and queue again, since waiting while it holds a position
        could deadlock.
        """
        if is_subset := uses <= self.uses and writes <= self.writes:
            self.uses, self.writes = uses, writes
        return is_subset

    def release(self) -> None:
        self.tracker.remove(self)
        self.uses = self.writes = NOTHING
        self._is_released = True
        if self._released is not None:
            self._released.set()


@dataclass(eq=False, slots=True)
class _Tail:
    """The latest calls that use one tensor."""

    writer: Dependency | None = None
    readers: set[Dependency] = field(default_factory=set)
    """The readers since that writer."""
    refcount: int = 0


class Dependencies:
    """Tracks which unfinished calls read and write each tensor of a runtime."""

    def __init__(self) -> None:
        self.writers: set[Dependency] = set()
        self._tails: dict[Tensor, _Tail] = {}
        self._indexed: dict[Dependency, Set[Tensor]] = {}
        self._only: Dependency | None = None
        """A call that is alone is not indexed by tensor, which spares a model's step hundreds of entries."""

    def enqueue(self, uses: Set[Tensor], writes: Set[Tensor] = NOTHING) -> Dependency:
        """Take a position now, behind each call that writes what this uses, or uses what this writes."""
        dependency = Dependency(self, uses, writes)
        if writes:
            self.writers.add(dependency)
        if uses and not (self._only or self._indexed):
            self._only = dependency
        elif uses:
            if self._only is not None:
                self._index(self._only)
                self._only = None
            self._index(dependency)
        return dependency

    def remove(self, dependency: Dependency) -> None:
        self.writers.discard(dependency)
        if dependency is self._only:
            self._only = None
        for tensor in self._indexed.pop(dependency, ()):
            tail = self._tails[tensor]
            tail.readers.discard(dependency)
            tail.refcount -= 1
            if not tail.refcount:
                del self._tails[tensor]

    def _index(self, dependency: Dependency) -> None:
        earlier, self._indexed[dependency] = set[Dependency](), dependency.uses
        for tensor in dependency.uses:
            tail = self._tails.get(tensor) or self._tails.setdefault(tensor, _Tail())
            tail.refcount += 1
            if tail.writer is not None:
                earlier.add(tail.writer)
            if tensor in dependency.writes:
                earlier |= tail.readers
                tail.writer, tail.readers = dependency, set()
            else:
                tail.readers.add(dependency)
        dependency.earlier += earlier
