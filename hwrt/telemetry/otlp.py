"""Providers of the runtime's own, which export over OTLP/HTTP from their threads."""

import os
import uuid
from collections.abc import Callable
from typing import TypeVar

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hwrt.config.telemetry import TelemetrySettings

T = TypeVar("T")

_TIMEOUT_S = 2
_BATCH = 64
"""Encoding holds the interpreter's lock, so a larger batch would be felt on the loop."""


def open_providers(settings: TelemetrySettings) -> tuple[TracerProvider, MeterProvider, Callable[[], None]]:
    """Return the two providers, and a function that exports what is left and shuts them down.

    A key of the config goes before OpenTelemetry's variable for it, which goes before hwrt's default.
    """
    base = str(settings.endpoint).rstrip("/").removesuffix("/v1/traces").removesuffix("/v1/metrics")
    headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
    resource = _resource(settings)

    def interval_ms(variable: str) -> float | None:
        interval = 1000 * settings.export_interval
        return interval if "export_interval" in settings.model_fields_set else _unless_set(interval, variable)

    def timeout(signal: str) -> int | None:
        return _unless_set(_TIMEOUT_S, "OTEL_EXPORTER_OTLP_TIMEOUT", f"OTEL_EXPORTER_OTLP_{signal}_TIMEOUT")

    tracers, readers = TracerProvider(resource=resource, shutdown_on_exit=False), []
    if _is_exported("TRACES"):
        processor = BatchSpanProcessor(
            OTLPSpanExporter(f"{base}/v1/traces", headers=headers, timeout=timeout("TRACES")),
            schedule_delay_millis=interval_ms("OTEL_BSP_SCHEDULE_DELAY"),
            max_export_batch_size=_unless_set(_BATCH, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"),
        )
        tracers.add_span_processor(processor)
    if _is_exported("METRICS"):
        exporter = OTLPMetricExporter(f"{base}/v1/metrics", headers=headers, timeout=timeout("METRICS"))
        readers.append(PeriodicExportingMetricReader(exporter, interval_ms("OTEL_METRIC_EXPORT_INTERVAL")))
    meters = MeterProvider(readers, resource, shutdown_on_exit=False)

    def shut_down() -> None:
        tracers.shutdown()
        meters.shutdown()

    return tracers, meters, shut_down


def _resource(settings: TelemetrySettings) -> Resource:
    """Each runtime is an instance of its own, since two writers of one series would make its counts jump."""
    attributes = {"service.name": settings.service_name, "service.instance.id": str(uuid.uuid4())}
    for key in OTELResourceDetector().detect().attributes:
        if key != "service.name" or "service_name" not in settings.model_fields_set:
            attributes.pop(key, None)
    return Resource.create(attributes)


def _unless_set(default: T, *variables: str) -> T | None:
    """Return the default, or None if one of the variables is set. Given None, the SDK reads them itself."""
    return None if any(map(os.environ.get, variables)) else default


def _is_exported(signal: str) -> bool:
    return os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower() != "none"
