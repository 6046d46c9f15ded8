"""The `[backends.dask]` table."""

import os
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, FilePath, PositiveFloat, field_validator, model_validator

from hwrt.hardware import Names, Section

_File = Annotated[
    FilePath, BeforeValidator(lambda path: os.path.expanduser(path) if isinstance(path, str) else path)
]


class Tls(Section):
    """PEM files. Dask's TLS is mutual: each side shows a certificate that the authority has signed."""

    ca_file: _File
    cert_file: _File
    key_file: _File | None = None
    """Not needed if `cert_file` holds the key too."""


class DaskOptions(Section):
    """The `[backends.dask]` table."""

    address: str | None = None
    """The scheduler's. Without it nothing is contacted."""
    tls: Tls | None = None
    devices: Names = ()
    """Which of each worker's backends or devices to use. None means all."""
    connect_timeout: PositiveFloat = 10.0
    """Seconds to reach the scheduler, and for workers to list their devices."""
    silence_timeout: PositiveFloat = 30.0
    """Seconds without an answer after which a worker is lost. A long job does not keep it from answering."""
    poll_interval: PositiveFloat = 1.0
    """Seconds between looks for new workers, and between checks on each device."""

    @field_validator("address")
    @classmethod
    def _is_an_address(cls, text: str | None) -> str | None:
        if text is None or not text.strip():
            return None
        parts = urlsplit(text.strip() if "://" in text else f"{_default_scheme()}://{text.strip()}")
        if parts.scheme not in ("tcp", "tls") or not (parts.hostname and parts.port) or parts.path.strip("/"):
            raise ValueError("an address is tcp://HOST:PORT or tls://HOST:PORT")
        return f"{parts.scheme}://{parts.netloc}"

    @model_validator(mode="after")
    def _is_encrypted_if_meant_to_be(self) -> Self:
        if self.address and self.address.startswith("tls") and not (self.tls or _dask_has_certificates()):
            raise ValueError(
                "a tls:// address needs tls.ca_file and tls.cert_file, or certificates in Dask's own config"
            )
        if self.address and self.address.startswith("tcp") and self.tls is not None:
            raise ValueError("tls is set, but the address would not use it. Begin it with tls://")
        return self


def _dask_setting(key: str) -> Any:
    """Read a key of Dask's own config. Dask is imported only once there is an address."""
    import dask.config

    return dask.config.get(f"distributed.{key}", None)


def _default_scheme() -> str:
    return _dask_setting("comm.default-scheme") or "tcp"


def _dask_has_certificates() -> bool:
    has_files = _dask_setting("comm.tls.ca-file") and _dask_setting("comm.tls.client.cert")
    return bool(has_files or _dask_setting("client.security-loader"))
