"""The bound on how many jobs a runtime holds."""

from collections.abc import Awaitable, Callable

import anyio

from hwrt.hardware.records import Placement
from hwrt.runtime.result import Run, TokenResult
from hwrt.scheduling.settings import SchedulerSettings
from hwrt.values.errors import QueueFullError


class Admission:
    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings, self._slots = settings, anyio.Semaphore(settings.max_jobs, fast_acquire=True)

    @property
    def unfinished(self) -> int:
        return self._settings.max_jobs - self._slots.value

    async def admit(self, place: Callable[[], Awaitable[tuple[Placement, Run]]]) -> tuple[Placement, Run]:
        """Wait for room, and hold it until the work that `place` gives has run."""
        if self._slots.value:
            self._slots.acquire_nowait()
        elif self._settings.when_full == "refuse":
            raise QueueFullError(
                f"{self._settings.max_jobs:,} jobs are unfinished, which is scheduler.max_jobs"
            )
        else:
            await self._slots.acquire()
        try:
            placement, run = await place()
        except BaseException:
            self._slots.release()
            raise

        async def run_and_leave(on_start: Callable[[], None]) -> TokenResult:
            try:
                return await run(on_start)
            finally:
                self._slots.release()

        return placement, run_and_leave
