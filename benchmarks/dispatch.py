#!/usr/bin/env python3
"""What it costs to have the runtime choose and record. It exits with status 1 if a target is missed.

Each comparison takes its sides in turns, many times, and reports the median of the turns' ratios.
Times are the caller's: from before `await rt.run(...)` to after it.
"""

import asyncio
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np

import hwrt
from hwrt import bricks

Call = Callable[[], Awaitable[object]]
WARM_UPS = 60


def noise(*shape: int) -> hwrt.Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


WORKLOADS: dict[hwrt.Brick, tuple[int, list[tuple[int, ...]]]] = {
    bricks.Add(): (2, [(100,), (10_000,), (1_000_000,), (4_000_000,)]),
    bricks.Sum(): (1, [(100,), (100_000,), (4_000_000,)]),
    bricks.Exp(): (1, [(1000,), (1_000_000,)]),
    bricks.Softmax(): (1, [(1, 100), (10_000, 100)]),
    bricks.MatMul(): (2, [(10, 10), (128, 128), (1024, 1024)]),
    bricks.Transpose(): (1, [(1000, 1000)]),
}
"""For each brick, how many inputs it takes, and their shapes."""


@asynccontextmanager
async def runtime(**settings: Any) -> AsyncIterator[hwrt.Runtime]:
    """With nothing stored from before."""
    with tempfile.TemporaryDirectory() as folder:
        async with hwrt.Runtime(hwrt.Config(cache_dir=folder, **settings)) as rt:
            yield rt


async def mean_us(call: Call, seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        await call()
        count += 1
    return 1e6 * elapsed / count


async def in_turns(
    calls: dict[str, Call], turns: int, seconds: float, rest: float = 0
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            await asyncio.sleep(rest)
            times[name].append(await mean_us(calls[name], seconds))
    return times


def report(title: str, ours: list[float], peer: str, theirs: list[float], limit: float) -> bool:
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    figures = f"{statistics.median(ours):9,.1f} µs, {peer} {statistics.median(theirs):9,.1f} µs"
    print(f"{title:44}{figures}: {ratio:.2f}×, limit {limit}{'  MISSED' * (ratio > limit)}", flush=True)
    return ratio <= limit


async def placement() -> bool:
    """Each side has its own runtime, so the fixed runs teach the automatic one nothing."""
    met = True
    for brick, shapes in ((b, [shape] * n) for b, (n, sizes) in WORKLOADS.items() for shape in sizes):
        inputs, calls = [noise(*shape) for shape in shapes], dict[str, Call]()
        async with AsyncExitStack() as stack:
            for device in (None, "cpu", "simd"):
                rt = await stack.enter_async_context(runtime())
                call = calls[device or "auto"] = partial(rt.run, brick, *inputs, device=device)
                for _ in range(WARM_UPS):
                    await call()
            # BLAS's threads spin for about 0.1 s after a product, and would slow whichever side came next.
            times = await in_turns(calls, 11, 0.1, 0.15 * isinstance(brick, bricks.MatMul))
        best = min(("cpu", "simd"), key=lambda device: statistics.median(times[device]))
        met &= report(
            f"automatic {brick.name} of {inputs[0].size:,}", times["auto"], f"{best:4}", times[best], 1.1
        )
    return met


class Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def collector() -> Iterator[str]:
    """In a process of its own, as a real one would be."""
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.terminate()


async def recording(endpoint: str) -> bool:
    """Learning and export against neither. Neither side runs inline, since that needs a history.

    Each turn has a runtime of its own, so that no export falls into the other side's time. It exports
    once in the turn, which is ten times as often as by default.
    """
    sides: dict[str, dict[str, Any]] = {
        "on": {"scheduler": {"inline": False}, "telemetry": {"endpoint": endpoint, "export_interval": 1}},
        "off": {"scheduler": {"learn": False}, "telemetry": {"enabled": False}},
    }
    met, x, w = True, noise(1, 256), noise(256, 256)
    for target_us in (100, 1000, 20_000):
        async with runtime(**sides["off"]) as rt:
            while (
                min([(await rt.run(bricks.Linear(), x, w, device="cpu")).run_us for _ in range(9)])
                < target_us
            ):
                x = noise(len(x) * 5 // 4 + 1, 256)
        times: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(25):
            for name in list(sides)[:: 1 if turn % 2 else -1]:
                async with runtime(**sides[name]) as rt:
                    call = partial(rt.run, bricks.Linear(), x, w, device="cpu")
                    await mean_us(call, 0.1)
                    times[name].append(await mean_us(call, 1.1))
        met &= report(
            f"recording and export, runs of {target_us:,} µs", times["on"], "off", times["off"], 1.05
        )
    return met


def main() -> None:
    with collector() as endpoint:
        parts: dict[str, Callable[[], Coroutine[Any, Any, bool]]] = {
            "placement": placement,
            "recording": partial(recording, endpoint),
        }
        met = [asyncio.run(parts[name]()) for name in sys.argv[1:] or parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
