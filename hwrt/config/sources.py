"""Settings from TOML files and the environment, each with the place that it came from.

pydantic-settings merges its sources without that record, which `hwrt config` and every error message show.
"""

import logging
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwrt.config import paths
from hwrt.values.errors import ConfigError
from hwrt.values.settings import Key, SettingError, suggest

logger = logging.getLogger("hwrt")

CONFIG_VARIABLE = "HWRT_CONFIG"
MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16

_SECRET_ENDINGS = ("_key", "_token", "_secret", "_password")


@dataclass
class Layers:
    """Tables laid over one another. The later wins, key by key, and keys have no case."""

    table: dict[str, Any] = field(default_factory=dict)
    sources: dict[Key, str] = field(default_factory=dict)
    _folders: dict[str, Path] = field(default_factory=dict)
    """The folder of each source that is a file."""

    def add(self, table: Mapping[str, Any], source: str) -> None:
        self._merge(self.table, table, (), source)

    def add_file(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a config")
            table = tomllib.loads("\n".join(data.decode("utf-8-sig").replace("\r\n", "\n").split("\r")))
        except OSError as error:
            raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid TOML: {error}") from None
        self.add(table, str(path))
        self._folders[str(path)] = path.absolute().parent

    def add_environment(self, top_level_keys: Collection[str]) -> None:
        if "processes" not in self.table and (workers := os.environ.get("WEB_CONCURRENCY")):
            self.add({"processes": workers}, "WEB_CONCURRENCY")
        for name, text in os.environ.items():
            if not name.startswith("HWRT_") or name == CONFIG_VARIABLE:
                continue
            *tables, key = name.removeprefix("HWRT_").lower().split("__")
            # An empty variable counts as unset, except where that would drop a key or move files unnoticed.
            is_text = _is_secret((*tables, key)) or paths.is_path((*tables, key), text)
            if not (text := text.strip()) and not is_text:
                continue
            if not tables and key not in top_level_keys:
                # No error: Kubernetes sets HWRT_PORT and the like for a service that is named hwrt.
                logger.warning("%s is ignored, as it is no setting. %s", name, suggest(key, top_level_keys))
                continue
            # A secret, a path or an IPv6 address may begin with a bracket, and is no list.
            is_single = key == "host" or (is_text and key != "adapter")
            setting = {key: text if is_single else _parse_variable(name, text)}
            for table in reversed(tables):
                setting = {table: setting}
            self.add(setting, name)

    def resolve_paths(self) -> None:
        """Expand the paths that are in force, and make a file's relative ones start at its folder."""

        def visit(table: dict[str, Any], path: Key) -> None:
            for name, value in table.items():
                key = (*path, name)
                if isinstance(value, dict):
                    visit(value, key)
                elif paths.is_path(key, value):
                    source = self.sources[key]
                    try:
                        table[name] = paths.resolve(key, value, self._folders.get(source))
                    except ValueError as error:
                        raise SettingError(key, f"cannot be {str(value)!r}: {error}", source) from None

        visit(self.table, ())

    def source_of(self, key: Key) -> str | None:
        """Return where `key` was set, or else the nearest table around it."""
        return next((self.sources[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.sources), None)

    def _merge(self, target: dict[str, Any], table: Mapping[str, Any], path: Key, source: str) -> None:
        if len(path) > MAX_DEPTH:
            raise ConfigError(f"{source}: tables are nested more than {MAX_DEPTH} deep")
        seen = set()
        for spelling, value in table.items():
            name = str(spelling) if _holds_foreign_names(path) else str(spelling).lower()
            key = (*path, name)
            if name in seen:
                raise ConfigError(f"{source}: {'.'.join(key)} is set twice, in different letter case")
            seen.add(name)
            if not isinstance(value, Mapping):
                target[name], self.sources[key] = self._folded(value, key, source), source
                continue
            if not isinstance(target.get(name), dict):
                target[name], self.sources[key] = {}, source
            self._merge(target[name], value, key, source)

    def _folded(self, value: Any, key: Key, source: str) -> Any:
        """Return the value, with the keys of any tables in its list in lower case."""
        if not isinstance(value, list | tuple):
            return value
        tables: list[Any] = [{} if isinstance(item, Mapping) else item for item in value]
        for number, (table, item) in enumerate(zip(tables, value, strict=True), 1):
            if isinstance(item, Mapping):
                self._merge(table, item, (*key, str(number)), source)
        return tables


def _holds_foreign_names(table: Key) -> bool:
    """Whether a table's keys are names in a model's file or options of an SDK, where letter case counts."""
    if table[:1] == ("backends",):
        return table[2:][-1:] == ("options",)
    return table[:1] == ("models",) and table[2:] == ("initializers",)


def _is_secret(key: Key) -> bool:
    """Whether a setting is a secret.

    Variables are read before any plugin is loaded, so a secret is known by its name.
    """
    return len(key) > 1 and (key[:2] == ("telemetry", "headers") or f"_{key[-1]}".endswith(_SECRET_ENDINGS))


def _parse_variable(name: str, text: str) -> Any:
    """Parse an environment variable.

    A list is written as in TOML. Anything else is text, which its setting converts.
    """
    if not text.startswith("["):
        return text
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        raise ConfigError(f'{name} is {text!r}, which is not a list such as ["cpu", "simd"]') from None
