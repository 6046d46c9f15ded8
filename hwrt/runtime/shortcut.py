"""Repeat a tiny run on the loop's own thread, with all that was decided for it the last time."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwrt.hardware.local import Direct
from hwrt.runtime.inspection import Inspector
from hwrt.runtime.marking import Subject
from hwrt.runtime.plan import Linked
from hwrt.runtime.replay import Replay
from hwrt.runtime.result import TokenResult
from hwrt.scheduling.history import FAST_SAMPLE, FAST_US, KindHistory
from hwrt.stations.station import Station
from hwrt.telemetry.recorder import Pace
from hwrt.values.arrays import convert
from hwrt.values.dtypes import Array, DType
from hwrt.values.lru import Lru

_MOST = 32

Arrange = Callable[[Sequence[Array]], Any]


@dataclass(eq=False, slots=True)
class _Shortcut:
    direct: Direct
    station: Station
    conversions: list[DType] | None
    """The inputs' dtypes, if the caller's arrays are in others."""
    arrange: Arrange
    last: TokenResult
    history: KindHistory
    epoch: int
    left: int
    runs: int = 0
    total_us: float = 0.0


class Shortcuts:
    """Those of one program. Each lasts a few runs. The next takes the whole way, and is recorded and
    sampled for them all."""

    def __init__(self, inspector: Inspector, subject: Subject) -> None:
        self._inspector, self._session, self._subject = inspector, inspector.session, subject
        self._open = Lru[Hashable, _Shortcut](_MOST)
        self.pace = Pace()

    def __bool__(self) -> bool:
        return bool(self._open)

    def clear(self) -> None:
        self._open.clear()

    def offer(
        self,
        device: object,
        replay: Replay,
        linked: Linked,
        arrange: Arrange,
        result: TokenResult,
        history: KindHistory,
    ) -> None:
        """Keep the way that an inline run took, if one launch is all that a repeat needs."""
        plan, session, station, part = replay.plan, self._session, linked.leg.station, linked.leg.graph
        sight, key = self._inspector.standing_sight(plan), _likeness(device, replay.inputs.operands)
        is_whole = part.inputs == plan.graph.inputs and part.outputs == plan.graph.outputs
        needs_more = (
            part.written
            or linked.replicas
            or sight.subjects
            or sight.is_timed
            or plan.budgets.depend_on_values
        )
        if (
            key is None
            or replay.inputs.has_literals  # They were read as arrays, whose calls are typed differently.
            or needs_more
            or session.scheduler.policy is not None
            or not (is_whole and station.local and history.is_settled_on(station.id))
        ):
            return
        if direct := station.local.direct(linked.memory, replay.inputs.rows):
            runs = int(min(FAST_SAMPLE, 1 / (session.config.checks.shadow_rate or 1e-9))) - 1
            self._close(key)
            is_as_given = all(map(operator.is_, replay.arrays.values(), replay.inputs.operands))
            conversions = None if is_as_given else [value.spec.dtype for value in part.inputs]
            last = replace(result, output=None)
            self._open.keep(
                key,
                _Shortcut(
                    direct, station, conversions, arrange, last, history, session.scheduler.epoch, runs
                ),
            )

    def repeat(self, device: object, inputs: Sequence[Any]) -> TokenResult | None:
        """`None` if the call has to take the whole way."""
        key = _likeness(device, inputs)
        if (way := self._open.get(key)) is None:
            return None
        scheduler, station, done = self._session.scheduler, way.station, None
        if (
            way.left > 0
            and way.epoch == scheduler.epoch
            and not (station.lane.jobs or self._session.claims.writing)
            and not self._session.markings.covering(self._subject)
        ):
            try:
                done = way.direct(list(map(convert, inputs, way.conversions)) if way.conversions else inputs)
            except Exception:  # It has no side effects, and the whole way gives the error its type and place.
                done = None
        if done is None:
            self._close(key)
            return None

        (outputs, run_us), last = done, way.last
        way.left -= 1
        way.runs += 1
        way.total_us += run_us
        scheduler.placed[station.id] += 1
        tokens, budget = last.tokens_processed, last.budget
        result = TokenResult(
            way.arrange(outputs), tokens, run_us, 0.0, budget, station.id, last.devices, last.placement
        )
        if run_us >= FAST_US:
            way.history.record(station.id, run_us, None)
            way.left = 0
        if run_us > budget.us_per_token * (tokens or 1):
            self._inspector.note_miss(self._inspector.name, station.id, budget, result.us_per_token)
        return result

    def _close(self, key: Hashable) -> None:
        if way := self._open.pop(key, None):
            way.history.skip(way.runs, way.total_us)
            self._inspector.skipped += way.runs
            self._inspector.earn(way.total_us)
            self.pace.count(way.runs, self._session.loop.now())


def _likeness(device: object, inputs: Sequence[Any]) -> Hashable | None:
    """Equal for calls that one shortcut serves. `None` unless all inputs are arrays that need no copy."""
    if not (device is None or isinstance(device, str)):
        return None
    key: list[object] = [device]
    for each in inputs:
        if type(each) is not np.ndarray or not ((flags := each.flags).c_contiguous and flags.aligned):
            return None
        key += each.shape, each.dtype
    return tuple(key)
