"""The scheduler: placement applied to live devices, with a count of what it decided."""

import logging
import math
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from hwrt.hardware.discovery import Discovery, backend_of
from hwrt.hardware.protocols import HardwareOperation
from hwrt.hardware.records import Placement, SchedulerStatistics, Survey
from hwrt.scheduling.placement import Candidate, DeviceSettings, Situation, place
from hwrt.values.errors import ConfigError, DeviceUnavailableError, HwrtError, InvalidInputError
from hwrt.values.lru import Lru

logger = logging.getLogger("hwrt")

_REMEMBERED = 1024


class Scheduler:
    """The `HardwareScheduler` that places by config, support, and where the inputs live."""

    def __init__(self, discovery: Discovery, settings: DeviceSettings, source: str) -> None:
        self._discovery, self._settings, self._source = discovery, settings, source
        self._priorities: dict[str, float] = {}
        self._placed: Counter[str] = Counter()
        self._total = self._failed = 0
        self._seconds = 0.0
        self._decisions = Lru[Hashable, Placement](_REMEMBERED)
        self._fallbacks = Lru[Hashable, Placement](_REMEMBERED)

    def check_preferences(self) -> None:
        """Raise if no required device is here, and warn of each preferred one that is passed over."""
        situation, prefer = self._situation(), self._settings.prefer
        if self._settings.required and not situation.named(prefer):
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
        device: str | None = None,
        fallback: bool = False,
    ) -> Placement:
        start = time.perf_counter()
        self._total += 1
        try:
            survey = operation.survey(inputs)
            placement = self.place(survey, device, fallback)
        except HwrtError:
            self._failed += 1
            raise
        finally:
            self._seconds += time.perf_counter() - start
        self._placed[placement.device_id] += 1
        return placement

    def place(self, survey: Survey, device: str | None = None, fallback: bool = False) -> Placement:
        """Decide without counting an operation. A fallback is logged the first time."""
        if not (device is None or isinstance(device, str)):
            raise InvalidInputError(f"device must be a backend's name or a device's id, not {device!r}")
        online = [id for id, each in self._discovery.devices.items() if each.is_available()]
        question = (survey, device, fallback, *online)
        if placement := self._decisions.use(question):
            return placement
        placement = place(survey, self._situation(), device and device.strip().lower(), fallback)
        if placement.fell_back and not self._fallbacks.use(key := (survey.name, placement.devices)):
            self._fallbacks.keep(key, placement)
            logger.warning("%s falls back. %s", survey.name, "; ".join(placement.reasons))
        return self._decisions.keep(question, placement)

    def record_failure(self, placement: Placement) -> None:
        self._failed += 1

    def statistics(self) -> SchedulerStatistics:
        devices = self._discovery.devices
        return SchedulerStatistics(
            total_operations=self._total,
            operations_per_device={device_id: self._placed[device_id] for device_id in devices},
            failed_operations=self._failed,
            mean_scheduling_us=1e6 * self._seconds / max(self._total, 1),
            utilization={device_id: device.status().utilization for device_id, device in devices.items()},
        )

    def update_priorities(self, priorities: Mapping[str, float]) -> None:
        known = {name for report in self._discovery.reports() for name in (report.id, report.backend)}
        for name, weight in priorities.items():
            if name not in known:
                raise ConfigError(f"{name!r} is no device or backend. There are: {', '.join(sorted(known))}")
            if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
                raise ConfigError(f"the priority of {name} must be a finite number from 0 up, not {weight!r}")
        self._priorities |= priorities
        self._decisions.clear()

    def _situation(self) -> Situation:
        weight = self._priorities.get
        candidates = [
            Candidate(id, device.hardware_type, device.capabilities, weight(id, weight(backend_of(id), 1.0)))
            for id, device in self._discovery.devices.items()
            if device.is_available()
        ]
        unusable = self._discovery.failures
        if len(candidates) < len(self._discovery.devices):
            unusable = self._discovery.reports()
        missing = {report.id: report.reason for report in unusable if report.reason}
        return Situation(candidates, self._settings, missing, self._source)
