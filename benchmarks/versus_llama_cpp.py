#!/usr/bin/env python3
"""Time hwrt and llama.cpp in turns, on the same GGUF files and threads, and print the table of ratios.

    versus_llama_cpp.py [--only PATTERN] [--rounds 5] [--threads N] [--folder build/gguf]

Both run in this process. A ratio is taken within each round, and the median round is shown, so a machine
whose speed drifts favours neither. It exits with status 1 if a ratio is below its floor.
"""

import argparse
import asyncio
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal

import llama_cpp
import make_gguf
import peer_speed
import random_gguf
from bandwidth import Bandwidth

import hwrt
from hwrt.hardware import host_cores
from hwrt.llm import KvCache
from hwrt.llm.model import Model
from hwrt.llm.speed import Timer, Workload

TITLES = {
    "135m": "SmolLM2-135M",
    "360m": "SmolLM2-360M",
    "granite": "Granite 1B-A400M",
    **{family: f"{layout['title']}'s widths" for family, layout in random_gguf.LAYOUTS.items()},
}
REST_S = 0.05
"""Before a turn, so that the other side's threads have stopped spinning."""

Side = Callable[[], Awaitable[float]]


@dataclass(frozen=True)
class Row:
    file: str
    title: str
    kind: Literal["prefill", "decode", "generate", "busy"]
    """The last two are compared with hwrt's own decode."""
    floor: float
    vnni_floor: float | None = None
    work: Workload = field(default_factory=Workload)

    @property
    def model(self) -> str:
        stem, kind = self.file.split("-")
        return f"{TITLES[stem]} {kind.upper()}"


def both(file: str, prefill: float, decode: float, vnni_prefill: float | None = None) -> list[Row]:
    return [
        Row(file, "prefill of 512", "prefill", prefill, vnni_prefill),
        Row(file, "decode of 128", "decode", decode),
    ]


def at_real_widths(file: str, prefill: float, decode: float) -> list[Row]:
    brief = Workload(prompt=256, generate=32)
    return [
        Row(file, "prefill of 256", "prefill", prefill, work=brief),
        Row(file, "decode of 32", "decode", decode, work=brief),
    ]


ROWS = (
    *both("135m-q8_0", 1.5, 1.25, 2.5),
    Row("135m-q8_0", "decode of 16 streams", "decode", 1.5, 2.5, Workload(streams=16)),
    Row("135m-q8_0", "decode after 2,048", "decode", 1.5, work=Workload(depth=2048)),
    *both("360m-q8_0", 1.5, 1.25, 2.5),
    *both("granite-q8_0", 1.5, 1.25, 2.5),
    *both("360m-q4_0", 1.5, 1.2),
    *both("granite-q4_k_m", 1.5, 1.2),
    *at_real_widths("llama-q4_k_m", 1, 1),
    Row("135m-q8_0", "`generate`, against own decode", "generate", 0.85),
    Row("135m-q8_0", "beside a busy core, against own decode", "busy", 1 / 3),
    *(row for family in random_gguf.LAYOUTS for row in at_real_widths(f"{family}-q8_0", 1.5, 1.15)),
)


@contextmanager
def provided(name: str, folder: Path, config: hwrt.Config) -> Iterator[tuple[Path, hwrt.Config]]:
    """Give a file, and the config to load it with. One of random weights is large, so it is not kept."""
    if name in make_gguf.COMPARED:
        yield make_gguf.provide(name, folder), config
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield random_gguf.write(name, Path(scratch)), config.model_copy(update={"cache_dir": Path(scratch)})


def bytes_per_token(model: Model, work: Workload) -> float:
    """What a step of one stream must read: the weights that it uses, and the cache at its mean length."""
    shape, cache = model.decoder.layout.architecture, model.decoder.layout.cache
    weights = [tensor.spec for tensor in model.decoder.tensors[: -sum(map(len, cache.specs()))]]
    length, chosen = work.depth + work.generate / 2, shape.num_experts_per_tok / max(shape.experts, 1)
    kept = 2 * cache.state_bytes + sum(
        2 * layer.heads * (layer.key_size + layer.value_size) * min(length, layer.window or length)
        for layer in cache.layers
        if isinstance(layer, KvCache)
    )
    read = sum(
        spec.nbytes * (chosen if spec.ndim == 3 and spec.shape[0] == shape.experts else 1) for spec in weights
    )
    tables = [spec for spec in weights if spec.shape == (shape.vocab_size, shape.hidden_size)]
    looked_up = min(table.nbytes for table in tables) if len(tables) > 1 else 0
    return float(read + kept - looked_up)


