"""Threads that run blocking calls for the loop. Waiting for a call holds no thread."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import anyio
import anyio.lowlevel

from hwrt.hardware.loop import Event, Loop
from hwrt.hardware.queue import Entry, LaunchQueue, Priority
from hwrt.values.errors import DeviceUnavailableError, HwrtError, describe
from hwrt.values.pacing import pace_this_thread

T = TypeVar("T")

_WATCH_EVERY_S = 0.01
_AFTER_ALL = Priority(math.inf)


class CallWatcher(Protocol):
    """Follows one call, even after its caller has left. Its methods are called on the loop."""

    @property
    def detach_after_s(self) -> float:
        """After this long, a one-thread worker leaves the call to its thread and starts a new thread."""

    def on_queued(self) -> None: ...

    def on_detached(self) -> None: ...

    def on_ended(self) -> None:
        """Note that the call has returned, or was dropped."""


@dataclass(eq=False, slots=True)
class Call(Entry):
    """A queue entry with its work and its outcome. The work is either `function` or `steps`."""

    function: Callable[[], Any] | None = None
    steps: Iterator[bool] | None = None
    """Work that can pause. It yields `True` at each pause, and sets `result` itself."""
    undo: Callable[[Any], object] | None = None
    """Called on the thread with a result that no caller will receive."""
    watcher: CallWatcher | None = None
    needs_room: bool = False
    """Whether it counts toward the worker's `depth`."""
    watched_s: float = 0.0
    is_detached: bool = False
    result: Any = None
    error: Exception | None = None
    done: Event | None = None
    """What its caller waits for, if it has one."""


