"""The scheduler: placement applied to live devices, with a history and a count of what it decided."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hwrt.hardware.discovery import DeviceReport, backend_of
from hwrt.hardware.limits import Limits
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.protocols import HardwareDevice, HardwareOperation
from hwrt.hardware.records import DeviceStatus, Estimate, Placement, SchedulerStatistics, Survey
from hwrt.scheduling.history import STABLE, History, KindHistory
from hwrt.scheduling.placement import Wish, names_for, place
from hwrt.scheduling.race import is_stale
from hwrt.scheduling.settings import DeviceSettings, SchedulerSettings
from hwrt.scheduling.situation import Candidate, Situation
from hwrt.values.dtypes import DType
from hwrt.values.errors import ConfigError, DeviceUnavailableError, HwrtError, InvalidInputError, describe
from hwrt.values.lru import Lru

logger = logging.getLogger("hwrt")

_REMEMBERED = 256
_REUSES = 64
"""How many calls in a row may share a decision, while its device is idle and no estimate has jumped."""
_SMALL_BYTES = 1 << 20
"""Work that needs less memory is tried without asking what is free, unless the config sets a limit."""


class Site(Protocol):
    """A device, with what the runtime knows of it."""

    device: HardwareDevice
    limits: Limits

    @property
    def is_online(self) -> bool: ...

    @property
    def reclaimable(self) -> int:
        """Bytes that programs hold there, and would give up if memory ran out."""

    def status(self) -> DeviceStatus: ...

    def queue_us(self, priority: float) -> float:
        """How long a call of this priority would wait."""


@dataclass(slots=True)
class _Remembered:
    placement: Placement
    history: KindHistory | None
    version: int
    uses_left: int = _REUSES


class Scheduler:
    """The `HardwareScheduler` that places by expected finish."""

    def __init__(
        self,
        sites: Mapping[str, Site],
        reports: Callable[[], Sequence[DeviceReport]],
        devices: DeviceSettings,
        settings: SchedulerSettings,
        source: str,
    ) -> None:
        self.history, self.settings = History(), settings
        self.policy: PlacementPolicy | None = None
        self._has_policy_failed = False
        self.placed: Counter[str] = Counter()
        self.epoch = 0
        """Rises when decisions that were made before no longer hold."""
        self._sites, self._reports, self._devices, self._source = sites, reports, devices, source
        self._priorities = dict(devices.priority)
        self._unplaced = self._failed = 0
        self._seconds = 0.0
        self._decisions = Lru[Hashable, _Remembered](_REMEMBERED)
        self._fallbacks = Lru[Hashable, Placement](_REMEMBERED)

    def check_preferences(self) -> None:
        """Raise if no required device is here, and warn of each preferred one that is passed over."""
        situation, prefer = self._situation(Survey("the config", {})), self._devices.prefer
        if self._devices.required and not situation.named(prefer):
            raise DeviceUnavailableError(situation.absence(prefer, f"required by {self._source}"))
        for name in prefer:
            if situation.named([name]):
                break
            logger.warning("%s", situation.absence([name], f"preferred by {self._source}"))

    def schedule_operation(
        self,
        operation: HardwareOperation,
        inputs: Sequence[Any],
        *,
        device: str | Sequence[str] | None = None,
        fallback: bool = False,
        priority: float = 0,
    ) -> Placement:
        return self.schedule(lambda: operation.survey(inputs), wish_for(device, fallback), priority)

    def schedule(self, survey: Callable[[], Survey], wish: Wish, priority: float = 0) -> Placement:
        """Place a call that is going to run, and count it."""
        start = time.perf_counter()
        try:
            placement = self.place(survey(), wish, priority, may_try=True)
        except HwrtError:
            self._unplaced += 1
            raise
        finally:
            self._seconds += time.perf_counter() - start
        self.placed[placement.devices[0]] += 1
        return placement

    def place(self, survey: Survey, wish: Wish, priority: float = 0, may_try: bool = False) -> Placement:
        """Decide without counting an operation. A fallback is logged the first time."""
        if (remembered := self._decisions.use((survey, wish))) and self._still_holds(remembered, priority):
            remembered.uses_left -= 1
            return remembered.placement

        learns = self.settings.learn and self.settings.mode == "adaptive"
        history = self.history_of(survey)
        situation = self._situation(survey, history if learns else None, priority, may_try)
        placement = place(survey, situation, wish)
        if placement.fell_back and not self._fallbacks.use(key := (survey.name, placement.devices)):
            self._fallbacks.keep(key, placement)
            logger.warning("%s falls back. %s", survey.name, "; ".join(placement.reasons))
        if history is not None and may_try:
            learned = history.timings.get("+".join(placement.devices))
            history.is_settled = (
                not placement.is_trial and learned is not None and len(learned.runs) >= STABLE
            )
            if placement.is_trial:
                self._pay_for_trial(history, placement, situation)
        is_bound = wish.devices and not wish.fallback
        eligible = situation.named(wish.devices) if is_bound else situation.candidates
        is_lasting = not any(each.queue_us or each.free is not None for each in eligible)
        if is_lasting and self.policy is None and not placement.is_trial and (may_try or history is None):
            self._decisions.keep(
                (survey, wish), _Remembered(placement, history, history.version if history else 0)
            )
        return placement

    def named_below(self, precision: DType, survey: Survey, wish: Wish) -> list[str]:
        """The online devices that are named for this work, though they are less precise than `precision`."""
        if not (wish.devices or self._devices.prefer or self._devices.rules or self._devices.allow):
            return []
        situation = self._situation(Survey(survey.name, {}))
        named = situation.named(names_for(survey, situation, wish, precision))
        return [each.id for each in named if not each.capabilities.computes_in(precision)]

    def history_of(self, survey: Survey) -> KindHistory | None:
        return self.history.of(survey.kind) if survey.kind and self.settings.learn else None

    def forget_decisions(self) -> None:
        self.epoch += 1
        self._decisions.clear()

    def record_failure(self, placement: Placement) -> None:
        self._failed += 1

    def statistics(self) -> SchedulerStatistics:
        total = self.placed.total() + self._unplaced
        return SchedulerStatistics(
            total_operations=total,
            operations_per_device={device_id: self.placed[device_id] for device_id in self._sites},
            failed_operations=self._failed + self._unplaced,
            mean_scheduling_us=1e6 * self._seconds / max(total, 1),
            utilization={id: site.status().utilization for id, site in self._sites.items()},
        )

    def update_priorities(self, priorities: Mapping[str, float]) -> None:
        known = {name for report in self._reports() for name in (report.id, report.backend)}
        for name, weight in priorities.items():
            if name not in known:
                raise ConfigError(f"{name!r} is no device or backend. There are: {', '.join(sorted(known))}")
            if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
                raise ConfigError(f"the priority of {name} must be a finite number from 0 up, not {weight!r}")
        self._priorities |= priorities
        self.forget_decisions()

    def _advise(self, work: Survey, candidates: Sequence[Estimate]) -> tuple[str, str] | None:
        """A policy that fails costs one warning, and no call."""
        assert self.policy is not None
        ids, name = [each.device_id for each in candidates], self.settings.plugin
        try:
            match self.policy.choose(work, tuple(candidates)):
                case None:
                    return None
                case (str(id), str(reason)) if id in ids:
                    return id, f"the scheduler of {name} chose it: {reason}"
                case answer:
                    fault = f"it gave {answer!r}, and not one of {', '.join(ids)} with a reason"
        except Exception as error:
            fault = describe(error)
        if not self._has_policy_failed:
            self._has_policy_failed = True
            logger.warning("the scheduler of %s is passed over wherever it fails: %s", name, fault)
        return None

    def _still_holds(self, remembered: _Remembered, priority: float) -> bool:
        history = remembered.history
        if remembered.uses_left <= 0 or (history is not None and history.version != remembered.version):
            return False
        sites = map(self._sites.__getitem__, remembered.placement.devices)
        return all(site.is_online and not site.queue_us(priority) for site in sites)

    def _pay_for_trial(self, history: KindHistory, placement: Placement, situation: Situation) -> None:
        tried, *others = placement.candidates
        best_us = min(each.finish_us for each in others if each.finish_us is not None)
        history.credit_us = max(history.credit_us - max((tried.finish_us or 0) - best_us, 0), 0)
        if (learned := situation.learned.get(tried.device_id)) and is_stale(learned):
            del history.timings[tried.device_id]
            history.credit_us = 0

    def _situation(
        self, survey: Survey, history: KindHistory | None = None, priority: float = 0, may_try: bool = False
    ) -> Situation:
        weight, is_fixed = self._priorities.get, self.settings.mode == "fixed"
        least = 0 if self._devices.memory_limit else _SMALL_BYTES
        candidates = []
        for id, site in self._sites.items():
            if site.is_online:
                device, forecast, free, power = site.device, survey.forecasts.get(id), None, None
                if (forecast and forecast.memory > least) or survey.requirements.performance.power_limit:
                    status = site.status()
                    usage, power = status.memory_usage, status.power_consumption
                    free = None if usage is None else usage.total if is_fixed else usage.free
                    if forecast and free is not None and free < forecast.memory and not is_fixed:
                        free += site.reclaimable
                    # Ample room is as good as unknown room, and lets the decision be used again.
                    free = None if free is None or not forecast or free > 8 * forecast.memory else free
                queue_us = 0.0 if is_fixed else site.queue_us(priority)
                rank = weight(id, weight(backend_of(id), 1.0))
                candidates.append(
                    Candidate(
                        id,
                        device.hardware_type,
                        device.capabilities,
                        rank,
                        site.limits,
                        queue_us,
                        free,
                        power,
                    )
                )
        missing = {report.id: report.reason for report in self._reports() if report.reason}
        learned = history.learned() if history else {}
        credit_us = history.credit_us if history and may_try else None
        advise = None if self.policy is None else self._advise
        return Situation(
            candidates, self._devices, missing, self._source, learned, credit_us, is_fixed, advise
        )


def wish_for(device: object, fallback: object = False) -> Wish:
    names = () if device is None else device if isinstance(device, tuple | list) else (device,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInputError(
            f"device must be a backend's name or a device's id, or several, not {device!r}"
        )
    return Wish(tuple(name.strip().lower() for name in names if name), bool(fallback))
