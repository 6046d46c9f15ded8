"""Refuse JSON that is too deep or too wide before it is parsed, since the parser holds the GIL throughout."""

import numpy as np

from hwrt.serve.errors import ApiError

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_STRINGS = 150_000
"""The keys of objects count too."""
MAX_VALUES = 1_000_000
"""More than the token ids that fit a body of 4 MiB."""

_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")


def require_simple(body: bytes) -> None:
    """Raise an `ApiError` if the body is past a limit. Marks inside strings do not count."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_BRACES_AS_BRACKETS, _OTHER_BYTES), np.uint8)
    is_quote = marks == ord('"')
    if np.count_nonzero(is_quote) > 2 * MAX_STRINGS:
        raise _too_complex(f"{MAX_STRINGS:,} strings and keys")
    outside = ~(is_quote | np.logical_xor.accumulate(is_quote))
    is_comma = outside & (marks == ord(","))
    if np.count_nonzero(is_comma) >= MAX_VALUES:
        raise _too_complex(f"{MAX_VALUES:,} values")
    brackets = marks[outside & ~is_comma]
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise _too_complex(f"{MAX_CONTAINERS:,} arrays and objects")
    if np.cumsum(np.where(brackets == ord("["), 1, -1)).max(initial=0) > MAX_DEPTH:
        raise _too_complex(f"{MAX_DEPTH} levels of nesting")


def _too_complex(limit: str) -> ApiError:
    return ApiError(400, "json_too_complex", f"the body's JSON is past the limit of {limit}")
