"""Threads that run blocking calls for the loop. Waiting for one holds no thread."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from hwrt.hardware.loop import Loop
from hwrt.values.errors import DeviceUnavailableError, HwrtError, describe

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Call:
    function: Callable[[], Any]
    holds_slot: bool = False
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
        self._slots = anyio.Semaphore(depth, fast_acquire=True)
        self._queue: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._threads: dict[threading.Thread, anyio.Event] = {}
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

    async def call(self, function: Callable[[], T], *, undo: Callable[[T], object] | None = None) -> T:
        """Wait for room in the queue, then for `function()`.

        A cancelled caller returns at once. A call that has not started is then dropped. One that has
        runs to its end, and `undo` gets the result that nobody will receive.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._slots.acquire()
        call = self._submit(_Call(function, holds_slot=True))
        try:
            await call.done.wait()
        except BaseException:
            call.dropped = True
            if undo is not None and not self._stopped:
                self._submit(_Call(lambda: call.succeeded and undo(call.result)))
            raise
        result: T = self._outcome(call)
        return result

    async def insist(self, function: Callable[[], T]) -> T:
        """Like `call`, but `function` skips the wait for room, and runs even if the caller is cancelled."""
        call = self._submit(_Call(function))
        await call.done.wait()
        result: T = self._outcome(call)
        return result

    def stop(self, last: Callable[[], object] | None = None) -> None:
        """Take no more calls. The threads end after the queued ones, and `last`."""
        if not self._stopped:
            if last is not None:
                self._submit(_Call(last))
            self._stopped = True
            for _ in self._threads:
                self._queue.put(None)

    def abandon(self, error: Exception, last: Callable[[], object]) -> None:
        """Fail every call, and wait for no thread. One that comes back to life runs `last`, and ends."""
        for call in list(self.calls):
            call.dropped, call.error = True, error
            self._finish(call)
        self._stopped = False
        self.stop(last)
        self._threads.clear()

    async def join(self) -> None:
        """Wait until the threads of a stopped worker have ended."""
        for thread, ended in list(self._threads.items()):
            await ended.wait()
            thread.join()  # It has only to return.

    def _submit(self, call: _Call) -> _Call:
        if self._stopped:
            if call.holds_slot:
                self._slots.release()
            raise DeviceUnavailableError(f"{self._name} has been shut down")
        self.calls.add(call)
        if len(self._threads) < min(len(self.calls), self._most_threads):
            # A daemon, so that a call that hangs cannot keep the process from exiting.
            ended = anyio.Event()
            thread = threading.Thread(
                target=self._serve, args=[ended], name=f"hwrt {self._name}", daemon=True
            )
            self._threads[thread] = ended
            thread.start()
        self._queue.put(call)
        return call

    def _serve(self, ended: anyio.Event) -> None:
        while (call := self._queue.get()) is not None:
            try:
                if not call.dropped:
                    call.result, call.succeeded = call.function(), True
            except Exception as error:
                call.error = error
            except BaseException as error:  # A plugin's `sys.exit()` must not end the caller's loop.
                call.error = HwrtError(describe(error))
            self._loop.call_soon(self._finish, call)
            del call  # An idle thread must not keep the last call's arrays alive.
        self._loop.call_soon(ended.set)

    def _finish(self, call: _Call) -> None:
        if call not in self.calls:  # It was abandoned.
            return
        self.calls.remove(call)
        if call.holds_slot:
            self._slots.release()
        call.done.set()

    @staticmethod
    def _outcome(call: _Call) -> Any:
        try:
            if call.error is not None:
                raise call.error
            return call.result
        finally:
            call.error = None  # Else the error, its traceback and the call form a cycle.
