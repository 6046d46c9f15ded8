"""Load the plugins and open their devices, so that one that fails harms no other."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import anyio
import pluggy
from pydantic import PositiveFloat

from hwrt.hardware import hooks
from hwrt.hardware.protocols import HardwareBackend, HardwareDevice
from hwrt.hardware.records import HardwareConfig
from hwrt.hardware.worker import Worker
from hwrt.values.errors import ConfigError, DeviceUnavailableError, HwrtError, describe
from hwrt.values.settings import Names, Section, SettingError

logger = logging.getLogger("hwrt")


class PluginSettings(Section):
    """The `[plugins]` table."""

    disable: Names = ()
    """Entry points that are never imported."""
    timeout: PositiveFloat = 15.0
    """Seconds that a plugin gets to load, and again to open its devices."""


@dataclass(frozen=True)
class DeviceReport:
    """A device, or a backend or plugin that gave none. `id` is then the backend's name."""

    id: str
    backend: str
    available: bool
    reason: str | None = None


@dataclass
class Discovery:
    """What was found: working backends and devices, and a report for each that does not work."""

    settings: PluginSettings
    backends: dict[str, HardwareBackend] = field(default_factory=dict)
    devices: dict[str, HardwareDevice] = field(default_factory=dict)
    failures: list[DeviceReport] = field(default_factory=list)

    async def load_plugins(self, extra: Sequence[HardwareBackend]) -> None:
        """Collect the backends of every entry point, and `extra`."""
        found = await Worker.once("plugin search", lambda: list(entry_points(group=hooks.GROUP)))
        loaded: dict[EntryPoint, list[HardwareBackend]] = {}

        async def load(entry: EntryPoint) -> None:
            with self._isolated(entry.name, entry.name):
                loaded[entry] = await Worker.once(f"plugin {entry.name}", lambda: _backends_of(entry))

        async with anyio.create_task_group() as tasks:
            for entry in found:
                if entry.name.lower() in self.settings.disable:
                    self.failures.append(DeviceReport(entry.name, entry.name, False, "disabled by config"))
                else:
                    tasks.start_soon(load, entry)

        # Where two backends claim a name, the plugin that is named after it keeps it.
        offers = [(entry.name, backend) for entry in found for backend in loaded.get(entry, ())]
        offers.sort(key=lambda offer: offer[0] != offer[1].name)
        for plugin, backend in [*((backend.name, backend) for backend in extra), *offers]:
            with self._isolated(plugin, plugin):
                _require_usable(backend)
                if self.backends.setdefault(backend.name, backend) is not backend:
                    raise HwrtError(f"another plugin has a backend named {backend.name!r} already")

    def validate(self, sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Each backend's options. A section that it refuses is the user's to fix, so that is raised."""
        options, refusals = {}, []
        for name, backend in self.backends.items():
            with self._isolated(name, name):
                try:
                    options[name] = backend.validate_config(sections.get(name, {}))
                except SettingError as error:
                    refusals.append(SettingError(("backends", name, *error.key), error.problem))
                except ConfigError as error:
                    refusals.append(SettingError(("backends", name), f"is not valid: {error}"))
        if refusals:
            raise refusals[0]
        return options

    async def open_devices(
        self,
        sections: Mapping[str, Mapping[str, Any]],
        config_for: Callable[[str], HardwareConfig],
        excluded: Callable[[str], str | None],
    ) -> None:
        """`excluded` gives the reason why a backend or a device is not to be touched, if there is one."""
        options = self.validate(sections)

        async def open_device(name: str, device_id: str) -> None:
            with self._isolated(device_id, name):
                if backend_of(device_id) != name:
                    raise HwrtError(f"a device's id must start with '{name}:'")
                if reason := excluded(device_id):
                    raise DeviceUnavailableError(reason)
                config = replace(config_for(device_id), options=options[name])
                device = await self.backends[name].create_device(config)
                await device.initialize(config)
                self.devices[device_id] = device

        async def open_backend(name: str) -> None:
            with self._isolated(name, name):
                if reason := excluded(name):
                    raise DeviceUnavailableError(reason)
                device_ids = list(await self.backends[name].discover_devices())
                if not device_ids:
                    raise DeviceUnavailableError("it found no device")
                for device_id in device_ids:
                    tasks.start_soon(open_device, name, device_id)

        async with anyio.create_task_group() as tasks:
            for name in options:
                tasks.start_soon(open_backend, name)
        for device_id in sorted(self.devices):  # so that their order does not depend on which opened first
            self.devices[device_id] = self.devices.pop(device_id)

    @contextmanager
    def _isolated(self, subject: str, backend: str) -> Iterator[None]:
        """Turn a failure or a hang of the block into a report. Missing hardware is no cause for a warning."""
        reason, level = None, logging.WARNING
        with anyio.move_on_after(self.settings.timeout) as scope:
            try:
                yield
            except DeviceUnavailableError as error:
                reason, level = str(error), logging.INFO
            except (Exception, SystemExit) as error:
                reason = describe(error)
        if scope.cancelled_caught:
            reason = f"it did not answer within {self.settings.timeout:g} s (plugins.timeout)"
        if reason is not None:
            reason = " ".join(reason.split())
            logger.log(level, "%s is left out: %s", subject, reason)
            self.failures.append(DeviceReport(subject, backend, False, reason))


def backend_of(device_id: str) -> str:
    return device_id.partition(":")[0]


def _backends_of(entry: EntryPoint) -> list[HardwareBackend]:
    plugin = entry.load()
    version = getattr(plugin, "HWRT_API_VERSION", None)
    if version != hooks.API_VERSION:
        raise HwrtError(f"its HWRT_API_VERSION is {version!r}, but this hwrt has version {hooks.API_VERSION}")
    # A manager of its own, because pluggy stops a hook call at the first plugin that raises.
    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    manager.register(plugin, entry.name)
    manager.check_pending()
    backends = [backend for result in manager.hook.hwrt_backends() for backend in result]
    for backend in backends:
        _require_usable(backend)
    return backends


def _require_usable(backend: object) -> None:
    if not isinstance(backend, HardwareBackend):
        raise HwrtError(f"{backend!r} is not a HardwareBackend")
    if not backend.name or backend.name != backend.name.lower() or ":" in backend.name:
        raise HwrtError(f"a backend's name must be in lower case and have no colon, unlike {backend.name!r}")
