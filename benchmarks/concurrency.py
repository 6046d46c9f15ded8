#!/usr/bin/env python3
"""Measure what an async server sees: a timer on its loop, many answers at once, and a second turn.

    concurrency.py [MODEL] [--rounds 3] [--long 4000] [--loop asyncio|uvloop|trio]

It exits with status 1 if a figure misses its target.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio
import numpy as np

import hwrt
from hwrt.hardware import host_cores, processor_name
from hwrt.llm import Model
from hwrt.llm.hub import locate

TICK_S, STREAMS, ANSWER_TOKENS, HISTORY_TOKENS = 0.005, 16, 64, 1000
WORDS = ("river", "lamp", "winter", "engine", "garden", "letter", "stone", "market", "cloud", "bridge")

Chat = list[dict[str, str]]

words = random.Random(0)


def question(length: int) -> Chat:
    """Each word is one token, and no two questions begin alike."""
    return [{"role": "user", "content": "Write a story about: " + " ".join(words.choices(WORDS, k=length))}]


@asynccontextmanager
async def timer() -> AsyncIterator[list[float]]:
    """Gives a list of how late each tick was, in ms."""
    delays, is_over = list[float](), False

    async def tick() -> None:
        while not is_over:
            due = time.perf_counter() + TICK_S
            await anyio.sleep(TICK_S)
            delays.append(1000 * (time.perf_counter() - due))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        await anyio.sleep(0)
        yield delays
        is_over = True


async def under_load(model: Model, long: int) -> tuple[list[float], list[float]]:
    """The timer's delays, and the gaps between the streams' tokens, until a long prompt has been read."""
    gaps = list[float]()

    async def stream(seed: int) -> None:
        while True:
            last = None
            async for _ in model.generate(
                question(8), max_tokens=128, temperature=seed % 2, top_p=0.9, seed=seed, ignore_eos=True
            ):
                gaps.extend([1000 * (time.perf_counter() - last)] if last else [])
                last = time.perf_counter()

    prompt = question(long)
    async with timer() as delays, anyio.create_task_group() as tasks:
        for seed in range(STREAMS):
            tasks.start_soon(stream, seed)
        await anyio.sleep(1)
        await model.generate(prompt, max_tokens=1)
        tasks.cancel_scope.cancel()
    return delays, gaps


async def in_turn_and_at_once(model: Model) -> tuple[float, float]:
    """No prefix is reused, so that all of the gain is from sharing passes."""
    chats = [question(8) for _ in range(STREAMS)]

    async def answer(chat: Chat) -> None:
        await model.generate(chat, max_tokens=ANSWER_TOKENS, ignore_eos=True, reuse_prefix=False)

    start = time.perf_counter()
    for chat in chats:
        await answer(chat)
    middle = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for chat in chats:
            tasks.start_soon(answer, chat)
    return middle - start, time.perf_counter() - middle


async def cold_and_warm(model: Model) -> tuple[float, float]:
    """The time to the second turn's first token, without and with the first turn in the cache."""
    history = question(HISTORY_TOKENS - 32 - len(await model.tokenize(question(0))))
    first = await model.generate(history, max_tokens=32, ignore_eos=True)
    chat = [*history, {"role": "assistant", "content": first.text}, *question(8)]

    async def first_token(reuse_prefix: bool) -> float:
        start = time.perf_counter()
        await model.generate(chat, max_tokens=1, reuse_prefix=reuse_prefix)
        return time.perf_counter() - start

    return await first_token(False), await first_token(True)


def at_most(title: str, value: float, limit: float) -> bool:
    print(f"{title:52} {value:6.1f} ms  (limit {limit})", flush=True)
    return value <= limit


def at_least(title: str, rounds: Sequence[tuple[float, float]], target: float) -> bool:
    ratios = [slow / fast for slow, fast in rounds]
    ratio = statistics.median_low(ratios)
    slow, fast = rounds[ratios.index(ratio)]
    spread = f"rounds {min(ratios):.1f} to {max(ratios):.1f}"
    print(f"{title:32} {slow:6.3f} s ÷ {fast:6.3f} s = {ratio:4.1f}  ({spread}; target {target})", flush=True)
    return ratio >= target


async def measure(args: argparse.Namespace, cache_dir: str) -> list[bool]:
    folder, met = locate(args.model, None, hwrt.Config.load(), progress=True), []
    async with hwrt.Runtime(hwrt.Config.load(cache_dir=cache_dir)) as rt:
        for way in ("and is packed", "from the packed cache"):
            async with timer() as delays:
                model = await hwrt.llm.load(
                    rt, folder, device="cpu", weights="q8_0", cache_tokens=args.long + 8192, progress=False
                )
            met.append(at_most(f"timer at worst, while it loads {way}", max(delays), 500))
        delays, gaps = await under_load(model, args.long)
        print(f"Beside {STREAMS} streams and a prompt of {args.long:,} tokens, over {len(delays):,} ticks:")
        met.append(at_most("timer at p99", float(np.percentile(delays, 99)), 10))
        met.append(at_most("timer at worst", max(delays), 100))
        print(f"{'between the tokens of a stream, at p99':52} {np.percentile(gaps, 99):6.1f} ms")
        rounds = [await in_turn_and_at_once(model) for _ in range(args.rounds)]
        met.append(at_least(f"{STREAMS} answers, in turn ÷ at once", rounds, 2))
        rounds = [await cold_and_warm(model) for _ in range(args.rounds)]
        met.append(at_least("second turn, cold ÷ cached", rounds, 5))
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", type=int, default=4000, help="tokens of the long prompt")
    parser.add_argument("--loop", choices=("asyncio", "uvloop", "trio"), default="asyncio")
    args = parser.parse_args()
    print(f"{args.model}, Q8_0, {args.loop}, {host_cores()} cores of {processor_name()}")
    backend = "trio" if args.loop == "trio" else "asyncio"
    options = {"use_uvloop": True} if args.loop == "uvloop" else {}
    with tempfile.TemporaryDirectory() as cache_dir:
        sys.exit(not all(anyio.run(measure, args, cache_dir, backend=backend, backend_options=options)))


if __name__ == "__main__":
    main()
