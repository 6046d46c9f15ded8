#!/usr/bin/env python3
"""Time ONNX files on hwrt and on ONNX Runtime in turns, in float32 and with the same threads.

It prints a Markdown table of median times. The ratio is hwrt's speed over ONNX Runtime's: the median of the
turns, with their quartiles. It exits with status 1 if the outputs differ by more than 1e-3 of the largest,
or if a ratio on `cpu` is below 0.8.
HWRT_BACKENDS__CPU__THREADS sets the threads of both. HWRT_BACKENDS__CPU__ISA caps hwrt's vector path alone.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import anyio
import numpy as np
import onnxruntime
from make_onnx import NAMES, make

import hwrt

TEXTS = ((1, 16), (1, 128), (8, 128), (32, 32))
"""Sequences and tokens."""
TURN_S, FEWEST_TURNS = 0.15, 5
LARGEST_DIFFERENCE, LOWEST_RATIO = 1e-3, 0.8

Feed = dict[str, hwrt.Array]
Side = Callable[[], Awaitable[hwrt.Array]]


def feeds(name: str) -> Iterator[Feed]:
    random = np.random.default_rng(0)
    if name != "minilm":
        for batch in (1, 4) if name.endswith("-new") else (1,):
            yield {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
        return
    for sequences, tokens in TEXTS:
        ids, lengths = random.integers(1000, 30000, (sequences, tokens)), np.linspace(tokens, 4, sequences)
        mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
        yield {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


async def until_idle() -> None:
    """Each side's threads spin for a while after a run, which would cost the other side its cores."""
    for _ in range(100):
        used = time.process_time()
        await anyio.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


async def turn(side: Side) -> float:
    """The median seconds of some runs in a row."""
    await until_idle()
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < TURN_S:
        await side()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


async def compare(ours: Side, theirs: Side, seconds: float) -> tuple[str, float, float]:
    """The table's cells, the ratio, and the largest difference as a share of the largest output."""
    found, expected = await ours(), await theirs()
    turns, end = list[tuple[float, float]](), time.perf_counter() + seconds
    while len(turns) < FEWEST_TURNS or time.perf_counter() < end:
        turns.append((await turn(ours), await turn(theirs)))
    our_ms, their_ms = 1000 * np.median(turns, axis=0)
    low, ratio, high = statistics.quantiles((b / a for a, b in turns), method="inclusive")
    cells = f"{our_ms:.1f} | {their_ms:.1f} | {ratio:.2f} | {low:.2f} to {high:.2f}"
    return cells, ratio, float(np.abs(found - expected).max() / np.abs(expected).max())


async def measure(rt: hwrt.Runtime, path: Path, device: str, seconds: float) -> bool:
    """Print a row for each shape, and say whether all meet the targets."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = rt.device(device).capabilities.compute_units
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    program, output = await hwrt.onnx.load(rt, path, device=device), session.get_outputs()[0].name
    met = True
    for feed in feeds(path.stem):

        async def ours(feed: Feed = feed) -> hwrt.Array:
            return np.asarray((await rt.run(program, feed)).output[output])

        async def theirs(feed: Feed = feed) -> hwrt.Array:
            return np.asarray(session.run([output], feed)[0])

        cells, ratio, difference = await compare(ours, theirs, seconds)
        shape = " × ".join(map(str, next(iter(feed.values())).shape))
        print(f"| {path.stem} | {shape} | {cells} | {difference:.0e} |", flush=True)
        if not difference <= LARGEST_DIFFERENCE or (device == "cpu" and ratio < LOWEST_RATIO):
            print(f"{path.stem} at {shape} misses its target", file=sys.stderr)
            met = False
    return met


async def main(paths: list[Path], device: str, seconds: float) -> bool:
    async with hwrt.Runtime() as rt:
        has = rt.device(device).capabilities
        print(f"{has.name}, {has.compute_units} threads; ONNX Runtime {onnxruntime.__version__}\n")
        print("| model | input | hwrt, ms | ONNX Runtime, ms | ratio | quartiles | difference |")
        print("|---|---|---|---|---|---|---|")
        return all([await measure(rt, path, device, seconds) for path in paths])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--folder", type=Path, default=Path("build/onnx"), help="missing files are made there"
    )
    parser.add_argument("--device", choices=("cpu", "simd"), default="cpu")
    parser.add_argument("--seconds", type=float, default=7, help="for each row")
    given = parser.parse_args()
    files = [make(given.folder, name) for name in given.models]
    sys.exit(not anyio.run(main, files, given.device, given.seconds))
