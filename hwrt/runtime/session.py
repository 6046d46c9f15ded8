"""Open and close the parts of one runtime."""

import logging
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial

import anyio

from hwrt.bricks.base import Brick
from hwrt.checks.shadow import ShadowChecks
from hwrt.compiler.context import CompilerContext
from hwrt.config.model import Config
from hwrt.devices.calibration import Calibration
from hwrt.devices.registry import DeviceRegistry
from hwrt.devices.tasks import BackgroundTasks
from hwrt.devices.user_code import UserCode
from hwrt.hardware.changing import ChangingBackend
from hwrt.hardware.discovery import DeviceReport, Discovery, backend_of
from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareBackend
from hwrt.hardware.worker import Worker
from hwrt.memory.tensors import Tensors
from hwrt.runs.attachments import Attachments
from hwrt.runs.backlog import Backlog
from hwrt.runs.history_hook import HistoryHook
from hwrt.scheduling.scheduler import Scheduler
from hwrt.telemetry.metrics import Reading, read_device
from hwrt.telemetry.recorder import Telemetry
from hwrt.values.errors import RuntimeStateError, describe
from hwrt.values.settings import SettingError

logger = logging.getLogger("hwrt")

FORKED = (
    "this runtime was opened before the process forked, and its threads did not come along. "
    "Open a runtime in each worker, after the fork"
)

_POOL_THREADS = 8
_POOL_GRACE_S = 2.0
_EXPORT_GRACE_S = 5.0

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()

_YIELD_INTERVAL_S = 250e-6
"""Tiny runs in a row let the other tasks run this often."""


