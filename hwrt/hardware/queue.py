"""A device's priority queue, and the rules for preempting the run that is under way."""

import ctypes
import heapq
import itertools
import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

SHORTER_BY = 10
"""A call preempts a run of the same priority if it is expected to be this many times shorter."""
LEAST_US = 100.0
"""No call is expected to take less, so a run of under a millisecond yields only to more urgent ones."""
PAUSE_RATIO = 3
"""A run may stay paused this many times as long as it runs, so it keeps a quarter of the device."""
MAX_CREDIT_S = 0.01
"""The bound on both the pause that a run can save up for, and the time that it can be owed."""
MAX_PAUSED = 8


class Priority(NamedTuple):
    """The order of launches. The lowest tuple goes first."""

    negated_level: float = 0
    """The caller's `priority`, negated."""
    deadline: float = math.inf
    """A time on the loop's clock."""
    arrival: float = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Entry:
    """One call in a device's queue."""

    priority: Priority | None = None
    """Set for a job's launch. Calls without one, such as copies, run in the order of their arrival."""
    expected_us: float = 0.0
    step_us: float | None = None
    """The expected time between the points at which it can pause, or `None` if it cannot."""
    may_preempt: Callable[[], bool] | None = None
    """Whether it is safe to start while others are paused. It is called on the device's thread."""
    can_be_passed: bool = False
    """Whether later in-order calls may preempt a run while this one still waits for its end."""
    interrupt: ctypes.c_int = field(default_factory=ctypes.c_int)
    """Nonzero asks it to pause at the next node boundary. Compiled code reads it without the GIL."""
    is_cancelled: bool = False
    started_at: float = math.inf
    """When it started, moved forward by its pauses. It is infinite while the entry is not running."""
    ran_s: float = 0.0
    """How long it had run when it last paused."""
    credit_s: float = 0.0
    """It can be preempted while this is positive. Running adds to it, and being paused takes from it."""
    credited_at: float = 0.0
    ticket: int = -1

    def is_safe_to_start(self) -> bool:
        """Whether it may start while others are paused."""
        try:
            return self.may_preempt is None or self.may_preempt()
        except Exception:  # The call meets the same error in its own turn, where its caller gets it.
            return False

    def yields_to(self, priority: Priority | None, expected_us: float, now: float) -> bool:
        """Whether this run should pause for another call: a more urgent one, or a far shorter one."""
        own = self.priority
        if own is None or self.step_us is None:
            return False
        if priority is not None and priority[:2] < own[:2]:
            return True
        if (priority.negated_level if priority else 0) > own.negated_level:
            return False
        ran_us = 1e6 * (self.ran_s if self.started_at == math.inf else now - self.started_at)
        finish = now + (max(self.expected_us - ran_us, 0) + expected_us) / 1e6
        would_be_late = finish > own.deadline > finish - expected_us / 1e6
        return SHORTER_BY * max(expected_us, LEAST_US) <= max(self.expected_us, ran_us) and not would_be_late


E = TypeVar("E", bound=Entry)


