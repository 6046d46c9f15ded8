"""The measured times of each kind of work on each device. Every part of it has a bound."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from hwrt.hardware.types import Forecast
from hwrt.values.lru import Lru

MAX_KINDS = 4096

FAST_US = 100
"""Once a kind is settled, every run from this length on is recorded, and one in `FAST_SAMPLE` of the rest."""
FAST_SAMPLE = 100
STABLE = 5
"""The samples that make an estimate."""

_WINDOW = 9
_DRIFT_FACTOR, _DRIFT_RUNS = 2, 3
TRIAL_SHARE = 0.01
"""Of the time spent on a kind, what may go to trying devices that have lost before."""


class Learned(NamedTuple):
    """What placement is told of one kind of work on one device."""

    run_us: float
    overhead_us: float | None
    samples: int
    age: int = 0
    """Calls of this kind since the device last ran one."""
    is_stored: bool = False


@dataclass(eq=False, slots=True)
class Timings:
    """The latest runs on one device. The estimate is their median."""

    runs: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    overheads: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    typical_us: float = 0.0
    is_warm: bool = False
    """Whether the first run, which pays for cold caches, has been dropped."""
    is_stored: bool = False
    """Whether all of it comes from an earlier process."""
    outliers: int = 0
    """How many runs in a row have been far from the estimate."""
    watched: int = 0
    """How many more runs are recorded after a slow one, so that the sample does not hold only slow runs."""
    last_call: int = 0

    def add(self, run_us: float, overhead_us: float | None) -> bool:
        """Add a run, and return whether the estimate is new or has drifted."""
        if not self.is_warm:
            self.is_warm = True
            return True
        runs, was_stable, self.is_stored = self.runs, len(self.runs) >= STABLE, False
        runs.append(run_us)
        if overhead_us is not None:
            self.overheads.append(overhead_us)
        is_near = self.typical_us / _DRIFT_FACTOR <= run_us <= self.typical_us * _DRIFT_FACTOR
        self.outliers = 0 if is_near or not was_stable else self.outliers + 1
        if was_stable and self.outliers < _DRIFT_RUNS:
            return False
        while self.outliers and len(runs) > self.outliers:
            runs.popleft()
        self.typical_us, self.outliers = median(runs), 0
        return True

    def is_cheaper_than(self, limit_us: float) -> bool:
        """Whether runs usually take less than the limit, and few recent ones took far more."""
        overruns = sum(run_us > 4 * limit_us for run_us in self.runs)
        return bool(self.runs) and self.typical_us < limit_us and overruns < _DRIFT_RUNS


@dataclass(eq=False, slots=True)
class KindHistory:
    """The timings of one kind of work, which is an operation with its dtypes and its size class."""

    timings: dict[str, Timings] = field(default_factory=dict)
    calls: int = 0
    credit_us: float = 0.0
    """Time that trials may still lose."""
    version: int = 0
    """Rises when an estimate changes by enough to place the work anew."""
    is_settled: bool = False
    """Whether each candidate has the estimate that placement wants of it."""
    recorded: int = 0
    _unrecorded: int = 0

    def record(self, device: str, run_us: float, overhead_us: float | None, is_inline: bool = False) -> bool:
        """Offer a run, and tell whether it was taken."""
        timings = self.timings.get(device) or self.timings.setdefault(device, Timings())
        if is_inline and any(timings.overheads):  # Its runs on a thread no longer say what it takes.
            timings.overheads.clear()
            timings.runs.clear()
        self.calls += 1
        self.credit_us += TRIAL_SHARE * (run_us + (overhead_us or 0))
        timings.last_call = self.calls
        if run_us >= FAST_US:
            timings.watched = _DRIFT_RUNS
        elif timings.watched:
            timings.watched -= 1
        elif self.is_settled and len(timings.runs) >= STABLE:
            self._unrecorded += 1
            if self._unrecorded < FAST_SAMPLE:
                return False
        self._unrecorded = 0
        self.recorded += 1
        self.version += timings.add(run_us, overhead_us)
        return True

    def is_settled_on(self, device: str) -> bool:
        timings = self.timings.get(device)
        return self.is_settled and timings is not None and len(timings.runs) >= STABLE and not timings.watched

    def skip(self, calls: int, run_us: float) -> None:
        """Count fast runs that were not offered for recording."""
        self.calls += calls
        self._unrecorded += calls
        self.credit_us += TRIAL_SHARE * run_us

    def learned(self) -> dict[str, Learned]:
        for timings in self.timings.values():
            if timings.runs:
                timings.typical_us = median(timings.runs)
        return {
            device: Learned(
                each.typical_us,
                median(each.overheads) if each.overheads else None,
                len(each.runs),
                self.calls - each.last_call,
                each.is_stored,
            )
            for device, each in self.timings.items()
            if each.runs
        }


class ScaledHistory:
    """The times of one program at all of its sizes, each as a multiple of its forecast.

    A size class with too few runs of its own is judged by these, so a slower device is not tried in each.
    """

    def __init__(self) -> None:
        self._timings: dict[str, Timings] = {}
        self._calls = 0

    def record(self, device: str, run_us: float, forecast: Forecast) -> None:
        timings = self._timings.get(device) or self._timings.setdefault(device, Timings())
        timings.last_call = self._calls = self._calls + 1
        timings.add(run_us / max(forecast.run_us, 1), None)

    def complete(self, own: dict[str, Learned], forecasts: Mapping[str, Forecast]) -> dict[str, Learned]:
        """Return a size class's own estimates, with scaled ones in place of those that rest on fewer runs."""
        learned = dict(own)
        for device, each in self._timings.items():
            samples = own[device].samples if device in own else 0
            if device in forecasts and samples < min(len(each.runs), STABLE):
                run_us = median(each.runs) * max(forecasts[device].run_us, 1)
                learned[device] = Learned(run_us, None, len(each.runs), self._calls - each.last_call)
        return learned


Rows = Mapping[str, Mapping[str, Learned]]
"""By kind, then by device."""


class History:
    """The timings of the kinds of work that were used last, and the rows that earlier processes stored."""

    def __init__(self) -> None:
        self._kinds = Lru[str, KindHistory](MAX_KINDS)
        self._stored: Rows = {}

    def __len__(self) -> int:
        return len(self._kinds)

    def of(self, kind: str) -> KindHistory:
        return self._kinds.touch(kind) or self._kinds.put(kind, self._recall(kind))

    def adopt(self, stored: Rows) -> None:
        """Start from what an earlier process learned."""
        self._stored = stored

    def fresh_rows(self) -> Rows:
        """Return what this process has measured since it was last asked."""
        rows = {}
        for kind, history in self._kinds.items():
            if history.recorded:
                history.recorded = 0
                rows[kind] = {
                    device: each for device, each in history.learned().items() if not each.is_stored
                }
        return rows

    def _recall(self, kind: str) -> KindHistory:
        history = KindHistory()
        for device, (run_us, overhead_us, samples, *_) in self._stored.get(kind, {}).items():
            timings = history.timings[device] = Timings(typical_us=run_us, is_stored=True)
            timings.runs.extend([run_us] * min(samples, STABLE))
            timings.overheads.extend([] if overhead_us is None else [overhead_us])
        return history
