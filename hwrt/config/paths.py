"""The settings that are paths: they expand `~` and variables, and may not be empty."""

import os
import re
from pathlib import Path
from typing import Any

from hwrt.values.settings import Key

_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([^}]*)\})", re.ASCII)
_NOT_EXPANDED = re.compile(r"\$[({]|^%\w+%")


def is_path(key: Key, value: Any) -> bool:
    """Whether a setting is a path, or begins with one as `file.py:Class` does.

    The core does not know the keys of backends and plugins, so it goes by their names.
    """
    match key:
        case ("cache_dir",) | ("models", _, "source" | "adapter" | "expert_routes"):
            return True
        case ("models", _, "expert_policy"):
            return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")
        case ("backends" | "plugins", _, *_, name):
            return name.endswith(("_file", "_dir"))
    return False


def expand(path: str) -> str:
    """Replace `~`, `$NAME`, `${NAME}` and `$$`. Raise `ValueError` if no usable path results."""

    def value_of(match: re.Match[str]) -> str:
        dollar, name = match[1], match[2] or match[3] or ""
        if value := dollar or os.environ.get(name):
            return value
        raise ValueError(f"the variable {name} is unset or empty. Set it, or write $$ for a dollar sign")

    if not path.strip():
        raise ValueError("the path is empty. Give one, or leave the setting out")
    if "\0" in path:
        raise ValueError("a path cannot hold a NUL character")
    if other := _NOT_EXPANDED.search(_VARIABLE.sub("", path)):
        raise ValueError(f"{other[0]} is not expanded. Write a variable as ${{NAME}}, or a dollar sign as $$")
    expanded = os.path.expanduser(_VARIABLE.sub(value_of, path))
    if expanded.startswith("~"):
        raise ValueError(f"there is no home folder for {expanded.partition('/')[0]}")
    return expanded


def resolve(key: Key, value: Any, folder: Path | None) -> Any:
    """Return the value of a path setting, expanded.

    `folder` is that of the file that set it, if a file did.
    """
    if isinstance(value, list | tuple):
        return [resolve(key, each, folder) for each in value]
    if not isinstance(value, str | os.PathLike):
        return value
    path = expand(os.fspath(value))
    if folder is None:
        return path if isinstance(value, str) or key[0] == "models" else Path(path)
    may_be_on_hub = key[0] == "models" and key[-1] in ("source", "adapter")
    is_hub_name = may_be_on_hub and not (path.startswith(".") or os.path.exists(folder / path))
    return path if is_hub_name else str(folder / path)
