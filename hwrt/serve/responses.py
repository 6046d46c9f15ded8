"""The forms of a response: JSON, which is encoded off the loop if it is long, and server-sent events."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import anyio
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from hwrt import Runtime

Emit = Callable[[Any], Awaitable[None]]

EVENT_STREAM = "text/event-stream"
_INLINE_BYTES, _PIECE_BYTES = 32 << 10, 128 << 10


class Json(JSONResponse):
    """A JSON response that is short enough to encode on the loop."""

    def render(self, content: Any) -> bytes:
        return _encode(content)


def json_response(rt: Runtime, content: dict[str, Any] | Iterator[Any], size: int) -> Response:
    """Return a response of about `size` bytes.

    Each iterator in it is an array, whose items are made as needed.
    """
    return Json(content) if size <= _INLINE_BYTES else _LongJson(rt, _fragments(content))


class _LongJson(Response):
    """Written off the loop, a piece at a time, and no faster than the client reads it."""

    def __init__(self, rt: Runtime, fragments: Iterator[bytes]) -> None:
        self._rt, self._fragments = rt, fragments
        self.status_code, self.background, self.media_type = 200, None, "application/json"
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        has_more = True
        while has_more:
            piece, has_more = await self._rt.to_thread(self._next_piece)
            await send({"type": "http.response.body", "body": piece, "more_body": has_more})

    def _next_piece(self) -> tuple[bytes, bool]:
        piece = bytearray()
        for fragment in self._fragments:
            piece += fragment
            if len(piece) >= _PIECE_BYTES:
                return bytes(piece), True
        return bytes(piece), False


def _fragments(value: Any) -> Iterator[bytes]:
    """Yield the JSON of a value in short parts, since one call of the encoder holds the GIL until it ends."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _fragments(item)
        yield b"]"
    elif isinstance(value, dict) and any(isinstance(item, dict | Iterator) for item in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", _encode(key))
            yield from _fragments(item)
        yield b"}"
    else:
        yield _encode(value)


def _encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


class Events(Response):
    """Server-sent events, one for each value that `produce` emits. Its tasks may emit side by side."""

    def __init__(self, produce: Callable[[Emit], Awaitable[None]]) -> None:
        self._produce, self.status_code, self.background = produce, 200, None
        self.media_type = EVENT_STREAM
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = anyio.Lock()  # Acquiring it yields, so that a backlog of events does not hold the loop.

        async def emit(value: Any) -> None:
            async with turn:
                await send(event(_encode(value), is_last=False))

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._produce(emit)
        await send(event(b"[DONE]", is_last=True))


def event(data: bytes, is_last: bool) -> Message:
    return {"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": not is_last}


def starts_event_stream(message: Message) -> bool:
    """Whether this `http.response.start` message is that of server-sent events."""
    return bool(dict(message["headers"]).get(b"content-type", b"").startswith(EVENT_STREAM.encode()))
