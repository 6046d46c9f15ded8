"""Clients that leave, stall or come in crowds, and a server that fails or is told to stop."""

import asyncio
import contextlib
import json
import signal
import socket
import time

import anyio
import openai
import pytest
from fastapi import FastAPI

import hwrt
from hwrt.serve import completions
from support import eventually, servers
from support.checkpoints import IDS, update_json, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

SHORT = {"model": "tiny", "prompt": IDS, "max_tokens": 4, "temperature": 0}
ENDLESS = {"prompt": "Go on", "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Its context is too long for an endless answer to end by itself."""
    return write_checkpoint(tmp_path_factory.mktemp("long") / "tiny", max_position_embeddings=1 << 17)


@pytest.fixture(autouse=True)
def _uvicorn_sees_no_fault(caplog):
    yield
    assert [record.exc_info for record in caplog.get_records("call") if record.exc_info] == []


def behind_middleware(app):
    outer = FastAPI()

    @outer.middleware("http")
    async def pass_on(request, call_next):
        return await call_next(request)

    outer.mount("/", app)
    return outer


def is_idle(server):
    now = server.model.activity()
    return not (server.admission.taken or now.running or now.waiting or now.used_tokens)


@contextlib.asynccontextmanager
async def posted(server, body, length=None):
    reader, writer = await asyncio.open_connection(*server.address)
    with contextlib.closing(writer):
        writer.write(servers.raw_post("/v1/completions", body, length))
        yield reader


@contextlib.contextmanager
def stalled_client(address):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(address)
        client.sendall(
            servers.raw_post("/v1/completions", ENDLESS | {"stream": True, "logprobs": 20, "n": 16})
        )
        yield


@pytest.mark.parametrize("wrap", [pytest.param(lambda app: app, marks=pytest.mark.slow), behind_middleware])
async def test_a_hang_up_stops_the_work_at_any_stage_streaming_or_not(long, wrap):
    async with servers.embedded([long], wrap) as server:
        model = server.model
        for stream in (False, True):
            before = model.activity().generated_tokens
            async with posted(server, ENDLESS | {"stream": stream, "n": 2}):
                await eventually(lambda before=before: model.activity().generated_tokens > before + 4)
            await eventually(lambda: is_idle(server))

            held = await model.decoder.pages.reserve(model.context)
            async with posted(server, ENDLESS | {"stream": stream}):
                await eventually(lambda: model.activity().waiting)
            await eventually(lambda: not (model.activity().waiting or server.admission.taken))
            model.decoder.pages.release(held)
        async with posted(server, ENDLESS, length=1000):
            await eventually(lambda: server.admission.taken)
        await eventually(lambda: is_idle(server))
        assert 'path="/v1/completions",status="499"} 5.0' in (await server.http.get("/metrics")).text


async def test_past_the_bound_a_request_is_a_429_and_the_others_go_on(tiny):
    async with servers.embedded([tiny], max_requests=3) as server:
        create, pages = server.client.completions.create, server.model.decoder.pages
        expected, held = (await create(**SHORT)).choices, await pages.reserve(server.model.context)
        waiting = []
        for queued, choices in ((2, 2), (1, 1)):
            waiting += [asyncio.ensure_future(create(**SHORT)) for _ in range(queued)]
            await eventually(lambda count=4 - choices: server.model.activity().waiting == count)
            with pytest.raises(openai.RateLimitError, match="full at 3") as caught:
                await create(**SHORT, n=choices)
            assert caught.value.response.headers["retry-after"] == "1"
        assert (await server.http.get("/health")).status_code == 200
        assert (await server.http.get("/status")).json()["requests"] == {"unfinished": 3, "limit": 3}
        pages.release(held)
        assert [reply.choices for reply in await asyncio.gather(*waiting)] == 3 * [expected]
        with pytest.raises(openai.BadRequestError, match="3 choices"):
            await create(**SHORT, n=4)
        assert len((await create(**SHORT, n=3)).choices) == 3


@pytest.mark.slow
async def test_a_client_that_stalls_holds_up_nobody_and_loses_its_place(long):
    async with servers.embedded([long], client_timeout=2) as server:
        with stalled_client(server.address):
            await eventually(lambda: server.admission.taken)
            with anyio.fail_after(120):
                while server.admission.taken:
                    assert (await server.client.completions.create(**SHORT)).usage.completion_tokens == 4
            await eventually(lambda: is_idle(server))
        async with posted(server, SHORT, length=10_000) as unfinished:
            assert b" 408 " in await unfinished.readline()


async def test_the_logprobs_of_an_unstreamed_answer_are_bounded(tiny, monkeypatch):
    async with servers.embedded([tiny]) as server:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "ignore_eos": True}

        async def post(**changes):
            return await server.http.post("/v1/chat/completions", json=chat | changes)

        error = (await post(n=128, top_logprobs=20, max_tokens=512)).json()["error"]
        assert (error["param"], "up to 372 tokens" in error["message"]) == ("max_tokens", True)
        monkeypatch.setattr(completions, "MAX_LOGPROBS", 40)
        chat |= {"n": 2, "top_logprobs": 3}
        asked = ({"max_tokens": 5}, {"max_tokens": 6}, {"max_tokens": 6, "stream": True})
        assert [(await post(**changes)).status_code for changes in asked] == [200, 400, 200]
        unlimited = (await post()).json()["choices"]
        assert [(len(c["logprobs"]["content"]), c["finish_reason"]) for c in unlimited] == 2 * [(5, "length")]


