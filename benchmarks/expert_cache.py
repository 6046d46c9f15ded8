#!/usr/bin/env python3
"""Time models whose experts do not fit their memory, and print the figures beside their targets. Linux only.

    expert_cache.py [--only PATTERN] [--rounds 3] [--tokens 400] [--folder build/gguf] [--chart FILE]

The parts are "granite" and "qwen", which needs 36 GB in the folder and keeps half of it. --chart measures
Granite at several sizes instead, and draws docs/experts.svg or another file.

Each configuration has a process of its own. They take turns, a ratio is taken within each round, and the
median round is shown. A bound is the lesser of full speed, and the disk's rate over the bytes that a token
misses. That rate is measured right after each timing. It exits with status 1 if a target is missed, and stops
with an error if the reads do not reach a disk.
"""

import argparse
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import disk_reads
import large_gguf
import make_gguf
import numpy as np
from expert_process import PREFILL_TOKENS, Timing, model_process
from route_policies import PROMPTS

from hwrt.hardware import host_cores, processor_name
from hwrt.routes import DEFAULT_POLICY, RouteWindow, replay

GRANITE, GRANITE_LIMIT, QWEN_LIMIT = "granite-q8_0", 700 << 20, 6 << 30
ALLOWANCE = 250e6
"""What a process may take beyond the limit, for the interpreter and its libraries."""
FIRST_QUESTION, *QUESTIONS = PROMPTS.values()
QWEN_PROMPT, QWEN_ANSWER = 8, 32
CHART_SLOTS = (8, 12, 16, 20, 24, 28, 30)


class Row(NamedTuple):
    title: str
    figure: str
    target: str = ""
    is_met: bool = True


def peak_row(title: str, peak: int, most: float) -> Row:
    return Row(
        f"peak resident size, {title}", f"{peak / 1e6:,.0f} MB", f"≤ {most / 1e6:,.0f} MB", peak <= most
    )


