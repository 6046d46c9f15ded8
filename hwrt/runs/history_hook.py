"""The run hook that teaches the scheduler how long runs take."""

from hwrt.devices.calibration import Calibration
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunHook
from hwrt.scheduling.scheduler import Trial


class HistoryHook(RunHook):
    """Records each run's time in the timing history, and has that saved now and then."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration

    def after_run(self, run: Run, result: TokenResult) -> None:
        decision, is_instrumented = run.decision, bool(run.instrumentation.nodes)
        if decision.history is None or (is_instrumented and len(run.plan.assignments) > 1):
            return
        if run.is_disturbed or Trial.PREPARING in decision.specialization.trials.values():
            return
        # Wall time less run time is the dispatch overhead, unless it has queueing, checks or transfers.
        forecast = decision.survey.forecasts.get(decision.history_key)
        overhead_us = None
        if run.inline is not None:
            overhead_us = 0.0
        elif run.is_alone and not (is_instrumented or run.keep or (forecast and forecast.moving_us)):
            overhead_us = max(1e6 * (run.finished_at - run.started_at) - result.run_us, 0.0)
        is_inline = run.inline is not None
        run.is_recorded = decision.history.record(decision.history_key, result.run_us, overhead_us, is_inline)
        if forecast and (other_sizes := decision.specialization.other_sizes):
            other_sizes.record(decision.history_key, result.run_us, forecast)
        if run.finished_at > self._calibration.next_save_at:
            self._calibration.save_soon()
