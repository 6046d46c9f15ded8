"""The rates of this machine from which `hwrt routes` predicts speeds."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import hwrt
from hwrt.bricks import require
from hwrt.routes import Residency, RouteWindow, measure_disk_rate, predict_speed
from hwrt.routes.disk_rate import largest_file
from hwrt.values import packed_store
from hwrt.values.settings import parse_size

_STORE = "disk_rate.json"
_KEPT_SECONDS = 600
"""A measurement is used for so long, so that reports which are being compared have the same rate."""


@dataclass(frozen=True)
class Prediction:
    """Predicts the speeds of one window's model."""

    window: RouteWindow
    bandwidth: float
    is_bandwidth_measured: bool
    disk_rate: float

    def speed(self, residency: Residency | None) -> float:
        return predict_speed(self.window, residency, bandwidth=self.bandwidth, disk_rate=self.disk_rate)


def parse_disk_rate(text: str | None) -> float | None:
    if text is None:
        return None
    rate = 0
    with contextlib.suppress(ValueError, OverflowError):
        rate = parse_size(text.strip().removesuffix("/s"))
    require(0 < rate < 2**63, f'--disk-rate takes the bytes read in a second, such as "3 GB", not {text!r}')
    return float(rate)


async def predict(
    rt: hwrt.Runtime, window: RouteWindow, disk_rate: float | None, files: Sequence[Path] = ()
) -> Prediction | str:
    """Measure what a prediction needs, or return why there is none.

    `files` are those that the experts would be read from, if that is known.
    """
    expert_bytes = max(each.expert_bytes for each in window.routers.values())
    if not expert_bytes:
        return "the recording does not have the experts' sizes"
    try:
        limits = await rt.limits("cpu")
    except hwrt.HwrtError as error:
        return str(error)
    try:
        disk_rate = disk_rate or await rt.to_thread(_disk_rate, rt.config.cache_dir, files, expert_bytes)
    except hwrt.InvalidInputError as error:
        return f"{error}. Give its rate with --disk-rate"
    return Prediction(window, limits.bandwidth, limits.source == "measured", disk_rate)


def _disk_rate(cache_dir: Path, files: Sequence[Path], expert_bytes: int) -> float:
    with contextlib.suppress(OSError):
        cache_dir.mkdir(parents=True, exist_ok=True)
    *preferred, last = _places(cache_dir, files)
    for place in preferred:
        with contextlib.suppress(hwrt.InvalidInputError):
            return _recent_or_measured(cache_dir / _STORE, place, expert_bytes)
    return _recent_or_measured(cache_dir / _STORE, last, expert_bytes)


def _places(cache_dir: Path, files: Sequence[Path]) -> Iterator[Path]:
    """List what can be measured, best first: large files, and then a folder for a temporary one."""
    packed = cache_dir / packed_store.FOLDER
    yield from filter(None, [largest_file(files)])
    with contextlib.suppress(OSError):
        yield from filter(None, [largest_file(packed.glob("*"))])
        if packed.is_dir():  # It may be a volume of its own.
            yield packed
    yield cache_dir


def _recent_or_measured(store: Path, place: Path, expert_bytes: int) -> float:
    subject = None
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        subject = [place.stat().st_dev, expert_bytes]
        stored = json.loads(store.read_bytes())
        is_recent = 0 <= time.time() - stored["time"] < _KEPT_SECONDS
        if stored["subject"] == subject and is_recent and 0 < stored["rate"] < math.inf:
            return float(stored["rate"])
    rate = measure_disk_rate(place, expert_bytes)
    with contextlib.suppress(OSError):
        store.write_text(json.dumps({"subject": subject, "time": time.time(), "rate": rate}))
    return rate
