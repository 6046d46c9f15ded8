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
        self.unfinished: dict[object, str] = {}
        """The name of each job that has room, under a ticket of its own."""

    async def admit(
        self, place: Callable[[], Awaitable[tuple[Placement, Run]]], name: str
    ) -> tuple[Placement, Run]:
        """Wait for room, and hold it until the work that `place` gives has run."""
        if self._slots.value:
            self._slots.acquire_nowait()
        elif self._settings.when_full == "refuse":
            raise QueueFullError(
                f"{self._settings.max_jobs:,} jobs are unfinished, which is scheduler.max_jobs"
            )
        else:
            await self._slots.acquire()
        self.unfinished[place] = name
        try:
            placement, run = await place()
        except BaseException:
            self._leave(place)
            raise

        async def run_and_leave(on_start: Callable[[], None]) -> TokenResult:
            try:
                return await run(on_start)
            finally:
                self._leave(place)

        return placement, run_and_leave

    def _leave(self, ticket: object) -> None:
        del self.unfinished[ticket]
        self._slots.release()
