"""What the parts of one open runtime share."""

import logging
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial

import anyio

from hwrt.bricks.base import Brick
from hwrt.hardware.changing import ChangingBackend
from hwrt.hardware.discovery import DeviceReport, Discovery, backend_of
from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareBackend
from hwrt.hardware.worker import Worker
from hwrt.runtime.admission import Admission
from hwrt.runtime.backlog import Backlog
from hwrt.runtime.claims import Claims
from hwrt.runtime.config import Config
from hwrt.runtime.marking import Markings
from hwrt.runtime.shadow import Shadows
from hwrt.runtime.tensors import Tensors
from hwrt.scheduling.placement import Wish
from hwrt.scheduling.scheduler import Scheduler
from hwrt.stations.calibration import Calibration
from hwrt.stations.station import Station
from hwrt.stations.user_code import UserCode
from hwrt.telemetry.recorder import Reading, Recorder
from hwrt.values.errors import RuntimeStateError, describe
from hwrt.values.settings import SettingError

logger = logging.getLogger("hwrt")

FORKED = (
    "this runtime was opened before the process forked, and its threads did not come along. "
    "Open a runtime in each worker, after the fork"
)

_HOST_THREADS = 8
_HOST_GRACE_S = 2.0
_EXPORT_GRACE_S = 5.0


