"""One run of a program, in the background."""

import itertools
import time
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

import anyio

from hwrt.hardware.types import JobStatus, OperationHandle
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run
from hwrt.runtime.session import Session
from hwrt.values.errors import JobCancelledError

_ids = itertools.count(1)


class Job(OperationHandle):
    """A run that `rt.start` has placed. Await it for the result, read its `status`, or `cancel` it.

    Cancelling a task that awaits the job leaves the job running, since others may await it too.
    """

    def __init__(
        self, session: Session, run: Run, device_id: str, finish: Callable[[], Awaitable[TokenResult]]
    ) -> None:
        super().__init__(next(_ids), device_id, run.name, time.time())
        self._backlog, self._why_cancelled = session.backlog, ""
        self._run: Run | None = run
        self._result: TokenResult | None = None
        self._ended = anyio.Event()
        run.on_start = partial(session.loop.call_soon, self._mark_running)
        self._scope = session.tasks.spawn(partial(self._drive, finish))

    def __await__(self) -> Generator[Any, None, TokenResult]:
        return self._outcome().__await__()

    def cancel(self) -> bool:
        """Give up on the job, and return whether it was unfinished. It stops at the next node boundary."""
        if self._run is not None:
            self._run.is_cancelled = True  # The device's thread sees this before the scope takes effect.
        self._scope.cancel()
        return self._end(JobStatus.CANCELLED)

    async def _outcome(self) -> TokenResult:
        await self._ended.wait()
        if self._result is not None:
            return self._result
        self._backlog.forget_failure(self.id)
        raise self.error or JobCancelledError(
            f"job {self.id} ({self.operation_name}) was cancelled{self._why_cancelled}"
        )

    async def _drive(self, finish: Callable[[], Awaitable[TokenResult]]) -> None:
        try:
            result = await finish()
            if self._end(JobStatus.COMPLETED):
                self._result, self.device_id = result, result.device_id
        except Exception as error:
            if self._end(JobStatus.FAILED):
                self.error = error
                self._backlog.note_failure(self, error)
        finally:
            if self._run is not None:
                self._run.on_start, self._run = None, None  # A kept job must not keep its inputs alive.
            if self._end(JobStatus.CANCELLED):
                self._why_cancelled = ", because the runtime closed before it ended"

    def _mark_running(self) -> None:
        if self.status is JobStatus.QUEUED:
            self.status = JobStatus.RUNNING

    def _end(self, status: JobStatus) -> bool:
        if self._ended.is_set():
            return False
        self.status = status
        self._ended.set()
        return True
