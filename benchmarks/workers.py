#!/usr/bin/env python3
"""Count the copies of a model's weights that four workers hold together. Linux only.

The workers start on a prepared cache, and again with the cache off, where each holds a copy of its own.
All of them answer a prompt, and stay alive while their memory is read. `Pss` counts a page that n processes
share as 1/n for each, so its sum is what they take together. It exits with status 1 past the limit.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import hwrt

MODEL, WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0"
WORKERS = 4
MOST_COPIES = 1.1


class Memory(NamedTuple):
    """Bytes, summed over the workers."""

    resident: int
    proportional: int
    mapped: int
    """The part of `proportional` that is in the cache's file."""


def work() -> None:
    with hwrt.blocking.Runtime() as rt:
        model = rt.load(MODEL, weights=WEIGHTS, device="cpu", progress=False)
        print(model.generate("Why is the sky blue?", max_tokens=16).result().tokens, flush=True)
        sys.stdin.read()


def total(field: str, mappings: list[str]) -> int:
    return 1024 * sum(int(kb) for each in mappings for kb in re.findall(rf"^{field}: +(\d+)", each, re.M))


def measure(environment: dict[str, str]) -> tuple[Memory, set[bytes]]:
    command, pipe = [sys.executable, __file__, "work"], subprocess.PIPE
    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe))
            for _ in range(WORKERS)
        ]
        answers = {worker.stdout.readline() for worker in workers if worker.stdout}
        if b"" in answers:
            sys.exit("a worker failed")
        text = "".join(Path(f"/proc/{worker.pid}/smaps").read_text() for worker in workers)
    mappings = re.split(r"^(?=[0-9a-f]+-[0-9a-f]+ )", text, flags=re.M)
    packed = [each for each in mappings if ".packed\n" in each]
    return Memory(total("Rss", mappings), total("Pss", mappings), total("Pss", packed)), answers


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"HWRT_CACHE_DIR": cache}
        prepare = [sys.executable, "-m", "hwrt", "prepare", MODEL, "--weights", WEIGHTS, "--json"]
        size = json.loads(subprocess.check_output(prepare, env=environment))[0]["bytes"]
        environment |= {
            "WEB_CONCURRENCY": str(WORKERS),
            "HWRT_OFFLINE": "true",
            "HWRT_SCHEDULER__MEASURE": "false",
        }
        shared, answers = measure(environment)
        apart, answers_apart = measure(environment | {"HWRT_PACKED_CACHE_SIZE": "0"})

    print(f"{WORKERS} workers, {size / 1e6:.0f} MB of weights")
    for title, memory in (("prepared cache", shared), ("no cache", apart)):
        print(f"{title:14}: Pss {memory.proportional / 1e6:5.0f} MB, Rss {memory.resident / 1e6:5.0f} MB")
    # The mapping alone would not show a private copy that was kept beside it. The totals do.
    mapped, by_totals = shared.mapped / size, WORKERS - (apart.proportional - shared.proportional) / size
    print(f"copies of the weights: {mapped:.2f} mapped, {by_totals:.2f} by the totals; limit {MOST_COPIES}")
    if len(answers | answers_apart) > 1:
        sys.exit("the workers gave different answers")
    sys.exit(max(mapped, by_totals) > MOST_COPIES)


if __name__ == "__main__":
    work() if sys.argv[1:] else main()
