"""Accept connections, bound their number, and cut off those whose client stalls.

The application sees only requests whose headers are complete. What comes before and after is handled here.
"""

import asyncio
import contextlib
import math
import os
import socket
import struct
from typing import Any, NoReturn

import anyio
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from hwrt.serve.errors import logger
from hwrt.serve.responses import starts_event_stream

MAX_CONNECTIONS = 8192

_BATCH = 16
"""So many connections are accepted in one turn of the loop."""
_SPARE_DESCRIPTORS = _BATCH + 24
"""Left for one batch, and for the files and sockets that the runtime opens while it serves."""
_UNSENT_BYTES = 64 << 10
"""How much of an unstreamed answer the kernel takes before it can send it. By default that is megabytes."""
_RETRY_S, _WARNING_INTERVAL_S = 0.1, 60
_STATE_KEY = "hwrt.connection"


def connection_limit(requests: int) -> int:
    """Return the most connections for so many requests, within the limit on open files."""
    free = os.sysconf("SC_OPEN_MAX") - len(os.listdir("/dev/fd"))
    return max(min(free - _SPARE_DESCRIPTORS, max(MAX_CONNECTIONS, 2 * requests)), 2)


class Acceptor:
    """Accepts a server's connections.

    At its limit it closes the longest idle connection for each new one, so a newcomer always gets in.
    """

    def __init__(self, server: uvicorn.Server, limit: int, client_timeout: float) -> None:
        self.server, self.client_timeout, self._limit = server, client_timeout, limit
        self.connections: dict[_Connection, None] = {}
        """In the order in which they opened, or last began or ended a request."""
        self._warned_at = -math.inf

    async def accept_from(self, listener: socket.socket) -> NoReturn:
        listener.setblocking(False)
        while True:
            await anyio.wait_readable(listener)
            async with anyio.create_task_group() as tasks:
                try:
                    for _ in range(_BATCH):
                        tasks.start_soon(self._open, listener.accept()[0])
                except (BlockingIOError, ConnectionError):  # No client is waiting, or one has already left.
                    pass
                except OSError as error:
                    self._make_room(f"a connection cannot be accepted ({error.strerror})")
                    await anyio.sleep(_RETRY_S)

    async def _open(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client may have left.
            await asyncio.get_running_loop().connect_accepted_socket(lambda: _Connection(self), accepted)
        if len(self.connections) > self._limit:
            self._make_room(f"the server has its limit of {self._limit:,} connections")

    def _make_room(self, cause: str) -> None:
        if anyio.current_time() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = anyio.current_time()
            logger.warning("%s, so idle ones are closed. `ulimit -n` bounds their number", cause)
        if idle := next((each for each in self.connections if not each.holds_a_place), None):
            idle.cut_off()


class _Connection(H11Protocol):
    """uvicorn's HTTP/1.1, with deadlines for a request's headers and for the last bytes of a response."""

    def __init__(self, acceptor: Acceptor) -> None:
        super().__init__(acceptor.server.config, acceptor.server.server_state, {_STATE_KEY: self})
        self._acceptor = acceptor
        self._request: Scope | None = None
        self._reading: asyncio.TimerHandle | None = None
        self._writing: asyncio.TimerHandle | None = None

    @property
    def holds_a_place(self) -> bool:
        slot = self._request and self._request.get("hwrt.slot")
        return bool(slot and slot.is_held)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # A send then waits until the kernel has all that came before.
        self._acceptor.connections[self] = None
        self._expect_headers()

    def data_received(self, data: bytes) -> None:
        if self._request is None:
            self._expect_headers()
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(self._acceptor.client_timeout, self.cut_off)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._acceptor.connections.pop(self, None)
        for deadline in filter(None, (self._reading, self._writing)):
            deadline.cancel()

    def cut_off(self) -> None:
        """Close at once. If data is waiting for the client, the kernel drops its part of that too."""
        if self.transport.get_write_buffer_size():
            self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()
        self._acceptor.connections.pop(self, None)

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run one request, and close the connection if its response is left unfinished."""
        is_complete = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_complete
            if message["type"] == "http.response.start":
                # A stream may be read at a person's pace, and keeps the kernel's whole buffer for that.
                unsent = 0 if starts_event_stream(message) else _UNSENT_BYTES
                self._set_option(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, unsent)
            await send(message)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")

        self._set_request(scope)
        try:
            await app(scope, receive, send_and_note)
        finally:
            if self._request is scope:  # A pipelined request may have begun.
                self._set_request(None)
        if not is_complete:
            self.cut_off()
            await anyio.sleep(0)  # uvicorn logs an error unless it has seen the connection end.
        elif self._request is None and self.conn.trailing_data[0]:
            self._expect_headers()

    def _set_request(self, scope: Scope | None) -> None:
        if self._reading:
            self._reading.cancel()
        self._request, self._reading = scope, None
        if self in (connections := self._acceptor.connections):
            connections[self] = connections.pop(self)

    def _expect_headers(self) -> None:
        """Start the deadline unless it is running, so that bytes that trickle in do not extend it."""
        if self._reading is None and not self.transport.is_closing():
            self._reading = self.loop.call_later(self._acceptor.client_timeout, self.cut_off)

    def _set_option(self, level: int, option: int, value: Any) -> None:
        with contextlib.suppress(OSError):  # The client may have left.
            self.transport.get_extra_info("socket").setsockopt(level, option, value)


def through_connections(app: ASGIApp) -> ASGIApp:
    """Wrap the application, so that each connection of an `Acceptor` knows when it has a request."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        await scope["state"].pop(_STATE_KEY).serve(app, scope, receive, send)

    return wrapped
