"""The container of hwrt's own files: a ZIP archive with `header.json` and the raw bytes of some arrays."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hwrt.values.dtypes import Array
from hwrt.values.errors import FileFormatError, describe
from hwrt.values.spec import Spec
from hwrt.values.version import VERSION

T = TypeVar("T")

MAX_HEADER_BYTES = 1 << 30
_MOST_INFLATION = 200


def write_archive(
    path: Path, kind: str, format: int, header: Mapping[str, Any], arrays: Sequence[Array]
) -> None:
    """Write a header and arrays to `path`. The file appears whole or not at all."""
    specs = [{"shape": spec.shape, "dtype": spec.dtype.name} for spec in map(Spec.of, arrays)]
    text = json.dumps(
        {"kind": kind, "format": format, "hwrt": VERSION, "arrays": specs, **header}, default=str
    )
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            archive.writestr("header.json", text)
            for number, array in enumerate(arrays):
                archive.writestr(f"{number}.bin", array.tobytes())
        os.replace(partial, path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise FileFormatError(f"cannot write {path}: {error.strerror}") from None


def read_archive(path: Path, kind: str, format: int, build: Callable[[dict[str, Any], list[Array]], T]) -> T:
    """Return what `build` makes of the header and the arrays. Whatever is wrong, the error names the file."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if not b"PK\x03\x04".startswith(start):
            raise FileFormatError(f"{path} is not an hwrt {kind}")
        with zipfile.ZipFile(path) as archive:
            _require_modest(archive, path)
            header = json.loads(archive.read("header.json")) if "header.json" in archive.namelist() else {}
            if header.get("kind") != kind:
                raise FileFormatError(f"{path} is not an hwrt {kind}")
            if header["format"] > format:
                raise FileFormatError(
                    f"{path} has the newer format {header['format']}, and this hwrt reads a {kind} up to "
                    f"format {format}. Upgrade hwrt."
                )
            arrays = [
                np.frombuffer(archive.read(f"{number}.bin"), spec.dtype.storage).reshape(spec.storage_shape)
                for number, spec in enumerate(Spec(**each) for each in header["arrays"])
            ]
        return build(header, arrays)
    except OSError as error:
        raise FileFormatError(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise FileFormatError(f"{path} is cut short or damaged ({error})") from None
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise FileFormatError(f"{path} is damaged ({describe(error).splitlines()[0]})") from None


def _require_modest(archive: zipfile.ZipFile, path: Path) -> None:
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    if (
        sizes.get("header.json", 0) > MAX_HEADER_BYTES
        or sum(sizes.values()) > _MOST_INFLATION * path.stat().st_size
    ):
        raise FileFormatError(
            f"{path} unpacks to {sum(sizes.values()):,} bytes. The limits are {_MOST_INFLATION} times "
            f"its size, and {MAX_HEADER_BYTES:,} bytes of header"
        )
