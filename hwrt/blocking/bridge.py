"""An open runtime on a loop of its own, which any thread may call into."""

import atexit
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

import hwrt
from hwrt.hardware.loop import Loop
from hwrt.memory.scope import caller, foreign_caller
from hwrt.runtime.session import FORKED


class Bridge:
    """Runs a runtime's event loop on a thread, and passes other threads' calls to it."""

    def __init__(self, runtime: hwrt.Runtime) -> None:
        self._pid, self._is_open = os.getpid(), True
        self._submitting = threading.Lock()
        """Held so that no call is handed to a loop that is about to end, and would never answer."""
        self._closing = threading.Lock()
        # anyio's `start_blocking_portal` would hang a forked child as it exits, waiting for this thread.
        started = Future[tuple[BlockingPortal, Loop]]()
        self._thread = threading.Thread(
            target=anyio.run, args=[_serve, started], name="hwrt loop", daemon=True
        )
        self._thread.start()
        self._portal, self._loop = started.result()
        with ExitStack() as stack:
            stack.callback(self._end_loop)
            stack.enter_context(self._portal.wrap_async_context_manager(runtime))
            self._stack = stack.pop_all()
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def is_reachable(self) -> bool:
        return self._is_open and os.getpid() == self._pid and threading.current_thread() is not self._thread

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        """Start `function` on the loop, with the calling thread's context variables."""
        self._require_other_thread()
        if os.getpid() != self._pid:
            raise hwrt.RuntimeStateError(FORKED)
        mark = foreign_caller.set(caller())
        try:
            with self._submitting:
                if not self._is_open:
                    raise hwrt.RuntimeStateError("the runtime is closed")
                return self._portal.start_task_soon(function)
        finally:
            foreign_caller.reset(mark)

    def call(self, function: Callable[[], Any]) -> Any:
        """Wait for `function`, which may be async. An interrupt, such as Ctrl-C, cancels it."""
        interrupted = Future[None]()

        async def run() -> Any:
            with anyio.CancelScope() as scope:
                interrupted.add_done_callback(lambda _: self.call_soon(scope.cancel))
                outcome = function()
                return await outcome if inspect.isawaitable(outcome) else outcome

        try:
            future = self.submit(run)
        except BaseException:  # Submitting waits for the loop, so the call may be on its way with no future.
            interrupted.set_result(None)
            raise
        try:
            return future.result()
        except CancelledError:
            raise hwrt.RuntimeStateError("the runtime closed before the call was complete") from None
        finally:
            future.cancel()
            del future  # Else an error, its traceback and the future form a cycle.

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call a function on the loop. This neither waits nor fails, so a finalizer may use it."""
        self._loop.call_soon(function)

    def close(self, *exception: Any) -> None:
        self._require_other_thread()
        if os.getpid() == self._pid:
            with self._closing:
                atexit.unregister(self.close)
                self._stack.__exit__(*(exception or (None, None, None)))

    def close_soon(self) -> None:
        """Start closing without waiting, for a finalizer, which may run on the loop's own thread."""
        if self._is_open:
            threading.Thread(target=self.close, name="hwrt closing").start()

    def _end_loop(self) -> None:
        with self._submitting:
            self._is_open = False
        self._portal.start_task_soon(self._portal.stop, True)
        self._thread.join()

    def _require_other_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise hwrt.RuntimeStateError(
                "a blocking call on the runtime's own loop would wait for itself. "
                "Await the async runtime that `call` hands to its function"
            )


async def _serve(started: Future[tuple[BlockingPortal, Loop]]) -> None:
    async with BlockingPortal() as portal:
        started.set_result((portal, Loop()))
        await portal.sleep_until_stopped()
