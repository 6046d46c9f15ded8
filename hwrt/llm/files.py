"""Read a model's small files, and say what is wrong with a damaged one."""

import json
from pathlib import Path
from typing import Any

from hwrt import ModelError

MAX_TEXT_BYTES = 256 << 20

_LFS_POINTER = b"version https://git-lfs"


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
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON, so it may be damaged or cut short: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content
