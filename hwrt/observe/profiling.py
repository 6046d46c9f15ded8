"""Where the time of a program goes."""

import json
import math
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hwrt.checks.observer import Observer, Timing
from hwrt.runs.options import Devices
from hwrt.runtime.program import Program
from hwrt.runtime.runtime import Runtime
from hwrt.values.errors import FileFormatError, printable, require

HEADINGS = ("step", "brick", "device", "µs", "share", "budget µs", "gap", "of limit")


@dataclass(frozen=True)
class BrickTime:
    """One step. Times are in microseconds, and are medians over the runs."""

    name: str
    brick: str
    device_id: str
    measured_us: float
    share: float
    budget_us: float
    least_us: float
    """What the device's measured arithmetic or memory allows."""

    @property
    def gap(self) -> float:
        """How many times its budget it took. Above 1 is a miss."""
        return self.measured_us / self.budget_us if self.budget_us else math.inf

    @property
    def limit_fraction(self) -> float:
        """How near it comes to the device's limit. Data that stays in a cache can take it past 1."""
        return self.least_us / self.measured_us if self.measured_us else 0.0

    @property
    def status(self) -> Literal["green", "yellow", "red"]:
        return "green" if self.gap <= 1 else "yellow" if self.gap <= 1.5 else "red"

    def cells(self) -> tuple[str, ...]:
        """The row of a table whose columns are `HEADINGS`."""
        times = f"{self.measured_us:,.1f}", f"{self.share:.1%}", f"{self.budget_us:,.1f}"
        return (
            printable(self.name),
            self.brick,
            self.device_id,
            *times,
            f"{self.gap:.2f}×",
            f"{self.limit_fraction:.0%}",
        )


