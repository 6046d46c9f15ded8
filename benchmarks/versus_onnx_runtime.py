#!/usr/bin/env python3
"""Time ONNX files on hwrt and on ONNX Runtime in turns, with the same inputs and the same threads.

    memory      resident memory over 10,000 different sizes of a tiny BERT, on Linux
    lengths     MiniLM, with another length on each call
    decoding    distilgpt2, a token at a time with a past
    bilstm, gru two layers, with another length on each call
    int8        MiniLM's int8 file on both sides, with another length on each call
    piper       a Piper voice, with another sentence on each call
    fixed       MiniLM, ResNet-50 and ViT at fixed shapes, also against OpenVINO if it is installed

It prints Markdown. A ratio is hwrt's speed over the peer's: the median of the turns, with their quartiles.
Times are means over all calls but the first three, which are given apart with the load. A stall is the most
that a timer on the event loop was late: during that start, and in further calls after the timed ones.

It exits with status 1 if outputs differ by more than a row allows, a ratio is below its row's floor, a stall
is over 20 ms, or memory grows by more than 16 MiB over the second half of the sizes. hwrt has its default
settings. HWRT_BACKENDS__CPU__THREADS sets the threads of all sides.
"""

import argparse
import gc
import itertools
import math
import mmap
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import onnxruntime
from make_onnx import NAMES
from onnx_sides import Call, import_openvino, on_hwrt, on_onnx_runtime, on_openvino
from onnx_workloads import ROWS, Feed, Workload, text

import hwrt

TURN_S, FEWEST_TURNS, FIRST_CALLS, TICK_S = 0.2, 5, 3, 0.002
LONGEST_STALL_MS, MOST_GROWTH_MIB = 20, 16
SIZES, SAMPLES = 10_000, 10
HEADINGS = (
    *("model", "input", "hwrt, ms", "ONNX Runtime, ms", "ratio", "quartiles", "OpenVINO, ms", "ratio"),
    *("floor", "difference", "placed on", "start, s", "stall at the start, ms", "stall, ms"),
)


@dataclass
class Side:
    """A runtime in one row, with the outputs that it carries from call to call."""

    call: Call
    carried: Feed = field(default_factory=dict)
    turns: list[float] = field(default_factory=list)

    async def run(self, work: Workload, feeds: Iterable[Feed]) -> list[hwrt.Array]:
        firsts = []
        for feed in feeds:
            outputs = await self.call(self.carried | feed)
            self.carried = {name: outputs[output] for output, name in work.carried.items()}
            firsts.append(next(iter(outputs.values())))
        return firsts

    async def turn(self, work: Workload, feeds: list[Feed]) -> list[hwrt.Array]:
        await until_idle()
        start = time.perf_counter()
        outputs = await self.run(work, feeds)
        self.turns.append(time.perf_counter() - start)
        return outputs


@dataclass
class Watch:
    """What `watching` saw."""

    stall_ms: float = 0
    seconds: float = 0


@asynccontextmanager
async def watching() -> AsyncIterator[Watch]:
    """Watch the event loop. The timer takes a core from hwrt's threads, so no timed turn has it."""
    watch, start, is_over = Watch(), time.perf_counter(), False

    async def tick(due: float) -> None:
        while True:
            await anyio.sleep(max(due - time.perf_counter(), 0))
            watch.stall_ms = max(watch.stall_ms, 1000 * (time.perf_counter() - due))
            if is_over:
                return
            due = time.perf_counter() + TICK_S

    async with anyio.create_task_group() as group:
        group.start_soon(tick, start)
        yield watch
        watch.seconds, is_over = time.perf_counter() - start, True


async def until_idle() -> None:
    """Each side's threads spin for a while after a run, which would cost the other side its cores."""
    for _ in range(100):
        used = time.process_time()
        await anyio.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


def difference(found: list[hwrt.Array], expected: list[hwrt.Array]) -> float:
    """The largest, as a share of the largest output. Another shape or a NaN makes it infinite."""
    shares = [
        np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else math.inf
        for a, b in zip(found, expected, strict=True)
    ]
    return float(np.nan_to_num(shares, nan=math.inf, posinf=math.inf).max())


def quartiles(ours: Side, theirs: Side) -> list[float]:
    ratios = (b / a for a, b in zip(ours.turns, theirs.turns, strict=True))
    return statistics.quantiles(ratios, method="inclusive")


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


