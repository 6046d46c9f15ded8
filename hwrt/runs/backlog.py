"""What a runtime waits for when it closes, and what it says about the work that it gives up."""

import logging
import weakref
from collections.abc import Callable, Iterable

import anyio

from hwrt.hardware.limiter import Limiter
from hwrt.hardware.types import OperationHandle
from hwrt.values.errors import describe

logger = logging.getLogger("hwrt")

GRACE_S = 5.0
"""With no `drain_timeout`, how long work may go on after the jobs that were unfinished have ended."""
_POLL_S = 0.005
_MOST_NAMES = 5


class Backlog:
    """The callers' work that has not ended, and the failures that no caller has received."""

    def __init__(self, jobs: Limiter, count_runs: Callable[[], int]) -> None:
        self.jobs, self._count_runs = jobs, count_runs
        """Holds the runtime to `scheduler.max_jobs`."""
        self.unfinished: dict[object, str] = {}
        """The name of each job that has been admitted and has not ended."""
        self.tasks: dict[object, str] = {}
        """The name of each task from `start_soon`."""
        self.blocking_calls = 0
        self.is_closed = False
        self._failures: dict[int, weakref.finalize[..., OperationHandle]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.tasks or self.blocking_calls or self.unfinished)

    async def drain(self) -> None:
        await self._wait_while(lambda: self.is_busy)

    async def finish(self) -> None:
        """Wait for the jobs that are unfinished, and then briefly for as long as anything computes.

        Later work must not count in full, or a task that runs jobs in a loop would never let it end.
        """
        if not self.is_busy:
            return
        for ticket in list(self.unfinished):
            while ticket in self.unfinished:
                await anyio.sleep(_POLL_S)
        runs = self._count_runs()

        def computes() -> bool:
            nonlocal runs
            before, runs = runs, self._count_runs()
            return bool(runs != before or self.blocking_calls or self.unfinished)

        with anyio.move_on_after(GRACE_S):
            await self._wait_while(computes)

    def note_failure(self, job: OperationHandle, error: Exception) -> None:
        """Log the job's error when the job is dropped or the runtime closes, unless it is awaited first."""
        message = f"job {job.id} ({job.operation_name}) failed, and was not awaited: {describe(error)}"
        self._failures[job.id] = weakref.finalize(job, self._log_failure, job.id, message)

    def forget_failure(self, job_id: int) -> None:
        if (report := self._failures.pop(job_id, None)) is not None:
            report.detach()

    def close(self) -> None:
        """Log all that is about to be cancelled, and all that failed unseen."""
        self.is_closed = True
        for report in self._failures.copy().values():
            report()
        parts = [
            *_counted("job", self.unfinished.values()),
            *_counted("background task", self.tasks.values()),
        ]
        if parts:
            logger.warning(
                "the runtime closes, and cancels %s. To let work finish, call `await rt.drain()` first",
                " and ".join(parts),
            )

    def _log_failure(self, job_id: int, message: str) -> None:
        self._failures.pop(job_id, None)
        logger.error("%s", message)

    async def _wait_while(self, condition: Callable[[], bool]) -> None:
        """A generation is a chain of calls, so one quiet moment does not show that it is over."""
        quiet = 0
        while quiet < 3 and not self.is_closed:
            await anyio.sleep(_POLL_S)
            quiet = 0 if condition() else quiet + 1


def _counted(noun: str, names: Iterable[str]) -> list[str]:
    names = list(names)
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(distinct[:_MOST_NAMES] + ["..."] * (len(distinct) > _MOST_NAMES))
    return [f"{len(names):,} unfinished {noun}{'s' * (len(names) > 1)} ({shown})"] if names else []
