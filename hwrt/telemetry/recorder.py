"""Which runs become spans."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, NamedTuple
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SecretStr,
    field_serializer,
)

from hwrt.values.errors import MissingExtraError
from hwrt.values.settings import Section, require_real_secret

if TYPE_CHECKING:
    from hwrt.telemetry.emitter import Emitter

HOT_CALLS_PER_S = 10_000
_HOT_WINDOW = 200


def _is_header(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a header takes printable ASCII only")
    return text


def _is_secret_header(secret: SecretStr) -> SecretStr:
    require_real_secret(_is_header(secret.get_secret_value()))
    return secret


def _has_real_password(endpoint: AnyHttpUrl) -> AnyHttpUrl:
    if endpoint.password is not None:
        require_real_secret(unquote(endpoint.password))
    return endpoint


class TelemetrySettings(Section):
    """The `[telemetry]` table."""

    enabled: bool = True
    """Whether to emit anything. Without an endpoint it goes to the application's providers, if it has any."""
    endpoint: Annotated[AnyHttpUrl, AfterValidator(_has_real_password)] | None = None
    """An OTLP/HTTP collector, such as "http://localhost:4318". It needs the extra `otel`."""
    headers: dict[
        Annotated[str, AfterValidator(_is_header)], Annotated[SecretStr, AfterValidator(_is_secret_header)]
    ] = Field(default_factory=dict)
    """Sent with each export."""
    service_name: str = "hwrt"
    """If it is left out, a name in `OTEL_SERVICE_NAME` or `OTEL_RESOURCE_ATTRIBUTES` counts."""
    spans_per_second: NonNegativeFloat = 20.0
    """The most that are made, on average."""
    export_interval: PositiveFloat = 10.0
    """Seconds between exports. If it is left out, OpenTelemetry's variables for that count."""

    @field_serializer("endpoint", when_used="json-unless-none")
    def _without_password(self, endpoint: AnyHttpUrl) -> str:
        return str(endpoint).replace(f":{endpoint.password}@", ":**********@")


class Reading(NamedTuple):
    """The present value of a metric."""

    metric: str
    value: float
    device_id: str


class Pace:
    """How often one operation is being called."""

    def __init__(self) -> None:
        self.is_hot = False
        self._calls, self._since = 0, -math.inf

    def count(self, calls: int, now: float) -> None:
        self._calls += calls
        if self._calls >= _HOT_WINDOW or now - self._since > _HOT_WINDOW / HOT_CALLS_PER_S:
            self.is_hot = self._calls > HOT_CALLS_PER_S * (now - self._since)
            self._calls, self._since = 0, now


class Recorder:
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
        """It blocks while it imports."""
        try:
            from hwrt.telemetry.emitter import Emitter

            self._emitter = Emitter(self._settings, self._read)
        except ModuleNotFoundError as error:
            raise MissingExtraError("otel", error.name) from error

    def close(self) -> None:
        """It blocks while it exports what is left."""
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
        """A span that ends now, under the caller's."""
        if self._emitter is not None:
            self._emitter.span(name, seconds, attributes, error)
