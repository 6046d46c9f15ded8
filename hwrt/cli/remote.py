"""Read the status of a running `hwrt serve`. Fields that a later version adds are passed over."""

import http.client
from contextlib import closing
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, NonNegativeInt, SecretStr, ValidationError

from hwrt import HwrtError, InvalidInputError
from hwrt.bricks import require
from hwrt.observe.readings import DeviceReading

_TIMEOUT_S = 10
_MAX_BYTES = 16 << 20

Counts = Annotated[list[NonNegativeInt], Field(min_length=1)]


class LayerStatus(BaseModel):
    name: str
    counts: Counts
    recent_counts: Counts


class RouteStatus(BaseModel):
    tokens: int
    recent_tokens: int
    decision: str
    layers: list[LayerStatus] = Field(min_length=1)


class TrafficStatus(BaseModel):
    tokens: int
    hits: int
    misses: int
    bytes_read: int
    stalled_s: float


class ExpertStatus(BaseModel):
    memory: int
    total_bytes: int
    slow_tier: str
    policy: str
    decode: TrafficStatus
    prefill: TrafficStatus


class ActivityStatus(BaseModel):
    running: int
    waiting: int
    paused: int
    cache_tokens: NonNegativeInt
    used_tokens: int
    kept_tokens: int
    computed_tokens: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    experts: ExpertStatus | None = None


class RequestStatus(BaseModel):
    unfinished: int
    limit: int


class ModelStatus(BaseModel):
    name: str
    devices: list[str]
    kind: str = "generation"
    weights: str | None = None
    requests: RequestStatus | None = None
    activity: ActivityStatus | None = None
    routes: RouteStatus | None = None


class ServerStatus(BaseModel):
    """The answer of `/status`."""

    uptime: float
    requests: RequestStatus
    devices: list[DeviceReading]
    models: list[ModelStatus]


class Remote:
    """A client of one server's status.

    It talks to that one address: no proxy and no redirect gets the key.
    """

    def __init__(self, url: str, key: SecretStr | None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise InvalidInputError(f"{url!r} is no URL: {error}") from None
        require(self._host, f"{url!r} names no host")
        self._path = parts.path.rstrip("/").removesuffix("/v1")
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._path}"

    def read(self) -> tuple[ServerStatus, bytes]:
        """Return the status, and the JSON that it came as. This blocks."""
        try:
            with closing(self._kind(self._host, self._port, timeout=_TIMEOUT_S)) as connection:
                connection.request("GET", f"{self._path}/status", headers=self._headers)
                response = connection.getresponse()
                body = response.read(_MAX_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise HwrtError(f"cannot reach {self.url}: {getattr(error, 'strerror', None) or error}") from None
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            raise HwrtError(f"{self.url} needs its API key. Give it as --api-key or HWRT_SERVE__API_KEY")
        try:
            return ServerStatus.model_validate_json(body), body
        except ValidationError:
            raise HwrtError(
                f"{self.url} is no hwrt server: /status answers {response.status} {body[:80]!r}"
            ) from None
