"""Choose among devices that the caller and the config rank alike: the one that will finish first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hwrt.hardware.records import Estimate, Forecast, Survey
from hwrt.scheduling.heuristics import liked_by
from hwrt.scheduling.history import STABLE, Learned
from hwrt.scheduling.situation import Candidate, Situation

_CLEARLY = 2
"""Limits give rough times, so they overrule a device's declared traits only by this factor."""
_HOPELESS = 3
"""A device that is this many times slower in its first runs gets no more."""
_FIRST_TRIALS_US = 100_000
"""What a run may be expected to lose, beyond the credit, on a device that has no estimate yet."""
_STALE_CALLS = 200


class Runner(NamedTuple):
    """A candidate with its times. A cut between devices runs as the first of them, under their joint name."""

    id: str
    device: Candidate
    queue_us: float
    transfer_us: float
    run_us: float
    moving_us: float
    source: str
    learned: Learned | None

    @property
    def finish_us(self) -> float:
        return self.queue_us + self.transfer_us + self.run_us

    def estimate(self, verdict: str) -> Estimate:
        return Estimate(self.id, verdict, self.queue_us, self.transfer_us, self.run_us, self.source)


class Outcome(NamedTuple):
    winner: Runner
    why: str
    loss: str | None = None
    """Why the others lost, unless that is their time."""
    is_trial: bool = False


def runner(id: str, device: Candidate, work: Survey, situation: Situation) -> Runner:
    forecast = work.forecasts.get(id) or Forecast(0.0, basis="no estimate")
    run_us, overhead_us, source = forecast.run_us, forecast.overhead_us, forecast.basis
    if learned := situation.learned.get(id):
        run_us = learned.run_us
        overhead_us = overhead_us if learned.overhead_us is None else learned.overhead_us
        source = (
            f"{'stored ' * learned.is_stored}history of {learned.samples} run{'s' * (learned.samples > 1)}"
        )
    moving_us = forecast.moving_us
    return Runner(id, device, device.queue_us, overhead_us + moving_us, run_us, moving_us, source, learned)


def race(runners: Sequence[Runner], work: Survey, situation: Situation) -> Outcome:
    known = [each for each in runners if each.learned and each.learned.samples >= STABLE]
    if not known:
        return _first_guess([each for each in runners if each.id == each.device.id], work, situation)
    best = min(known, key=lambda each: each.finish_us)
    if situation.credit_us is not None:
        for each in sorted(runners, key=lambda each: each.finish_us):
            if each is not best and (why := _deserves_trial(each, best, situation.credit_us)):
                return Outcome(each, why, f"{each.id} is being measured", is_trial=True)
    best = min((each for each in runners if each.learned or best.queue_us), key=lambda each: each.finish_us)
    return Outcome(best, "it is expected to finish first")


def _deserves_trial(each: Runner, best: Runner, credit_us: float) -> str | None:
    if each.queue_us or each.moving_us > best.finish_us:  # It could not win even if it took no time.
        return None
    learned, loss_us = each.learned, each.finish_us - best.finish_us
    if learned is None:
        # A forecast may be wrong by any amount, so it may delay a trial but not prevent it.
        affordable = min(loss_us, 10 * best.finish_us) <= credit_us + _FIRST_TRIALS_US
        return "it has no estimate of its own yet, so it gets a trial" if affordable else None
    hopeless = learned.samples > 1 and each.run_us > _HOPELESS * best.finish_us
    if learned.samples < STABLE and not hopeless and loss_us <= credit_us + _FIRST_TRIALS_US:
        return "its estimate is not stable yet, so it gets a trial"
    if is_stale(learned) and STABLE * (abs(loss_us) + each.device.limits.hop_us) <= credit_us:
        return "its estimate is old, so it gets a trial"
    return None


def is_stale(learned: Learned) -> bool:
    return learned.age >= _STALE_CALLS


def _first_guess(runners: Sequence[Runner], work: Survey, situation: Situation) -> Outcome:
    """Where the data is, then what the brick prefers, then the fastest. A queue may outweigh them all.

    No liking knows what a network costs, so a remote device wins by its data or its times alone.
    """
    traits = liked_by(work.bricks[0]) if work.is_one_brick else ()

    def merits(each: Runner) -> tuple[int, int, tuple[bool, ...]]:
        liked = (at for at, trait in enumerate(traits) if trait.is_of(each.device))
        liking = len(traits) if each.device.is_remote else next(liked, len(traits))
        return work.resident_bytes.get(each.id, 0), -liking, each.device.speed

    first, *others = sorted(runners, key=merits, reverse=True)
    if not others:
        return Outcome(first, "it alone can run all of it")
    if not situation.is_fixed:
        equals = [
            each
            for each in others
            if merits(each)[0] == merits(first)[0]
            and (each.device.is_remote or merits(each)[1] == merits(first)[1])
            and each.device.limits.source != "nominal"
        ]
        quickest = min(equals, key=lambda each: each.finish_us, default=None)
        margin = 1 if quickest and merits(quickest) == merits(first) else _CLEARLY
        if quickest and margin * quickest.finish_us < first.finish_us:
            return Outcome(quickest, "its limits say that it will finish first")
        soonest = min(others, key=lambda each: each.finish_us)
        if first.queue_us and soonest.finish_us < first.finish_us < math.inf:
            return Outcome(soonest, "it will finish first, as others have work queued")

    held, liking, speed = (a != b for a, b in zip(merits(first), merits(others[0]), strict=True))
    if held:
        return Outcome(first, "it holds the most of the data", "it holds less of the data")
    if liking:
        brick, trait = work.bricks[0], traits[-merits(first)[1]].name
        return Outcome(
            first, f"{brick.name} of {brick.size:,} values prefers {trait}", f"the brick prefers {trait}"
        )
    if speed:
        why = "it is the fastest kind of device that can run all of it"
        return Outcome(first, why, "it is a slower kind of device")
    return Outcome(first, "it comes first among equals", "it comes later, or is a slower kind of device")