class Profile(Observer):
    """An observer that times each step of a program.

    Pass it to `program.attach`. It keeps the times of the latest `runs`.
    """

    sees = "times"

    def __init__(self, runs: int = 1000) -> None:
        require(isinstance(runs, int) and runs > 0, f"runs must be above 0, not {runs!r}")
        self._runs = deque[tuple[float, Timing]](maxlen=runs)

    def __len__(self) -> int:
        return len(self._runs)

    def on_timing(self, timing: Timing) -> None:
        self._runs.append((time.perf_counter(), timing))

    def clear(self) -> None:
        self._runs.clear()

    @property
    def steps(self) -> list[BrickTime]:
        """The steps in the order of execution."""
        figures = defaultdict[tuple[str, str, str], list[Any]](list)
        for _, alike in groupby(
            (timing for _, timing in list(self._runs)), lambda timing: id(timing.devices)
        ):
            timings = list(alike)
            table = np.array([(each.measured, each.budget, each.least) for each in timings])
            for at, (node, device_id) in enumerate(zip(timings[0].nodes, timings[0].devices, strict=True)):
                figures[node.name, node.brick.name, device_id].append(table[:, :, at])
        medians = {key: np.median(np.concatenate(parts), axis=0).tolist() for key, parts in figures.items()}
        total = sum(us for us, _, _ in medians.values()) or 1.0
        return [
            BrickTime(*key, us, us / total, budget, least) for key, (us, budget, least) in medians.items()
        ]

    @property
    def folded(self) -> list[BrickTime]:
        """The steps, with those whose names differ only in their numbers added up, as `layer*_ffn`."""
        return list(map(_sum_of, _grouped(self.steps)))

    @property
    def bottleneck(self) -> BrickTime:
        """The worst step of the group of like steps that has the most time to gain.

        That is the time over budget, if some group spends 5% of the run so. Else it is the time over the
        least that the device allows.
        """
        return self._worst()[0]

    def slowest(self, layer: str = "") -> BrickTime:
        """Return the slowest of all steps, or of those named `{layer}_…`."""
        steps = [step for step in self.steps if not layer or step.name.startswith(f"{layer}_")]
        return max(self._some(steps), key=lambda step: step.measured_us)

    def verdict(self) -> str:
        step, group = self._worst()
        others = f" The {len(group)} steps like it take {_sum_of(group).share:.0%}." * (len(group) > 1)
        return (
            f"The bottleneck is {printable(step.name)} ({step.brick} on {step.device_id}): "
            f"{step.share:.0%} of the time, {step.gap:.2f}× its budget, "
            f"at {step.limit_fraction:.0%} of the device's limit.{others}"
        )

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the runs in the Trace Event format, which Perfetto opens. Each device is a track.

        A device reports durations, so the steps of a run are laid end to end before the moment it ended.
        """
        tracks, events, cursor = dict[str, int](), list[dict[str, Any]](), 0.0
        runs = list(self._runs)
        origin = 1e6 * runs[0][0] - runs[0][1].measured.sum() if runs else 0.0
        for ended, timing in runs:
            cursor = max(cursor, 1e6 * ended - origin - timing.measured.sum())
            for node, device_id, us, budget in zip(
                timing.nodes, timing.devices, timing.measured.tolist(), timing.budget.tolist(), strict=True
            ):
                track = tracks.setdefault(device_id, len(tracks) + 1)
                where = {"ph": "X", "pid": 1, "tid": track, "ts": round(cursor, 3), "dur": round(us, 3)}
                events.append(
                    where
                    | {
                        "name": node.name,
                        "cat": node.brick.name,
                        "args": {"budget_us": budget, "tokens": timing.tokens},
                    }
                )
                cursor += us + 0.002  # Rounding must not make two steps overlap.
        names = [
            {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": id}}
            for id, track in tracks.items()
        ]
        try:
            Path(path).write_text(json.dumps({"traceEvents": names + events}))
        except OSError as error:
            raise FileFormatError(f"cannot write {path}: {error.strerror}") from None

    def __str__(self) -> str:
        return (
            f"{_table([HEADINGS, *(step.cells() for step in self.folded)])}\n{self.verdict()}"
            if self.steps
            else "No run."
        )

    def _worst(self) -> tuple[BrickTime, list[BrickTime]]:
        def overrun(step: BrickTime) -> float:
            return max(step.measured_us - step.budget_us, 0)

        def slack(step: BrickTime) -> float:
            return max(step.measured_us - step.least_us, step.measured_us / 10)

        steps = self._some(self.steps)
        groups, total_us = _grouped(steps), sum(step.measured_us for step in steps)
        gain = overrun if any(sum(map(overrun, group)) > total_us / 20 for group in groups) else slack
        group = max(groups, key=lambda group: sum(map(gain, group)))
        return max(group, key=gain), group

    @staticmethod
    def _some(steps: list[BrickTime]) -> list[BrickTime]:
        require(steps, "the profile has no such step. Attach it to a program, and run that")
        return steps


async def profile(
    rt: Runtime,
    work: Callable[..., Any] | Program,
    *inputs: Any,
    device: Devices = None,
    runs: int = 20,
    warmups: int = 3,
) -> Profile:
    """Time each brick of a function or a program, on `device` or on the one that it would get."""
    program = work if isinstance(work, Program) else await rt.capture(work, *inputs, device=device)
    device = device or (await rt.place(program, *inputs)).devices
    result = Profile(runs)
    with program.attach(result):
        for _ in range(warmups + runs):
            await rt.run(program, *inputs, device=device)
    return result


def _pattern(name: str) -> str:
    """Replace the numbers in a step's name with `*`. The number of Conv2d counts nothing."""
    return re.sub(r"(?!\dd(?![a-z]))\d+", "*", re.sub(r"#\d+$", "", name))


def _grouped(steps: Iterable[BrickTime]) -> list[list[BrickTime]]:
    groups = defaultdict[tuple[str, str, str], list[BrickTime]](list)
    for step in steps:
        # PyTorch's exporters number all but the first of a kind: gelu, gelu_1, gelu_2.
        groups[re.sub(r"_\*(?=/|$)", "", _pattern(step.name)), step.brick, step.device_id].append(step)
    return list(groups.values())


def _sum_of(steps: list[BrickTime]) -> BrickTime:
    first = steps[0]
    sums = map(
        sum,
        zip(*((each.measured_us, each.share, each.budget_us, each.least_us) for each in steps), strict=True),
    )
    return (
        BrickTime(_pattern(steps[-1].name), first.brick, first.device_id, *sums) if len(steps) > 1 else first
    )


def _table(rows: Sequence[Iterable[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if at < 3 else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
