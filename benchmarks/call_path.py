#!/usr/bin/env python3
"""What the path of a call costs, and how long one caller waits for another. It exits with 1 on a miss.

With `--beside PYTHON`, each figure is also taken in turns under that interpreter, which has another version
of hwrt installed. Each side runs in a process of its own, and the median of the turns is reported.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import hwrt
from hwrt import bricks, hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINK_S = 0.5

TARGETS = {
    "files in a warm run": 22,
    "Python calls in a warm run": 110,
    "Python's share of a decode step, %": 8,
    "an urgent call's wait, % of a 60-node program": 10,
    "a short call's wait, % of a 60-node program": 10,
    "a tiny brick ÷ asyncio.to_thread": 0.15,
    "the worst request ÷ a slow link, with samples": 0.2,
    "the worst request ÷ a slow link, with trials": 0.2,
}

Figures = dict[str, float]


def noise(*shape: int) -> hwrt.Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


async def timed(call: Coroutine[Any, Any, Any]) -> float:
    start = time.perf_counter()
    await call
    return time.perf_counter() - start


async def warm_run(folder: str) -> Figures:
    """Count what `sys.setprofile` sees of hwrt and its backend, on the loop's and the device's threads."""
    seen: list[str] = []

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_globals.get("__name__", "").startswith("hwrt"):
            seen.append(frame.f_code.co_filename)

    threading.setprofile(note)
    x, runs = noise(512, 1024), []
    async with hwrt.Runtime(hwrt.Config(cache_dir=folder)) as rt:
        for _ in range(40):
            await rt.run(bricks.Softmax(), x, device="cpu")
        sys.setprofile(note)
        for _ in range(9):
            seen.clear()
            await rt.run(bricks.Softmax(), x, device="cpu")
            runs.append([file for file in seen if file.endswith(".py")])  # Dataclasses generate the others.
        sys.setprofile(None)
    usual = sorted(runs, key=len)[len(runs) // 2]
    return {"files in a warm run": len(set(usual)), "Python calls in a warm run": len(usual)}


async def decode(folder: str) -> Figures:
    """Take the time between two tokens of `generate`, less the time inside the compiled library."""
    from hwrt_cpu.library import load

    library, in_kernels = load(), [0.0]
    run = library.hwrt_run

    def timed_run(arguments: object) -> Any:
        start = time.perf_counter()
        status = run(arguments)
        in_kernels[0] += time.perf_counter() - start
        return status

    library.hwrt_run = timed_run  # type: ignore[attr-defined]
    async with hwrt.Runtime() as rt:
        model, moments = await hwrt.llm.load(rt, MODEL, weights="q8_0", device="cpu"), []
        async for _ in model.generate("Once upon a time", max_tokens=300, ignore_eos=True):
            moments.append((time.perf_counter(), in_kernels[0]))
    whole, kernels = np.diff(np.array(moments[20:]), axis=0).T
    return {
        "a decode step, ms": 1e3 * float(np.median(whole)),
        "Python's share of a decode step, %": 100 * float(np.median(1 - kernels / whole)),
        "the same of the whole answer, %": 100 * float(1 - kernels.sum() / whole.sum()),
    }


async def waiting(folder: str) -> Figures:
    """Make a small call a tenth of the way into a program of 60 products, and take its `queued_us`."""
    x, small = noise(768, 768) / 28, noise(160, 160)

    def program(y: Any) -> Any:
        for _ in range(60):
            y = y @ x
        return y

    async with hwrt.Runtime(hwrt.Config(cache_dir=folder)) as rt:
        long = await rt.capture(program, x, device="cpu")
        for _ in range(8):
            await rt.run(bricks.MatMul(), small, small, device="cpu")
        whole = min([await timed(rt.run(long, x)) for _ in range(2)])
        figures = {}
        for name, priority in (("an urgent", 1), ("a short", 0)):
            waits = []
            for _ in range(5):
                job = await rt.start(long, x)
                await asyncio.sleep(whole / 10)
                result = await rt.run(bricks.MatMul(), small, small, device="cpu", priority=priority)
                waits.append(result.queued_us / 1e6)
                await job
            figures[f"{name} call's wait, % of a 60-node program"] = 100 * statistics.median(waits) / whole
    return figures


async def tiny_brick(folder: str) -> Figures:
    x, ratios = noise(100), []
    async with hwrt.Runtime(hwrt.Config(cache_dir=folder)) as rt:

        async def ours() -> None:
            for _ in range(2000):
                await rt.run(bricks.Add(), x, x)

        async def theirs() -> None:
            for _ in range(500):
                await asyncio.to_thread(np.add, x, x)

        for _ in range(16):
            ratios.append(await timed(ours()) / await timed(theirs()) / 4)
    return {"a tiny brick ÷ asyncio.to_thread": statistics.median(ratios[1:])}


async def slow_links(folder: str) -> Figures:
    """Serve requests for three links' time, beside a plugin that takes `LINK_S` for each link."""
    from hwrt_simd.driver import SimdDriver

    class Slow(SimdDriver):
        def __init__(self, config: hardware.HardwareConfig) -> None:
            super().__init__(config)
            self.capabilities = hardware.HardwareCapabilities("A slow compiler")

        def link(self, graph: Any, constants: Any) -> Any:
            time.sleep(LINK_S)
            return super().link(graph, constants)

    x, figures = noise(128, 128) / 11, {}
    for name, device in (("samples", "slow"), ("trials", None)):
        checks = {"sample_share": 1, "shadow_rate": 0.1} if device else {}
        config = hwrt.Config(cache_dir=folder, checks=checks, scheduler={"measure": False, "persist": False})
        async with hwrt.Runtime(config, backends=[hardware.DriverBackend("slow", "1", Slow)]) as rt:
            program = await rt.capture(lambda y: bricks.Softmax()(y @ x) @ x, x, device=device)
            worst, end = 0.0, time.perf_counter() + 3 * LINK_S
            while time.perf_counter() < end:
                worst = max(worst, await timed(rt.run(program, x)))
        figures[f"the worst request ÷ a slow link, with {name}"] = worst / LINK_S
    return figures


PARTS: dict[str, Callable[[str], Coroutine[Any, Any, Figures]]] = {
    part.__name__: part for part in (warm_run, decode, waiting, tiny_brick, slow_links)
}


def take(python: str, part: str) -> Figures:
    """Run one part from an empty folder, so that an interpreter imports the hwrt that it has installed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [python, str(Path(__file__).absolute()), "--inside", folder, part]
        figures: Figures = json.loads(subprocess.check_output(command, cwd=folder))
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        print(json.dumps(asyncio.run(PARTS[options.parts[0]](options.inside))))
        return
    pythons, is_met = [sys.executable, *[options.beside] * bool(options.beside)], True
    for part in options.parts or PARTS:
        turns = [[take(python, part) for python in pythons] for _ in range(options.turns)]
        for name in turns[0][0]:
            ours, *theirs = (
                statistics.median(turn[at][name] for turn in turns) for at in range(len(pythons))
            )
            limit, beside = TARGETS.get(name), "".join(f", beside {each:.3g}" for each in theirs)
            is_missed = limit is not None and ours > limit
            print(f"{name:48}{ours:8.3g}{beside}{f', limit {limit}' * bool(limit)}{'  MISSED' * is_missed}")
            is_met &= not is_missed
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
