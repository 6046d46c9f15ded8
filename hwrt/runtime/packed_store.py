"""The folder of packed tensors, which any number of processes share. All calls block.

An entry is written as `.partial`, under a lock on that file, and is renamed once it is whole. It is never
changed afterwards, so removing it does no harm to a process that has it mapped.
"""

import errno
import fcntl
import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hwrt.hardware.mapping import Image
from hwrt.runtime import packed_file

FOLDER = "packed"
MAX_VERSIONS = 4
"""Of one name. That many kinds of processor can share a folder."""
KEPT_FREE_BYTES = 64 << 20
"""A cache must not be what fills a disk."""


class Key(NamedTuple):
    """Three digests, which make up an entry's file name."""

    name: str
    """Only relates the versions of one thing. An entry is found by the other two."""
    values: str
    layout: str

    @property
    def identity(self) -> str:
        return f"{self.values}-{self.layout}"


def find(folder: Path, key: Key) -> Path | None:
    return next(folder.glob(f"*-{key.identity}.packed"), None)


def why_outdated(folder: Path, key: Key) -> str | None:
    """Why the entries that look like the wanted one will not do, if there are any."""
    if any(folder.glob(f"*-{key.values}-*.packed")):
        return "was packed for another processor, or by another build of its backend"
    if any(folder.glob(f"{key.name}-*.packed")):
        return "was packed from other files, or by another version of hwrt"
    return None


def open_entry(path: Path, key: Key) -> list[Image]:
    images = packed_file.read(path, key.identity)
    with suppress(OSError):  # It may be read-only.
        os.utime(path)
    return images


class Draft:
    """The right to write one entry. One process has it at a time, and loses it if it dies."""

    def __init__(self, folder: Path, key: Key) -> None:
        """Raises `BlockingIOError` while another has it."""
        folder.mkdir(parents=True, exist_ok=True)
        self._key, self._path = key, folder / f"{key.identity}.partial"
        self._is_published, self._is_wanted = False, True
        self._writing = threading.Lock()
        self._descriptor = _lock(self._path)

    def publish(self, images: Sequence[Image], limit: int) -> tuple[Path, list[Image]]:
        """Make room under `limit` bytes, write the entry, and map it.

        It is not synced to the disk: what a power cut spoils fails its checksum, and is packed again.
        """
        folder, key, size = self._path.parent, self._key, packed_file.size_of(images)
        entry = folder / f"{key.name}-{key.identity}.packed"
        if size > limit:
            raise OSError(errno.EFBIG, f"it needs {size:,} bytes, and packed_cache_size is {limit:,}")
        with self._writing:
            self._check_wanted()
            os.ftruncate(self._descriptor, 0)
            os.ftruncate(self._descriptor, size)  # so that other writers count it
            _evict(folder, key, limit)
            if (free := shutil.disk_usage(folder).free) < size + KEPT_FREE_BYTES:
                raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and the disk has {free:,} left")
            with open(self._descriptor, "wb", closefd=False) as file:
                packed_file.write(file, key.identity, images, self._check_wanted)
            # Reading it back to check it would hold the tensors twice, as the caller still has its own.
            mapped = packed_file.images_in(packed_file.map_file(self._descriptor))
            self._check_wanted()
            self._path.replace(entry)
            self._is_published = True
        return entry, mapped

    def close(self) -> None:
        """From any thread. It stops a `publish` that is under way."""
        self._is_wanted = False
        with self._writing:
            if not self._is_published:
                with suppress(OSError):
                    self._path.unlink()
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # A forked child may have the file open too.
            os.close(self._descriptor)

    def _check_wanted(self) -> None:
        if not self._is_wanted:
            raise InterruptedError


def _lock(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        raise BlockingIOError  # Its last holder has just renamed or removed it.
    except OSError:
        os.close(descriptor)
        raise


def _evict(folder: Path, key: Key, limit: int) -> None:
    """Remove what dead writers left and what the new entry replaces, then the least recently used."""
    for path in folder.glob("*.partial"):
        with suppress(OSError), open(_lock(path), "wb"):
            path.unlink()
    files = {}
    for path in (*folder.glob("*.partial"), *folder.glob("*.packed")):
        with suppress(FileNotFoundError):  # Another process is evicting too.
            files[path] = path.stat()
    used = sum(status.st_size for path, status in files.items() if path.suffix == ".partial")
    versions = 1
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        if path.suffix == ".packed":
            is_version, size = path.name.startswith(f"{key.name}-"), files[path].st_size
            is_replaced = path.stem.endswith(key.identity) or (is_version and versions == MAX_VERSIONS)
            if is_replaced or used + size > limit:
                path.unlink(missing_ok=True)
            else:
                used, versions = used + size, versions + is_version
