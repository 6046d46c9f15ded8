"""The `[telemetry]` table of the config."""

from typing import Annotated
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

from hwrt.values.settings import Section, require_real_secret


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
