"""One request and its response, with a client that may be slow or may leave."""

import contextlib
import uuid

import anyio
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hwrt.serve.errors import ApiError
from hwrt.serve.responses import Json, event, starts_event_stream

MIN_READ_RATE = 32 << 10
"""Bytes a second. A client that reads more slowly falls behind, and may do so by `client_timeout`."""

_HUNG_UP = 499
"""The status that proxies log for it. No client sees it."""
_SLICE_BYTES = 64 << 10


class Exchange:
    """Reads one request's body and sends its response, within the client's time limits."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, patience: float) -> None:
        self.id, self.headers = uuid.uuid4().hex, Headers(scope=scope)
        declared = self.headers.get("content-length", "")
        self.size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        """The size of the body, if the client has declared it."""
        self.status: int | None = None
        """How it ended. A stream that fails has the status of its error."""
        self._scope, self._receive, self._send, self._patience = scope, receive, send, patience
        self._has_begun = self._has_ended = self._is_stream = False
        self._behind, self._sent_at = 0.0, anyio.current_time()
        """Seconds by which the client's reading has fallen behind, and when the last send ended."""

    async def read(self, limit: int) -> bytes:
        """Read the body. A body that declares too large a size is refused unread."""
        body, has_more = bytearray(), True
        with anyio.move_on_after(self._patience):
            while max(self.size or 0, len(body)) <= limit:
                if not has_more:
                    return bytes(body)
                message = await self._next()
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
            raise ApiError(413, "body_too_large", f"the body is larger than the limit of {limit:,} bytes")
        raise ApiError(408, "timeout", f"the body did not arrive within {self._patience:g} s")

    async def run(self, app: ASGIApp, body: bytes) -> None:
        """Let the application respond, and cancel it if the client hangs up."""
        unread = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            if not unread:
                await anyio.sleep_forever()
            return unread.pop()

        async def watch() -> None:
            while not self._has_ended:
                await self._next()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await app(self._scope, receive, self.send)
            tasks.cancel_scope.cancel()

    async def send(self, message: Message) -> None:
        """Send in slices, and return from the last message only once the server has passed it all on."""
        if message["type"] == "http.response.start":
            self.status, self._has_begun = message["status"], True
            self._is_stream = starts_event_stream(message)
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
            await self._send_in_time(message)
            return
        body, is_last = message.get("body", b""), not message.get("more_body")
        for start in range(0, len(body), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            self._has_ended = is_last and end >= len(body)  # The client may hang up once it has this.
            await self._send_in_time({**message, "body": body[start:end], "more_body": True})
        if is_last:
            self._has_ended = True
            await self._send_in_time({**message, "body": b""})

    async def _send_in_time(self, message: Message) -> None:
        began = anyio.current_time()
        self._behind = max(self._behind - (began - self._sent_at), 0)
        try:
            with anyio.fail_after(self._patience - self._behind):
                await self._send(message)
        except OSError:  # A timeout is one too.
            self._has_ended = True
            raise ApiError(_HUNG_UP, "hung_up", "the client stopped reading") from None
        self._sent_at = anyio.current_time()
        self._behind += self._sent_at - began - len(message.get("body", b"")) / MIN_READ_RATE

    async def refuse(self, api_error: ApiError) -> None:
        """Send an error, even after a hang-up, since a middleware in front expects a response.

        JSON that has begun is left unfinished, which the client sees as a broken connection.
        """
        with contextlib.suppress(ApiError):
            if not self._has_begun:
                await Json(api_error.body, api_error.status, api_error.headers)(
                    self._scope, self._receive, self.send
                )
            elif self._is_stream and not self._has_ended:
                await self.send(event(to_json(api_error.body), is_last=True))
        self.status = api_error.status

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._has_ended:
            raise ApiError(_HUNG_UP, "hung_up", "the client hung up")
        return message
