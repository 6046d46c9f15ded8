"""Run a user's own `HardwareOperation`. It has no graph: it drives one device itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import anyio
import numpy as np

from hwrt.bricks.budget import TokenBudget
from hwrt.devices.health import is_fault
from hwrt.hardware.protocols import HardwareOperation
from hwrt.hardware.timeouts import time_limit
from hwrt.hardware.types import Forecast, Survey
from hwrt.runs.options import Options
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run
from hwrt.runtime.dispatch import new_run
from hwrt.runtime.session import Session
from hwrt.values.dtypes import DType, float32, float64, precision_of
from hwrt.values.errors import DeviceError, UserCodeTimeoutError
from hwrt.values.memory import Tensor


class OperationCall:
    """One call of such an operation. What it does to its device is not known, so it is never tried again."""

    def __init__(
        self, session: Session, operation: HardwareOperation, inputs: Sequence[Any], options: Options
    ) -> None:
        self._session, self._operation = session, operation
        self.run: Run = new_run(session, operation.name, inputs, options)

    async def admit(self) -> None:
        """Wait for room among the runtime's jobs, and place the call. `finish` must then be awaited."""
        session, run = self._session, self.run
        await session.backlog.jobs.acquire()
        try:
            self._operation.validate_params()
            request = run.options.request(Options())
            self.placement, _ = session.scheduler.schedule(self._survey(), request, run.options.priority)
        except BaseException:
            session.backlog.jobs.release()
            raise
        session.backlog.unfinished[run] = run.name
        run.expected_us = max(next((each.run_us for each in self.placement.candidates if each.run_us), 0), 1)
        self._supervisor = session.devices[self.placement.device_id]
        self._supervisor.reserve(run.priority, 1, run.expected_us)

    async def finish(self) -> TokenResult:
        session, run, supervisor, options = self._session, self.run, self._supervisor, self.run.options
        start = session.loop.now()
        try:
            if run.is_cancelled:
                await anyio.sleep_forever()  # Its job's cancellation arrives here.
            if run.on_start is not None:
                run.on_start()
            output = await self._execute()
        except Exception as error:
            session.scheduler.record_failure(self.placement)
            if isinstance(error, DeviceError) and is_fault(error) and await supervisor.fails_probe():
                supervisor.note_failure(error, run.name)
            raise
        finally:
            supervisor.reserve(run.priority, -1, -run.expected_us)
            del session.backlog.unfinished[run]
            session.backlog.jobs.release()
        supervisor.note_success(run.name)
        now, tokens = session.loop.now(), 1 if options.tokens is None else options.tokens
        in_time = None if options.deadline is None else now <= run.priority.deadline
        budget, id = options.budget or TokenBudget(), supervisor.id
        return TokenResult(
            output, tokens, 1e6 * (now - start), 0.0, budget, id, (id,), self.placement, in_time
        )

    async def _execute(self) -> Any:
        """If the operation does not end, the watchdog finds out whether its device is the cause."""
        timeout, watchdog = self._session.config.health.hang_timeout, self._supervisor.watchdog
        try:
            with time_limit(timeout):
                return await self._operation.execute(self._supervisor.device, self.run.given)
        except anyio.get_cancelled_exc_class():
            watchdog.adopt_orphan()
            raise
        watchdog.adopt_orphan()
        raise UserCodeTimeoutError(
            f"{self.run.name} did not return within {timeout:g} s (health.hang_timeout)"
        )

    def _survey(self) -> Survey:
        operation, inputs = self._operation, self.run.given
        survey = operation.survey(inputs)
        forecasts = survey.forecasts or {
            id: Forecast(operation.estimate_cost(each.device, inputs) or 0.0, basis="its own estimate")
            for id, each in self._session.devices.items()
            if each.is_online and not survey.refusals.get(id)
        }
        return replace(
            survey,
            requirements=operation.requirements() or survey.requirements,
            forecasts=forecasts,
            precision=survey.precision or precision_of(_float_dtypes(inputs)),
        )


def _float_dtypes(inputs: Sequence[Any]) -> Iterator[DType]:
    """An operation's inputs may be anything, so only its arrays and tensors are looked at."""
    for each in inputs:
        if isinstance(each, Tensor):
            yield each.dtype
        elif isinstance(each, np.ndarray) and each.dtype.kind == "f":
            yield float64 if each.itemsize > 4 else float32
