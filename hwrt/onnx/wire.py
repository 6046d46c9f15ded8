"""Read a model's file with its large tensors apart.

Protobuf would hold the weights three times: as the file's bytes, as a message, and as arrays. It also holds
the GIL while it parses, which stalls the event loop. So the large messages are walked here, each weight is
read straight into an aligned array, and protobuf parses what is left in small pieces.
"""

import io
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto, helper

from hwrt import Array, ModelError
from hwrt.onnx.external import ExternalData
from hwrt.onnx.limits import MAX_FILE_BYTES, MAX_NODES

Source: TypeAlias = Path | memoryview

_LARGE = 1 << 14
_PIECE = 1 << 17
"""So many bytes are parsed or decoded in one call."""
_MAX_DEPTH = 100
"""Protobuf's own limit."""
_VARINT, _DELIMITED, _WIDTHS = 0, 2, {1: 8, 5: 4}
_FIXED_WIDTH_VALUES = ("raw_data", "float_data", "double_data")
_VALUES = (*_FIXED_WIDTH_VALUES, "int32_data", "int64_data", "uint64_data")
_LIST_ITEMS = re.compile(
    rb"(?:\x3d.{4}|\x40[\x80-\xff]{0,9}[\x00-\x7f]|\x4a(?:%b))*+"
    % b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(16)),
    re.DOTALL,
)
"""A run of an attribute's `floats`, `ints` or short `strings`. A forest has millions, and each is a field."""
_LFS_POINTER = b"version https://git-lfs"


class ModelFile(NamedTuple):
    """A model's message, whose large tensors refer to `external` for their values."""

    proto: ModelProto
    external: ExternalData
    size: int


def read_model(source: Source) -> ModelFile:
    external, proto = ExternalData(source if isinstance(source, Path) else None), ModelProto()
    try:
        with _opened(source) as (file, size):
            if not 0 < size <= MAX_FILE_BYTES:
                raise ModelError("it is over ONNX's limit of 2 GiB" if size else "it is empty")
            if file.peek().startswith(_LFS_POINTER):
                raise ModelError("it is a Git LFS pointer, and not the model. Run `git lfs pull`")
            _Reader(file, external).merge(proto, size, 0)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"it is damaged, cut short, or not an ONNX file ({error})") from None
    except FileNotFoundError:
        raise ModelError("there is no such file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not proto.HasField("graph"):
        raise ModelError("it holds no graph, so it is cut short or not an ONNX model")
    return ModelFile(proto, external, size)


@contextmanager
def _opened(source: Source) -> Iterator[tuple["io.BufferedReader[Any]", int]]:
    if isinstance(source, memoryview):
        yield io.BufferedReader(_MemoryFile(source), _PIECE), source.nbytes
        return
    found = source.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ModelError("it is not a plain file")
    with io.BufferedReader(io.FileIO(source), _PIECE) as file:
        yield file, found.st_size


class _MemoryFile(io.RawIOBase):
    """Bytes as a file. Unlike `BytesIO`, it releases the GIL while it copies."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = np.frombuffer(data, np.uint8), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._at : self._at + len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(part)] = part
        self._at += len(part)
        return len(part)


class _Reader:
    def __init__(self, file: "io.BufferedReader[Any]", external: ExternalData) -> None:
        self._file, self._external = file, external
        self._at = self._fields_met = 0

    def merge(self, message: Any, end: int, depth: int) -> None:
        """Read the fields from here to `end` into `message`."""
        if depth > _MAX_DEPTH:
            raise DecodeError(f"its messages nest more than {_MAX_DEPTH} deep")
        first, pending, values = self._at, bytearray(), list[tuple[str, Array]]()
        fields, is_tensor = message.DESCRIPTOR.fields_by_number, isinstance(message, TensorProto)

        def flush() -> None:
            message.MergeFromString(bytes(pending))
            pending.clear()

        for tag, start, size in self._fields(end):
            field = fields.get(tag >> 3) if size >= _LARGE else None
            if field is not None and field.message_type is not None:
                flush()
                inner = getattr(message, field.name)
                self.merge(inner.add() if hasattr(inner, "add") else inner, self._at + size, depth + 1)
            elif field is not None and is_tensor and field.name in _VALUES:
                values.append((field.name, self._array(size)))
            else:
                pending += self._bytes(start, self._at + size)
                if isinstance(message, AttributeProto):
                    pending += self._list_items(end)
                if len(pending) >= _PIECE:
                    flush()
        flush()
        if values and (raw := _as_raw_data(message, values)) is not None:
            self._external.hold(message, raw)
        elif values:
            message.Clear()
            message.MergeFromString(self._bytes(first, end))

    def _list_items(self, end: int) -> bytes:
        """Read as many items of a list as follow within one piece."""
        start = self._at
        items = _LIST_ITEMS.match(self._bytes(start, min(start + _PIECE, end)))
        return self._bytes(start, start + (items.end() if items else 0))

    def _array(self, size: int) -> Array:
        array = np.empty(size, np.uint8)
        if self._file.readinto(array.data) != size:
            raise DecodeError("it shrank while it was read")
        self._at += size
        return array

    def _bytes(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        self._at = end
        return self._file.read(end - start)

    def _fields(self, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield each field's tag, where it starts, and the count of its bytes that are still to be read."""
        while (start := self._at) < end:
            self._fields_met += 1
            if self._fields_met > 10 * MAX_NODES:
                raise ModelError(f"its graph has more than {10 * MAX_NODES:,} entries")
            tag = self._number()
            if tag < 8 or tag >> 32 or tag & 7 not in (_VARINT, _DELIMITED, *_WIDTHS):
                raise DecodeError(f"no field starts at byte {start:,}")
            size = _WIDTHS.get(tag & 7) or self._number() * (tag & 7 == _DELIMITED)
            if self._at + size > end:
                raise DecodeError(f"the field at byte {start:,} runs past the end")
            yield tag, start, size

    def _number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            self._at += 1
            number |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return number
        raise DecodeError("a number has no end")


def _as_raw_data(tensor: TensorProto, values: list[tuple[str, Array]]) -> Array | None:
    """Return a tensor's values as `raw_data` holds them, unless they are stored in an unusual way."""
    (name, data), *more = values
    if more or tensor.data_location or any(field.name in _VALUES for field, _ in tensor.ListFields()):
        return None
    if name == "raw_data":
        return data
    kind = tensor.data_type
    if kind not in helper.get_all_tensor_dtypes() or helper.tensor_dtype_to_field(kind) != name:
        return None
    if name in _FIXED_WIDTH_VALUES:
        return data
    return _varints(data, np.dtype(f"<u{helper.tensor_dtype_to_np_dtype(kind).itemsize}"))


def _varints(data: Array, dtype: np.dtype[Any]) -> Array:
    """Decode packed integers, and return their low bytes."""
    parts = []
    while len(data):
        ends = np.flatnonzero(data[:_PIECE] < 128) + 1
        lengths = np.diff(ends, prepend=0)
        if not len(ends) or lengths.max() > 10:
            raise DecodeError("a number has no end")
        piece, data, starts = data[: ends[-1]], data[ends[-1] :], ends - lengths
        shifts = 7 * (np.arange(len(piece)) - np.repeat(starts, lengths))
        parts.append(np.add.reduceat((piece & 127).astype(np.int64) << shifts, starts).astype(dtype))
    return np.concatenate(parts).view(np.uint8)
