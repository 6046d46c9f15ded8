"""Hand spans and metrics to OpenTelemetry's API."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from opentelemetry import metrics, trace

from hwrt.telemetry.recorder import Reading, TelemetrySettings
from hwrt.values.version import VERSION

LEVELS = {
    "hwrt.queue.jobs": ("{job}", "Jobs that are queued or running"),
    "hwrt.memory.used": ("By", "Memory in use"),
    "hwrt.memory.pooled": ("By", "Memory that was freed and is kept for reuse"),
    "hwrt.memory.limit": ("By", "The limit on memory"),
    "hwrt.device.online": ("1", "Whether the device takes work"),
    "hwrt.kernels.quarantined": ("{kernel}", "Kernels that disagreed with their reference"),
}
TOTALS = {
    "hwrt.runs": ("{run}", "Calls that were placed on the device"),
    "hwrt.budget.misses": ("{run}", "Runs and bricks that missed their budget"),
    "hwrt.faults": ("{fault}", "Failures that counted against the device"),
}

# An instrument cannot be taken back from a provider, so all runtimes that use one share its instruments.
_emitters = weakref.WeakKeyDictionary[metrics.MeterProvider, "weakref.WeakSet[Emitter]"]()


class Emitter:
    """Metrics are read when they are collected, so they cost a run nothing."""

    def __init__(self, settings: TelemetrySettings, read: Callable[[], Iterable[Reading]]) -> None:
        self.read = read
        self._shut_down: Callable[[], None] = lambda: None
        tracers, meters = trace.get_tracer_provider(), metrics.get_meter_provider()
        if settings.endpoint is not None:
            from hwrt.telemetry.otlp import open_providers

            tracers, meters, self._shut_down = open_providers(settings)
        self._tracer = tracers.get_tracer("hwrt", VERSION)
        if meters not in _emitters:
            _create_instruments(
                meters.get_meter("hwrt", VERSION), _emitters.setdefault(meters, weakref.WeakSet())
            )
        self._peers = _emitters[meters]
        self._peers.add(self)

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
        self._peers.discard(self)


def _create_instruments(meter: metrics.Meter, emitters: Iterable[Emitter]) -> None:
    def observe(metric: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        sums = Counter[str]()
        for emitter in list(emitters):
            sums.update({each.device_id: each.value for each in emitter.read() if each.metric == metric})
        return [metrics.Observation(value, {"hwrt.device": id}) for id, value in sums.items()]

    for create, kinds in ((meter.create_observable_gauge, LEVELS), (meter.create_observable_counter, TOTALS)):
        for metric, (unit, description) in kinds.items():
            create(metric, [partial(observe, metric)], unit, description)
