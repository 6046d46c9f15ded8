"""Placement, as a pure function of the work, the devices' state, the history and the config."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hwrt.hardware.types import Estimate, HardwareType, Placement, Survey
from hwrt.scheduling.earliest_finish import (
    SLOWER_KIND,
    STANDS_BY,
    Contender,
    DeviceChoice,
    choose_earliest,
    contender_for,
    stands_by,
    superior_of,
)
from hwrt.scheduling.settings import Rule
from hwrt.scheduling.state import Candidate, SchedulerState
from hwrt.values.dtypes import DType
from hwrt.values.errors import DeviceUnavailableError, UnsupportedError

_SHOWN_NODES = 12


class DeviceRequest(NamedTuple):
    """What the caller asks for."""

    devices: tuple[str, ...] = ()
    fallback: bool = False
    failed: tuple[str, ...] = ()
    """Devices on which this call has failed already."""


def place(work: Survey, state: SchedulerState, request: DeviceRequest = DeviceRequest()) -> Placement:  # noqa: B008
    """Choose by the caller's request, the config, support and priority, and then by expected finish."""
    return _Decision(work, state, request).placement()


def names_for(
    work: Survey, state: SchedulerState, request: DeviceRequest, precision: DType
) -> tuple[str, ...]:
    """Return the devices and backends that the user named for this work, whatever their precision.

    `device.allow` names its devices only where it has left none that computes in `precision`.
    """
    settings = state.settings
    names = (*_matching_rule(work, _rules(state, request))[1], *(request.devices or settings.prefer))
    if any(each.capabilities.computes_in(precision) for each in state.candidates):
        return names
    return (*names, *settings.allow)


def _rules(state: SchedulerState, request: DeviceRequest) -> tuple[tuple[int, Rule], ...]:
    return () if request.devices else tuple(enumerate(state.settings.rules, 1))


def _matching_rule(work: Survey, rules: Sequence[tuple[int, Rule]]) -> tuple[int, tuple[str, ...]]:
    """Return the number of the first rule that chooses devices for the work, and their names."""
    matching = ((n, rule.use) for n, rule in rules if rule.use and any(map(rule.matches, work.bricks[:1])))
    return next(matching, (0, ()))


