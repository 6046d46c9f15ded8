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
    earlier: list["Claim"] = field(default_factory=list)
    """The nearest that it has still to wait for. If it gives up, those behind it wait for them instead."""
    released: anyio.Event = field(default_factory=anyio.Event)

    async def __aenter__(self) -> None:
        await self.wait()

    async def wait(self) -> None:
        passed = set[Claim]()
        try:
            while self.earlier:
                await self.earlier[-1].released.wait()
                if (other := self.earlier.pop()) not in passed:
                    passed.add(other)
                    self.earlier += other.earlier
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
        self.claims.withdraw(self)
        self.uses = self.writes = NOTHING
        self.released.set()


@dataclass(eq=False, slots=True)
class _Line:
    """The end of the line for one tensor."""

    writer: Claim | None = None
    readers: set[Claim] = field(default_factory=set)
    """Since that writer."""
    length: int = 0


class Claims:
    def __init__(self) -> None:
        self.writing: set[Claim] = set()
        self._lines: dict[Tensor, _Line] = {}
        self._lined_up: dict[Claim, Set[Tensor]] = {}
        self._lone: Claim | None = None
        """While there is only one it joins no line, which spares a model's step hundreds of them."""

    def claim(self, uses: Set[Tensor], writes: Set[Tensor] = NOTHING) -> Claim:
        """Take a place now, behind each claim that writes what this uses, or uses what this writes."""
        claim = Claim(self, uses, writes)
        if writes:
            self.writing.add(claim)
        if uses and not (self._lone or self._lined_up):
            self._lone = claim
        elif uses:
            if self._lone is not None:
                self._line_up(self._lone)
                self._lone = None
            self._line_up(claim)
        return claim

    def withdraw(self, claim: Claim) -> None:
        self.writing.discard(claim)
        if claim is self._lone:
            self._lone = None
        for tensor in self._lined_up.pop(claim, ()):
            line = self._lines[tensor]
            line.readers.discard(claim)
            line.length -= 1
            if not line.length:
                del self._lines[tensor]

    def _line_up(self, claim: Claim) -> None:
        earlier, self._lined_up[claim] = set[Claim](), claim.uses
        for tensor in claim.uses:
            line = self._lines.get(tensor) or self._lines.setdefault(tensor, _Line())
            line.length += 1
            if line.writer is not None:
                earlier.add(line.writer)
            if tensor in claim.writes:
                earlier |= line.readers
                line.writer, line.readers = claim, set()
            else:
                line.readers.add(claim)
        claim.earlier += earlier
