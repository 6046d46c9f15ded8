"""Run users' own bricks, assertions, observers and functions, so that a broken one fails its own calls only.

A thread cannot be stopped, so one that hangs is abandoned. Each source of user code, such as one function or
one brick, has a few slots. A call holds a slot until its thread is free again, which bounds the threads that
a source can take and leaves those of all others alone.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio

from hwrt.devices.sources import Source
from hwrt.hardware.limiter import Limiter
from hwrt.hardware.loop import Loop
from hwrt.hardware.queue import Entry, Priority
from hwrt.hardware.timeouts import Ticker
from hwrt.hardware.worker import Worker
from hwrt.values.errors import RuntimeStateError, UserCodeTimeoutError

T = TypeVar("T")

SLOTS = 4
MAX_INSTANCES = 64
"""This many instances of one function or class have slots of their own. All further ones share a set."""
DETACH_AFTER_S = 0.15
"""A run of a user's reference keeps its device for this long, and then goes on beside it."""
_POLL_S = 0.005


@dataclass(eq=False)
class _Calls:
    """The calls of one source."""

    limiter: Limiter = field(default_factory=lambda: Limiter(SLOTS))
    slots: set["Slot"] = field(default_factory=set)
    """The slots that are held or waited for."""
    overdue: int = 0
    is_slow: bool = False
    """Whether one has been detached from its device. The others then do not hold the device up again."""


@dataclass(eq=False)
class Slot:
    """One call's place among those of its source. As a `CallWatcher`, it follows the call onto its thread."""

    priority: Priority
    calls: _Calls
    patience_s: float
    on_release: Callable[["Slot"], None]
    leave_device: Callable[[], None] = lambda: None
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    entry: Entry = field(default_factory=Entry)
    """The queue entry of the call, which says since when it has been running."""
    is_overdue: bool = False
    is_entered: bool = False
    _holders: int = 1
    """The caller, and the thread that runs the call."""
    _callback: Callable[[], None] | None = None

    @property
    def detach_after_s(self) -> float:
        return 0.0 if self.calls.is_slow else self.patience_s

    async def enter(self) -> None:
        await self.calls.limiter.acquire(self.priority)
        self.is_entered = True

    def on_queued(self) -> None:
        self._holders += 1

    def on_detached(self) -> None:
        self.calls.is_slow = True
        self.leave_device()

    def on_ended(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.on_release(self)
            self._call_back()

    def time_out(self) -> None:
        self.is_overdue = True
        self.scope.cancel()
        self._call_back()

    def when_over(self, callback: Callable[[], None]) -> None:
        """Call back once the code has returned or timed out, which may be after its caller has left."""
        self._callback = callback
        if self.is_overdue or not self._holders:
            self._call_back()

    def _call_back(self) -> None:
        callback, self._callback = self._callback, None
        if callback is not None:
            callback()


class UserCode:
    """The threads, slots and timeout of one runtime's user code."""

    def __init__(self, timeout: float, pool: Worker, loop: Loop) -> None:
        self.threads = Worker("user code", threads=sys.maxsize, depth=sys.maxsize)  # The slots bound both.
        self._timeout, self._pool, self._loop = timeout, pool, loop
        self._limit = f"{timeout:g} s (health.hang_timeout)"
        self._sources: dict[Source, _Calls] = {}
        self._arrivals = itertools.count()
        self._is_closed = False
        self._watching: anyio.CancelScope | None = None

    async def call(self, function: Callable[[], T], source: Source | None) -> T:
        """Run `function`, which calls the code of `source`, on a thread. With no source, on a shared one."""
        if source is None:
            return await self._pool.call(function)
        with self.slot(source, Priority(arrival=next(self._arrivals))) as slot:
            await slot.enter()
            slot.entry.started_at = self._loop.now()
            return await self.threads.call(function, watcher=slot)

    @contextmanager
    def slot(self, source: Source, priority: Priority) -> Iterator[Slot]:
        """Give the block a slot to enter. The block fails with an error if its call runs too long."""
        if source not in self._sources:
            if sum(each.name == source.name for each in self._sources) >= MAX_INSTANCES:
                source = Source(source.name)
            self._sources.setdefault(source, _Calls())
        calls = self._sources[source]
        if calls.overdue >= SLOTS:
            raise self._refusal(source)
        slot = Slot(priority, calls, min(DETACH_AFTER_S, self._timeout / 4), partial(self._release, source))
        calls.slots.add(slot)
        if self._watching is None:
            self._watching = anyio.CancelScope()
            self._loop.spawn(self._watch, self._watching)
        try:
            with slot.scope:
                yield slot
                return
        finally:
            slot.on_ended()
        if slot.is_overdue:
            raise UserCodeTimeoutError(f"{source.name} did not return within {self._limit}")
        if self._is_closed:
            raise RuntimeStateError(f"the runtime closed before {source.name} returned")
        raise self._refusal(source)

    async def close(self, grace_s: float) -> None:
        """Wait up to `grace_s` for the calls that have not timed out, and fail the callers of the rest."""
        self.threads.stop()
        try:
            with anyio.move_on_after(grace_s):
                while any(len(calls.slots) > calls.overdue for calls in self._sources.values()):
                    await anyio.sleep(_POLL_S)
                if not self.threads.calls:
                    await self.threads.join()
        finally:
            self._is_closed = True
            for calls in self._sources.values():
                for slot in calls.slots:
                    slot.scope.cancel()
            if self._watching is not None:
                self._watching.cancel()

    def _refusal(self, source: Source) -> UserCodeTimeoutError:
        return UserCodeTimeoutError(
            f"{SLOTS} earlier calls of {source.name} have not returned after {self._limit}. "
            "It runs again when one of them does"
        )

    def _release(self, source: Source, slot: Slot) -> None:
        calls = slot.calls
        calls.slots.remove(slot)
        calls.overdue -= slot.is_overdue
        if slot.is_entered:
            calls.limiter.release()
        if not calls.slots:
            del self._sources[source]

    async def _watch(self, watching: anyio.CancelScope) -> None:
        ticker = Ticker(self._timeout, self._loop)
        with watching:
            while self._sources:
                cutoff = await ticker.tick()
                for calls in self._sources.values():
                    for slot in calls.slots:
                        if not slot.is_overdue and slot.entry.started_at <= cutoff:
                            calls.overdue += 1
                            slot.time_out()
                    for slot in calls.slots if calls.overdue >= SLOTS else ():
                        slot.scope.cancel()
        self._watching = None
