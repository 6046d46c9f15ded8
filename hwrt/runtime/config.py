"""The whole config, composed of each layer's section."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, Field, PositiveInt, PrivateAttr, ValidationError

from hwrt.hardware.discovery import PluginSettings, backend_of
from hwrt.hardware.records import HardwareConfig
from hwrt.runtime.config_sources import CONFIG_VARIABLE, Layers
from hwrt.scheduling.placement import DeviceSettings
from hwrt.values.settings import AnyCase, Name, Section, SettingError, explain


class ModelSettings(Section):
    """A `[models.NAME]` table: what `hwrt.llm.load(rt, NAME)` loads, and how."""

    source: str = Field(min_length=1)
    revision: str | None = None
    weights: Annotated[Literal["float32", "float16", "bfloat16", "q8_0"], AnyCase] | None = None
    context: PositiveInt | None = None
    device: Name | None = None


class Config(Section):
    """Settings, from the weakest source to the strongest: defaults, a file, the environment, keywords."""

    cache_dir: Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))] = Field(
        default_factory=lambda: platformdirs.user_cache_path("hwrt")
    )
    offline: bool = False
    processes: PositiveInt = 1
    device: DeviceSettings = Field(default_factory=DeviceSettings)
    plugins: PluginSettings = Field(default_factory=PluginSettings)
    backends: dict[str, dict[str, Any]] = Field(default_factory=dict)
    models: dict[str, ModelSettings] = Field(default_factory=dict)

    _layers: Layers = PrivateAttr(default_factory=Layers)

    def __init__(self, path: str | os.PathLike[str] | None = None, /, **settings: Any) -> None:
        layers = Layers()
        if path is not None:
            file = Path(os.path.expanduser(path))
            layers.add_file(file)
            _anchor_paths(layers.table, file.absolute().parent)
        layers.add_environment(type(self).model_fields)
        layers.add(settings, "Config(...)")
        try:
            super().__init__(**layers.table)
        except ValidationError as error:
            fault = explain(error, type(self))
            raise SettingError(fault.key, fault.problem, layers.source_of(fault.key)) from None
        self._layers = layers

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, /, **settings: Any) -> Self:
        """Read a TOML file: `path`, or else the one that `HWRT_CONFIG` names, if it names one."""
        return cls(path or os.environ.get(CONFIG_VARIABLE) or None, **settings)

    def source_of(self, *key: str) -> str:
        """The file or variable that set a key."""
        return self._layers.source_of(key) or "the defaults"

    def for_device(self, device_id: str) -> HardwareConfig:
        limits = self.device.memory_limit
        return HardwareConfig(
            device_id,
            memory_limit=limits.get(device_id, limits.get(backend_of(device_id))),
            queue_depth=self.device.queue_depth,
            processes=self.processes,
            cache_dir=self.cache_dir,
        )


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Make a file's relative paths start at its folder. A source that is no folder there is a hub name."""
    if isinstance(cache_dir := table.get("cache_dir"), str):
        table["cache_dir"] = folder / os.path.expanduser(cache_dir)
    models = table.get("models")
    for model in models.values() if isinstance(models, dict) else ():
        source = model.get("source") if isinstance(model, dict) else None
        if isinstance(source, str) and source and (source.startswith(".") or os.path.exists(folder / source)):
            model["source"] = str(folder / source)
