"""Repeat a tiny run on the loop's own thread, with all that was decided for it the last time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.hardware.local import Direct
from hwrt.runtime.inspection import Inspector
from hwrt.runtime.result import TokenResult
from hwrt.scheduling.history import FAST_US, KindHistory
from hwrt.stations.station import Station
from hwrt.values.dtypes import Array


def likeness(device: object, inputs: Sequence[Any]) -> Hashable | None:
    """Equal for calls that one shortcut serves. `None` unless all inputs are arrays that need no copy."""
    key = [device]
    for each in inputs:
        if type(each) is not np.ndarray or not ((flags := each.flags).c_contiguous and flags.aligned):
            return None
        key += each.shape, each.dtype
    return tuple(key)


@dataclass(eq=False, slots=True)
class Shortcut:
    """It lasts a few runs. The next takes the whole way, and is recorded and sampled for them all."""

    direct: Direct
    arrange: Callable[[Sequence[Array]], Any]
    last: TokenResult
    station: Station
    inspector: Inspector
    history: KindHistory
    epoch: int
    left: int
    holds: object
    """The linked graph, which must not be freed meanwhile."""
    runs: int = 0
    total_us: float = 0.0

    def run(self, inputs: Sequence[Array]) -> TokenResult | None:
        """`None` if the call has to take the whole way."""
        session, station, last = self.inspector.session, self.station, self.last
        scheduler = session.scheduler
        if self.left <= 0 or scheduler.epoch != self.epoch or station.lane.jobs or session.claims.writing:
            return None
        try:
            done = self.direct(inputs)
        except Exception:  # It has no side effects, and the whole way gives the error its type and its place.
            return None
        if done is None:
            return None
        outputs, run_us = done
        self.left -= 1
        self.runs += 1
        self.total_us += run_us
        scheduler.placed[station.id] += 1
        tokens, budget = last.tokens_processed, last.budget
        result = TokenResult(
            self.arrange(outputs), tokens, run_us, 0.0, budget, station.id, last.devices, last.placement
        )
        if run_us >= FAST_US:
            self.history.record(station.id, run_us, None)
            self.left = 0
        if run_us > budget.us_per_token * (tokens or 1):
            self.inspector.note_miss(self.inspector.name, station.id, budget, result.us_per_token)
        return result

    def settle(self) -> int:
        """Account for its runs, and return how many there were."""
        self.history.skip(self.runs, self.total_us)
        self.inspector.earn(self.runs, self.total_us)
        return self.runs
