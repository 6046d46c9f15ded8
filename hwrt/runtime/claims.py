"""Keeps calls that share a tensor in the order in which they were made.

A device's queue is not enough for that: a job may have to link first, or to pass through other devices.
"""

from collections.abc import Set
from dataclasses import dataclass, field

import anyio

from hwrt.values.memory import Tensor

NOTHING: frozenset[Tensor] = frozenset()


@dataclass(eq=False)
class Claim:
    """A place in line. `async with` waits for the earlier claims that conflict, and releases on exit."""

    claims: "Claims"
    uses: Set[Tensor]
    writes: Set[Tensor]
    earlier: list["Claim"]
    released: anyio.Event = field(default_factory=anyio.Event)

    async def __aenter__(self) -> None:
        try:
            while self.earlier:
                await self.earlier.pop().released.wait()
        except BaseException:
            self.release()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    def amended(self, uses: Set[Tensor], writes: Set[Tensor]) -> "Claim":
        """The same place for less. For more, a new one: waiting while holding this could deadlock."""
        if uses <= self.uses and writes <= self.writes:
            self.uses, self.writes = uses, writes
            return self
        self.release()
        return self.claims.claim(uses, writes)

    def release(self) -> None:
        self.claims.open.discard(self)
        self.claims.writing.discard(self)
        self.earlier, self.uses, self.writes = [], NOTHING, NOTHING
        self.released.set()


class Claims:
    def __init__(self) -> None:
        self.open: set[Claim] = set()
        self.writing: set[Claim] = set()

    def claim(self, uses: Set[Tensor], writes: Set[Tensor] = NOTHING) -> Claim:
        """Take a place now, behind each claim that writes what this uses, or uses what this writes."""
        earlier = [
            other
            for other in (self.open if writes else self.writing)
            if not (other.writes.isdisjoint(uses) and writes.isdisjoint(other.uses))
        ]
        claim = Claim(self, uses, writes, earlier)
        self.open.add(claim)
        if writes:
            self.writing.add(claim)
        return claim