@dataclass
class Benchmark:
    """One run. `misses` collects the targets that it did not meet."""

    rt: hwrt.Runtime
    given: argparse.Namespace
    openvino: Any
    threads: int
    is_peer_wider: bool
    """Whether the processor has wider vectors than hwrt may use. No floor holds against those."""
    wide_layers: set[str] = field(default_factory=set)
    """Those of OpenVINO that use them."""
    misses: list[str] = field(default_factory=list)

    async def compare(self, work: Workload) -> None:
        """Print a row."""
        path, seconds = self.given.folder / f"{work.file}.onnx", self.given.seconds
        feeds = work.feeds(path)
        batch, devices = list(itertools.islice(feeds, FIRST_CALLS)), set[str]()
        peers = [Side(on_onnx_runtime(path, self.threads))]
        has_floor = [not self.is_peer_wider]
        if work.is_fixed and self.openvino:
            call, wide = on_openvino(self.openvino, path, self.threads, batch[0])
            peers.append(Side(call))
            has_floor.append(not (self.is_peer_wider and wide))
            self.wide_layers |= wide
        expected, *others = [await peer.run(work, batch) for peer in peers]
        await until_idle()
        async with watching() as start:
            program = await hwrt.onnx.load(self.rt, path, device=self.given.device)
            ours = Side(on_hwrt(self.rt, program, devices))
            found = await ours.run(work, batch)
        largest = difference(found, expected)
        if not all(difference(each, expected) <= work.tolerance for each in others):
            self.misses.append(f"{work.file}, {work.label}: OpenVINO's outputs differ from ONNX Runtime's")

        sides, calls, count, end = [ours, *peers], 0, 1, time.perf_counter() + seconds
        while len(ours.turns) < FEWEST_TURNS or time.perf_counter() < end:
            batch, outputs = list(itertools.islice(feeds, count)), {}
            for side in sides[:: -1 if len(ours.turns) % 2 else 1]:
                outputs[id(side)] = await side.turn(work, batch)
            largest, calls = max(largest, difference(outputs[id(ours)], outputs[id(peers[0])])), calls + count
            count = max(round(TURN_S * calls / max(sum(side.turns) for side in sides)), 1)

        await until_idle()
        async with watching() as later:
            end = time.perf_counter() + seconds / 4
            while time.perf_counter() < end:
                await ours.run(work, [next(feeds)])
                await anyio.lowlevel.checkpoint()
        await program.close()

        ms = [f"{1000 * sum(side.turns) / calls:.2f}" for side in sides]
        (low, ratio, high), *rest = (quartiles(ours, peer) for peer in peers)
        cells = [work.file, work.label, *ms[:2], f"{ratio:.2f}", f"{low:.2f} to {high:.2f}"]
        cells += [ms[2], f"{rest[0][1]:.2f}"] if rest else ["", ""]
        cells += [f"{work.floor}", f"{largest:.0e}", ", ".join(sorted(devices)), f"{start.seconds:.1f}"]
        print("|", " | ".join([*cells, f"{start.stall_ms:.0f}", f"{later.stall_ms:.0f}"]), "|", flush=True)
        held = itertools.compress([ratio, *(each[1] for each in rest)], has_floor)
        is_slow = self.given.device != "simd" and min(held, default=math.inf) < work.floor
        faults = {
            f"the outputs differ by more than {work.tolerance}": largest > work.tolerance,
            f"a ratio is below {work.floor}": is_slow,
        }
        self._judge(f"{work.file}, {work.label}", faults, max(start.stall_ms, later.stall_ms))

    async def memory(self) -> None:
        """Run each batch size and length up to 100 once, in random order, and print the resident memory."""
        path, side = self.given.folder / "tiny-bert.onnx", math.isqrt(SIZES)
        shapes = np.random.default_rng(0).permutation(list(itertools.product(range(1, side + 1), repeat=2)))
        program = await hwrt.onnx.load(self.rt, path, device=self.given.device)
        ours, resident, kept = on_hwrt(self.rt, program, set()), [], []
        async with watching() as watch:
            for part in np.split(shapes, SAMPLES):
                for sequences, tokens in part.tolist():
                    outputs = await ours(feed := text(sequences, tokens))
                    await anyio.lowlevel.checkpoint()
                kept.append((feed, outputs["last_hidden_state"].copy()))
                resident.append(resident_mib())
        await program.close()
        theirs = on_onnx_runtime(path, self.threads)
        expected = [(await theirs(feed))["last_hidden_state"] for feed, _ in kept]
        largest = difference([found for _, found in kept], expected)
        growth = max(resident[SAMPLES // 2 :]) - resident[SAMPLES // 2 - 1]
        print(
            f"Resident MiB after each {SIZES // SAMPLES:,} of {SIZES:,} different sizes: "
            f"{', '.join(f'{each:.0f}' for each in resident)}. The second half added {growth:.1f}. It took "
            f"{watch.seconds:.0f} s, the longest stall was {watch.stall_ms:.0f} ms, and the last outputs of "
            f"each part differ by {largest:.0e}.\n",
            flush=True,
        )
        faults = {"it does not level off": growth > MOST_GROWTH_MIB, "the outputs differ": largest > 1e-3}
        self._judge("memory", faults, watch.stall_ms)

    def _judge(self, row: str, faults: dict[str, bool], stall_ms: float) -> None:
        faults[f"the loop stalled for over {LONGEST_STALL_MS} ms"] = stall_ms > LONGEST_STALL_MS
        self.misses += [f"{row}: {fault}" for fault, is_so in faults.items() if is_so]


async def main(given: argparse.Namespace, rows: list[Workload]) -> list[str]:
    openvino = import_openvino(given.avx2) if any(work.is_fixed for work in rows) else None
    config = hwrt.Config.load(**({"backends": {"cpu": {"isa": "avx2"}}} if given.avx2 else {}))
    is_wider = given.avx2 and "avx512f" in Path("/proc/cpuinfo").read_text()
    async with hwrt.Runtime(config) as rt:
        has = rt.device(given.device or "cpu").capabilities
        benchmark = Benchmark(rt, given, openvino, has.compute_units, is_wider)
        peer = f"OpenVINO {openvino.__version__.partition('-')[0]}" if openvino else "no OpenVINO"
        print(f"{has.name}, {has.compute_units} threads; ONNX Runtime {onnxruntime.__version__}; {peer}\n")
        if is_wider:
            print("ONNX Runtime cannot be held to AVX2. It uses AVX-512 here, so its ratio has no floor.\n")
        if "memory" in given.rows:  # It comes first, since memory that other rows free would hide growth.
            await benchmark.memory()
        if rows:
            print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
        for work in rows:
            gc.collect()  # Of the rows before.
            try:
                await benchmark.compare(work)
            except* hwrt.HwrtError as errors:
                benchmark.misses.append(f"{work.file}, {work.label}: {errors.exceptions[0]}")
        if is_wider and benchmark.wide_layers:
            layers = ", ".join(sorted(benchmark.wide_layers))
            print(f"\nOpenVINO keeps AVX-512 in some layers ({layers}), and a row with those has no floor.")
    return benchmark.misses


def make_missing(folder: Path, names: Iterable[str]) -> None:
    """Export in another process, as PyTorch's objects would lengthen the garbage collections of this one."""
    if missing := [name for name in dict.fromkeys(names) if not (folder / f"{name}.onnx").exists()]:
        script = Path(__file__).with_name("make_onnx.py")
        subprocess.run([sys.executable, script, folder, *missing], check=True, stdout=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=("memory", *ROWS), default=("memory", *ROWS))
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES, help="for the fixed shapes")
    parser.add_argument(
        "--folder", type=Path, default=Path("build/onnx"), help="missing files are made there"
    )
    parser.add_argument("--device", choices=("cpu", "simd"), help="by default hwrt chooses")
    parser.add_argument(
        "--avx2", action="store_true", help="hold hwrt and most of OpenVINO to AVX2, on Linux"
    )
    parser.add_argument("--seconds", type=float, default=7, help="of turns, for each row")
    arguments = parser.parse_args()
    chosen = [work for name in ROWS if name in arguments.rows for work in ROWS[name]]
    chosen = [work for work in chosen if not work.is_fixed or work.file in arguments.models]
    make_missing(
        arguments.folder, [work.file for work in chosen] + ["tiny-bert"] * ("memory" in arguments.rows)
    )
    sys.exit("\n".join(anyio.run(main, arguments, chosen)) or 0)