class Session:
    """Owns a runtime's devices, threads, tensors and background tasks, from its opening to its closing.

    Only this package sees it. The lower layers are each given the parts that they need.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.loop = config, Loop()
        self.thread: int | None = threading.get_ident()
        """The only thread that may use the runtime. It is `None` after closing, and in a forked child."""
        self.is_forked = False
        self.tasks = BackgroundTasks(self.loop)
        self.internal_pool = Worker("internal", threads=_POOL_THREADS, depth=_POOL_THREADS)
        self.user_pool = Worker("user", threads=_POOL_THREADS, depth=_POOL_THREADS)
        """For callers' own blocking work, which must not hold up tracing and checking."""
        self.discovery = Discovery(config.plugins)
        self.devices = devices = DeviceRegistry(config.health, self.loop, self.tasks)
        source = config.source_of("device", "prefer")
        self.scheduler = scheduler = Scheduler(devices, self.reports, config.device, config.scheduler, source)
        devices.on_change = scheduler.forget_decisions
        self.tensors = Tensors(devices, self.internal_pool)
        user_code = UserCode(config.health.hang_timeout, self.internal_pool, self.loop)
        calibration = Calibration(
            devices, scheduler.history, config.scheduler, config.cache_dir, self.internal_pool
        )
        self.compiler = CompilerContext(
            config, devices, self.tensors, scheduler, calibration, user_code, self._keeps_unfused
        )
        self.shadows = ShadowChecks(config.cache_dir, user_code, self.tasks)
        self.telemetry = Telemetry(config.telemetry, self._readings)
        self.history_hook, self.attachments = HistoryHook(calibration), Attachments()
        self.backlog = Backlog(config.scheduler.limiter("jobs"), scheduler.placement_counts.total)
        self._yielded_at = 0.0
        """When work that runs on the loop last let other tasks run."""
        _sessions.add(self)

    async def open(self, backends: Sequence[HardwareBackend]) -> None:
        config, discovery = self.config, self.discovery
        await discovery.load_plugins(backends)
        try:
            await discovery.open_devices(config.backends, config.for_device, config.exclusion)
        except SettingError as error:
            raise SettingError(error.key, error.problem, config.source_of(*error.key)) from None
        finally:
            for device in discovery.devices.values():
                self.devices.add(device)
        for id, supervisor in self.devices.items():
            name = backend_of(id)
            version = repr((discovery.backends[name].version, config.backends.get(name)))
            self.compiler.calibration.expect(supervisor, version)
        config.warn_unknown_backends(discovery)
        self.scheduler.policy = config.policy(discovery)
        self.scheduler.check_preferences()
        if self.telemetry.is_wanted:
            await self.internal_pool.call(self.telemetry.open)
        for name, backend in self._changing_backends().items():
            if name in discovery.options and not config.exclusion(name):
                self.tasks.spawn(partial(self._add_joining_devices, name, backend))

    async def yield_if_due(self) -> None:
        """Let the other tasks run, unless they have just had their turn."""
        if self.loop.now() > self._yielded_at + _YIELD_INTERVAL_S:
            await self.loop.checkpoint()
            self._yielded_at = self.loop.now()

    def require_usable(self) -> None:
        if self.is_forked:
            raise RuntimeStateError(FORKED)
        if self.thread is None:
            raise RuntimeStateError("the runtime is closed")
        if threading.get_ident() != self.thread:
            raise RuntimeStateError("a runtime can be used only on the event loop that opened it")

    def reports(self) -> list[DeviceReport]:
        reasons = {id: supervisor.offline_reason() for id, supervisor in self.devices.items()}
        rows = [DeviceReport(id, backend_of(id), reason is None, reason) for id, reason in reasons.items()]
        return rows + sorted(self.discovery.failures, key=lambda report: report.id)

    async def close(self) -> None:
        """Cancel the background tasks and shut the devices down. This goes on if the caller is cancelled."""
        self.backlog.close()
        self.thread, self.tasks.is_closed = None, True
        closed = anyio.Event()

        async def shut_down() -> None:
            try:
                await self.tasks.cancel_all()
                self.internal_pool.stop()
                self.user_pool.stop()
                await self.compiler.calibration.save()
                if self.config.telemetry.endpoint is None:
                    self.telemetry.close()
                else:
                    with anyio.move_on_after(_EXPORT_GRACE_S):
                        await Worker.once("telemetry", self.telemetry.close)
                for supervisor in self.devices.values():
                    await supervisor.close()
                await self.compiler.user_code.close(_POOL_GRACE_S)
                await self._close_backends()
                with anyio.move_on_after(_POOL_GRACE_S):  # A download is not worth waiting for.
                    await self.internal_pool.join()
                    await self.user_pool.join()
            finally:
                closed.set()

        self.loop.spawn(shut_down)
        with anyio.CancelScope(shield=True):
            await closed.wait()

    def _keeps_unfused(self, brick: Brick) -> bool:
        return any(brick.name.lower() in rule.bricks for rule in self.config.device.rules) or any(
            each.brick is type(brick) for plugin in self.discovery.plugins.values() for each in plugin.kernels
        )

    def _changing_backends(self) -> dict[str, ChangingBackend]:
        backends = self.discovery.backends.items()
        return {name: backend for name, backend in backends if isinstance(backend, ChangingBackend)}

    async def _add_joining_devices(self, name: str, backend: ChangingBackend) -> None:
        config, discovery = self.config, self.discovery
        while True:
            id = await backend.wait_for_device()
            await discovery.open_device(name, id, config.for_device, config.exclusion)
            if id in discovery.devices and id not in self.devices:
                self.compiler.calibration.expect(self.devices.add(discovery.devices[id]))
                discovery.failures[:] = [row for row in discovery.failures if row.id != name]  # It had none.
                self.devices.note_change()
                logger.info("%s has joined", id)

    async def _close_backends(self) -> None:
        for name, backend in self._changing_backends().items():
            try:
                with anyio.fail_after(self.config.plugins.timeout):
                    await backend.close()
            except Exception as error:
                logger.warning("%s did not close cleanly: %s", name, describe(error))

    def _readings(self) -> Iterator[Reading]:
        for id, each in list(self.devices.items()):
            yield from read_device(each.health(), each.status(), self.scheduler.placement_counts[id])


def _disown_after_fork() -> None:
    for session in _sessions:
        session.thread, session.is_forked = None, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