class LaunchQueue(Generic[E]):
    """The loop puts entries in, and the device's thread takes them out without waiting for the loop.

    Launches leave by priority. Other calls keep their order, and take turns with earlier launches, so that
    neither kind starves the other. When an entry arrives that the running one yields to, the queue sets the
    running one's `interrupt`. Its thread then calls `switch` at the next node boundary.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.running: E | None = None
        self._now, self._lock, self._tickets = now, threading.Lock(), itertools.count()
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """`True` for each entry that was put, and `False` for each thread that is to end."""
        self._in_order: deque[E] = deque()
        self._launches: dict[int, E] = {}
        """The waiting launches, by ticket. The two heaps may also hold tickets that have left."""
        self._by_priority: list[tuple[Priority, int]] = []
        self._by_length: list[tuple[tuple[float, float], int]] = []
        self._paused: list[E] = []
        self._was_launch = False

    def put(self, entry: E) -> None:
        with self._lock:
            entry.ticket = ticket = next(self._tickets)
            if (priority := entry.priority) is None:
                self._in_order.append(entry)
            else:
                if len(self._by_priority) + len(self._by_length) > 4 * len(self._launches) + 64:
                    self._by_priority = sorted(x for x in self._by_priority if x[1] in self._launches)
                    self._by_length = sorted(x for x in self._by_length if x[1] in self._launches)
                self._launches[ticket] = entry
                heapq.heappush(self._by_priority, (priority, ticket))
                heapq.heappush(self._by_length, ((priority.negated_level, entry.expected_us), ticket))
            running = self.running
            if running is not None and running.yields_to(priority, entry.expected_us, self._now()):
                running.interrupt.value = 1
        self._signals.put(True)

    def cancel(self, entry: E) -> bool:
        """Ask an entry to stop. Return `True` if it was a waiting launch, which has now been removed."""
        with self._lock:
            entry.is_cancelled, entry.interrupt.value = True, 1
            return self._launches.pop(entry.ticket, None) is not None

    def close(self) -> None:
        """End one thread, after the entries that are queued."""
        self._signals.put(False)

    def get(self) -> E | None:
        """Wait for the next entry to run. `None` tells the thread to end."""
        self.running = None
        while self._signals.get():
            with self._lock:
                if (entry := self._take()) is not None:
                    return entry
        return None

    def switch(self, paused: E) -> E:
        """Put back the entry that has paused, and return the one to run now, which may be the same."""
        with self._lock:
            now = self._now()
            paused.credit_s = min(paused.credit_s + now - paused.credited_at, MAX_CREDIT_S)
            paused.ran_s, paused.started_at, paused.credited_at = now - paused.started_at, math.inf, now
            self._paused.append(paused)
            return self._take() or paused

    def _take(self) -> E | None:
        """Remove the next entry to run, and mark it as running. The caller holds the lock."""
        now = self._now()
        if (entry := self._resume_or_preempt(now) if self._paused else self._first()) is None:
            return None
        if entry in self._paused:
            self._paused.remove(entry)
        elif entry.priority is None:
            self._in_order.remove(entry)
        else:
            del self._launches[entry.ticket]
        self.running, self._was_launch = entry, entry.priority is not None
        entry.started_at, entry.credited_at = now - entry.ran_s, now
        has_preemptor = (self._launches or self._in_order) and self._preemptors(entry, now)
        entry.interrupt.value = bool(has_preemptor or entry.is_cancelled)
        return entry

    def _first(self) -> E | None:
        """Return the next entry, alternating between launches and in-order calls."""
        launch = self._head(self._by_priority)
        if not self._in_order:
            return launch
        is_launchs_turn = launch and not self._was_launch and launch.ticket < self._in_order[0].ticket
        return launch if is_launchs_turn else self._in_order[0]

    def _resume_or_preempt(self, now: float) -> E:
        """Return a waiting entry that may preempt the last paused one, or else that one."""
        # A cancelled run no longer holds back the calls that share its tensors, so it must end before them.
        if cancelled := next((each for each in self._paused if each.is_cancelled), None):
            return cancelled
        last = self._paused[-1]
        last.credit_s = max(last.credit_s - (now - last.credited_at) / PAUSE_RATIO, -MAX_CREDIT_S)
        last.credited_at = now
        if last.credit_s >= 0 and len(self._paused) <= MAX_PAUSED:
            for entry in self._preemptors(last, now):
                if entry.is_safe_to_start():
                    return entry
        return last

    def _preemptors(self, run: E, now: float) -> list[E]:
        """Return the waiting entries that a run yields to, best first."""
        heads = self._first(), self._head(self._by_priority), self._head(self._by_length)
        waiting = filter(None, (*heads, next((x for x in self._in_order if not x.can_be_passed), None)))
        return [each for each in waiting if run.yields_to(each.priority, each.expected_us, now)]

    def _head(self, heap: list[tuple[Priority, int]] | list[tuple[tuple[float, float], int]]) -> E | None:
        while heap:
            if (entry := self._launches.get(heap[0][1])) is not None:
                return entry
            heapq.heappop(heap)  # type: ignore[misc]
        return None
