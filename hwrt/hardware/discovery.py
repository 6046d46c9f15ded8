"""Load the plugins and open their devices, so that one that fails harms no other."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, Any

import anyio
from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat
from pydantic_core import PydanticKnownError

from hwrt.hardware import hooks
from hwrt.hardware.backend import DriverBackend
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.hardware.plugin import Plugin, PluginSettingError, load_plugin, require_backend
from hwrt.hardware.protocols import HardwareBackend, HardwareDevice
from hwrt.hardware.timeouts import time_limit
from hwrt.hardware.types import HardwareConfig
from hwrt.hardware.worker import Worker
from hwrt.values.errors import ConfigError, DeviceUnavailableError, HwrtError, describe
from hwrt.values.settings import Names, Section, SettingError

logger = logging.getLogger("hwrt")


def _table(value: Any) -> Any:
    if not isinstance(value, dict):
        raise PydanticKnownError("extra_forbidden")
    return value


class PluginSettings(Section):
    """The `[plugins]` table. Each table inside it belongs to the plugin of that name."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[dict[str, Any], BeforeValidator(_table)]] = Field(init=False)

    disable: Names = ()
    """Entry points that are never imported."""
    timeout: PositiveFloat = 60.0
    """Seconds that a plugin gets to load, and again to open its devices."""

    @property
    def tables(self) -> dict[str, dict[str, Any]]:
        return self.model_extra or {}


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
    options: dict[str, Any] = field(default_factory=dict)
    """By backend."""
    entries: list[EntryPoint] = field(default_factory=list)
    plugins: dict[str, Plugin] = field(default_factory=dict)
    left_out: dict[EntryPoint, str] = field(default_factory=dict)
    _refusals: list[SettingError] = field(default_factory=list)

    async def load_plugins(self, extra: Sequence[HardwareBackend]) -> None:
        """Load every entry point that is not disabled, and collect their backends and `extra`."""
        found = await Worker.once("plugin search", lambda: list(entry_points(group=hooks.GROUP)))
        self.entries = sorted(found, key=lambda entry: entry.name.lower())
        loaded: dict[str, Plugin] = {}

        async def load(entry: EntryPoint, name: str) -> None:
            with self._isolated(entry.name, entry.name):
                if name in self.settings.disable:
                    raise DeviceUnavailableError("disabled by config")
                if (first := next(each for each in found if each.name.lower() == name)) is not entry:
                    raise HwrtError(f"{entry.value} has the same entry point name as {first.value}")
                table = self.settings.tables.get(name, {})
                try:
                    loaded[name] = await Worker.once(f"plugin {name}", lambda: load_plugin(entry, table))
                except PluginSettingError as error:
                    self._refusals.append(error)
                    self.left_out[entry] = str(error)
                return
            self.left_out[entry] = str(self.failures[-1].reason)

        async with anyio.create_task_group() as tasks:
            for entry in found:
                tasks.start_soon(load, entry, entry.name.lower())
        self.plugins = dict(sorted(loaded.items()))

        # Where two backends claim a name, the plugin that is named after it keeps it.
        offers = [(name, backend) for name, plugin in self.plugins.items() for backend in plugin.backends]
        offers.sort(key=lambda offer: offer[0] != offer[1].name)
        for plugin, backend in [*((backend.name, backend) for backend in extra), *offers]:
            with self._isolated(plugin, plugin):
                require_backend(backend)
                if self.backends.setdefault(backend.name, backend) is not backend:
                    raise HwrtError(f"another plugin has a backend named {backend.name!r} already")
        self._warn_of_stray_kernels()

    def kernels_for(self, backend: str) -> tuple[ExtraKernel, ...]:
        return tuple(
            each for plugin in self.plugins.values() for each in plugin.kernels if each.backend == backend
        )

    def _warn_of_stray_kernels(self) -> None:
        """A backend that is merely absent is no cause: a plugin may have kernels for many."""
        for plugin in self.plugins.values():
            for name in sorted({each.backend for each in plugin.kernels}.intersection(self.backends)):
                if not isinstance(self.backends[name], DriverBackend):
                    logger.warning(
                        "%s has no driver, so the kernels that %s has for it are left out", name, plugin.name
                    )

    def validate(self, sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return each backend's options.

        A section that it refuses is the user's to fix, so that is raised.
        """
        options, refusals = {}, list(self._refusals)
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
        self.options = self.validate(sections)

        async def open_backend(name: str) -> None:
            with self._isolated(name, name):
                if reason := excluded(name):
                    raise DeviceUnavailableError(reason)
                device_ids = list(await self.backends[name].discover_devices())
                if not device_ids:
                    raise DeviceUnavailableError("it found no device")
                for device_id in device_ids:
                    tasks.start_soon(self.open_device, name, device_id, config_for, excluded)

        async with anyio.create_task_group() as tasks:
            for name in self.options:
                tasks.start_soon(open_backend, name)
        for device_id in sorted(self.devices):  # so that their order does not depend on which opened first
            self.devices[device_id] = self.devices.pop(device_id)

    async def open_device(
        self,
        name: str,
        device_id: str,
        config_for: Callable[[str], HardwareConfig],
        excluded: Callable[[str], str | None],
    ) -> None:
        with self._isolated(device_id, name):
            if backend_of(device_id) != name:
                raise HwrtError(f"a device's id must start with '{name}:'")
            if device_id in self.devices:
                raise HwrtError("another device has had this id")
            if reason := excluded(device_id):
                raise DeviceUnavailableError(reason)
            config = replace(
                config_for(device_id), options=self.options[name], kernels=self.kernels_for(name)
            )
            device = await self.backends[name].create_device(config)
            await device.initialize(config)
            self.devices[device_id] = device

    @contextmanager
    def _isolated(self, subject: str, backend: str) -> Iterator[None]:
        """Turn a failure or a hang of the block into a report. Missing hardware is no cause for a warning."""
        reason, level = None, logging.WARNING
        with time_limit(self.settings.timeout) as scope:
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
