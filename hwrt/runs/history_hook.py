"""The run hook that teaches the scheduler how long runs take."""

from hwrt.devices.calibration import Calibration
from hwrt.runs.hooks import Run, RunHook
from hwrt.runs.result import TokenResult


class HistoryHook(RunHook):
    """Records each run's time in the timing history, and has that saved now and then."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration

    def after_run(self, run: Run, result: TokenResult) -> None:
        placed, is_instrumented = run.placed, bool(run.instrumentation.nodes)
        if placed.history is None or (is_instrumented and len(run.plan.placed) > 1):
            return
        # The time beside the run is the cost of reaching the device, unless it held anything else.
        forecast = placed.survey.forecasts.get(placed.history_key)
        overhead_us = None
        if run.inline is not None:
            overhead_us = 0.0
        elif run.is_alone and not (is_instrumented or run.keep or (forecast and forecast.moving_us)):
            overhead_us = max(1e6 * (run.finished_at - run.started_at) - result.run_us, 0.0)
        is_inline = run.inline is not None
        run.is_recorded = placed.history.record(placed.history_key, result.run_us, overhead_us, is_inline)
        if run.finished_at > self._calibration.next_save_at:
            self._calibration.save_soon()
