#!/usr/bin/env python3
"""Time `hwrt serve` and llama-cpp-python's server in turns, over HTTP, on one GGUF file and the same threads.

    serving.py [NAME] [--rounds 3] [--clients 1 16] [--generate 64]

NAME is one of make_gguf.py's files. Both servers get the same greedy, streamed chats, which are new in each
round. Each figure is the median of the rounds. The clients share the machine with the servers.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import anyio
import httpx2
import make_gguf
import numpy as np

from hwrt.hardware import host_cores, processor_name

WORDS = ("river", "lamp", "winter", "engine", "garden", "letter", "stone", "market", "cloud", "bridge")
FIGURES = (
    "tokens/s",
    "first token p50 ms",
    "first token max ms",
    "between tokens p50 ms",
    "between tokens p99 ms",
)
FEWEST_REQUESTS, START_S = 4, 120


@contextmanager
def server(*command: object, **environment: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", [*map(str, command), "--host=127.0.0.1", f"--port={port}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, env=os.environ | environment, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_S
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(arguments)} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def measure(url: str, clients: int, questions: list[str], max_tokens: int) -> tuple[float, ...]:
    """Each client asks its next question once it has an answer. A chunk with text counts as a token."""
    pending, firsts, gaps = iter(questions), list[float](), list[float]()

    async def client(http: httpx2.AsyncClient) -> None:
        for question in pending:
            messages, times = [{"role": "user", "content": question}], [time.perf_counter()]
            body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
            async with http.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
                async for line in response.raise_for_status().aiter_lines():
                    if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get(
                        "content"
                    ):
                        times.append(time.perf_counter())
            first, *between = (1000 * (after - before) for before, after in pairwise(times))
            firsts.append(first)
            gaps.extend(between)

    async with httpx2.AsyncClient(timeout=600, trust_env=False) as http:
        start = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(clients):
                tasks.start_soon(client, http)
        rate = (len(firsts) + len(gaps)) / (time.perf_counter() - start)
    return rate, statistics.median(firsts), max(firsts), *np.percentile(gaps, (50, 99))


def compare(ours: str, theirs: str, args: argparse.Namespace) -> None:
    words = random.Random(0)
    for url in (ours, theirs):
        anyio.run(measure, url, 1, ["Write a story."], 8)
    for clients in args.clients:
        rounds = []
        for _ in range(args.rounds):
            questions = [
                f"Words: {' '.join(words.choices(WORDS, k=16))}. Write a long story with them."
                for _ in range(max(clients, FEWEST_REQUESTS))
            ]
            rounds.append(
                [anyio.run(measure, url, clients, questions, args.generate) for url in (ours, theirs)]
            )
        print(f"\n{f'{clients} at once':24} {'hwrt':>9} {'peer':>9}  ratio")
        for figure, pairs in zip(FIGURES, np.array(rounds).transpose(2, 0, 1), strict=True):
            (a, b), ratios = np.median(pairs, axis=0), pairs[:, 0] / pairs[:, 1]
            spread = f"rounds {ratios.min():.2f} to {ratios.max():.2f}"
            print(f"{figure:24} {a:9.1f} {b:9.1f}  {np.median(ratios):5.2f}  ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="135m-q8_0")
    parser.add_argument("--folder", type=Path, default=make_gguf.FOLDER, help="where the files are kept")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--generate", type=int, default=64, help="the most tokens of an answer")
    parser.add_argument("--threads", type=int, default=host_cores())
    parser.add_argument("--peer-python", default=sys.executable, help="one with llama-cpp-python[server]")
    args = parser.parse_args()

    gguf = make_gguf.provide(args.name, args.folder)
    ours = (sys.executable, "-m", "hwrt", "serve", gguf, "--device=cpu")
    theirs = (
        *(args.peer_python, "-m", "llama_cpp.server", f"--model={gguf}", "--verbose=false"),
        *(f"--n_threads={args.threads}", f"--n_threads_batch={args.threads}"),
        "--interrupt_requests=false",  # By default, a new request cuts the running one short.
        "--logits_all=false",  # By default, each token of a prompt gets logits.
    )
    with server(*ours, HWRT_BACKENDS__CPU__THREADS=str(args.threads)) as a, server(*theirs) as b:
        print(f"{args.name}, {args.threads} threads of {processor_name()}")
        compare(a, b, args)


if __name__ == "__main__":
    main()
