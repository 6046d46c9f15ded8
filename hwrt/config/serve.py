"""The `[serve]` table. It is here so that a config loads without the extra `serve`."""

import re
from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr

from hwrt.values.settings import Section, Size


def _fits_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not re.fullmatch("[!-~]*", text):
        raise ValueError("a key has only visible ASCII characters")
    return SecretStr(text)


def _bare(host: str) -> str:
    """Strip the brackets from a host. An IPv6 address is often copied from a URL, with its brackets."""
    if not (host := host.strip().removeprefix("[").removesuffix("]")) or "/" in host or host.count(":") == 1:
        raise ValueError('a host is a name or an address such as "0.0.0.0", without a scheme or a port')
    return host


class ServeSettings(Section):
    """The `[serve]` table."""

    host: Annotated[str, AfterValidator(_bare)] = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_key: Annotated[SecretStr, AfterValidator(_fits_a_header)] | None = None
    max_requests: PositiveInt = 256
    """The most unfinished requests for each model, running or waiting. More are refused."""
    max_body: Size = ByteSize(4 << 20)
    client_timeout: PositiveFloat = 60.0
    """Seconds that a client may take to send its headers or its body, or may leave its answer unread."""
    shutdown_timeout: NonNegativeFloat | None = None
    """Seconds that requests get to finish after a signal. Without it, as long as they take."""
    routes: bool = True
    """Record which experts a model uses."""
