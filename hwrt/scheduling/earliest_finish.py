"""Choose among devices that the caller and the config rank alike: the one that will finish first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hwrt.hardware.types import Estimate, Feature, Forecast, HardwareType, Survey
from hwrt.scheduling import standby
from hwrt.scheduling.affinity import affinity
from hwrt.scheduling.history import STABLE, Learned
from hwrt.scheduling.state import Candidate, SchedulerState

_OVERRULE_FACTOR = 2
"""Limits give rough times, so they overrule a device's declared traits only by this factor."""
_TOO_SLOW_FACTOR = 3
"""A device that is this many times slower in its first runs gets no more."""
_FIRST_TRIALS_US = 100_000
"""What a run may be expected to lose, beyond the credit, on a device that has no estimate yet."""
_STALE_CALLS = 200
_FASTEST_KIND = "it is the fastest kind of device that can run all of it"
SLOWER_KIND = "it is a slower kind of device"
STANDS_BY = "it would compile the work for the same processor, so it stands by until it has measured faster"


class Contender(NamedTuple):
    """A candidate with its times. A partition over several devices competes under their joint name."""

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


class DeviceChoice(NamedTuple):
    """The device that was chosen, and the reasons."""

    winner: Contender
    why: str
    loss: str | None = None
    """Why the others lost, unless that is their time."""
    is_trial: bool = False


def contender_for(id: str, device: Candidate, work: Survey, state: SchedulerState) -> Contender:
    forecast = work.forecasts.get(id) or Forecast(0.0, basis="no estimate")
    run_us, overhead_us, source = forecast.run_us, forecast.overhead_us, forecast.basis
    if learned := state.learned.get(id):
        run_us = learned.run_us
        overhead_us = overhead_us if learned.overhead_us is None else learned.overhead_us
        source = (
            f"{'stored ' * learned.is_stored}history of {learned.samples} run{'s' * (learned.samples > 1)}"
        )
    moving_us = forecast.moving_us
    return Contender(id, device, device.queue_us, overhead_us + moving_us, run_us, moving_us, source, learned)


def superior_of(each: Contender, contenders: Sequence[Contender], work: Survey) -> Contender | None:
    """Return the device with vector kernels for a whole program, if `each` has only references for it.

    They share the processor, so neither a trial nor an overflow from the queue would gain anything. That is
    assumed unless the limits promise the references half the time, as when the kernels have few threads.
    """
    if work.is_one_brick or work.resident_bytes.get(each.id) or not _has(each, work, Feature.REFERENCE):
        return None
    longest_us = _OVERRULE_FACTOR * work.forecasts[each.id].run_us
    kernels = (x for x in contenders if x is not each and _has(x, work, Feature.COMPILED, Feature.VECTOR))
    return next((x for x in kernels if work.forecasts[x.id].run_us <= longest_us), None)


def _has(each: Contender, work: Survey, *features: Feature) -> bool:
    """Whether it is one device on this machine's processor, with a forecast and these features."""
    device = each.device
    is_here = each.id == device.id and device.hardware_type != HardwareType.GPU and not device.is_remote
    return is_here and each.id in work.forecasts and device.capabilities.features.issuperset(features)


def stands_by(each: Contender, contenders: Sequence[Contender], work: Survey) -> bool:
    """Whether it is a standby device that has not shown itself faster than the others."""
    others = [x for x in contenders if not x.device.is_standby]
    if not (each.device.is_standby and others) or each.id in work.foreign_kernels:
        return False
    best_us = min((x.transfer_us + x.run_us for x in others if x.learned), default=0.0)
    return not (_is_stable(each) and each.transfer_us + each.run_us < standby.MARGIN * best_us)


def choose_earliest(contenders: Sequence[Contender], work: Survey, state: SchedulerState) -> DeviceChoice:
    waiting = [each for each in contenders if stands_by(each, contenders, work)]
    choice = _choose_among([each for each in contenders if each not in waiting], work, state)
    best, credit_us = choice.winner, state.credit_us
    if choice.is_trial or credit_us is None or best.queue_us or not _is_stable(best):
        return choice
    for each in (each for each in waiting if each.id not in state.no_trials):
        forecasts = work.forecasts[each.id], work.forecasts[best.id]
        is_worth = standby.is_worth_compiling(
            forecasts[0], each.learned, forecasts[1], best.run_us, credit_us
        )
        if is_worth and (why := _deserves_trial(each, best, credit_us)):
            return DeviceChoice(each, why, f"{each.id} is being measured", is_trial=True)
    return choice


