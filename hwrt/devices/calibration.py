"""Give the scheduler the stored timing history, and each device's limits, which are measured once."""

import hashlib
import logging
import platform
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import numpy as np

from hwrt.devices.registry import DeviceRegistry
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.hardware.host import host_cores, processor_name
from hwrt.hardware.limits import Limits, MeasuredDevice
from hwrt.hardware.types import Feature
from hwrt.hardware.worker import Worker
from hwrt.scheduling.history import History
from hwrt.scheduling.settings import SchedulerSettings
from hwrt.values.errors import DeviceLostError, HwrtError
from hwrt.values.version import VERSION

if TYPE_CHECKING:
    from hwrt.scheduling.store import Store

logger = logging.getLogger("hwrt")

SAVE_EVERY_S = 60.0
_PATIENCE_S = 5.0
"""How long a call waits for measurements, before it goes by what the devices declare."""


class Calibration:
    """Loads the stored history and limits, measures the devices that have none, and saves both.

    All of it happens at the first call that needs it, so that opening a runtime stays quick.
    """

    def __init__(
        self,
        devices: DeviceRegistry,
        history: History,
        settings: SchedulerSettings,
        cache_dir: Path,
        pool: Worker,
    ) -> None:
        self._devices, self._history, self._settings = devices, history, settings
        self._cache_dir, self._pool = cache_dir, pool
        self._versions: dict[str, str] = {}
        self._store: Store | None = None
        self._is_loaded = not settings.persist
        self._unmeasured: set[str] = set()
        self._is_waived = False
        self._unsaved: dict[str, Limits] = {}
        self._round: anyio.Event | None = None
        self.next_save_at = devices.loop.now() + SAVE_EVERY_S

    @property
    def is_complete(self) -> bool:
        return self._is_loaded and (self._is_waived or not self._unmeasured) and self._round is None

    def expect(self, supervisor: DeviceSupervisor, version: str | None = None) -> None:
        """Have a device measured before its first run. Its figures are stored only if it has a `version`."""
        if version is not None:
            self._versions[supervisor.id] = version
        # Measuring links some dozens of programs, which a device that compiles subgraphs is slow at.
        is_quick = isinstance(supervisor.device, MeasuredDevice) and not supervisor.has(Feature.SUBGRAPHS)
        if self._settings.measure and is_quick:
            self._unmeasured.add(supervisor.id)

    def waive(self) -> None:
        """From now on, go by stored limits, and else by those that a device declares."""
        self._is_waived = True

    async def prepare(self, supervisors: Iterable[DeviceSupervisor]) -> None:
        """Measure those that lack limits. One that is busy would measure wrongly, and is left for later."""
        supervisors = list(supervisors)
        if self._round is None and self._is_loaded and not any(map(self._is_due, supervisors)):
            return
        with anyio.move_on_after(_PATIENCE_S):
            while self._round is not None:
                await self._round.wait()
            if not self._is_loaded or any(map(self._is_due, supervisors)):
                self._round = ended = anyio.Event()
                self._devices.tasks.spawn(lambda: self._run_round(supervisors, ended))
                await ended.wait()

    async def measure(self, supervisor: DeviceSupervisor, again: bool = False) -> None:
        self._unmeasured.discard(supervisor.id)
        if not isinstance(supervisor.device, MeasuredDevice):
            return
        try:
            watchdog = supervisor.watchdog
            measuring = supervisor.device.measure(watchdog.note_progress, again)
            limits = await watchdog.wait_for(measuring, is_link=True)  # It links small programs.
        except HwrtError as error:
            logger.info("%s cannot be measured: %s", supervisor.id, error)
            if isinstance(error, DeviceLostError):
                supervisor.note_failure(error)
            return
        supervisor.limits = limits
        if supervisor.id in self._versions:
            self._unsaved[supervisor.id] = limits
        self._devices.note_change()

    def save_soon(self) -> None:
        self.next_save_at = self._devices.loop.now() + SAVE_EVERY_S
        if not self._devices.tasks.is_closed:
            self._devices.tasks.spawn(self.save)

    async def save(self) -> None:
        rows, limits, store = self._history.fresh_rows(), self._unsaved, self._store
        self._unsaved = {}
        if store is not None and (rows or limits):
            await Worker.once("history", lambda: store.save(rows, limits))

    def _is_due(self, supervisor: DeviceSupervisor) -> bool:
        is_wanted = supervisor.id in self._unmeasured and not self._is_waived
        return is_wanted and supervisor.is_online and supervisor.watchdog.is_idle

    async def _run_round(self, supervisors: list[DeviceSupervisor], ended: anyio.Event) -> None:
        try:
            if not self._is_loaded:
                self._is_loaded = True
                await self._load()
            for supervisor in filter(self._is_due, supervisors):  # One at a time, as they may share cores.
                await self.measure(supervisor)
        finally:
            self._round = None
            ended.set()

    async def _load(self) -> None:
        self._store = store = await self._pool.call(self._open_store)
        rows, limits = await self._pool.call(store.load)
        self._history.adopt(rows)
        for device_id in self._unmeasured & limits.keys():
            self._devices[device_id].limits = limits[device_id]
            self._unmeasured.remove(device_id)
        self._devices.note_change()

    def _open_store(self) -> "Store":
        from hwrt.scheduling.store import Store

        machine = VERSION, np.__version__, platform.python_version(), processor_name(), host_cores()
        fingerprints = {}
        for id in self._versions:
            has = self._devices[id].device.capabilities
            traits = asdict(has) | {"dtypes": sorted(map(str, has.dtypes)), "features": sorted(has.features)}
            del traits["exact_weights"], traits["parameters"], traits["accuracy"]
            text = repr((machine, self._versions[id], traits))
            fingerprints[id] = f"{id} {hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return Store(self._cache_dir, fingerprints)
