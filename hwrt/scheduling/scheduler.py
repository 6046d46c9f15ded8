"""The scheduler: placement applied to live devices, with a history and a count of what it decided."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Protocol

from hwrt.hardware.discovery import DeviceReport, backend_of
from hwrt.hardware.limits import Limits
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.protocols import HardwareDevice, HardwareOperation
from hwrt.hardware.types import DeviceStatus, Estimate, Placement, SchedulerStatistics, Survey
from hwrt.scheduling.earliest_finish import is_stale
from hwrt.scheduling.history import STABLE, History, KindHistory, ScaledHistory
from hwrt.scheduling.placement import DeviceRequest, names_for, place
from hwrt.scheduling.settings import DeviceSettings, SchedulerSettings
from hwrt.scheduling.state import Candidate, SchedulerState
from hwrt.values.dtypes import DType
from hwrt.values.errors import ConfigError, DeviceUnavailableError, HwrtError, InvalidInputError, describe
from hwrt.values.lru import Lru

logger = logging.getLogger("hwrt")

_LOGGED_FALLBACKS = 256
_SMALL_BYTES = 1 << 20
"""Work that needs less memory is tried without asking what is free, unless the config sets a limit."""
_AMPLE = 8
"""Memory plays no part in a decision where this many times the call's need is free."""


class DeviceView(Protocol):
    """What the scheduler reads of a device's supervisor."""

    device: HardwareDevice
    limits: Limits

    @property
    def is_online(self) -> bool: ...

    @property
    def reclaimable(self) -> int:
        """Bytes that programs hold there, and would give up if memory ran out."""

    def status(self) -> DeviceStatus: ...

    def recently_had_room(self, size: int) -> bool: ...

    def queue_us(self, level: float, run_us: float) -> float:
        """Estimate how long a call of this priority and length would wait."""


class Trial(Enum):
    """Whether a call can be sent to a device in order to measure it there."""

    READY = auto()
    PREPARING = auto()
    """Not yet: its program is being linked there in the background."""
    IMPOSSIBLE = auto()


