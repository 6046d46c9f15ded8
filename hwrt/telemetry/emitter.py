"""Hand spans and metrics to OpenTelemetry's API."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from opentelemetry import metrics, trace

from hwrt.config.telemetry import TelemetrySettings
from hwrt.telemetry.metrics import DEVICE_METRICS, Metric, Reading
from hwrt.values.version import VERSION


class _Instruments:
    """The instruments of one provider. They cannot be taken back, so all its runtimes share them.

    A counter never falls: it keeps what closed runtimes and departed devices have added to it.
    """

    def __init__(self, meter: metrics.Meter) -> None:
        self._lock = threading.Lock()
        self._totals = Counter[tuple[Metric, str]]()
        """By metric and device."""
        self._counted = weakref.WeakKeyDictionary["Emitter", dict[tuple[Metric, str], float]]()
        """How much of each open runtime's readings the totals hold."""
        for metric in DEVICE_METRICS:
            create: Any
            create = meter.create_observable_counter if metric.is_counter else meter.create_observable_gauge
            create(metric.name, [partial(self._observe, metric)], metric.unit, metric.description)

    def add(self, emitter: "Emitter") -> None:
        with self._lock:
            self._counted[emitter] = {}

    def remove(self, emitter: "Emitter") -> None:
        with self._lock:
            if emitter in self._counted:
                self._read(emitter)
                del self._counted[emitter]

    def _read(self, emitter: "Emitter") -> list[Reading]:
        """Read a runtime's metrics, and add to the totals what its counters have gained."""
        readings, counted = list(emitter.read()), self._counted[emitter]
        for metric, value, device in readings:
            if metric.is_counter:
                self._totals[metric, device] += int(max(value - counted.get((metric, device), 0), 0))
                counted[metric, device] = value
        return readings

    def _observe(self, metric: Metric, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        levels = Counter[tuple[Metric, str]]()
        with self._lock:
            for emitter in list(self._counted):
                levels.update({(each.metric, each.device_id): each.value for each in self._read(emitter)})
            return [
                metrics.Observation(value, {"hwrt.device": device})
                for (name, device), value in (self._totals if metric.is_counter else levels).items()
                if name is metric
            ]


_instruments = weakref.WeakKeyDictionary[metrics.MeterProvider, _Instruments]()
_creating = threading.Lock()


class Emitter:
    """One runtime's tracer and meter.

    Metrics are read when they are collected, so they cost a run nothing.
    """

    def __init__(self, settings: TelemetrySettings, read: Callable[[], Iterable[Reading]]) -> None:
        self.read = read
        self._shut_down: Callable[[], None] = lambda: None
        tracers, meters = trace.get_tracer_provider(), metrics.get_meter_provider()
        if settings.endpoint is not None:
            from hwrt.telemetry.otlp import open_providers

            tracers, meters, self._shut_down = open_providers(settings)
        self._tracer = tracers.get_tracer("hwrt", VERSION)
        with _creating:
            if meters not in _instruments:
                _instruments[meters] = _Instruments(meters.get_meter("hwrt", VERSION))
        self._instruments = _instruments[meters]
        self._instruments.add(self)

    def span(
        self, name: str, seconds: float, attributes: Mapping[str, str | float], error: Exception | None
    ) -> None:
        end = time.time_ns()
        span = self._tracer.start_span(name, attributes=attributes, start_time=end - int(1e9 * seconds))
        if error is not None:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, str(error))
        span.end(end)

    def close(self) -> None:
        self._shut_down()
        self._instruments.remove(self)