class Session:
    """The devices, threads, tensors and background tasks of a runtime, from its opening to its closing."""

    def __init__(self, config: Config) -> None:
        self.config, self.loop = config, Loop()
        self.host = Worker("host", threads=_HOST_THREADS, depth=_HOST_THREADS)
        self.guests = Worker("guest", threads=_HOST_THREADS, depth=_HOST_THREADS)
        """For callers' own blocking work, which must not hold up tracing and checking."""
        self.user_code = UserCode(config.health.hang_timeout, self.host, self.loop)
        self.admission = Admission(config.scheduler)
        self.discovery = Discovery(config.plugins)
        self.stations: dict[str, Station] = {}
        self.scheduler = Scheduler(
            self.stations, self.reports, config.device, config.scheduler, config.source_of("device", "prefer")
        )
        self.tensors = Tensors(self.stations, self.host)
        self.claims, self.markings = Claims(), Markings()
        self.shadows = Shadows(config.checks, config.cache_dir, self.user_code, self)
        self.telemetry = Recorder(config.telemetry, self._readings)
        self.version = 0
        """Rises when what a device can run, or how fast, changes."""
        self.quarantines = 0
        self.paused_at = 0.0
        """When work that runs on the loop last let other tasks run."""
        self.pid, self._thread = os.getpid(), threading.get_ident()
        self._tasks: dict[anyio.CancelScope, anyio.Event] = {}
        self.backlog = Backlog(self.admission, self.scheduler.placed.total)
        self._calibrate({})

    async def open(self, backends: Sequence[HardwareBackend]) -> None:
        config, discovery = self.config, self.discovery
        await discovery.load_plugins(backends)
        try:
            await discovery.open_devices(config.backends, config.for_device, config.exclusion)
        except SettingError as error:
            raise SettingError(error.key, error.problem, config.source_of(*error.key)) from None
        finally:
            self.stations |= {
                id: Station(device, config.health, self) for id, device in discovery.devices.items()
            }
        self._calibrate({name: backend.version for name, backend in discovery.backends.items()})
        config.warn_of_strangers(discovery)
        self.scheduler.policy = config.policy(discovery)
        self.scheduler.check_preferences()
        if self.telemetry.is_wanted:
            await self.host.call(self.telemetry.open)
        for name, backend in self._changing_backends().items():
            if name in discovery.options and not config.exclusion(name):
                self.spawn(partial(self._welcome, name, backend))

    def require_usable(self) -> None:
        if os.getpid() != self.pid:
            raise RuntimeStateError(FORKED)
        if self.backlog.is_closed:
            raise RuntimeStateError("the runtime is closed")
        if threading.get_ident() != self._thread:
            raise RuntimeStateError("a runtime can be used only on the event loop that opened it")

    def reports(self) -> list[DeviceReport]:
        absences = {id: station.absence() for id, station in self.stations.items()}
        rows = [DeviceReport(id, backend_of(id), reason is None, reason) for id, reason in absences.items()]
        return rows + sorted(self.discovery.failures, key=lambda report: report.id)

    def named(self, wish: Wish) -> list[Station]:
        """The devices that the call names, or else the config, and that are online."""
        names = set(wish.devices or self.config.device.prefer)
        return [each for id, each in self.stations.items() if each.is_online and names & {id, backend_of(id)}]

    def contenders(self, wish: Wish) -> list[Station]:
        """The devices that a call is likely to run on."""
        return self.named(wish) or list(self.stations.values())

    def singles_out(self, brick: Brick) -> bool:
        """Whether a config rule or a plugin's kernel is for this brick, so that it is not fused."""
        return any(brick.name.lower() in rule.bricks for rule in self.config.device.rules) or any(
            each.brick is type(brick) for plugin in self.discovery.plugins.values() for each in plugin.kernels
        )

    def note_change(self) -> None:
        self.version += 1
        self.quarantines = sum(len(station.quarantined) for station in self.stations.values())
        self.scheduler.forget_decisions()

    def spawn(self, function: Callable[[], Awaitable[object]]) -> anyio.CancelScope:
        """Run `function` in the background, until it ends, its scope is cancelled, or the runtime closes."""
        self.require_usable()
        scope = anyio.CancelScope()
        self._tasks[scope] = anyio.Event()

        async def task() -> None:
            try:
                with scope:
                    await function()
            finally:
                self._tasks.pop(scope).set()

        self.loop.spawn(task)
        return scope

    async def close(self) -> None:
        """Cancel the background tasks and shut the devices down. This goes on if the caller is cancelled."""
        self.backlog.close()
        closed = anyio.Event()

        async def wind_down() -> None:
            try:
                for scope in self._tasks:
                    scope.cancel()
                for ended in list(self._tasks.values()):
                    await ended.wait()
                self.host.stop()
                self.guests.stop()
                await self.calibration.save()
                if self.config.telemetry.endpoint is None:
                    self.telemetry.close()
                else:
                    with anyio.move_on_after(_EXPORT_GRACE_S):
                        await Worker.once("telemetry", self.telemetry.close)
                for station in self.stations.values():
                    await station.close()
                await self.user_code.close(_HOST_GRACE_S)
                await self._close_backends()
                with anyio.move_on_after(_HOST_GRACE_S):  # A download is not worth waiting for.
                    await self.host.join()
                    await self.guests.join()
            finally:
                closed.set()

        self.loop.spawn(wind_down)
        with anyio.CancelScope(shield=True):
            await closed.wait()

    def _changing_backends(self) -> dict[str, ChangingBackend]:
        backends = self.discovery.backends.items()
        return {name: backend for name, backend in backends if isinstance(backend, ChangingBackend)}

    async def _welcome(self, name: str, backend: ChangingBackend) -> None:
        config, discovery = self.config, self.discovery
        while True:
            id = await backend.wait_for_device()
            await discovery.open_device(name, id, config.for_device, config.exclusion)
            if id in discovery.devices and id not in self.stations:
                self.stations[id] = Station(discovery.devices[id], config.health, self)
                discovery.failures[:] = [row for row in discovery.failures if row.id != name]  # It had none.
                self.calibration.expect(self.stations[id])
                self.note_change()
                logger.info("%s has joined", id)

    async def _close_backends(self) -> None:
        for name, backend in self._changing_backends().items():
            try:
                with anyio.fail_after(self.config.plugins.timeout):
                    await backend.close()
            except Exception as error:
                logger.warning("%s did not close cleanly: %s", name, describe(error))

    def _calibrate(self, backend_versions: dict[str, str]) -> None:
        config = self.config
        versions = {
            id: repr((backend_versions[backend_of(id)], config.backends.get(backend_of(id))))
            for id in self.stations
        }
        self.calibration = Calibration(
            self.stations,
            versions,
            self.scheduler.history,
            config.scheduler,
            config.cache_dir,
            self.host,
            self,
        )

    def _readings(self) -> Iterator[Reading]:
        for id, station in self.stations.items():
            health, usage = station.health(), station.status().memory_usage
            values = {
                "hwrt.queue.jobs": health.jobs,
                "hwrt.memory.used": usage.used if usage else None,
                "hwrt.memory.pooled": usage.pooled if usage else None,
                "hwrt.memory.limit": usage.total if usage else None,
                "hwrt.device.online": int(station.is_online),
                "hwrt.kernels.quarantined": len(health.quarantined),
                "hwrt.runs": self.scheduler.placed[id],
                "hwrt.budget.misses": health.budget_misses,
                "hwrt.faults": health.faults,
            }
            yield from (Reading(metric, value, id) for metric, value in values.items() if value is not None)
