"""The order in which launches reach one device: by priority, then deadline, then arrival."""

import heapq
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

WINDOW = 4
"""Launches that the device holds at once, so that it need not wait for the loop between two."""


class Urgency(NamedTuple):
    priority: float = 0
    deadline: float = math.inf
    """On the loop's clock."""
    arrival: int = 0
    expected_us: float = 0.0
    """How long it is likely to keep the device."""

    @property
    def rank(self) -> tuple[float, float, int]:
        return -self.priority, self.deadline, self.arrival


@dataclass(eq=False, slots=True)
class Turn:
    """One launch. If it is `overtaken` before it has started, it steps back and waits again."""

    rank: tuple[float, float, int]
    expected_us: float = 0.0
    started_at: float = math.inf
    overtaken: bool = False
    left: bool = False
    called: anyio.Event | None = None

    @property
    def priority(self) -> float:
        return -self.rank[0]

    def __lt__(self, other: "Turn") -> bool:
        return self.rank < other.rank


@dataclass(eq=False)
class Lane:
    window: int = WINDOW
    _waiting: list[Turn] = field(default_factory=list)
    _admitted: set[Turn] = field(default_factory=set)
    _booked: dict[float, tuple[int, float]] = field(default_factory=dict)
    jobs: int = 0
    """Those that have been placed here and have not ended."""

    @property
    def is_empty(self) -> bool:
        return not self._admitted

    def book(self, priority: float, jobs: int, us: float) -> None:
        """Count work from when it is placed. Negative figures take it off again."""
        count, total = self._booked.pop(priority, (0, 0.0))
        self.jobs += jobs
        if count + jobs:
            self._booked[priority] = count + jobs, total + us

    def booked_us(self, priority: float) -> float:
        """The work that would go before a call of this priority."""
        return sum(total for level, (_, total) in self._booked.items() if level >= priority)

    async def enter(self, turn: Turn) -> None:
        """Wait for the turn, which `leave` ends. An overtaken turn enters again."""
        self._admitted.discard(turn)
        turn.overtaken, turn.called = False, None
        for other in self._admitted:
            other.overtaken |= turn < other and other.started_at == math.inf
        heapq.heappush(self._waiting, turn)
        self._admit()
        if turn not in self._admitted:
            turn.called = anyio.Event()
            await turn.called.wait()
            turn.called = None
            self._admit()

    def leave(self, turn: Turn) -> None:
        turn.left = True
        self._admitted.discard(turn)
        self._admit()

    def _admit(self) -> None:
        """A turn that has to be woken holds up the rest until it runs, as trio wakes tasks in any order."""
        while self._waiting and not any(turn.called for turn in self._admitted):
            first = self._waiting[0]
            if not first.left:
                stepping_back = [turn for turn in self._admitted if turn.overtaken]
                if (
                    len(self._admitted) - len(stepping_back) >= self.window
                    or min([first, *stepping_back]) is not first
                ):
                    return
                self._admitted.add(first)
                if first.called is not None:
                    first.called.set()
            heapq.heappop(self._waiting)