def share_row(title: str, timings: Sequence[Timing], bounds: Sequence[float], floor: float = 0) -> Row:
    """Give the median round's speed as a share of its bound."""
    rounds = sorted((x.speed / bound, x.speed, bound) for x, bound in zip(timings, bounds, strict=True))
    share, speed, bound = rounds[(len(rounds) - 1) // 2]
    spread = f" ({rounds[0][0]:.0%}–{rounds[-1][0]:.0%})" * (len(rounds) > 1)
    figure = f"{speed:.1f} of {bound:.1f} tokens/s: {share:.0%}{spread}"
    return Row(title, figure, f"≥ {floor:.0%}" if floor else "", share >= floor)


def reads_row(title: str, timings: Sequence[Timing]) -> Row:
    tokens, read = sum(x.tokens for x in timings), sum(x.bytes_read for x in timings)
    missed = sum(x.missed_per_token * x.tokens for x in timings)
    stalled = sum(x.stalled_s for x in timings) / sum(x.seconds for x in timings)
    return Row(
        f"{title}, a token",
        f"{missed / tokens / 1e6:.2f} MB missed, {read / tokens / 1e6:.2f} MB read, "
        f"{sum(x.device_bytes for x in timings) / tokens / 1e6:.2f} MB from the block device; "
        f"stalled for {stalled:.0%} of the time; "
        f"disk at {median(x.disk_rate for x in timings) / 1e9:.2f} GB/s",
    )


def bits_row(pairs: Iterable[tuple[Timing, Timing]]) -> Row:
    same = [tiered.digest == resident.digest for tiered, resident in pairs]
    return Row("results with the resident model's bits", f"{sum(same)} of {len(same)}", "all", all(same))


def bounds_of(tiered: Sequence[Timing], resident: Sequence[Timing]) -> list[float]:
    return [min(full.speed, x.disk_bound) for x, full in zip(tiered, resident, strict=True)]


def hit_rate(timings: Sequence[Timing]) -> float:
    return sum(x.hits for x in timings) / sum(x.hits + x.misses for x in timings)


def speed_of(timings: Sequence[Timing]) -> float:
    return sum(x.tokens for x in timings) / sum(x.seconds for x in timings)


def replayed_hit_rate(window: RouteWindow, slots: float) -> float:
    """`replay` takes whole slots a layer, so this interpolates between the two nearest counts."""
    counts = [math.floor(slots), math.floor(slots) + 1]
    return float(np.interp(slots, counts, [x.hit_rate for x in replay(window, [DEFAULT_POLICY], counts)]))


def granite(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    path, cache = make_gguf.provide(GRANITE, args.folder), scratch / "tiered"
    with model_process(path, cache, limit=GRANITE_LIMIT) as first:
        first.answer(FIRST_QUESTION, 16)
        first.prefill()
        start = first.status()
    yield Row("**Granite 1B-A400M Q8_0 under 700 MiB**", "")
    yield peak_row("first start", start.peak, GRANITE_LIMIT + ALLOWANCE)

    with (
        model_process(path, scratch / "resident") as resident,
        model_process(path, cache, limit=GRANITE_LIMIT) as limited,
        model_process(path, cache, expert_memory=int(0.95 * start.all_experts)) as roomy,
    ):
        os.sync()  # Writing the packed weights back would take a share of the disk.
        resident.prefill()  # Its first pass pays for the page faults of its mapped weights.
        full_first, cold = (side.answer(FIRST_QUESTION, args.tokens) for side in (resident, roomy))
        answers = {side: list[Timing]() for side in (limited, resident, roomy)}
        prefills = {side: list[Timing]() for side in (limited, resident)}
        for number, question in enumerate(QUESTIONS[: args.rounds]):
            order = -1 if number % 2 else 1
            for side in list(answers)[::order]:
                answers[side].append(side.answer(question, args.tokens))
            for side in list(prefills)[::order]:
                prefills[side].append(side.prefill())
        status = limited.status()
        window = RouteWindow.load(resident.record(answers[resident], scratch / "answers.routes"))

    decoded, full = answers[limited], answers[resident]
    slots = fmean([x.slots for x in decoded], [x.tokens for x in decoded]) / len(window.routers)
    live, replayed = hit_rate(decoded), replayed_hit_rate(window, slots)
    yield peak_row("later start", status.peak, GRANITE_LIMIT + ALLOWANCE)
    memory = slots * len(window.routers) * decoded[0].expert_bytes
    yield Row(
        "expert memory",
        f"{memory / 1e6:,.0f} of {status.all_experts / 1e6:,.0f} MB, {slots:.1f} slots a layer",
    )
    yield Row(
        f"hit rate in {sum(x.tokens for x in decoded):,} decode steps", f"{live:.1%}", "≥ 55%", live >= 0.55
    )
    yield Row(
        f"against `replay` with {status.policy}",
        f"{100 * (live - replayed):+.1f} points from {replayed:.1%}",
        "≥ -3 points",
        live - replayed >= -0.03,
    )
    decode_speed, prefill_speed = (median(x.speed for x in each[resident]) for each in (answers, prefills))
    yield Row("full speed", f"decode {decode_speed:.1f}, prefill {prefill_speed:.0f} tokens/s")
    yield share_row("decode, against its bound", decoded, bounds_of(decoded, full), 0.8)
    yield reads_row("decode", decoded)
    title = f"prefill of {PREFILL_TOKENS} in passes of {status.rows_per_pass}, against its bound"
    yield share_row(title, prefills[limited], bounds_of(prefills[limited], prefills[resident]), 0.7)
    yield reads_row("prefill", prefills[limited])
    yield bits_row(zip(decoded + prefills[limited], full + prefills[resident], strict=True))

    yield Row("**The same with room for 95% of its experts**", "")
    yield share_row("first answer, against full speed", [cold], [full_first.speed])
    yield share_row("later answers, against full speed", answers[roomy], [x.speed for x in full], 0.75)
    yield Row("hit rate", f"{hit_rate([cold]):.1%} in the first answer, {hit_rate(answers[roomy]):.1%} later")
    yield reads_row("later answers", answers[roomy])
    yield bits_row(zip([cold, *answers[roomy]], [full_first, *full], strict=True))


def qwen(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    path, choice = large_gguf.provide(args.folder), random.Random(0)

    def tokens(count: int) -> list[int]:
        return choice.choices(range(large_gguf.VOCABULARY), k=count)

    size = path.stat().st_size
    yield Row(f"**Qwen3-30B-A3B's shape, {size / 1e9:.1f} GB of random weights, under 6 GiB**", "")
    disk_reads.evict(path)
    with model_process(path, scratch, limit=QWEN_LIMIT) as first:
        yield Row("first start, which packs", f"{first.start_s:.1f} s")
        first.prefill(tokens(PREFILL_TOKENS))
        yield peak_row("first start", first.status().peak, QWEN_LIMIT)

    for file in filter(Path.is_file, (path, *scratch.rglob("*"))):
        disk_reads.evict(file)
    with model_process(path, scratch, limit=QWEN_LIMIT) as later:
        figure = f"{later.start_s:.1f} s, {later.at_start.device_bytes / 1e6:,.0f} MB read"
        yield Row(
            "later start, with none of its files in the page cache", figure, "< 15 s", later.start_s < 15
        )
        yield Row(
            f"then its first pass, of {QWEN_PROMPT} tokens",
            f"{later.prefill(tokens(QWEN_PROMPT)).seconds:.1f} s",
        )
        answers, prefills, length = [], [], min(args.tokens, QWEN_ANSWER)
        for seed in range(args.rounds):
            # A greedy answer of random weights would soon repeat itself, and so would its routes.
            answers.append(later.answer(tokens(2), length, temperature=1.0, seed=seed, ignore_eos=True))
            prefills.append(later.prefill(tokens(PREFILL_TOKENS)))
        status = later.status()
    yield peak_row("later start", status.peak, QWEN_LIMIT)
    share = status.expert_memory / status.all_experts
    yield Row(
        "expert memory",
        f"{status.expert_memory / 1e6:,.0f} of {status.all_experts / 1e6:,.0f} MB: {share:.0%}",
    )
    yield Row("hit rate in decode", f"{hit_rate(answers):.1%}")
    for title, timings in (("decode", answers), (f"prefill of {PREFILL_TOKENS}", prefills)):
        yield share_row(f"{title}, against the disk's bound", timings, [x.disk_bound for x in timings])
        yield reads_row(title, timings)


def chart(args: argparse.Namespace, scratch: Path) -> None:
    """Measure two answers at each size, and ask `hwrt routes` for its prediction from their routes."""
    from expert_chart import Point, draw

    path, cache, length = make_gguf.provide(GRANITE, args.folder), scratch / "tiered", args.tokens // 2
    questions, measured = QUESTIONS[:2], {}
    with model_process(path, scratch / "resident") as resident:
        os.sync()
        resident.prefill()
        answers = [resident.answer(question, length) for question in questions]
        recording, full = resident.record(answers, scratch / "answers.routes"), [speed_of(answers)]
        slot_bytes = sum(each.expert_bytes for each in RouteWindow.load(recording).routers.values())
        for slots in CHART_SLOTS:
            with model_process(path, cache, expert_memory=slots * slot_bytes) as tiered:
                measured[slots] = speed_of([tiered.answer(question, length) for question in questions])
                all_experts = tiered.at_start.all_experts
            full.append(speed_of([resident.answer(question, length) for question in questions]))

    sizes = ",".join(map(str, CHART_SLOTS))
    command = [sys.executable, "-m", "hwrt", "routes", str(recording), "--json", f"--slots={sizes}"]
    output = subprocess.check_output(command, env=os.environ | {"HWRT_CACHE_DIR": str(cache)})
    prediction = json.loads(output)["prediction"]
    points = [
        Point(each["memory"], measured[each["slots"]], each["tokens_per_second"])
        for each in prediction["speeds"]
        if each["policy"] == DEFAULT_POLICY.__name__
    ]
    whole = Point(all_experts, median(full), prediction["resident_tokens_per_second"])
    print("| expert memory, MB | measured, tokens/s | predicted | ratio |\n" + "|---" * 4 + "|")
    for memory, speed, predicted in (*points, whole):
        print(f"| {memory / 1e6:,.0f} | {speed:.1f} | {predicted:.1f} | {speed / predicted:.2f} |")
    machine = f"{host_cores()} cores, with a disk of {prediction['disk_rate'] / 1e9:.1f} GB/s"
    draw(args.chart, f"Granite 1B-A400M Q8_0 on {machine}", points, whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern for the parts: granite, qwen")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, len(QUESTIONS) + 1))
    parser.add_argument("--tokens", type=int, default=400, help="the most tokens of an answer")
    parser.add_argument("--folder", type=Path, default=make_gguf.FOLDER, help="where the files are kept")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw speed against memory instead")
    args, is_met = parser.parse_args(), True
    if not (parts := [part for part in (granite, qwen) if re.search(args.only, part.__name__)]):
        parser.error(f"no part matches {args.only!r}")
    if args.tokens < 4:
        parser.error("--tokens must be at least 4")
    if args.chart and not args.chart.parent.is_dir():
        parser.error(f"{args.chart.parent} is no folder")
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"{processor_name()}, {host_cores()} cores\n")
    # The packed weights go beside the models, since the system's temporary folder may be in memory.
    if args.chart:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            return chart(args, Path(scratch))
    print("| | measured | target |\n" + "|---" * 3 + "|")
    for part in parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            for row in part(args, Path(scratch)):
                print(
                    f"| {row.title} | {row.figure} | {row.target}{', missed' * (not row.is_met)} |",
                    flush=True,
                )
                is_met &= row.is_met
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
