"""Errors in the form of OpenAI's protocol."""

import logging
from typing import Any

import hwrt

logger = logging.getLogger("hwrt.serve")

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class ApiError(hwrt.HwrtError):
    """An error that ends a request. `code` is for programs, and `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = dict(_HEADERS.get(status, {}))

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error_for(error: BaseException, param: str | None = None) -> ApiError:
    """Return what to tell the client. A fault of the server is logged, and its details stay in the log."""
    match error:
        case ApiError():
            return error
        case BaseExceptionGroup():
            return api_error_for(error.exceptions[0])
        case hwrt.ContextLengthError():
            return ApiError(400, "context_length_exceeded", str(error), param)
        case hwrt.InvalidInputError():
            return ApiError(400, "invalid_value", str(error), param)
        case hwrt.QueueFullError():
            return ApiError(429, "queue_full", "the server is full. Try again soon")
        case hwrt.ExpertReadError():
            logger.error("a request failed: %s", error)
            return ApiError(
                500, "expert_read_failed", "the model's experts cannot be read. See the server's log"
            )
        case hwrt.DeviceError() | hwrt.RuntimeStateError():
            logger.error("a request failed: %s", error)
            return ApiError(503, "unavailable", "the model's device is not available. See the server's log")
    logger.error("a request failed: %s", error, exc_info=None if isinstance(error, hwrt.HwrtError) else error)
    return ApiError(500, "internal_error", "the server failed to answer. See its log")
