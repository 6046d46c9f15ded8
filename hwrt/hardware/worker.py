"""Threads that run blocking calls for the loop. Waiting for one holds no thread."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import anyio
import anyio.lowlevel

from hwrt.hardware.loop import Loop
from hwrt.values.errors import DeviceUnavailableError, HwrtError, describe

T = TypeVar("T")

_WATCH_EVERY_S = 0.01


class CallWatcher(Protocol):
    """Follows one call, even after its caller has left. Its methods are called on the loop."""

    @property
    def detach_after_s(self) -> float:
        """After this long, a worker with one thread leaves the call to that thread, and serves its queue
        with a new one."""

    def on_queued(self) -> None: ...

    def on_detached(self) -> None: ...

    def on_ended(self) -> None:
        """The call that was queued has returned, or was dropped."""


@dataclass(eq=False, slots=True)
class _Call:
    function: Callable[[], Any]
    holds_slot: bool = False
    undo: Callable[[Any], object] | None = None
    watcher: CallWatcher | None = None
    watched_s: float = 0.0
    is_detached: bool = False
    dropped: bool = False
    succeeded: bool = False
    result: Any = None
    error: Exception | None = None
    done: anyio.Event = field(default_factory=anyio.Event)


class Worker:
    """A bounded queue, and up to `threads` threads that start as needed. One thread keeps the order."""

    def __init__(self, name: str, *, threads: int = 1, depth: int = 64) -> None:
        self.calls: set[_Call] = set()
        """Those that are queued or running."""
        self._name, self._most_threads = name, threads
        self._loop = Loop()
        self._room = depth
        self._waiting = OrderedDict[_Call, None]()
        """The first of them waits for room, and the others for their turn."""
        self._last: _Call | None = None
        self._queue: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._threads: dict[anyio.Event, threading.Thread] = {}
        """Each under the event of its end."""
        self._detachable: dict[_Call, CallWatcher] = {}
        """The running calls that have a watcher. The loop and a call's thread race to pop it."""
        self._is_watching = False
        self._stopped = False

    @classmethod
    async def once(cls, name: str, function: Callable[[], T]) -> T:
        """Run `function` on a thread of its own, which is abandoned if the caller gives up on it."""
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
        runs to its end, and `undo` gets the result that nobody will receive.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        call = self._submit(_Call(function, True, undo, watcher))
        try:
            await call.done.wait()
        except BaseException:
            call.dropped = True
            if call in self._waiting:
                del self._waiting[call]
                self._admit()
            else:
                self._undo(call)
            raise
        result: T = self._outcome(call)
        return result

    async def insist(self, function: Callable[[], T]) -> T:
        """Like `call`, but `function` needs no room, and runs even if the caller is cancelled."""
        call = self._submit(_Call(function))
        await call.done.wait()
        result: T = self._outcome(call)
        return result

    def stop(self, last: Callable[[], object] | None = None) -> None:
        """Take no more calls. The threads end after the queued ones, and `last`.

        One thread also makes the calls that wait for room. Several have no order to keep, and refuse those.
        """
        if not self._stopped:
            if self._most_threads > 1:
                self._fail_waiting(self._refusal())
            while self._waiting:
                self._enqueue(self._waiting.popitem(last=False)[0])
            if last is not None:
                self._last = _Call(last)
                self._enqueue(self._last)
            self._stopped = True
            for _ in self._threads:
                self._queue.put(None)

    def abandon(self, error: Exception, last: Callable[[], object]) -> None:
        """Fail every call, and wait for no thread. One that comes back to life runs `last`, and ends."""
        self._fail_waiting(error)
        for call in list(self.calls):
            call.dropped, call.error = True, error
            self._finish(call)
        self._stopped = False
        self.stop(last)
        self._threads.clear()
        self._last = None

    async def join(self) -> None:
        """Wait until the threads of a stopped worker have ended. Raises what its `last` raised."""
        for ended in list(self._threads):
            await ended.wait()
            if thread := self._threads.get(ended):
                thread.join()  # It has only to return.
        if self._last is not None:
            self._outcome(self._last)

    def _submit(self, call: _Call) -> _Call:
        if self._stopped:
            raise self._refusal()
        self._waiting[call] = None
        self._admit()
        return call

    def _admit(self) -> None:
        while self._waiting and (self._room or not next(iter(self._waiting)).holds_slot):
            self._enqueue(self._waiting.popitem(last=False)[0])

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            call, _ = self._waiting.popitem(last=False)
            call.error = error
            call.done.set()

    def _refusal(self) -> Exception:
        return DeviceUnavailableError(f"{self._name} has been shut down")

    def _undo(self, call: _Call) -> None:
        def undo() -> None:
            if call.succeeded and call.undo is not None:
                call.succeeded = False
                call.undo(call.result)

        if call.undo is not None and not self._stopped:
            self._enqueue(_Call(undo))

    def _enqueue(self, call: _Call) -> None:
        self._room -= call.holds_slot
        self.calls.add(call)
        if len(self._threads) < min(len(self.calls), self._most_threads):
            self._start_thread(anyio.Event())
        if call.watcher is not None:
            call.watcher.on_queued()
            if self._most_threads == 1 and not self._is_watching:
                self._is_watching = True
                self._loop.spawn(self._detach_slow_calls)
        self._queue.put(call)

    def _start_thread(self, ended: anyio.Event) -> None:
        # A daemon, so that a call that hangs cannot keep the process from exiting.
        thread = threading.Thread(target=self._serve, args=[ended], name=f"hwrt {self._name}", daemon=True)
        self._threads[ended] = thread
        thread.start()

    def _serve(self, ended: anyio.Event) -> None:
        while (call := self._queue.get()) is not None:
            if call.watcher is not None:
                self._detachable[call] = call.watcher
            try:
                if not call.dropped:
                    call.result, call.succeeded = call.function(), True
            except StopIteration as error:  # A coroutine cannot raise it.
                call.error = HwrtError(describe(error))
            except Exception as error:
                call.error = error
            except BaseException as error:  # A plugin's `sys.exit()` must not end the caller's loop.
                call.error = HwrtError(describe(error))
            is_replaced = call.watcher is not None and self._detachable.pop(call, None) is None
            self._loop.call_soon(self._finish, call)
            if is_replaced:
                return
            del call  # An idle thread must not keep the last call's arrays alive.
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
                    self._vacate(call)
                    watcher.on_detached()
        self._is_watching = False

    def _finish(self, call: _Call) -> None:
        if call in self.calls:
            self._vacate(call)
        elif not call.is_detached:  # It was abandoned.
            return
        elif call.dropped:
            self._undo(call)
        if call.watcher is not None:
            call.watcher.on_ended()
        call.done.set()

    def _vacate(self, call: _Call) -> None:
        self.calls.remove(call)
        self._room += call.holds_slot
        self._admit()

    @staticmethod
    def _outcome(call: _Call) -> Any:
        try:
            if call.error is not None:
                raise call.error
            return call.result
        finally:
            call.error = None  # Else the error, its traceback and the call form a cycle.
