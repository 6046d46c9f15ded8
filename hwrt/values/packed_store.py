"""The folder of packed tensors and compiled subgraphs, which any number of processes share. All calls block.

An entry is written as `.partial`, under a file lock, and is renamed once it is whole. It is never
changed afterwards, so removing it does no harm to a process that has it mapped.
"""

import errno
import functools
import hashlib
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import filelock

from hwrt.values.digests import digest_of_files

T = TypeVar("T")

FOLDER = "packed"
MAX_VERSIONS = 4
"""The most entries of one name. That many kinds of processor can share a folder."""
KEPT_FREE_BYTES = 64 << 20
"""A cache must not be what fills a disk."""
PATIENCE_S = 600.0
"""How long a process waits for another that is writing the same entry."""


class Key(NamedTuple):
    """Three digests, which make up an entry's file name."""

    name: str
    """Only relates the versions of one thing. An entry is found by the other two."""
    values: str
    layout: str

    @property
    def identity(self) -> str:
        return f"{self.values}-{self.layout}"


def key_of(name: str, values: object, layout: object) -> Key:
    """Return an entry's key, from all that its values and its layout follow from beside hwrt's code."""
    return Key(digest(name)[:12], digest(_our_code(), values), digest(layout))


@functools.cache
def _our_code() -> str:
    """Two checkouts with one version number may read or round a weight differently."""
    return digest_of_files(sorted(Path(__file__).parents[1].rglob("*.py")))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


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

    def __init__(self, folder: Path, key: Key, stem: str | None = None, patience_s: float = 0) -> None:
        """Take the lock of the entry, or of all that share a `stem`.

        Raise `filelock.Timeout` if another process keeps it for longer than `patience_s`.
        """
        folder.mkdir(parents=True, exist_ok=True)
        self._key, self.path = key, folder / f"{stem or key.identity}.partial"
        self._is_wanted, self._writing = True, threading.Lock()
        self._lock = _lock_of(self.path)
        self._lock.acquire(patience_s)

    @property
    def has_filled_the_disk(self) -> bool:
        return shutil.disk_usage(self.path.parent).free < KEPT_FREE_BYTES

    def publish(
        self, size: int, limit: int, write: Callable[[Path, Callable[[], None]], T]
    ) -> tuple[Path, T]:
        """Make room under `limit` bytes, and return the entry with what `write` returns.

        That gets a file of `size` zeros, and a function to call often, which raises once it should stop.
        """
        _require_within(size, limit)
        with self._writing:
            self._check_wanted()
            self.path.unlink(missing_ok=True)  # A writer that died has left it.
            with self.path.open("xb") as file:
                file.truncate(size)  # Other writers then count it.
            self._make_room(self._key, limit, size)
            written = write(self.path, self._check_wanted)
            self._check_wanted()
            return self._rename(self._key), written

    def publish_written(self, key: Key, limit: int) -> Path:
        """Like `publish`, for a file that has been written at `path`, and whose name is known only now."""
        _require_within(self.path.stat().st_size, limit)
        with self._writing:
            self._make_room(key, limit, 0)
            return self._rename(key)

    def close(self) -> None:
        """Release the lock, and stop a `publish` that is under way. Any thread may call this."""
        self._is_wanted = False
        with self._writing:
            if self._lock.is_locked:
                with suppress(OSError):
                    self.path.unlink()
                self._lock.release()

    def _make_room(self, key: Key, limit: int, unwritten: int) -> None:
        _evict(self.path, key, limit)
        if (free := shutil.disk_usage(self.path.parent).free) < unwritten + KEPT_FREE_BYTES:
            size = self.path.stat().st_size
            raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and the disk has {free:,} left")

    def _rename(self, key: Key) -> Path:
        return self.path.replace(self.path.with_name(f"{key.name}-{key.identity}.packed"))

    def _check_wanted(self) -> None:
        if not self._is_wanted:
            raise InterruptedError


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise OSError(errno.EFBIG, f"it needs {size:,} bytes, and packed_cache_size is {limit:,}")


def _lock_of(partial: Path) -> filelock.BaseFileLock:
    """Return the lock of an entry that is being written.

    Its file is empty, and is never removed. It lies beside the entry, since that folder may be the only
    one that is writable, or that several containers share.
    """
    return filelock.FileLock(partial.with_suffix(".lock"), timeout=0, mode=0o666, thread_local=False)


def _evict(draft: Path, key: Key, limit: int) -> None:
    """Remove what dead writers left and what the new entry replaces, then the least recently used."""
    folder = draft.parent
    for path in folder.glob("*.partial"):
        if path != draft:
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
