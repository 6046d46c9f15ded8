"""The whole config, composed of each layer's section."""

import difflib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import platformdirs
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
)

from hwrt.bricks.base import known_bricks
from hwrt.config.checks import CheckSettings
from hwrt.config.named_models import ModelSettings
from hwrt.config.paths import expand
from hwrt.config.serve import ServeSettings
from hwrt.config.sources import CONFIG_VARIABLE, Layers
from hwrt.config.telemetry import TelemetrySettings
from hwrt.devices.health import HealthSettings
from hwrt.hardware.changing import ChangingBackend
from hwrt.hardware.compile_cache import CompileCache
from hwrt.hardware.discovery import Discovery, PluginSettings, backend_of
from hwrt.hardware.policy import PlacementPolicy
from hwrt.hardware.types import HardwareConfig
from hwrt.scheduling.settings import DeviceSettings, SchedulerSettings
from hwrt.values.errors import ConfigError
from hwrt.values.settings import Key, Section, SettingError, Size, explain, suggest

logger = logging.getLogger("hwrt")


class Config(Section):
    """Settings, from the weakest source to the strongest: defaults, a file, the environment, keywords."""

    cache_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path("hwrt"))
    packed_cache_size: Size = Field("20 GiB", validate_default=True)
    cache_compiles_from: NonNegativeFloat = 0.05
    offline: bool = False
    processes: PositiveInt = 1
    drain_timeout: NonNegativeFloat | None = None
    fusion: bool = True
    device: DeviceSettings = Field(default_factory=DeviceSettings)
    scheduler: SchedulerSettings = Field(default_factory=SchedulerSettings)
    checks: CheckSettings = Field(default_factory=CheckSettings)
    health: HealthSettings = Field(default_factory=HealthSettings)
    telemetry: TelemetrySettings = Field(default_factory=TelemetrySettings)
    plugins: PluginSettings = Field(default_factory=PluginSettings)
    serve: ServeSettings = Field(default_factory=ServeSettings)
    backends: dict[str, dict[str, Any]] = Field(default_factory=dict)
    models: dict[str, ModelSettings] = Field(default_factory=dict)

    _layers: Layers = PrivateAttr(default_factory=Layers)

    def __init__(self, path: str | os.PathLike[str] | None = None, /, **settings: Any) -> None:
        layers = Layers()
        if path is not None:
            layers.add_file(_config_file(path, "the config's path"))
        layers.add_environment(type(self).model_fields)
        layers.add(settings, "Config(...)")
        layers.resolve_paths()
        try:
            super().__init__(**layers.table)
        except ValidationError as error:
            fault = explain(error, type(self))
            raise SettingError(fault.key, fault.problem, layers.source_of(fault.key)) from None
        self._layers = layers

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, /, **settings: Any) -> Self:
        """Read a TOML file: `path`, or else the one that `HWRT_CONFIG` names, if it names one."""
        if path is None and CONFIG_VARIABLE in os.environ:
            path = _config_file(os.environ[CONFIG_VARIABLE], CONFIG_VARIABLE)
        return cls(path, **settings)

    def source_of(self, *key: str) -> str:
        """Return the file or variable that set a key."""
        return self._layers.source_of(key) or "the defaults"

    def in_force(self) -> Iterator[tuple[str, Any, str]]:
        """Yield each setting's dotted key, its value as JSON has it, and its source. Secrets are masked."""

        def leaves(key: Key, value: Any) -> Iterator[tuple[str, Any, str]]:
            if isinstance(value, dict) and (value or not key):
                for name, inner in value.items():
                    yield from leaves((*key, name), inner)
            else:
                yield ".".join(key), value, self._layers.sources.get(key, "the defaults")

        return leaves((), self.model_dump(mode="json"))

    def exclusion(self, name: str) -> str | None:
        """Return why a backend or a device is not to be opened, if it is not."""
        key = self.device.exclusion(name)
        return key and f"device.{key} of {self.source_of('device', key)} leaves it out"

    def warn_unknown_backends(self, found: Discovery) -> None:
        """Warn of each backend, device or plugin that a setting names and that is not here."""
        known = {*found.plugins, *found.backends, *found.devices, *(each.id for each in found.failures)}
        device = self.device
        for table, names in (
            (("backends",), self.backends),
            (("plugins",), self.plugins.tables),
            (("plugins", "disable"), self.plugins.disable),
            *(
                (("device", key), getattr(device, key))
                for key in ("memory_limit", "priority", "allow", "deny")
            ),
            (("device", "rules"), [name for rule in device.rules for name in (*rule.use, *rule.deny)]),
        ):
            for name in sorted(set(names) - known):
                may_join = isinstance(found.backends.get(backend_of(name)), ChangingBackend)
                if not may_join and backend_of(name) not in (each.id for each in found.failures):
                    source, key = self.source_of(*table, name), ".".join((*table, name))
                    logger.warning(
                        "%s: %s is ignored, as %r is not here. %s", source, key, name, suggest(name, known)
                    )
        bricks = {kind.__name__.lower() for kind in known_bricks()}
        for name in sorted({name for rule in device.rules for name in rule.bricks} - bricks):
            nearest = difflib.get_close_matches(name, bricks, 1, 0)[0]
            source = self.source_of("device", "rules")
            logger.warning(
                "%s: device.rules names %r, which is no known brick. The nearest is %r.",
                source,
                name,
                nearest,
            )

    def policy(self, found: Discovery) -> PlacementPolicy | None:
        """Return the scheduler of the plugin that `scheduler.plugin` names, if it names one."""
        name, key = self.scheduler.plugin, ("scheduler", "plugin")
        offers = {each.name: each.scheduler for each in found.plugins.values() if each.scheduler is not None}
        if name is None or name in offers:
            return offers.get(name or "")
        reasons = (
            f"it is left out: {why}" for entry, why in found.left_out.items() if entry.name.lower() == name
        )
        cause = next(reasons, f"no plugin of that name brings a scheduler. {suggest(name, offers)}")
        raise SettingError(key, f"cannot be {name!r}: {cause}", self.source_of(*key))

    def for_device(self, device_id: str) -> HardwareConfig:
        limits = self.device.memory_limit
        return HardwareConfig(
            device_id,
            memory_limit=limits.get(device_id, limits.get(backend_of(device_id))),
            queue_depth=self.device.queue_depth,
            processes=self.processes,
            cache_dir=self.cache_dir,
            compile_cache=CompileCache(self.cache_dir, self.packed_cache_size, self.cache_compiles_from),
        )


def _config_file(path: str | os.PathLike[str], subject: str) -> Path:
    """Return the path of a config file.

    A file that exists under the very name is not expanded, since a shell may have done that already.
    """
    try:
        return Path(path if os.path.exists(path) else expand(os.fspath(path)))
    except ValueError as error:
        raise ConfigError(f"{subject} cannot be {os.fspath(path)!r}: {error}") from None
