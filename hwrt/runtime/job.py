"""One run of a program, in the background."""

import itertools
import time
from collections.abc import Generator
from typing import Any

import anyio

from hwrt.hardware.records import JobStatus, OperationHandle
from hwrt.runtime.result import Run, TokenResult
from hwrt.runtime.session import Session
from hwrt.values.errors import JobCancelledError

_ids = itertools.count(1)


class Job(OperationHandle):
    """Await it for the result, read its `status`, or `cancel` it.

    Cancelling a task that awaits the job leaves the job running, since others may await it too.
    """

    def __init__(self, session: Session, name: str, device_id: str, run: Run) -> None:
        super().__init__(next(_ids), device_id, name, time.time())
        self._loop, self._backlog = session.loop, session.backlog
        self._why_cancelled = ""
        self._result: TokenResult | None = None
        self._ended = anyio.Event()
        self._scope = session.spawn(lambda: self._drive(run))

    def __await__(self) -> Generator[Any, None, TokenResult]:
        return self._outcome().__await__()

    def cancel(self) -> bool:
        """Give up on the job, unless it has ended. A kernel that has started runs on, unseen."""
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

    async def _drive(self, run: Run) -> None:
        try:
            result = await run(self._on_start)
            if self._end(JobStatus.COMPLETED):
                self._result, self.device_id = result, result.device_id
        except Exception as error:
            if self._end(JobStatus.FAILED):
                self.error = error
                self._backlog.note_failure(self, error)
        finally:
            if self._end(JobStatus.CANCELLED):
                self._why_cancelled = ", because the runtime closed before it ended"

    def _on_start(self) -> None:
        if self.status is JobStatus.CANCELLED:
            raise JobCancelledError("the job was cancelled while it was queued")
        self._loop.call_soon(self._mark_running)

    def _mark_running(self) -> None:
        if self.status is JobStatus.QUEUED:
            self.status = JobStatus.RUNNING

    def _end(self, status: JobStatus) -> bool:
        if self._ended.is_set():
            return False
        self.status = status
        self._ended.set()
        return True
