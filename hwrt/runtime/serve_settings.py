"""The `[serve]` table. It is here so that a config loads without the extra `serve`."""

import re
from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr

from hwrt.values.settings import Section, Size


def _fits_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not re.fullmatch("[!-~]+", text):
        raise ValueError("a key is one or more visible ASCII characters")
    return SecretStr(text)


class ServeSettings(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    api_key: Annotated[SecretStr, AfterValidator(_fits_a_header)] | None = None
    max_requests: PositiveInt = 256
    """Unfinished ones, running or waiting. More are refused."""
    max_body: Size = ByteSize(4 << 20)
    client_timeout: PositiveFloat = 60.0
    """Seconds that a client may take to send its body, or may leave its answer unread."""
    shutdown_timeout: NonNegativeFloat | None = None
    """Seconds that requests get to finish after a signal. Without it, as long as they take."""
    routes: bool = True
    """Record which experts a model uses."""