class _Decision:
    def __init__(self, work: Survey, state: SchedulerState, request: DeviceRequest) -> None:
        self.work, self.state, self.request = work, state, request
        settings = state.settings
        self.strict = bool(request.devices) or settings.required
        self.requested = request.devices or settings.prefer
        self.wanted = f"{'required' if self.strict else 'preferred'} by {state.source}"
        self.wanted = "asked for" if request.devices else self.wanted
        self.chosen = state.named(self.requested)
        if not (state.candidates or self.requested):
            causes = [f"{name}: {why}" for name, why in state.missing.items()]
            raise DeviceUnavailableError(f"no device is available:{listed(causes)}")
        if not state.candidates or (self.strict and not self.chosen and not request.fallback):
            raise DeviceUnavailableError(state.explain_absence(self.requested, self.wanted))

        rules = _rules(state, request)
        self.rule, self.rule_names = _matching_rule(work, rules)
        self.names = (*self.rule_names, *self.requested)
        self.denials = [
            (n, rule.deny) for n, rule in rules if rule.deny and any(map(rule.matches, work.bricks))
        ]
        self.ranked = sorted(state.candidates, key=lambda each: (self.tier(each), each.speed), reverse=True)
        self.contenders = {each.id: contender_for(each.id, each, work, state) for each in self.ranked}
        self.exclusions = {each.id: self._exclusions(each) for each in self.ranked}
        """Why a device may have no part in the work."""
        self.objections = {
            id: exclusions or work.refusals.get(id, ()) for id, exclusions in self.exclusions.items()
        }
        """Why it cannot have all of it."""

    def tier(self, device: Candidate) -> tuple[int, float]:
        place = next((at for at, name in enumerate(self.names) if device.has_name(name)), len(self.names))
        return -place, device.priority

    def placement(self) -> Placement:
        allowed = [each for each in self.ranked if each in self.chosen or not (self.strict and self.chosen)]
        usable = [
            each
            for each in (self.ranked if self.request.fallback else allowed)
            if not self.exclusions[each.id]
        ]
        if len(self.request.devices) > 1 and sum(each.id in self.work.resident_bytes for each in allowed) > 1:
            return self._cut(
                usable, "its tensors are on several devices, so each node goes where its own are"
            )

        able = [each for each in allowed if not self.objections[each.id]]
        if able and len(usable) > 1 and (shortage := self._shortage(able[0])):
            roomy = [each for each in able if not self._shortage(each)]
            is_wanted = (
                self.tier(able[0]) > self.tier(usable[-1]) or able[0].hardware_type == HardwareType.GPU
            )
            if not self.work.is_one_brick and (is_wanted or not roomy):
                order = [able[0], *(each for each in usable if each is not able[0])]
                return self._cut(
                    order, f"{able[0].id} {shortage}, so it takes what fits", favours_first=is_wanted
                )
            roomy = roomy or [
                each for each in usable if not self.objections[each.id] and not self._shortage(each)
            ]
            if roomy:
                self.objections |= {e.id: (f"work that {self._shortage(e)}",) for e in able if e not in roomy}
                able = roomy
        if able:
            return self._whole(able)

        if self.strict and not self.request.fallback and len(usable) < 2:
            raise UnsupportedError(
                f"{allowed[0].id} was {self.wanted}, but cannot run {self.work.name}:"
                f"{listed(self.objections[allowed[0].id])}\n"
                "Name a second device too, or pass fallback=True, to run the rest elsewhere."
            )
        if not usable:
            exclusions = [
                f"{id} cannot run {reason}" for id, each in self.exclusions.items() for reason in each
            ]
            raise UnsupportedError(f"no device can run {self.work.name}:{listed(exclusions)}")
        is_named = usable[0] in self.chosen
        share = f"{usable[0].id} takes all that it can and the rest" if is_named else "each node"
        lead = f"no {'chosen ' * self.strict}device can run all of it, so {share} goes where it costs least"
        return self._cut(usable, lead, favours_first=is_named)

    def _whole(self, able: Sequence[Candidate]) -> Placement:
        peers = {each.id: each for each in able if self.tier(each) == self.tier(able[0])}
        contenders = [self.contenders[id] for id in peers]
        if not (self.names or self.state.is_fixed):
            contenders += self._partitioned_contenders(self.tier(able[0]))
        choice = self._apply_policy(choose_earliest(contenders, self.work, self.state), contenders)
        winner = choice.winner
        estimates = [winner.estimate(self._why(choice, able, len(contenders)))]
        for each in {each.id: each for each in (*contenders, *self.contenders.values())}.values():
            if objections := self.objections.get(each.id):
                estimates.append(Estimate(each.id, _summary(objections)))
            elif each is not winner:
                estimates.append(each.estimate(self._loss(each, choice, contenders)))
        reasons = [f"{each.device_id}: {each.verdict}" for each in estimates]
        if self.requested and not self.chosen:
            reasons.append(self.state.explain_absence(self.requested, self.wanted))
        # A preferred device that is absent was reported when the runtime opened.
        is_second_choice = self.tier(winner.device)[0] < self.tier(self.ranked[0])[0]
        fell_back = bool(self.request.failed) or is_second_choice or (self.strict and not self.chosen)
        return Placement(
            tuple(winner.id.split("+")), tuple(reasons), fell_back, tuple(estimates), choice.is_trial
        )

    def _apply_policy(self, choice: DeviceChoice, contenders: Sequence[Contender]) -> DeviceChoice:
        """Let a plugin's policy overrule the choice.

        Looking a device up, or finding a tensor a home, has no forecasts and is no work to schedule.
        """
        if self.state.ask_policy is None or len(contenders) < 2 or not self.work.forecasts:
            return choice
        others = sorted(
            (each for each in contenders if each is not choice.winner), key=lambda each: each.finish_us
        )
        candidates = [
            choice.winner.estimate(choice.why),
            *(each.estimate(self._loss(each, choice, contenders)) for each in others),
        ]
        if (answer := self.state.ask_policy(self.work, candidates)) is None:
            return choice
        winner = next(each for each in contenders if each.id == answer[0])
        return DeviceChoice(winner, answer[1], "the plugin's scheduler chose another")

    def _partitioned_contenders(self, tier: tuple[int, float]) -> list[Contender]:
        usable = {
            each.id: each for each in self.ranked if not self.exclusions[each.id] and self.tier(each) >= tier
        }
        joints = [(name, name.split("+")) for name in self.work.forecasts if "+" in name]
        return [
            contender_for(
                name,
                max(map(usable.__getitem__, ids), key=lambda each: each.queue_us),
                self.work,
                self.state,
            )
            for name, ids in joints
            if set(ids) <= usable.keys()
        ]

    def _why(self, choice: DeviceChoice, able: Sequence[Candidate], rivals: int) -> str:
        device = choice.winner.device
        if any(map(device.has_name, self.rule_names)):
            lead = f"rule {self.rule} of device.rules chose it"
        elif device in self.chosen:
            lead = f"it was {self.wanted}"
        elif rivals > 1:
            return choice.why
        else:
            return "it has the highest priority" if len(able) > 1 else "it alone can run all of it"
        return f"{lead}, and {choice.why}" if rivals > 1 else lead

    def _loss(self, loser: Contender, choice: DeviceChoice, contenders: Sequence[Contender]) -> str:
        winner, competed = choice.winner, loser in contenders
        if competed and stands_by(loser, contenders, self.work):
            return STANDS_BY
        if competed and choice.loss:
            return choice.loss
        if competed and superior_of(loser, contenders, self.work):
            return SLOWER_KIND
        if competed and winner.learned and not loser.learned and loser.finish_us < winner.finish_us:
            return f"its limits give {_duration(loser.finish_us)}, but it has not been timed on this work"
        if competed:
            return f"it would finish in {_duration(loser.finish_us)}, not {_duration(winner.finish_us)}"
        if self.tier(loser.device)[0] == self.tier(winner.device)[0]:
            return "its priority is lower"
        return "another device was chosen before it"

    def _cut(self, order: Sequence[Candidate], why: str, favours_first: bool = False) -> Placement:
        estimates = tuple(
            Estimate(id, _summary(objections))
            if objections
            else self.contenders[id].estimate("it may take a share")
            for id, objections in self.objections.items()
        )
        reasons = [
            f"{id}: {_summary(objections)}" for id, objections in self.objections.items() if objections
        ]
        ids = tuple(each.id for each in order)
        fell_back = bool(self.request.failed) or (
            bool(self.names) and (favours_first or len(self.chosen) < 2)
        )
        lead = f"{why}, among {', '.join(ids)}"
        return Placement(ids, (lead, *reasons), fell_back, estimates, favours_first=favours_first)

    def _shortage(self, device: Candidate) -> str | None:
        forecast = self.work.forecasts.get(device.id)
        if forecast is None or device.free is None or forecast.memory <= device.free:
            return None
        return f"needs {forecast.memory:,} bytes, with {device.free:,} free"

    def _exclusions(self, device: Candidate) -> tuple[str, ...]:
        if device.id in self.request.failed:
            return ("work that it has just failed",)
        denials = [n for n, names in self.denials if any(map(device.has_name, names))]
        denied = (f"work that rule {n} of device.rules denies it" for n in denials)
        return (*denied, *self._unmet(device), *self._imprecision(device))

    def _imprecision(self, device: Candidate) -> tuple[str, ...]:
        needed, has, lossy = self.work.precision, device.capabilities, self.work.lossy_bricks.get(device.id)
        if needed is None or (has.computes_in(needed) and not lossy) or device.id in self.work.written_on:
            return ()
        if any(map(device.has_name, names_for(self.work, self.state, self.request, needed))):
            return ()
        if has.computes_in(needed):
            is_alone = len(self.state.candidates) == 1
            return (
                () if is_alone else (f"{lossy} unless it is named, as it declares a lower accuracy for that",)
            )
        return (f"{needed} work unless it is named, as it computes in {has.best_precision}",)

    def _unmet(self, device: Candidate) -> list[str]:
        """Return the requirements that a device is known to miss."""
        needs, has, limits = self.work.requirements, device.capabilities, device.limits
        speed, is_measured = needs.performance, limits.source == "measured" and not self.state.is_fixed
        floors = (
            ("bytes of memory", needs.min_memory, has.memory_size),
            ("compute units", needs.compute_units, has.compute_units),
            (
                "operations a second",
                speed.min_throughput,
                limits.throughput if is_measured else has.throughput,
            ),
            ("bytes a second", speed.memory_bandwidth, limits.bandwidth if is_measured else has.bandwidth),
        )
        ceilings: Mapping[str, tuple[float | None, float | None]] = {
            "µs": (
                speed.max_latency_us,
                None if self.state.is_fixed else self.contenders[device.id].finish_us,
            ),
            "watts": (speed.power_limit, device.power),
        }
        return [
            *(
                f"work that needs {least:,.0f} {unit}, with {found:,.0f}"
                for unit, least, found in floors
                if least and found is not None and found < least
            ),
            *(
                f"work that allows {most:,.0f} {unit}, with {found:,.0f}"
                for unit, (most, found) in ceilings.items()
                if most is not None and found is not None and found > most
            ),
            *(f"work that needs the dtype {name}" for name in sorted(map(str, needs.dtypes - has.dtypes))),
            *(f"work that needs the feature {name!r}" for name in sorted(needs.capabilities - has.features)),
        ]


def listed(lines: Sequence[str]) -> str:
    more = len(lines) - _SHOWN_NODES
    return "".join(f"\n  {line}" for line in (*lines[:_SHOWN_NODES], *[f"and {more} more"] * (more > 0)))


def _summary(objections: Sequence[str]) -> str:
    more = f" (and {len(objections) - 1} more)" if len(objections) > 1 else ""
    return f"it cannot run {objections[0]}{more}"


def _duration(us: float) -> str:
    return f"{us:,.0f} µs" if us < 10_000 else f"{us / 1000:,.0f} ms"