class Worker:
    """Runs blocking calls from a `LaunchQueue` on up to `threads` threads, which start as needed.

    With one thread, calls without a priority run in the order of their arrival, and at most `depth` are
    queued. Launches run by priority, never wait for room, and may be preempted. Create and use it on one
    event loop.
    """

    def __init__(self, name: str, *, threads: int = 1, depth: int = 64) -> None:
        self.calls: set[Call] = set()
        """The calls that are queued, running or paused."""
        self._name, self._most_threads = name, threads
        self._loop = Loop()
        self.queue = LaunchQueue[Call](self._loop.now)
        self._room = depth
        self._waiting = OrderedDict[Call, None]()
        """Calls beyond `depth`. The first waits for room, and the others keep their order behind it."""
        self._last: Call | None = None
        self._threads: dict[anyio.Event, threading.Thread] = {}
        """Each thread, under the event that is set when it ends."""
        self._detachable: dict[Call, CallWatcher] = {}
        """The running calls that have a watcher. The loop and a call's thread race to pop it."""
        self._is_watching = False
        self._stopped = False

    @classmethod
    async def once(cls, name: str, function: Callable[[], T]) -> T:
        """Run `function` on a thread of its own, which is abandoned if the caller is cancelled."""
        worker = cls(name)
        try:
            return await worker.call(function)
        finally:
            worker.stop()
            if not worker.calls:
                await worker.join()

    async def call(
        self,
        function: Callable[[], T],
        *,
        undo: Callable[[T], object] | None = None,
        watcher: CallWatcher | None = None,
    ) -> T:
        """Wait for room in the queue, then for `function()`.

        A cancelled caller returns at once. A call that has not started is then dropped. One that has
        started runs to its end, and `undo` gets the result that nobody will receive.
        """
        result: T = await self.run(Call(function, undo=undo, watcher=watcher, needs_room=True))
        return result

    async def call_uncancellable(self, function: Callable[[], T]) -> T:
        """Like `call`, but `function` needs no room, and runs even if the caller is cancelled."""
        result: T = await self.run(Call(function), cancellable=False)
        return result

    async def run(self, call: Call, cancellable: bool = True) -> Any:
        """Queue a prepared call, and wait for its result. One with a priority never waits for room."""
        if cancellable:
            await anyio.lowlevel.checkpoint_if_cancelled()
        if self._stopped:
            raise self._refusal()
        call.done = done = self._loop.new_event()
        if call.priority is None:
            self._waiting[call] = None
            self._admit()
        else:
            self._enqueue(call)
        try:
            await done.wait()
        except BaseException:
            if cancellable:
                self._cancel(call)
            raise
        if call.error is None:
            return call.result
        try:
            raise call.error
        finally:
            call.error = None  # Otherwise the error, its traceback and the call form a cycle.

    def stop(self, last: Callable[[], object] | None = None) -> None:
        """Take no more calls. The threads end after the queued calls, and after `last`.

        One thread also makes the calls that wait for room. Several have no order to keep, and refuse those.
        """
        if not self._stopped:
            if self._most_threads > 1:
                self._fail_waiting(self._refusal())
            while self._waiting:
                self._enqueue(self._waiting.popitem(last=False)[0])
            if last is not None:
                self._last = Call(last, priority=_AFTER_ALL)
                self._enqueue(self._last)
            self._stopped = True
            for _ in self._threads:
                self.queue.close()

    def abandon(self, error: Exception, last: Callable[[], object]) -> None:
        """Fail every call, and wait for no thread. A thread whose call returns later runs `last` and ends."""
        self._fail_waiting(error)
        for call in list(self.calls):
            self.queue.cancel(call)
            call.error = error
            self._finish(call)
        self._stopped = False
        self.stop(last)
        self._threads.clear()
        self._last = None

    async def join(self) -> None:
        """Wait until the threads of a stopped worker have ended. Raise what its `last` raised."""
        for ended in list(self._threads):
            await ended.wait()
            if thread := self._threads.get(ended):
                thread.join()  # It has only to return.
        if self._last is not None and self._last.error is not None:
            raise self._last.error

    def _admit(self) -> None:
        while self._waiting and (self._room or not next(iter(self._waiting)).needs_room):
            self._enqueue(self._waiting.popitem(last=False)[0])

    def _enqueue(self, call: Call) -> None:
        self._room -= call.needs_room
        self.calls.add(call)
        if len(self._threads) < min(len(self.calls), self._most_threads):
            self._start_thread(anyio.Event())
        if call.watcher is not None:
            call.watcher.on_queued()
            if self._most_threads == 1 and not self._is_watching:
                self._is_watching = True
                self._loop.spawn(self._detach_slow_calls)
        self.queue.put(call)

    def _cancel(self, call: Call) -> None:
        if call in self._waiting:
            del self._waiting[call]
            self._admit()
        elif self.queue.cancel(call):
            self._finish(call)
        else:
            self._undo(call)

    def _undo(self, call: Call) -> None:
        def undo() -> None:
            result, call.result = call.result, None
            if result is not None and call.undo is not None:
                call.undo(result)

        if call.undo is not None and not self._stopped:
            self._enqueue(Call(undo))

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            call, _ = self._waiting.popitem(last=False)
            call.error = error
            if call.done is not None:
                call.done.set()

    def _refusal(self) -> Exception:
        return DeviceUnavailableError(f"{self._name} has been shut down")

    def _start_thread(self, ended: anyio.Event) -> None:
        # A daemon, so that a call that hangs cannot keep the process from exiting.
        thread = threading.Thread(target=self._serve, args=[ended], name=f"hwrt {self._name}", daemon=True)
        self._threads[ended] = thread
        thread.start()

    def _serve(self, ended: anyio.Event) -> None:
        """The thread's main loop: run each call until it ends or pauses, and post its end to the loop."""
        pace_this_thread()
        call = self.queue.get()
        while call is not None:
            if call.watcher is not None:
                self._detachable[call] = call.watcher
            is_paused = _advance(call)
            was_detached = call.watcher is not None and self._detachable.pop(call, None) is None
            if is_paused and not was_detached:
                call = self.queue.switch(call)
                continue
            while is_paused:  # Another thread serves the queue now, so there is nothing to pause for.
                is_paused = _advance(call)
            self._loop.call_soon(self._finish, call)
            if was_detached:
                return
            del call  # An idle thread must not keep the last call's arrays alive.
            call = self.queue.get()
        self._loop.call_soon(ended.set)

    async def _detach_slow_calls(self) -> None:
        while any(call.watcher for call in self.calls):
            running = self._detachable.copy()
            await anyio.sleep(_WATCH_EVERY_S)
            for call, watcher in running.items():
                call.watched_s += _WATCH_EVERY_S
                is_due = call.watched_s >= watcher.detach_after_s and call in self.calls
                if is_due and self._detachable.pop(call, None) is not None:
                    call.is_detached = True
                    self._start_thread(next(iter(self._threads)))
                    self._remove(call)
                    watcher.on_detached()
        self._is_watching = False

    def _finish(self, call: Call) -> None:
        """On the loop, remove a call that has ended, and wake its caller."""
        if call in self.calls:
            self._remove(call)
        elif not call.is_detached:  # It was abandoned.
            return
        elif call.is_cancelled:
            self._undo(call)
        if call.watcher is not None:
            call.watcher.on_ended()
        if call.started_at == math.inf:  # Steps that never ran still refer to their call.
            call.steps = None
        if call.done is not None:
            call.done.set()

    def _remove(self, call: Call) -> None:
        self.calls.remove(call)
        if call.needs_room:
            self._room += 1
            self._admit()


def _advance(call: Call) -> bool:
    """Run a call until it ends or pauses, and return whether it paused."""
    try:
        if (steps := call.steps) is not None:
            return next(steps, False)
        if call.function is not None and not call.is_cancelled:
            call.result = call.function()
    except StopIteration as error:  # A coroutine cannot raise it.
        call.error = HwrtError(describe(error))
    except Exception as error:
        call.error = error
    except BaseException as error:  # A plugin's `sys.exit()` must not end the caller's loop.
        call.error = HwrtError(describe(error))
    return False