class Scheduler:
    """The `HardwareScheduler` that sends each call to the device that is expected to finish it first.

    It reads the devices' queues, memory and limits into a `SchedulerState`, and passes that to the pure
    function `place`. It also owns the timing history, and counts its decisions.
    """

    def __init__(
        self,
        views: Mapping[str, DeviceView],
        reports: Callable[[], Sequence[DeviceReport]],
        devices: DeviceSettings,
        settings: SchedulerSettings,
        source: str,
    ) -> None:
        self.history, self.settings = History(), settings
        self.policy: PlacementPolicy | None = None
        self._has_policy_failed = False
        self.placement_counts: Counter[str] = Counter()
        self.epoch = 0
        """Rises when decisions that were made before no longer hold."""
        self._views, self._reports, self._devices, self._source = views, reports, devices, source
        self._priorities = dict(devices.priority)
        self._unplaced = self._failed = 0
        self._seconds = 0.0
        self._fallbacks = Lru[Hashable, Placement](_LOGGED_FALLBACKS)

    def check_preferences(self) -> None:
        """Raise if no required device is here, and warn of each preferred one that is passed over."""
        state, prefer = self._state(Survey("the config", {})), self._devices.prefer
        if self._devices.required and not state.named(prefer):
            raise DeviceUnavailableError(state.explain_absence(prefer, f"required by {self._source}"))
        for name in prefer:
            if state.named([name]):
                break
            logger.warning("%s", state.explain_absence([name], f"preferred by {self._source}"))

    def schedule_operation(
        self,
        operation: HardwareOperation,
        inputs: Sequence[Any],
        *,
        device: str | Sequence[str] | None = None,
        fallback: bool = False,
        priority: float = 0,
    ) -> Placement:
        return self.schedule(operation.survey(inputs), device_request(device, fallback), priority)[0]

    def schedule(
        self,
        survey: Survey,
        request: DeviceRequest,
        priority: float = 0,
        prepare_trial: Callable[[Placement], Trial] = lambda placement: Trial.READY,
        is_new: bool = True,
        other_sizes: ScaledHistory | None = None,
    ) -> tuple[Placement, bool]:
        """Place a call that is going to run, and count it if it `is_new`.

        It may be sent to another device as a trial, if `prepare_trial` says that one is ready. The second
        result says whether calls like it may reuse the placement while its device is idle.
        """
        start, history = time.perf_counter(), self.history_of(survey)
        try:
            state, is_waiting = self._state(survey, priority, True, other_sizes), False
            while (placement := place(survey, state, request)).is_trial:
                if (trial := prepare_trial(placement)) is Trial.READY:
                    break
                is_waiting |= trial is Trial.PREPARING
                state = replace(state, no_trials=state.no_trials | {"+".join(placement.devices)})
        except HwrtError:
            self._unplaced += is_new
            raise
        finally:
            self._seconds += time.perf_counter() - start
        self.placement_counts[placement.devices[0]] += is_new
        self._log_fallback(survey, placement)
        is_learning = placement.is_trial or is_waiting
        if history is not None:
            learned = history.timings.get("+".join(placement.devices))
            history.is_settled = not is_learning and learned is not None and len(learned.runs) >= STABLE
            if placement.is_trial:
                self._pay_for_trial(history, placement, state)
        return placement, not is_learning and self._is_lasting(state, request)

    def place(
        self, survey: Survey, request: DeviceRequest, other_sizes: ScaledHistory | None = None
    ) -> Placement:
        """Decide where work would run, without counting it and without trials."""
        placement = place(survey, self._state(survey, other_sizes=other_sizes), request)
        self._log_fallback(survey, placement)
        return placement

    def named_below(self, precision: DType, survey: Survey, request: DeviceRequest) -> list[str]:
        """Return the online devices that are named for this work, but compute below `precision`."""
        if not (request.devices or self._devices.prefer or self._devices.rules or self._devices.allow):
            return []
        state = self._state(Survey(survey.name, {}))
        named = state.named(names_for(survey, state, request, precision))
        return [each.id for each in named if not each.capabilities.computes_in(precision)]

    def history_of(self, survey: Survey) -> KindHistory | None:
        return self.history.of(survey.kind) if survey.kind and self.settings.learn else None

    def forget_decisions(self) -> None:
        self.epoch += 1

    def record_failure(self, placement: Placement) -> None:
        self._failed += 1

    def statistics(self) -> SchedulerStatistics:
        total = self.placement_counts.total() + self._unplaced
        return SchedulerStatistics(
            total_operations=total,
            operations_per_device={device_id: self.placement_counts[device_id] for device_id in self._views},
            failed_operations=self._failed + self._unplaced,
            mean_scheduling_us=1e6 * self._seconds / max(total, 1),
            utilization={id: view.status().utilization for id, view in self._views.items()},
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

    def _ask_policy(self, work: Survey, candidates: Sequence[Estimate]) -> tuple[str, str] | None:
        """Ask the plugin's policy. If it fails, that is logged once and hwrt's own choice stands."""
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

    def _log_fallback(self, survey: Survey, placement: Placement) -> None:
        if placement.fell_back and not self._fallbacks.touch(key := (survey.name, placement.devices)):
            self._fallbacks.put(key, placement)
            logger.warning("%s falls back. %s", survey.name, "; ".join(placement.reasons))

    def _is_lasting(self, state: SchedulerState, request: DeviceRequest) -> bool:
        """Whether a decision owed nothing to a queue, to scarce memory or to a plugin's policy."""
        eligible = (
            state.named(request.devices) if request.devices and not request.fallback else state.candidates
        )
        return self.policy is None and not any(each.queue_us or each.free is not None for each in eligible)

    def _pay_for_trial(self, history: KindHistory, placement: Placement, state: SchedulerState) -> None:
        tried, *others = placement.candidates
        best_us = min(each.finish_us for each in others if each.finish_us is not None)
        history.credit_us = max(history.credit_us - max((tried.finish_us or 0) - best_us, 0), 0)
        if (learned := state.learned.get(tried.device_id)) and is_stale(learned):
            history.timings.pop(tried.device_id, None)
            history.credit_us = 0

    def _state(
        self,
        survey: Survey,
        priority: float = 0,
        may_try: bool = False,
        other_sizes: ScaledHistory | None = None,
    ) -> SchedulerState:
        """Take the snapshot of the devices and the history that placement is a pure function of."""
        history = self.history_of(survey) if self.settings.mode == "adaptive" else None
        learned = history.learned() if history else {}
        if history and other_sizes:
            learned = other_sizes.complete(learned, survey.forecasts)
        weight, is_fixed = self._priorities.get, self.settings.mode == "fixed"
        least = 0 if self._devices.memory_limit else _SMALL_BYTES
        candidates = []
        for id, view in self._views.items():
            if view.is_online:
                device, forecast, free, power = view.device, survey.forecasts.get(id), None, None
                needed = forecast.memory if forecast else 0
                may_be_scarce = needed > least and not view.recently_had_room(_AMPLE * needed)
                if may_be_scarce or survey.requirements.performance.power_limit:
                    status = view.status()
                    usage, power = status.memory_usage, status.power_consumption
                    free = None if usage is None else usage.total if is_fixed else usage.free
                    if forecast and free is not None and free < forecast.memory and not is_fixed:
                        free += view.reclaimable
                    # Ample room is as good as unknown room, and lets the decision be used again.
                    free = None if free is None or not forecast or free > _AMPLE * needed else free
                run_us = learned[id].run_us if id in learned else forecast.run_us if forecast else math.inf
                queue_us = 0.0 if is_fixed else view.queue_us(priority, run_us)
                rank = weight(id, weight(backend_of(id), 1.0))
                candidates.append(
                    Candidate(
                        id,
                        device.hardware_type,
                        device.capabilities,
                        rank,
                        view.limits,
                        queue_us,
                        free,
                        power,
                    )
                )
        missing = {report.id: report.reason for report in self._reports() if report.reason}
        credit_us = history.credit_us if history and may_try else None
        ask_policy = None if self.policy is None else self._ask_policy
        return SchedulerState(
            candidates, self._devices, missing, self._source, learned, credit_us, is_fixed, ask_policy
        )


def device_request(device: object, fallback: object = False) -> DeviceRequest:
    names = () if device is None else device if isinstance(device, tuple | list) else (device,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInputError(
            f"device must be a backend's name or a device's id, or several, not {device!r}"
        )
    return DeviceRequest(tuple(name.strip().lower() for name in names if name), bool(fallback))