async def test_a_fault_is_an_error_in_a_stream_too_and_health_follows_the_device(tiny, caplog):
    async with servers.embedded([tiny]) as server:
        decoder, step = server.model.decoder, server.model.decoder.step

        async def failing(chunks):
            if chunks[0].sequence.num_computed > len(IDS):
                raise hwrt.ComputeError("a detail for the log")
            return await step(chunks)

        decoder.step = failing
        with pytest.raises(openai.InternalServerError) as caught:
            await server.client.completions.create(**SHORT)
        assert "a detail" in caplog.text
        assert "a detail" not in str(caught.value)
        with pytest.raises(openai.APIError, match="failed to answer"):
            async for _ in await server.client.chat.completions.create(
                model="tiny",
                messages=[{"role": "user", "content": "Hello"}],
                seed=0,
                stream=True,
                extra_body={"ignore_eos": True},
            ):
                pass
        decoder.step = step
        assert (await server.client.completions.create(**SHORT)).usage.completion_tokens == 4

        await server.rt.device("cpu").shutdown()
        assert (await server.http.get("/health")).status_code == 503
        assert (await server.http.post("/v1/completions", json=SHORT)).status_code == 503
        assert (await server.http.get("/metrics")).status_code == 200


async def test_a_model_without_a_chat_template_points_to_completions_and_names_no_file(tmp_path, caplog):
    base = write_checkpoint(tmp_path / "tiny")
    update_json(base / "tokenizer_config.json", chat_template=None)
    async with servers.embedded([base]) as server:
        with pytest.raises(openai.BadRequestError, match="/v1/completions") as caught:
            await server.client.chat.completions.create(
                model="tiny", messages=[{"role": "user", "content": "Hello"}]
            )
        assert (str(base) in str(caught.value), str(base) in caplog.text) == (False, True)
        assert (await server.client.completions.create(**SHORT)).usage.completion_tokens == 4


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(server.address) == 0


@pytest.mark.slow
def test_sigterm_finishes_the_requests_that_run_or_wait_and_takes_no_more(long):
    work = ENDLESS | {"max_tokens": 500, "stream": True}
    with servers.command(long, "--context", 520, "--access-log") as server, contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(server.http.stream("POST", "/v1/completions", json=work)) for _ in range(3)
        ]
        server.process.terminate()
        while is_listening(server):
            time.sleep(0.02)
        for stream in streams:
            *_, last, done = filter(None, stream.iter_lines())
            assert (json.loads(last[5:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        server.process.wait(30)
    assert "finishing" in server.log
    assert server.log.count("POST '/v1/completions' 200") == 3


@pytest.mark.slow
@pytest.mark.parametrize("timeout", ["", "0.2"], ids=["second signal", "timeout"])
def test_a_shutdown_that_cannot_wait_tells_its_clients(long, timeout):
    with servers.command(long, HWRT_SERVE__SHUTDOWN_TIMEOUT=timeout) as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream:
            server.process.send_signal(signal.SIGINT)
            if not timeout:
                server.process.terminate()
            *_, last = filter(None, stream.iter_lines())
        assert json.loads(last[5:])["error"]["code"] == "shutting_down"
        server.process.wait(30)


@pytest.mark.slow
def test_a_client_that_never_reads_cannot_hold_up_a_shutdown(long):
    with servers.command(long, HWRT_SERVE__CLIENT_TIMEOUT="0.5") as server, stalled_client(server.address):
        while not server.http.get("/status").json()["requests"]["unfinished"]:
            time.sleep(0.02)
        server.process.terminate()
        server.process.wait(120)
