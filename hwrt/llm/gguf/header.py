"""The header of one GGUF file: its settings, and where its tensors lie.

`gguf.GGUFReader` takes seconds over a vocabulary, and believes the counts that it reads. Here each count
is held against the file's size and a limit before anything is allocated for it.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from hwrt import ModelError
from hwrt.llm.checkpoints.files import damaged, require_content

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
"""Of settings, and of tensors."""
MAX_STRINGS = 1 << 21
"""In all of a file's lists. The largest vocabularies have under a million, with their merges."""

_MAX_NAME_BYTES = 1 << 16
_MAX_AXES = 4
_STRING, _LIST = 8, 9
_NUMBERS = {
    kind: np.dtype(f"<{code}") for kind, code in zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True)
}
_KINDS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list of texts",
    np.ndarray: "a list of numbers",
}

T = TypeVar("T")


class TensorInfo(NamedTuple):
    """The name, type, shape and offset of one tensor in the file."""

    name: str
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    type: int
    offset: int
    """From the start of the file."""


@dataclass(frozen=True)
class Header:
    """A GGUF file's settings and its list of tensors."""

    path: Path
    file_size: int
    settings: dict[str, Any]
    entries: list[TensorInfo]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.settings.get(key)
        if value is not None and type(value) is not kind:
            raise ModelError(f"{self.path}: {key} must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise ModelError(f"{self.path} lacks the setting {key}")
        return value


def read_header(path: Path) -> Header:
    require_content(path)
    try:
        with path.open("rb") as file:
            return parse_header(path, file, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def parse_header(path: Path, file: BinaryIO, size: int) -> Header:
    """Read from the start of a file of `size` bytes, no further than its header. Errors name `path`."""
    return _Reader(path, file, size).header()


class _Reader:
    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self._path, self._file, self._size = path, file, size
        self._end = min(self._size, MAX_HEADER_BYTES)
        self._at = 0
        self._strings_left = MAX_STRINGS
        self._subject = "the header"
        """What is being read, in the words of an error."""

    def header(self) -> Header:
        self._check_version()
        tensor_count = self._count("tensors", each=24, limit=MAX_ENTRIES)
        settings: dict[str, Any] = {}
        for index in range(self._count("settings", each=13, limit=MAX_ENTRIES)):
            key = self._name(f"setting {index}")
            if key in settings:
                raise damaged(self._path, f"{self._subject} is set twice")
            settings[key] = self._value()
        entries = [self._entry(index) for index in range(tensor_count)]

        alignment = settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"general.alignment is {alignment!r:.60}, which is no power of two")
        for name, _, _, offset in entries:
            if offset % alignment:
                raise damaged(self._path, f"{name} starts at {offset:,}, which is no multiple of {alignment}")
        start = -(-self._at // alignment) * alignment
        return Header(
            self._path, self._size, settings, [e._replace(offset=start + e.offset) for e in entries]
        )

    def _check_version(self) -> None:
        if not MAGIC.startswith(self._file.read(len(MAGIC))):
            raise ModelError(
                f"{self._path} is not a GGUF file, or its start is damaged. "
                "For safetensors files, give the folder that holds them and config.json."
            )
        self._at = len(MAGIC)
        version = self._integer(4)
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self._path} is big-endian, and hwrt reads only little-endian GGUF")
        if version not in (2, 3):
            raise ModelError(f"{self._path} has the GGUF version {version}, and hwrt reads only 2 and 3")

    def _entry(self, index: int) -> TensorInfo:
        name = self._name(f"tensor {index}")
        if not 0 < (axes := self._integer(4)) <= _MAX_AXES:
            raise damaged(self._path, f"{self._subject} has {axes:,} axes")
        shape = [self._integer(8) for _ in range(axes)]
        return TensorInfo(name, tuple(reversed(shape)), self._integer(4), self._integer(8))

    def _value(self) -> Any:
        kind = self._integer(4)
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _LIST:
            dtype = self._dtype(kind)
            return np.frombuffer(self._take(dtype.itemsize), dtype).item()
        if (kind := self._integer(4)) == _STRING:
            count = self._count("strings", each=8, limit=self._strings_left)
            self._strings_left -= count
            return self._strings(count)
        dtype = self._dtype(kind)
        return np.frombuffer(self._take(self._count("numbers", dtype.itemsize) * dtype.itemsize), dtype)

    def _dtype(self, kind: int) -> np.dtype[Any]:
        if kind not in _NUMBERS:
            raise damaged(self._path, f"{self._subject} has values of the type {kind}, where none can be")
        return _NUMBERS[kind]

    def _name(self, owner: str) -> str:
        self._subject = f"the name of {owner}"
        name = self._take(self._count("bytes", each=1, limit=_MAX_NAME_BYTES)).decode(errors="replace")
        if not name or not name.isprintable():
            raise damaged(self._path, f"{self._subject} is {name!r:.60}")
        self._subject = name[:100]
        return name

    def _strings(self, count: int) -> list[str]:
        """Read a list of strings. A whole vocabulary passes through this loop, so it makes few calls."""
        read, integer, strings = self._file.read, int.from_bytes, []
        at, end = self._at, self._end
        for _ in range(count):
            size = integer(read(8), "little")
            at += 8 + size
            if at > end:
                raise self._too_far(at)
            strings.append(read(size).decode("utf-8", "backslashreplace"))
        self._at = at
        return strings

    def _count(self, things: str, each: int, limit: int = MAX_HEADER_BYTES) -> int:
        count = self._integer(8)
        claim = f"{self._subject} counts {count:,} {things}"
        if self._at + count * each > self._size:
            raise damaged(self._path, f"{claim}, which reach past its end at byte {self._size:,}")
        if count > limit:
            raise damaged(self._path, f"{claim}, and the limit is {limit:,}")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > self._end or len(data := self._file.read(size)) < size:
            raise self._too_far(self._at)
        return data

    def _too_far(self, at: int) -> ModelError:
        if at > self._size:
            return damaged(self._path, f"{self._subject} reaches past its end at byte {self._size:,}")
        return damaged(
            self._path, f"{self._subject} reaches past {MAX_HEADER_BYTES:,} bytes, a header's limit"
        )
