"""Read a model's file with its large initializers apart.

Protobuf would hold the weights three times: as the file's bytes, as a message, and as arrays. So the three
messages around them are walked here, each weight is read straight into an aligned array, and protobuf parses
what is left.
"""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from hwrt import Array, ModelError
from hwrt.onnx.limits import MAX_FILE_BYTES, MAX_NODES

_WAY = (ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER, TensorProto.RAW_DATA_FIELD_NUMBER)
_LARGE = 1 << 14
_VARINT, _DELIMITED, _WIDTHS = 0, 2, {1: 8, 5: 4}
_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> tuple[ModelProto, dict[int, Array], int]:
    """Return the model, the initializers' bytes that were taken out of it, by position, and its size."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise ModelError(
                "it is a folder; name the .onnx file" if path.is_dir() else "it is not a plain file"
            )
        if not 0 < found.st_size <= MAX_FILE_BYTES:
            raise ModelError("it is over ONNX's limit of 2 GiB" if found.st_size else "it is empty")
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise ModelError("it is a Git LFS pointer, and not the model. Run `git lfs pull`")
            reader = _Reader(file)
            model = ModelProto.FromString(reader.message(found.st_size, 0))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"it is damaged, cut short, or not an ONNX file ({error})") from None
    except FileNotFoundError:
        raise ModelError(
            "there is no such file. For one on the hub, pass the path that `hf_hub_download` gives"
        ) from None
    except (OSError, ValueError) as error:
        raise ModelError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not model.HasField("graph"):
        raise ModelError("it holds no graph, so it is cut short or not an ONNX model")
    return model, reader.weights, found.st_size


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.weights: dict[int, Array] = {}
        self._initializers = self._fields_met = 0

    def message(self, end: int, depth: int) -> bytes:
        """Return the bytes from here to `end`, of the message at `depth` on the way to the weights."""
        file, parts = self._file, list[bytes]()
        for tag, start, size in self._fields(end):
            is_on_the_way = tag == _WAY[depth] << 3 | _DELIMITED
            self._initializers += is_on_the_way and depth == 1
            if is_on_the_way and depth == 2:
                weight = self.weights[self._initializers - 1] = np.empty(size, np.uint8)
                if file.readinto(weight) != size:  # type: ignore[attr-defined]
                    raise DecodeError("it shrank while it was read")
            elif is_on_the_way and (depth == 0 or size >= _LARGE):
                inner = self.message(file.tell() + size, depth + 1)
                parts += (_varint(tag), _varint(len(inner)), inner)
            else:
                size += file.tell() - start
                file.seek(start, os.SEEK_SET)
                parts.append(file.read(size))
        return b"".join(parts)

    def _fields(self, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield each field's tag, where it starts, and the count of its bytes that are still to be read."""
        while (start := self._file.tell()) < end:
            self._fields_met += 1
            if self._fields_met > 10 * MAX_NODES:
                raise ModelError(f"its graph has more than {10 * MAX_NODES:,} entries")
            tag = self._number()
            if tag < 8 or tag & 7 not in (_VARINT, _DELIMITED, *_WIDTHS):
                raise DecodeError(f"no field starts at byte {start:,}")
            size = _WIDTHS.get(tag & 7) or self._number() * (tag & 7 == _DELIMITED)
            if self._file.tell() + size > end:
                raise DecodeError(f"the field at byte {start:,} runs past the end")
            yield tag, start, size

    def _number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            number |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return number
        raise DecodeError("a number has no end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
