"""The programs of `examples/`, each as a real server on loopback."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

import hwrt
from support import ROOT
from support.checkpoints import write_checkpoint

QUESTIONS = [f"What is {number} squared?" for number in range(6)]
SERVERS = {
    "asyncio": "uvicorn --loop asyncio --fd {}",
    "uvloop": "uvicorn --loop uvloop --fd {}",
    "trio": "hypercorn --worker-class trio --bind fd://{}",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No token ends this model's answers, so they are as long as is asked."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=1000)


@pytest.fixture
def answers(folder):
    with hwrt.blocking.Runtime() as rt:
        model = rt.load(folder, weights="q8_0")
        chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
        return [model.generate(chat, max_tokens=128).result().text for chat in chats]


@contextmanager
def serving(folder, *command, **options):
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT / "examples",
        env=os.environ | {"MODEL": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    ) as server:
        try:
            yield server
            log = server.communicate(timeout=30)[0]
        except BaseException:
            os.killpg(server.pid, signal.SIGKILL)
            print(server.stdout.read())
            raise
    assert server.returncode in (0, -signal.SIGTERM), log
    assert "Traceback" not in log, log


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop", [pytest.param(name, marks=() if name == "uvloop" else pytest.mark.slow) for name in SERVERS]
)
def test_one_runtime_in_the_lifespan_serves_every_request(folder, answers, loop):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["-m", *SERVERS[loop].format(listener.fileno()).split(), "fastapi_app:app"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            serving(folder, *command, pass_fds=[listener.fileno()]) as server,
            httpx2.Client(base_url=url, timeout=60, trust_env=False) as client,
            ThreadPoolExecutor(len(QUESTIONS)) as pool,
        ):
            with client.stream("POST", "/chat", json={"message": "Hi", "max_tokens": 900}) as abandoned:
                next(abandoned.iter_bytes())
            replies = pool.map(lambda question: client.post("/chat", json={"message": question}), QUESTIONS)
            assert [reply.text for reply in replies] == answers

            search = {"query": [1, 0], "documents": [[0, 1], [2, 0], [1, 1]]}
            assert client.post("/rank", json=search).json()["order"] == [1, 2, 0]
            assert client.post("/rank", json=search | {"query": [1, 2, 3]}).status_code == 400
            assert client.post("/chat", json={"message": "x" * 2000}).status_code == 400
            server.terminate()


@pytest.mark.slow
def test_the_trio_server_answers_all_clients_and_finishes_on_sigterm(folder, answers):
    with serving(folder, "trio_app.py", "0") as server:
        port = int(server.stdout.readline().split()[-1])
        quitter, *clients = [socket.create_connection(("127.0.0.1", port), 60) for _ in ["Hi", *QUESTIONS]]
        for client, question in zip([quitter, *clients], ["Hi", *QUESTIONS], strict=True):
            client.sendall(f"{question}\r\n".encode())
        quitter.close()
        for client in clients:
            client.recv(1, socket.MSG_PEEK)
        server.terminate()
        for client, answer in zip(clients, answers, strict=True):
            with client, client.makefile("rb") as reply:
                assert reply.read().decode() == f"{answer}\n"
