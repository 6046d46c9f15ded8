"""Real servers on loopback: `hwrt serve` in a process of its own, or its application in the test's loop."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import httpx2
import openai
import uvicorn

import hwrt
from support import without

KEY = "a-key-for-tests"
ENVIRONMENT = {
    "HWRT_SCHEDULER__PERSIST": "false",
    "HWRT_SCHEDULER__MEASURE": "false",
    "HWRT_PACKED_CACHE_SIZE": "0",
    "HWRT_PLUGINS__DISABLE": without("cuda"),
    "HWRT_BACKENDS__CPU__THREADS": "1",
    "HWRT_SERVE__API_KEY": KEY,
}
HTTP_OPTIONS = {
    "headers": {"authorization": f"Bearer {KEY}"},
    "timeout": 60,
    "trust_env": False,
    "verify": False,  # There is no TLS, and loading the certificates is slow.
}


def clients(url, http_kind, openai_kind):
    return {
        "http": http_kind(base_url=url, **HTTP_OPTIONS),
        "client": openai_kind(
            base_url=f"{url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=http_kind(**HTTP_OPTIONS | {"headers": None}),
            _strict_response_validation=True,
        ),
    }


@contextmanager
def command(*arguments, preexec_fn=None, **environment):
    """It must end cleanly at SIGTERM, and log no traceback."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HWRT_")}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", "hwrt", "serve", *map(str, arguments), "--port", "0", "--json"],
            env=inherited | ENVIRONMENT | environment,
            stdout=subprocess.PIPE,
            stderr=log,
            preexec_fn=preexec_fn,
        ) as process,
    ):
        server = SimpleNamespace(process=process)
        try:
            server.url = json.loads(process.stdout.readline())["url"]
            server.address = "127.0.0.1", int(server.url.rpartition(":")[2])
            vars(server).update(clients(server.url, httpx2.Client, openai.OpenAI))
            with server.http, server.client:
                yield server
            process.terminate()
            process.wait(60)
        finally:
            process.kill()
            log.seek(0)
            print(text := log.read())
    server.log = text
    assert process.returncode == 0
    assert "Traceback" not in text


@asynccontextmanager
async def embedded(folders, wrap=lambda app: app, keep_alive=5, **settings):
    """Serves the folders under their names. `wrap` may put something in front of the application."""
    config = hwrt.Config(backends={"cpu": {"threads": 1}}, serve={"api_key": KEY} | settings)
    async with hwrt.Runtime(config) as rt:
        models = {folder.name: await hwrt.llm.load(rt, folder, device="cpu") for folder in folders}
        async with hwrt.serve.application(rt, models) as app:
            listener = socket.create_server(("127.0.0.1", 0))
            address = listener.getsockname()
            url = "http://{}:{}".format(*address)
            options = {"ws": "none", "lifespan": "off", "log_config": None, "timeout_keep_alive": keep_alive}
            server = uvicorn.Server(uvicorn.Config(wrap(app), **options))
            serving = asyncio.ensure_future(server.serve([listener]))
            both = clients(url, httpx2.AsyncClient, openai.AsyncOpenAI)
            try:
                async with both["http"], both["client"]:
                    model, admission = next(iter(models.values())), app.state.service.admission
                    yield SimpleNamespace(
                        rt=rt,
                        model=model,
                        models=models,
                        admission=admission,
                        url=url,
                        address=address,
                        **both,
                    )
            finally:
                app.state.service.admission.cancel_all()
                server.should_exit = True
                await serving


def raw_post(path, body, length=None):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\nauthorization: Bearer {KEY}\r\n"
    return f"{head}content-length: {length or len(data)}\r\n\r\n".encode() + data
