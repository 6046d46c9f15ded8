"""Give the scheduler what is known of the devices: stored times, and limits that are measured once."""

import hashlib
import logging
import platform
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import numpy as np

from hwrt.hardware.host import host_cores, processor_name
from hwrt.hardware.limits import Limits, MeasuredDevice
from hwrt.hardware.worker import Worker
from hwrt.scheduling.history import History
from hwrt.scheduling.settings import SchedulerSettings
from hwrt.stations.station import Owner, Station
from hwrt.values.errors import DeviceLostError, HwrtError
from hwrt.values.version import VERSION

if TYPE_CHECKING:
    from hwrt.scheduling.store import Store

logger = logging.getLogger("hwrt")

SAVE_EVERY_S = 60.0
_PATIENCE_S = 5.0
"""How long a call waits for measurements, before it goes by what the devices declare."""


class Calibration:
    """All of it happens at the first call that needs it, so that opening a runtime stays quick."""

    def __init__(
        self,
        stations: Mapping[str, Station],
        versions: Mapping[str, str],
        history: History,
        settings: SchedulerSettings,
        cache_dir: Path,
        host: Worker,
        owner: Owner,
    ) -> None:
        self._stations, self._versions, self._history, self._settings = stations, versions, history, settings
        self._cache_dir, self._host, self._owner = cache_dir, host, owner
        self._store: Store | None = None
        self._is_recalled = not settings.persist
        self._unmeasured: set[str] = set()
        self._is_waived = False
        self._unsaved: dict[str, Limits] = {}
        self._round: anyio.Event | None = None
        self._saved_at = owner.loop.now()
        for station in stations.values():
            self.expect(station)

    @property
    def is_complete(self) -> bool:
        return self._is_recalled and (self._is_waived or not self._unmeasured) and self._round is None

    def expect(self, station: Station) -> None:
        """Measure a device before its first run. The figures of one that joined late are not stored."""
        if self._settings.measure and isinstance(station.device, MeasuredDevice):
            self._unmeasured.add(station.id)

    def waive(self) -> None:
        """From now on, go by stored limits, and else by those that a device declares."""
        self._is_waived = True

    async def prepare(self, stations: Iterable[Station]) -> None:
        """Measure those that lack limits. One that is busy would measure wrongly, and is left for later."""
        stations = list(stations)
        if self._round is None and self._is_recalled and not any(map(self._is_due, stations)):
            return
        with anyio.move_on_after(_PATIENCE_S):
            while self._round is not None:
                await self._round.wait()
            if not self._is_recalled or any(map(self._is_due, stations)):
                self._round = ended = anyio.Event()
                self._owner.spawn(lambda: self._run_round(stations, ended))
                await ended.wait()

    async def measure(self, station: Station, again: bool = False) -> None:
        self._unmeasured.discard(station.id)
        if not isinstance(station.device, MeasuredDevice):
            return
        try:
            watchdog = station.watchdog
            limits = await watchdog.wait_for(station.device.measure(watchdog.note_progress, again))
        except HwrtError as error:
            logger.info("%s cannot be measured: %s", station.id, error)
            if isinstance(error, DeviceLostError):
                station.note_failure(error)
            return
        station.limits = limits
        if station.id in self._versions:
            self._unsaved[station.id] = limits
        self._owner.note_change()

    def save_now_and_then(self, now: float) -> None:
        if self._store is not None and now > self._saved_at + SAVE_EVERY_S:
            self._saved_at = now
            self._owner.spawn(self.save)

    async def save(self) -> None:
        rows, limits, store = self._history.fresh_rows(), self._unsaved, self._store
        self._unsaved = {}
        if store is not None and (rows or limits):
            await Worker.once("history", lambda: store.save(rows, limits))

    def _is_due(self, station: Station) -> bool:
        is_wanted = station.id in self._unmeasured and not self._is_waived
        return is_wanted and station.is_online and station.watchdog.is_idle

    async def _run_round(self, stations: list[Station], ended: anyio.Event) -> None:
        try:
            if not self._is_recalled:
                self._is_recalled = True
                await self._recall()
            for station in filter(self._is_due, stations):  # One at a time, as they may share cores.
                await self.measure(station)
        finally:
            self._round = None
            ended.set()

    async def _recall(self) -> None:
        self._store = store = await self._host.call(self._open_store)
        rows, limits = await self._host.call(store.load)
        self._history.adopt(rows)
        for device_id in self._unmeasured & limits.keys():
            self._stations[device_id].limits = limits[device_id]
            self._unmeasured.remove(device_id)
        self._owner.note_change()

    def _open_store(self) -> "Store":
        from hwrt.scheduling.store import Store

        machine = VERSION, np.__version__, platform.python_version(), processor_name(), host_cores()
        fingerprints = {}
        for id in self._versions:
            has = self._stations[id].device.capabilities
            traits = asdict(has) | {"dtypes": sorted(map(str, has.dtypes)), "features": sorted(has.features)}
            del traits["exact_weights"]
            text = repr((machine, self._versions[id], traits))
            fingerprints[id] = f"{id} {hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return Store(self._cache_dir, fingerprints)
