"""Run a `HardwareOperation` that is not a program. It runs itself, whole, on one device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import anyio
import numpy as np

from hwrt.bricks.budget import TokenBudget
from hwrt.hardware.protocols import HardwareOperation
from hwrt.hardware.records import Forecast, Placement, Survey
from hwrt.hardware.timeouts import time_limit
from hwrt.runtime.options import Options
from hwrt.runtime.result import Run, TokenResult
from hwrt.runtime.session import Session
from hwrt.stations.health import is_fault
from hwrt.stations.station import Station
from hwrt.values.dtypes import DType, float32, float64, precision_of
from hwrt.values.errors import DeviceError, UserCodeTimeoutError
from hwrt.values.memory import Tensor


async def admit_operation(
    session: Session, operation: HardwareOperation, inputs: Sequence[Any], options: Options
) -> tuple[Placement, Run]:
    """What it does to its device is not known, so it is never tried again."""
    operation.validate_params()
    scheduler, called_at = session.scheduler, session.loop.now()
    placement = scheduler.schedule(
        lambda: _survey(session, operation, inputs), options.wish(Options()), options.priority
    )
    station = session.stations[placement.device_id]
    expected_us = max(next((each.run_us for each in placement.candidates if each.run_us), 0), 1)
    station.lane.book(options.priority, 1, expected_us)

    async def run(on_start: Callable[[], None]) -> TokenResult:
        start = session.loop.now()
        try:
            on_start()
            output = await _execute(operation, station, inputs, session.config.health.hang_timeout)
        except Exception as error:
            scheduler.record_failure(placement)
            if isinstance(error, DeviceError) and is_fault(error) and await station.fails_probe():
                station.note_failure(error, operation.name)
            raise
        finally:
            station.lane.book(options.priority, -1, -expected_us)
        station.note_success(operation.name)
        run_us, tokens = 1e6 * (session.loop.now() - start), 1 if options.tokens is None else options.tokens
        in_time = None if options.deadline is None else session.loop.now() <= called_at + options.deadline
        budget = options.budget or TokenBudget()
        return TokenResult(output, tokens, run_us, 0.0, budget, station.id, (station.id,), placement, in_time)

    return placement, run


async def _execute(
    operation: HardwareOperation, station: Station, inputs: Sequence[Any], timeout: float
) -> Any:
    """If it does not end, the watchdog finds out whether its device is the cause."""
    try:
        with time_limit(timeout):
            return await operation.execute(station.device, inputs)
    except anyio.get_cancelled_exc_class():
        station.watchdog.adopt_orphan()
        raise
    station.watchdog.adopt_orphan()
    raise UserCodeTimeoutError(f"{operation.name} did not return within {timeout:g} s (health.hang_timeout)")


def _survey(session: Session, operation: HardwareOperation, inputs: Sequence[Any]) -> Survey:
    survey = operation.survey(inputs)
    forecasts = survey.forecasts or {
        id: Forecast(operation.estimate_cost(station.device, inputs) or 0.0, basis="its own estimate")
        for id, station in session.stations.items()
        if station.is_online and not survey.refusals.get(id)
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
