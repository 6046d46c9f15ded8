"""The folder of packed tensors, which any number of processes share. All calls block.

An entry is written as `.partial`, under a file lock, and is renamed once it is whole. It is never
changed afterwards, so removing it does no harm to a process that has it mapped.
"""

import errno
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import filelock

T = TypeVar("T")

FOLDER = "packed"
MAX_VERSIONS = 4
"""The most entries of one name. That many kinds of processor can share a folder."""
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
    """Return why the entries that look like the wanted one will not do, if there are any."""
    if any(folder.glob(f"*-{key.values}-*.packed")):
        return "was packed for another processor, or by another build of its backend"
    if any(folder.glob(f"{key.name}-*.packed")):
        return "was packed from other files, or by another version of hwrt"
    return None


def note_use(path: Path) -> None:
    """Put an entry last in the order of eviction."""
    with suppress(OSError):  # It may be read-only.
        os.utime(path)


class Draft:
    """The right to write one entry. One process has it at a time, and loses it if it dies."""

    def __init__(self, folder: Path, key: Key) -> None:
        """Take the entry's lock. Raise `filelock.Timeout` while another process has it."""
        folder.mkdir(parents=True, exist_ok=True)
        self._key, self._path = key, folder / f"{key.identity}.partial"
        self._is_wanted, self._writing = True, threading.Lock()
        self._lock = _lock_of(self._path)
        self._lock.acquire()

    def publish(
        self, size: int, limit: int, write: Callable[[Path, Callable[[], None]], T]
    ) -> tuple[Path, T]:
        """Make room under `limit` bytes, and return the entry with what `write` returns.

        That gets a file of `size` zeros, and a function to call often, which raises once it should stop.
        """
        folder, key = self._path.parent, self._key
        entry = folder / f"{key.name}-{key.identity}.packed"
        if size > limit:
            raise OSError(errno.EFBIG, f"it needs {size:,} bytes, and packed_cache_size is {limit:,}")
        with self._writing:
            self._check_wanted()
            self._path.unlink(missing_ok=True)  # A writer that died has left it.
            with self._path.open("xb") as file:
                file.truncate(size)  # Other writers then count it.
            _evict(folder, key, limit)
            if (free := shutil.disk_usage(folder).free) < size + KEPT_FREE_BYTES:
                raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and the disk has {free:,} left")
            written = write(self._path, self._check_wanted)
            self._check_wanted()
            self._path.replace(entry)
        return entry, written

    def close(self) -> None:
        """Release the lock, and stop a `publish` that is under way. Any thread may call this."""
        self._is_wanted = False
        with self._writing:
            with suppress(OSError):
                self._path.unlink()
            self._lock.release()

    def _check_wanted(self) -> None:
        if not self._is_wanted:
            raise InterruptedError


def _lock_of(partial: Path) -> filelock.BaseFileLock:
    """Return the lock of an entry that is being written.

    Its file is empty, and is never removed. It lies beside the entry, since that folder may be the only
    one that is writable, or that several containers share.
    """
    return filelock.FileLock(partial.with_suffix(".lock"), timeout=0, mode=0o666, thread_local=False)


def _evict(folder: Path, key: Key, limit: int) -> None:
    """Remove what dead writers left and what the new entry replaces, then the least recently used."""
    for path in folder.glob("*.partial"):
        if path.stem != key.identity:
            with suppress(OSError), _lock_of(path):  # `filelock.Timeout` is an `OSError` too.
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
