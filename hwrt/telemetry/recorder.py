"""Decide which runs become spans, and pass those on to OpenTelemetry."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from hwrt.config.telemetry import TelemetrySettings
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run, RunHook
from hwrt.telemetry.metrics import Reading
from hwrt.values.errors import MissingExtraError

if TYPE_CHECKING:
    from hwrt.telemetry.emitter import Emitter

HOT_CALLS_PER_S = 10_000
_HOT_WINDOW = 200


class Telemetry:
    """A runtime's link to OpenTelemetry, which is imported only if it is wanted.

    It limits the rate of spans.
    """

    def __init__(self, settings: TelemetrySettings, read: Callable[[], Iterable[Reading]]) -> None:
        self._settings, self._read = settings, read
        self._emitter: Emitter | None = None
        self._burst = self._tokens = max(settings.spans_per_second, bool(settings.spans_per_second))
        self._filled_at = -math.inf

    @property
    def is_wanted(self) -> bool:
        return self._settings.enabled and bool(
            self._settings.endpoint or "opentelemetry.trace" in sys.modules
        )

    def open(self) -> None:
        """Import OpenTelemetry and register the metrics. This blocks."""
        try:
            from hwrt.telemetry.emitter import Emitter

            self._emitter = Emitter(self._settings, self._read)
        except ModuleNotFoundError as error:
            raise MissingExtraError("otel", error.name) from error

    def close(self) -> None:
        """Export what is left. This blocks."""
        if self._emitter is not None:
            self._emitter.close()

    def admits(self, now: float) -> bool:
        """Whether a span may be made now."""
        if self._emitter is None:
            if not self.is_wanted:
                return False
            self.open()  # The application has imported OpenTelemetry since the runtime opened.
        rate = self._settings.spans_per_second
        self._tokens = min(self._tokens + min(now - self._filled_at, 3600) * rate, self._burst)
        self._filled_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def span(
        self, name: str, seconds: float, attributes: Mapping[str, str | float], error: Exception | None
    ) -> None:
        """Emit a span that ends now, under the caller's."""
        if self._emitter is not None:
            self._emitter.span(name, seconds, attributes, error)


class SpanHook(RunHook):
    """Makes a span of each failure of a program, and of each recorded run unless the program is hot."""

    def __init__(self, recorder: Telemetry) -> None:
        self._recorder, self._is_hot = recorder, False
        self._calls, self._since = 0, -math.inf

    def count(self, calls: int, now: float) -> None:
        """Measure how often the program is called."""
        self._calls += calls
        if self._calls >= _HOT_WINDOW or now - self._since > _HOT_WINDOW / HOT_CALLS_PER_S:
            self._is_hot = self._calls > HOT_CALLS_PER_S * (now - self._since)
            self._calls, self._since = 0, now

    def after_run(self, run: Run, result: TokenResult) -> None:
        self.count(1, run.finished_at)
        if run.is_recorded and not self._is_hot and self._recorder.admits(run.finished_at):
            self._emit(
                run,
                None,
                {
                    "hwrt.device": result.device_id,
                    "hwrt.tokens": result.tokens_processed,
                    "hwrt.run_us": result.run_us,
                    "hwrt.queued_us": result.queued_us,
                    "hwrt.budget.us_per_token": result.budget.us_per_token,
                    "hwrt.budget.met": result.budget_met,
                },
            )

    def on_error(self, run: Run, error: Exception) -> None:
        self.count(1, now := run.devices.loop.now())
        if self._recorder.admits(now):
            self._emit(run, error, {"hwrt.device": run.decision.placement.device_id})

    def _emit(self, run: Run, error: Exception | None, outcome: Mapping[str, str | float]) -> None:
        attributes = {
            "hwrt.operation": run.name,
            "hwrt.size": max((spec.size for spec in run.inputs.layout.specs), default=0),
            "hwrt.reason": run.decision.placement.reasons[0],
        }
        seconds = run.devices.loop.now() - (run.placed_at or 0)
        self._recorder.span(f"hwrt {run.name}", seconds, {**attributes, **outcome}, error)  # type: ignore[dict-item]
