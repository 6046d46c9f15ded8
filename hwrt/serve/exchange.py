"""One request and its response, with a client that may be slow or may leave."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hwrt import Runtime
from hwrt.serve.refusals import Refusal

Emit = Callable[[Any], Awaitable[None]]

_HUNG_UP = 499
"""The status that proxies log for it. No client sees it."""
_INLINE_BYTES, _PIECE_BYTES = 32 << 10, 256 << 10


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content, inf_nan_mode="null")


def listing(
    rt: Runtime, head: dict[str, Any], key: str, item: Callable[[int], Any], sizes: Sequence[int]
) -> Response:
    """`head`, with a list of items under `key`. `sizes` has about how many bytes each of them takes."""
    if sum(sizes) <= _INLINE_BYTES:
        return Json(head | {key: list(map(item, range(len(sizes))))})
    return _LongJson(rt, to_json(head | {key: []}).removesuffix(b"]}"), item, sizes)


class _LongJson(Response):
    """Written off the loop, a piece at a time, and no faster than the client reads it."""

    def __init__(self, rt: Runtime, opening: bytes, item: Callable[[int], Any], sizes: Sequence[int]) -> None:
        self._rt, self._opening, self._item, self._sizes = rt, opening, item, sizes
        self.status_code, self.background, self.media_type = 200, None, "application/json"
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        done, count = 0, len(self._sizes)
        while done < count:
            done, piece = await self._rt.to_thread(self._piece, done)
            await send({"type": "http.response.body", "body": piece, "more_body": done < count})

    def _piece(self, at: int) -> tuple[int, bytes]:
        parts, size = [], 0
        while at < len(self._sizes) and size < _PIECE_BYTES:
            parts += [b"," if at else self._opening, to_json(self._item(at), inf_nan_mode="null")]
            at, size = at + 1, size + self._sizes[at]
        return at, b"".join(parts) + b"]}" * (at == len(self._sizes))


class Events(Response):
    """Server-sent events, one for each value that `produce` emits. Its tasks may emit side by side."""

    def __init__(self, produce: Callable[[Emit], Awaitable[None]]) -> None:
        self._produce, self.status_code, self.background = produce, 200, None
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = anyio.Lock(fast_acquire=True)

        async def emit(value: Any) -> None:
            async with turn:
                await send(_event(to_json(value), is_last=False))

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._produce(emit)
        await send(_event(b"[DONE]", is_last=True))


def _event(data: bytes, is_last: bool) -> Message:
    return {"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": not is_last}


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, patience: float) -> None:
        self.id, self.headers = uuid.uuid4().hex, Headers(scope=scope)
        declared = self.headers.get("content-length", "")
        self.size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        """Of the body, if the client has declared it."""
        self.status: int | None = None
        """How it ended. A stream that fails has the status of its error."""
        self._scope, self._receive, self._send, self._patience = scope, receive, send, patience
        self._has_begun = self._has_ended = False

    async def read(self, limit: int) -> bytes:
        """A body that declares too large a size is refused unread."""
        body, has_more = bytearray(), True
        with anyio.move_on_after(self._patience):
            while max(self.size or 0, len(body)) <= limit:
                if not has_more:
                    return bytes(body)
                message = await self._next()
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
            raise Refusal(413, "body_too_large", f"the body is larger than the limit of {limit:,} bytes")
        raise Refusal(408, "timeout", f"the body did not arrive within {self._patience:g} s")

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
        if message["type"] == "http.response.start":
            self.status, self._has_begun = message["status"], True
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
        elif not message.get("more_body"):
            self._has_ended = True
        try:
            with anyio.fail_after(self._patience):
                await self._send(message)
        except OSError:  # A timeout is one too.
            self._has_ended = True
            raise Refusal(_HUNG_UP, "hung_up", "the client stopped reading") from None

    async def refuse(self, refusal: Refusal) -> None:
        """Also after a hang-up, since a middleware in front expects a response."""
        with contextlib.suppress(Refusal):
            if not self._has_begun:
                await Json(refusal.body, refusal.status, refusal.headers)(
                    self._scope, self._receive, self.send
                )
            elif not self._has_ended:
                await self.send(_event(to_json(refusal.body), is_last=True))
        self.status = refusal.status

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._has_ended:
            raise Refusal(_HUNG_UP, "hung_up", "the client hung up")
        return message
