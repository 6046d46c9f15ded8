"""Weights that a model's message only refers to. Those in files beside it are mapped and not read."""

import mmap
import os
import stat
import uuid
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from hwrt import Array, ModelError

_MAPPED_FROM = 1 << 20
"""A mapping holds a file descriptor, and the old exporter writes a file for each tensor."""
_HELD = "held"


class _File(NamedTuple):
    data: Array
    seen: os.stat_result


class ExternalData:
    """Maps the weights that a model keeps in other files, and holds those taken out of its message."""

    def __init__(self, model: Path | None) -> None:
        """`model` is None for one that was given as bytes."""
        self._folder = model.parent.resolve() if model else None
        self._files: dict[Path, _File] = {}
        self._held: dict[str, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(len(file.data) for file in self._files.values())

    @property
    def paths(self) -> list[Path]:
        """The files that have been read, in that order."""
        return list(self._files)

    def hold(self, tensor: TensorProto, raw: Array) -> None:
        """Make `tensor` refer to these bytes."""
        key = uuid.uuid4().hex  # No file can name it.
        tensor.data_location, self._held[key] = TensorProto.EXTERNAL, raw
        tensor.external_data.add(key=_HELD, value=key)

    def release_held(self) -> None:
        """Let go of what `hold` was given, once the tensors have been read."""
        self._held.clear()

    def read(self, entries: Mapping[str, str], size: int, what: str) -> Array:
        """Return the `size` bytes of a tensor, where its `external_data` says that they are."""
        if (held := self._held.get(entries.get(_HELD, ""))) is not None:
            return held
        location = entries.get("location", "")
        offset, length = (
            _count(entries, key, usual, what) for key, usual in (("offset", 0), ("length", size))
        )
        if length != size:
            raise ModelError(f"{what} has a length of {length:,} bytes, but its shape takes {size:,}")
        try:
            path = self._find(location, what)
            if path not in self._files:
                self._files[path] = _open(path)
        except (OSError, RuntimeError, ValueError) as error:
            raise ModelError(
                f"the external data {location!r:.200} of {what} cannot be read: "
                f"{getattr(error, 'strerror', None) or error}. Keep that file beside the model"
            ) from None
        data = self._files[path].data
        if offset + size > len(data):
            raise ModelError(
                f"the external data {location!r:.200} is cut short: it has {len(data):,} bytes, "
                f"but {what} ends at {offset + size:,}"
            )
        return data[offset : offset + size]

    def require_unchanged(self) -> None:
        """Raise if a mapped file has been written to.

        A mapping shows what is written to its file. One that was replaced or deleted keeps its bytes.
        """
        for path, (data, seen) in self._files.items():
            try:
                now = path.stat()
            except OSError:
                continue
            has_changed = (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns)
            if has_changed and len(data) >= _MAPPED_FROM and os.path.samestat(now, seen):
                raise ModelError(f"the external data {path.name!r} was overwritten. Load the model again")

    def _find(self, location: str | bytes, what: str) -> Path:
        if not isinstance(location, str) or not location:
            raise ModelError(f"{what} is in external data, but names no file")
        if self._folder is None:
            raise ModelError(
                f"{what} is in the external data {location!r:.200}, and bytes have no folder to read that "
                "from. Pass the model's path, or save it with its weights in the one file"
            )
        parts = parts_below(location)
        named = None if parts is None else self._folder.joinpath(*parts)
        if named is None or not (
            (path := named.resolve()).is_relative_to(self._folder) or _is_cached(named, path)
        ):
            raise ModelError(
                f"the external data {location!r:.200} of {what} lies outside the model's folder, "
                "and is not read. Put the file itself beside the model, under a relative name"
            )
        return path


def parts_below(location: str) -> tuple[str, ...] | None:
    """Split a relative path. Return None if it is absolute, or leads upwards."""
    written = PureWindowsPath(location)  # which knows both kinds of slash
    return None if written.anchor or ".." in written.parts else written.parts


def _is_cached(link: Path, file: Path) -> bool:
    """In the Hugging Face cache, the files of `models--*/snapshots/REVISION` are links into its `blobs`.

    A blob there may in turn be a link into the `blobs` that all models share.
    """
    if not link.is_symlink():
        return False
    blobs = (link.parent / link.readlink()).parent.resolve()
    model = blobs.parent
    return (
        blobs.name == "blobs"
        and model.name.startswith("models--")
        and link.is_relative_to(model / "snapshots")
        and (file.parent == blobs or file.is_relative_to(model.parent / "blobs"))
    )


def _count(entries: Mapping[str, str], key: str, usual: int, what: str) -> int:
    text = entries.get(key, str(usual))
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ModelError(f"{what} has the {key} {text!r:.50} in external data, which is no count of bytes")
    return int(text)


def _open(path: Path) -> _File:
    seen = path.stat()
    if not stat.S_ISREG(seen.st_mode):
        raise ValueError("it is not a plain file")
    with path.open("rb") as file:
        is_large = seen.st_size >= _MAPPED_FROM
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
    return _File(np.frombuffer(data, np.uint8), seen)