@contextmanager
def busy_core() -> Iterator[None]:
    spin = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield
        finally:
            process.kill()


def sides_of(row: Row, timer: Timer, peers: Callable[[], list[peer_speed.Timer]]) -> list[Side]:
    """hwrt's side, then those of which the fastest is its yardstick."""

    async def beside_a_busy_core() -> float:
        with busy_core():
            return await timer.decode()

    async def blocking(work: Callable[[], float]) -> float:
        return work()

    if row.kind in ("generate", "busy"):
        return [timer.generate if row.kind == "generate" else beside_a_busy_core, timer.decode]
    ours = partial(timer.prefill, row.work.prompt) if row.kind == "prefill" else timer.decode
    return [ours, *(partial(blocking, getattr(peer, row.kind)) for peer in peers())]


async def compare(sides: list[Side], rounds: int, after: Callable[[], float]) -> list[tuple[float, ...]]:
    """For each round: the ratio, its two rates, and what `after` gave right after hwrt's turn."""
    rates, probes = [list[float]() for _ in sides], []
    for number in range(rounds):
        for index in range(len(sides))[:: -1 if number % 2 else 1]:
            await asyncio.sleep(REST_S)
            rates[index].append(await sides[index]())
            if index == 0:
                probes.append(after())
    best = max(rates[1:], key=statistics.median)
    return sorted((a / b, a, b, probe) for a, b, probe in zip(rates[0], best, probes, strict=True))


async def report(row: Row, model: Model, path: Path, args: argparse.Namespace, memory: Bandwidth) -> bool:
    """Print the row, and return whether it reaches its floor."""
    timer, is_streaming = Timer(model, row.work), row.kind == "decode" and row.work.streams == 1
    with ExitStack() as cleanup:

        def peers() -> list[peer_speed.Timer]:
            cleanup.callback(llama_cpp.llama_model_free, theirs := peer_speed.load(str(path)))
            timers = (peer_speed.Timer(theirs, row.work, args.threads, flash) for flash in (0, 1))
            return [cleanup.enter_context(closing(each)) for each in timers]

        await timer.prefill(8)
        rounds = await compare(
            sides_of(row, timer, peers), args.rounds, memory.measure if is_streaming else float
        )

    ratio, ours, other, _ = rounds[(len(rounds) - 1) // 2]
    has_vnni = "avx512" in model.decoder.rt.device(model.device_id).capabilities.features
    floor, share = (has_vnni and row.vnni_floor) or row.floor, ""
    if is_streaming:
        limit = max(probe for *_, probe in rounds)  # A probe can only fall short of what memory gives.
        share = f"{ours * bytes_per_token(model, row.work) / limit:.0%} of {limit / 1e9:.0f} GB/s"
    spread = f"{rounds[0][0]:.2f}–{rounds[-1][0]:.2f}"
    verdict = f"{floor:.2f}{', missed' * (ratio < floor)}"
    cells = row.model, row.title, f"{ours:.1f}", f"{other:.1f}", f"{ratio:.2f}", spread, verdict, share
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio >= floor


async def main(args: argparse.Namespace) -> bool:
    rows = [row for row in ROWS if re.search(args.only, f"{row.file} {row.title}")]
    if not rows:
        raise SystemExit(f"no row's file and title match {args.only!r}")
    config = hwrt.Config(backends={"cpu": {"threads": args.threads}})
    memory, met = Bandwidth(args.threads), True
    async with hwrt.Runtime(config) as rt:
        print(f"{rt.device('cpu').capabilities.name}, {args.threads} threads")
        print(f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}\n")
    print("| model | work | hwrt, tokens/s | against | ratio | range | floor | memory bandwidth |")
    print("|---" * 8 + "|")
    for (file, work), group in groupby(rows, lambda row: (row.file, row.work)):
        with provided(file, args.folder, config) as (path, its_config):
            async with hwrt.Runtime(its_config) as rt:
                model = await hwrt.llm.load(
                    rt, path, device="cpu", cache_tokens=work.cache_tokens, progress=False
                )
                os.sync()  # Writing the files back would take a share of the rounds' processor time.
                for row in group:
                    met &= await report(row, model, path, args, memory)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern for rows, such as '360m.*decode'")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=host_cores())
    parser.add_argument("--folder", type=Path, default=make_gguf.FOLDER, help="where the files are kept")
    silence = llama_cpp.llama_log_callback(lambda *message: None)
    llama_cpp.llama_log_set(silence, None)
    sys.exit(not asyncio.run(main(parser.parse_args())))
