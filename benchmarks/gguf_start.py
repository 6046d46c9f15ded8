#!/usr/bin/env python3
"""Time the first token of `hwrt run` on GGUF files, and take the command's peak memory. Linux only.

    gguf_start.py [MODEL-TYPE ...] [--folder build/gguf] [--rounds 3]

Each file is in the page cache, and is run in three states of `cache_dir`: empty; with what a run
has learned but without the file's packed weights; and with both.
The time is the median from starting the process to its first output, for a short question. The memory is
the largest peak resident size of those runs and of one with a long prompt, and its limit is 1.15 × the
file, plus the pages of the KV cache that were used, plus 250 MB. It exits with status 1 past a limit.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import make_gguf

from hwrt.hardware import processor_name
from hwrt.llm.gguf.checkpoint import GgufFile, read_headers

ROOT = Path(__file__).parents[1]
QUESTION = "Why is the sky blue?"
LONG_PROMPT = (ROOT / "tests/support/text.txt").read_text(encoding="utf-8")
SECONDS = {"360m-q8_0": 2.0}
STATES = ("new machine", "new file", "known file")


class Run(NamedTuple):
    seconds: float
    peak: int
    output: bytes


def run(path: Path, cache: str, *arguments: str) -> Run:
    command = [sys.executable, "-m", "hwrt", "run", str(path), *arguments, "--max-tokens=8"]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | {"HWRT_CACHE_DIR": cache}
        )
        assert child.stdout
        output = child.stdout.read(1)
        seconds = time.perf_counter() - start
        output += child.stdout.read()
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    return Run(seconds, usage.ru_maxrss * 1024, output)


def in_each_state(path: Path, *arguments: str) -> list[Run]:
    with tempfile.TemporaryDirectory() as cache:
        first = run(path, cache, *arguments)
        shutil.rmtree(Path(cache, "packed"))
        return [first, run(path, cache, *arguments), run(path, cache, *arguments)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=make_gguf.COMPARED)
    parser.add_argument("--folder", type=Path, default=make_gguf.FOLDER, help="where the files are kept")
    parser.add_argument("--rounds", type=int, default=3)
    args, missed = parser.parse_args(), False
    # pip compiles what it installs to bytecode, but not a checkout that it installs as editable.
    for folder in ("hwrt", "backends"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    print(processor_name())
    for name in args.names:
        path = make_gguf.provide(name, args.folder)
        long = in_each_state(path, LONG_PROMPT, "--json")  # It also brings the file into the page cache.
        rounds = [in_each_state(path, QUESTION) for _ in range(args.rounds)]
        answer, model = json.loads(long[0].output), GgufFile(read_headers(path)).architecture
        values = 2 * model.num_hidden_layers * model.kv_heads * model.head_size
        limit = (
            1.15 * path.stat().st_size + 2 * values * len(answer["prompt_tokens"] + answer["tokens"]) + 250e6
        )
        for state, prompted, *asked in zip(STATES, long, *rounds, strict=True):
            seconds, peak = (
                statistics.median(r.seconds for r in asked),
                max(r.peak for r in (prompted, *asked)),
            )
            missed |= peak > limit or seconds > SECONDS.get(name, seconds)
            print(
                f"{name:15} {state:11} peak {peak / 1e6:5.0f} MB, limit {limit / 1e6:5.0f} MB: "
                f"{peak / limit:.2f} of it; first token in {seconds:.2f} s"
                + (f", limit {SECONDS[name]} s" if name in SECONDS else ""),
                flush=True,
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