def _is_stable(each: Contender) -> bool:
    return each.learned is not None and each.learned.samples >= STABLE


def _choose_among(contenders: Sequence[Contender], work: Survey, state: SchedulerState) -> DeviceChoice:
    everyone, contenders = contenders, [x for x in contenders if not superior_of(x, contenders, work)]
    if len(contenders) == 1 < len(everyone):
        return DeviceChoice(contenders[0], _FASTEST_KIND)
    known = list(filter(_is_stable, contenders))
    if not known:
        return _first_guess([each for each in contenders if each.id == each.device.id], work, state)
    best = min(known, key=lambda each: each.finish_us)
    if state.credit_us is not None:
        for each in sorted(contenders, key=lambda each: each.finish_us):
            may_try = each is not best and each.id not in state.no_trials
            if may_try and (why := _deserves_trial(each, best, state.credit_us)):
                return DeviceChoice(each, why, f"{each.id} is being measured", is_trial=True)
    best = min(
        (each for each in contenders if each.learned or best.queue_us), key=lambda each: each.finish_us
    )
    return DeviceChoice(best, "it is expected to finish first")


def _deserves_trial(each: Contender, best: Contender, credit_us: float) -> str | None:
    if each.queue_us or each.moving_us > best.finish_us:  # It could not win even if it took no time.
        return None
    learned, loss_us = each.learned, each.finish_us - best.finish_us
    if learned is None:
        # A forecast may be wrong by any amount, so it may delay a trial but not prevent it.
        affordable = min(loss_us, 10 * best.finish_us) <= credit_us + _FIRST_TRIALS_US
        return "it has no estimate of its own yet, so it gets a trial" if affordable else None
    is_too_slow = learned.samples > 1 and each.run_us > _TOO_SLOW_FACTOR * best.finish_us
    if learned.samples < STABLE and not is_too_slow and loss_us <= credit_us + _FIRST_TRIALS_US:
        return "its estimate is not stable yet, so it gets a trial"
    if is_stale(learned) and STABLE * (abs(loss_us) + each.device.limits.hop_us) <= credit_us:
        return "its estimate is old, so it gets a trial"
    return None


def is_stale(learned: Learned) -> bool:
    return learned.age >= _STALE_CALLS


def _first_guess(contenders: Sequence[Contender], work: Survey, state: SchedulerState) -> DeviceChoice:
    """Rank by where the data is, then by the brick's affinity, then by speed. A queue may outweigh all.

    Affinity ignores what a network costs, so a remote device wins by its data or its times alone.
    """
    if own := next((each for each in contenders if each.id in work.foreign_kernels), None):
        return DeviceChoice(own, "it has kernels for the foreign operators", "it has not been timed yet")
    traits = affinity(work.bricks[0]) if work.is_one_brick else ()

    def rank(each: Contender) -> tuple[int, int, tuple[bool, ...]]:
        preferred = (at for at, trait in enumerate(traits) if trait.is_of(each.device))
        preference = len(traits) if each.device.is_remote else next(preferred, len(traits))
        return work.resident_bytes.get(each.id, 0), -preference, each.device.speed

    first, *others = sorted(contenders, key=rank, reverse=True)
    if not others:
        return DeviceChoice(first, "it alone can run all of it")
    if not state.is_fixed:
        equals = [
            each
            for each in others
            if rank(each)[0] == rank(first)[0]
            and (each.device.is_remote or rank(each)[1] == rank(first)[1])
            and each.device.limits.source != "nominal"
        ]
        quickest = min(equals, key=lambda each: each.finish_us, default=None)
        margin = 1 if quickest and rank(quickest) == rank(first) else _OVERRULE_FACTOR
        if quickest and margin * quickest.finish_us < first.finish_us:
            return DeviceChoice(quickest, "its limits say that it will finish first")
        soonest = min(others, key=lambda each: each.finish_us)
        if first.queue_us and soonest.finish_us < first.finish_us < math.inf:
            return DeviceChoice(soonest, "it will finish first, as others have work queued")

    held, preference, speed = (a != b for a, b in zip(rank(first), rank(others[0]), strict=True))
    if held:
        return DeviceChoice(first, "it holds the most of the data", "it holds less of the data")
    if preference:
        brick, trait = work.bricks[0], traits[-rank(first)[1]].name
        return DeviceChoice(
            first, f"{brick.name} of {brick.size:,} values prefers {trait}", f"the brick prefers {trait}"
        )
    if speed:
        return DeviceChoice(first, _FASTEST_KIND, SLOWER_KIND)
    return DeviceChoice(first, "it comes first among equals", "it comes later, or is a slower kind of device")
