#!/usr/bin/env python3
"""Time the backend `ort` against a bare session of ONNX Runtime, and as a rival of `cpu`.

    overhead    MiniLM and ResNet-50 on `ort`, at another size on each call, with the count of compiles
    placement   each workload on `cpu` without the plugin, on `ort`, and with no device named

It prints Markdown. The sides take turns on the same inputs, and each has a runtime of its own that knows no
earlier timings. A ratio is the median of the turns. The first three calls are not timed. With no device
named, the "whole run" has every later call, and so the trials, and "settled" has the second half of them.

It exits with status 1 if outputs differ, `ort` is below 0.95 of the bare session or compiles more than once,
or settled placement takes over 1.1 times as long as the better device.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from make_onnx import FOREST_FEATURES
from onnx_sides import on_hwrt, on_onnx_runtime
from onnx_workloads import Feed, Workload, lengths, signals, text, texts
from versus_onnx_runtime import FEWEST_TURNS, FIRST_CALLS, TURN_S, Side, difference, make_missing, quartiles

import hwrt
from hwrt_onnxruntime import OrtDriver

FLOOR, MOST_SLOWDOWN = 0.95, 1.1


def batches(path: Path) -> Iterator[Feed]:
    random = np.random.default_rng(0)
    return (text(int(random.integers(1, 9)), tokens) for tokens in lengths())


def images(path: Path) -> Iterator[Feed]:
    random = np.random.default_rng(0)
    pixels = random.standard_normal((4, 3, 224, 224), np.float32)
    while True:
        yield from ({"pixel_values": pixels[:count]} for count in random.permutation(4) + 1)


def rows(count: int) -> Callable[[Path], Iterator[Feed]]:
    table = np.random.default_rng(0).standard_normal((count, FOREST_FEATURES), np.float32)
    return lambda path: itertools.repeat({"X": table})


MINILM = Workload("minilm", "5 to 200 tokens", texts)
RESNET = Workload("resnet50-new", "1 to 4 images", images)
OVERHEAD = [
    MINILM,
    Workload("minilm", "1 to 8 texts of 5 to 200", batches),
    RESNET,
    Workload("resnet50-old", "1 to 4 images", images),
]
PLACEMENT = [
    MINILM,
    RESNET,
    Workload("bilstm", "5 to 200 steps", signals),
    Workload("forest", "1 row", rows(1)),
    Workload("forest", "1,000 rows", rows(1000)),
]


async def take_turns(work: Workload, path: Path, sides: Sequence[Side], seconds: float) -> tuple[int, float]:
    """Return the count of timed calls, and the largest difference from the last side."""
    feeds = work.feeds(path)
    first = list(itertools.islice(feeds, FIRST_CALLS))
    for side in sides:
        await side.run(work, first)
    calls, count, largest, end = 0, 1, 0.0, time.perf_counter() + seconds
    while len(sides[0].turns) < 2 * FEWEST_TURNS or time.perf_counter() < end:
        batch, shift = list(itertools.islice(feeds, count)), len(sides[0].turns) % len(sides)
        outputs = {id(side): await side.turn(work, batch) for side in (*sides[shift:], *sides[:shift])}
        largest = max(largest, *(difference(each, outputs[id(sides[-1])]) for each in outputs.values()))
        calls += count
        count = max(round(TURN_S * calls / max(sum(side.turns) for side in sides)), 1)
    return calls, largest


async def side_on(stack: AsyncExitStack, path: Path, device: str | None, used: set[str]) -> Side:
    disabled = ["opencl", *["ort"] * (device == "cpu")]
    config = hwrt.Config.load(
        plugins={"disable": disabled}, scheduler={"persist": False}, packed_cache_size=0
    )
    rt = await stack.enter_async_context(hwrt.Runtime(config))
    return Side(on_hwrt(rt, await hwrt.onnx.load(rt, path, device=device), used))


async def overhead(work: Workload, path: Path, seconds: float) -> dict[str, bool]:
    compiles, compile = itertools.count(), OrtDriver.compile

    def counted(self: OrtDriver, model: hwrt.onnx.OnnxModel, save_to: Path | None) -> Any:
        next(compiles)
        return compile(self, model, save_to)

    OrtDriver.compile = counted  # type: ignore[method-assign]
    async with AsyncExitStack() as stack:
        sides = [
            await side_on(stack, path, "ort", set()),
            Side(on_onnx_runtime(path, hwrt.hardware.host_cores())),
        ]
        calls, largest = await take_turns(work, path, sides, seconds)
    OrtDriver.compile = compile  # type: ignore[method-assign]
    (low, ratio, high), count = quartiles(*sides), next(compiles)
    ms = (f"{1000 * sum(side.turns) / calls:.2f}" for side in sides)
    show(work.file, work.label, *ms, f"{ratio:.2f}", f"{low:.2f} to {high:.2f}", str(count), f"{largest:.0e}")
    return {
        "the outputs differ": largest > work.tolerance,
        f"the ratio is below {FLOOR}": ratio < FLOOR,
        "it did not compile exactly once": count != 1,
    }


async def placement(work: Workload, path: Path, seconds: float) -> dict[str, bool]:
    async with AsyncExitStack() as stack:
        used = set[str]()
        cpu, ort = [await side_on(stack, path, name, set()) for name in ("cpu", "ort")]
        sides = [cpu, ort, chosen := await side_on(stack, path, None, used)]
        calls, largest = await take_turns(work, path, sides, 1.5 * seconds)
    better = min(cpu, ort, key=lambda side: sum(side.turns))
    ratios = [ours / theirs for ours, theirs in zip(chosen.turns, better.turns, strict=True)]
    whole, settled = sum(chosen.turns) / sum(better.turns), statistics.median(ratios[len(ratios) // 2 :])
    ms = (f"{1000 * sum(side.turns) / calls:.3f}" for side in sides)
    winner = "cpu" if better is cpu else "ort"
    show(work.file, work.label, *ms, winner, f"{whole:.2f}", f"{settled:.2f}", ", ".join(sorted(used)))
    return {
        "the outputs differ": largest > work.tolerance,
        f"placement takes over {MOST_SLOWDOWN} times as long": settled > MOST_SLOWDOWN,
    }


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


TABLES = {
    "overhead": (
        overhead,
        OVERHEAD,
        ("ort, ms", "bare session, ms", "ratio", "quartiles", "compiles", "difference"),
    ),
    "placement": (
        placement,
        PLACEMENT,
        ("cpu, ms", "ort, ms", "none named, ms", "better", "whole run", "settled", "placed on"),
    ),
}


async def main(given: argparse.Namespace) -> list[str]:
    misses = []
    for measure, works, headings in map(TABLES.__getitem__, given.tables):
        show("model", "input", *headings)
        print("|---" * (2 + len(headings)) + "|")
        for work in (work for work in works if not given.models or work.file in given.models):
            make_missing(given.folder, [work.file])
            faults = await measure(work, given.folder / f"{work.file}.onnx", given.seconds)
            misses += [f"{work.file}, {work.label}: {fault}" for fault, is_so in faults.items() if is_so]
        print()
    return misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=sorted({work.file for work in OVERHEAD + PLACEMENT}))
    parser.add_argument(
        "--folder", type=Path, default=Path("build/onnx"), help="missing files are made there"
    )
    parser.add_argument("--seconds", type=float, default=20, help="of turns, for each row")
    sys.exit("\n".join(anyio.run(main, parser.parse_args())) or 0)
