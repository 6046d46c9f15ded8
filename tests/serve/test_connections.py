"""Clients that never finish a request or never read an answer, and more of them than there is room for."""

import asyncio
import contextlib
import errno
import resource
import socket

import anyio
import pytest
import trio
import uvicorn
from starlette.responses import Response

from hwrt.serve import exchange
from hwrt.serve.admission import Admission
from hwrt.serve.connections import Acceptor, through_connections
from hwrt.serve.errors import ApiError
from support import eventually, servers
from support.simulation import on_virtual_clock

BRIEF, NEVER = 0.2, 1000
GET, PARTIAL = b"GET /2 HTTP/1.1\r\nhost: a\r\n\r\n", b"GET /2 HTTP/1.1\r\nhost: "


@contextlib.asynccontextmanager
async def serving(timeout, limit=100, kind=socket.socket):
    """A server that answers /COUNT with so many bytes, and holds a place for it as the gate does."""
    admission = Admission(["m"], 100)

    async def app(scope, receive, send):
        with contextlib.suppress(ApiError), admission.hold(0) as scope["hwrt.slot"]:
            reply = Response(b"." * int(scope["path"][1:]))
            await reply(scope, receive, exchange.Exchange(scope, receive, send, timeout).send)

    config = uvicorn.Config(through_connections(app), interface="asgi3", ws="none", log_config=None)
    acceptor = Acceptor(uvicorn.Server(config), limit, timeout)
    with kind() as listener, contextlib.ExitStack() as clients:
        listener.bind(("127.0.0.1", 0))
        listener.listen()

        def connect(data=b""):
            client = clients.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(listener.getsockname())
            client.sendall(data)
            client.setblocking(False)
            return client

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(acceptor.accept_from, listener)
            with anyio.fail_after(20):
                yield connect, admission
            clients.close()
            await eventually(lambda: not (acceptor.connections or admission.taken))
            tasks.cancel_scope.cancel()


async def read(client, end=None):
    """What arrives up to the given end, or until the server closes the connection."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while not (end and data.endswith(end)):
            if not (more := await asyncio.get_running_loop().sock_recv(client, 1 << 16)):
                break
            data += more
    return data


@pytest.mark.parametrize(
    ("sent", "answers"),
    [(b"", 0), (PARTIAL, 0), (GET + PARTIAL, 1)],
    ids=["silent", "first request", "pipelined request"],
)
async def test_a_connection_whose_headers_never_end_is_closed(sent, answers, caplog):
    async with serving(BRIEF) as (connect, _):
        assert (await read(connect(sent))).count(b" 200 ") == answers
    assert not caplog.records


async def test_a_connection_stays_open_between_requests_but_trickled_headers_do_not_keep_it():
    async with serving(BRIEF) as (connect, _):
        client = connect(GET)
        await read(client, b"..")
        await anyio.sleep(2 * BRIEF)
        client.send(GET)
        assert b" 200 " in await read(client, b"..")
        client.send(PARTIAL)
        with pytest.raises(ConnectionError):
            while client.send(b"a"):
                await anyio.sleep(BRIEF / 10)


@pytest.mark.parametrize("size", [400_000, 8_000_000])
async def test_an_unread_answer_holds_its_place_until_it_is_cut_off(size, caplog):
    request = b"GET /%d HTTP/1.1\r\nhost: a\r\n\r\n" % size
    async with serving(NEVER) as (connect, admission):
        client = connect(request)
        await read(client, b".")
        await read(connect(GET), b"..")
        assert admission.taken == 1
    async with serving(BRIEF) as (connect, admission):
        client = connect(request)
        await read(client, b".")
        await eventually(lambda: not admission.taken)
        assert len(await read(client)) < 100_000
    assert not caplog.records


@pytest.mark.parametrize(("rate", "is_cut_off"), [(0.5, True), (1.1, False)])
@on_virtual_clock
async def test_a_client_that_keeps_reading_is_cut_off_only_below_the_least_rate(rate, is_cut_off):
    sizes, trio.lowlevel.current_clock().autojump_threshold = [], 0

    async def send(message):
        sizes.append(len(message["body"]))
        await anyio.sleep(sizes[-1] / (rate * exchange.MIN_READ_RATE))

    with pytest.raises(ApiError) if is_cut_off else contextlib.nullcontext():
        await exchange.Exchange({"headers": []}, None, send, 60).send({"type": "", "body": bytes(8 << 20)})
    assert (sum(sizes) < 8 << 20) == is_cut_off


async def test_at_the_limit_idle_connections_give_way_and_a_request_does_not(caplog):
    async with serving(NEVER, limit=4) as (connect, _):
        busy = connect(b"GET /1000000 HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
        begun = await read(busy, b".")
        idle = [connect(PARTIAL) for _ in range(20)]
        assert b" 200 " in await read(connect(GET), b"..")
        assert [await read(client) for client in idle[:18]] == [b""] * 18
        assert (begun + await read(busy)).endswith(b"." * 1_000_000)
    assert len(caplog.records) == 1


async def test_running_out_of_descriptors_is_logged_once_and_passes(caplog):
    class Exhausted(socket.socket):
        failures = 3

        def accept(self):
            self.failures -= 1
            if self.failures >= 0:
                raise OSError(errno.EMFILE, "Too many open files")
            return super().accept()

    async with serving(NEVER, kind=Exhausted) as (connect, _):
        assert b" 200 " in await read(connect(GET), b"..")
    assert ["Too many open files" in message for message in caplog.messages] == [True]


@pytest.mark.slow
def test_health_answers_with_more_stalled_clients_than_descriptors(tiny):
    def lower_the_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    unfinished_body = servers.raw_post("/v1/completions", {}, length=100)
    with servers.command(tiny, preexec_fn=lower_the_limit) as server, contextlib.ExitStack() as clients:
        # Each request comes as a newcomer. A connection that was kept would be idle, and so the first to go.
        server.http.headers["connection"] = "close"
        for data in (b"", PARTIAL, b"nonsense\r\n\r\n", unfinished_body):
            for _ in range(140):
                clients.enter_context(socket.create_connection(server.address)).sendall(data)
            assert server.http.get("/health", timeout=20).status_code == 200
        # How many of the stalled requests were closed before they took a place depends on timing.
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code in (200, 429)
    assert len(server.log.splitlines()) < 10
