"""Read a model's small files, and say what is wrong with a damaged one."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hwrt import ModelError

MAX_TEXT_BYTES = 256 << 20

_LFS_POINTER = b"version https://git-lfs"
_Settings = TypeVar("_Settings", bound=BaseModel)


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged or was cut short ({cause}). Delete it and fetch it again.")


def require_content(path: Path) -> None:
    """Refuse a file that is missing, or that only stands in for its content."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def read_text(path: Path) -> str:
    require_content(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ModelError(
            f"{path} is larger than {MAX_TEXT_BYTES:,} bytes, the limit for a model's text files"
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8, so it may be damaged or cut short: {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    if not isinstance(content := _parsed(path), dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_json_list(path: Path) -> list[Any]:
    if not isinstance(content := _parsed(path), list):
        raise ModelError(f"{path} must hold a JSON list, not a {type(content).__name__}")
    return content


def validated(kind: type[_Settings], config: dict[str, Any], path: Path) -> _Settings:
    """Return the settings that were read from `path`, which errors name."""
    try:
        return kind.model_validate(config)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        subject = (
            f"{key}: " if fault["type"] == "missing" else f"{key} is {fault['input']!r}: " if key else ""
        )
        is_unknown = fault["type"] in ("extra_forbidden", "none_required")
        cause = "hwrt does not implement that" if is_unknown else fault["msg"].removeprefix("Value error, ")
        raise ModelError(f"{path}: {subject}{cause}") from None


def _parsed(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON, so it may be damaged or cut short: {error}") from None
