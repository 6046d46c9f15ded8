"""Providers of the runtime's own, which export over OTLP/HTTP from their threads."""

from collections.abc import Callable

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hwrt.telemetry.recorder import TelemetrySettings

_TIMEOUT_S = 2
_BATCH = 64
"""Encoding holds the interpreter's lock, so a larger batch would be felt on the loop."""


def open_providers(settings: TelemetrySettings) -> tuple[TracerProvider, MeterProvider, Callable[[], None]]:
    """The two providers, and a function that exports what is left and shuts them down."""
    base = str(settings.endpoint).rstrip("/").removesuffix("/v1/traces")
    headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
    resource, interval_ms = (
        Resource.create({"service.name": settings.service_name}),
        1000 * settings.export_interval,
    )

    spans = OTLPSpanExporter(f"{base}/v1/traces", headers=headers, timeout=_TIMEOUT_S)
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    tracers.add_span_processor(
        BatchSpanProcessor(spans, schedule_delay_millis=interval_ms, max_export_batch_size=_BATCH)
    )
    readings = OTLPMetricExporter(f"{base}/v1/metrics", headers=headers, timeout=_TIMEOUT_S)
    reader = PeriodicExportingMetricReader(readings, interval_ms)
    meters = MeterProvider([reader], resource, shutdown_on_exit=False)

    def shut_down() -> None:
        tracers.shutdown()
        meters.shutdown()

    return tracers, meters, shut_down
