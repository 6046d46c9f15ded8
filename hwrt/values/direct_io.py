"""Read and write files past the page cache, which would otherwise compete with what is read for memory."""

import contextlib
import errno
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from hwrt.values.dtypes import Array

ALIGNMENT = 4096
"""Direct I/O takes addresses, offsets and lengths that are multiples of this."""

_BOUNCE_BYTES = 1 << 20


class Stamp(NamedTuple):
    """What the file system knows of a file. Any write to the file changes it."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @staticmethod
    def of(file: Path | int) -> "Stamp":
        status = os.stat(file)
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def aligned_bytes(count: int) -> Array:
    """Return zeros that start on a page, and that go back to the system when they are dropped."""
    return np.frombuffer(mmap.mmap(-1, max(count, 1), access=mmap.ACCESS_COPY), np.uint8, count)


class DirectFile:
    """An open file whose contents are not left in the page cache. Threads may share it, and all calls block.

    Where the file system has no direct I/O, the pages are dropped from the cache after each call instead.
    """

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        flags, self._is_direct = os.O_RDWR if writable else os.O_RDONLY, True
        try:
            self.descriptor = os.open(path, flags | getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.descriptor, self._is_direct = os.open(path, flags), False
            with contextlib.suppress(AttributeError, OSError):  # What is read ahead would stay in the cache.
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def read_into(self, target: Array, offset: int) -> None:
        """Fill a vector of bytes from `offset` on. Raise `EOFError` if the file ends first.

        What is not aligned is copied through a small buffer.
        """
        if not (target.ctypes.data | offset) % ALIGNMENT and (whole := len(target) & -ALIGNMENT):
            if self._read(target[:whole], offset) < whole:
                raise EOFError
            target, offset = target[whole:], offset + whole
        if not len(target):
            return
        memory = np.empty(min(len(target), _BOUNCE_BYTES) + 3 * ALIGNMENT, np.uint8)
        bounce = memory[-memory.ctypes.data % ALIGNMENT :]
        while len(target):
            skipped = offset % ALIGNMENT
            end = min(skipped + len(target), len(bounce) & -ALIGNMENT)
            if self._read(bounce[: end + -end % ALIGNMENT], offset - skipped) < end:
                raise EOFError
            target[: end - skipped] = bounce[skipped:end]
            target, offset = target[end - skipped :], offset + end - skipped

    def read_parts(self, targets: Sequence[Array], offset: int) -> None:
        """Fill several vectors from parts of the file that follow each other, and each start on a page.

        If all are aligned it is one request, which spares the disk its idle time between them.
        """
        is_aligned = not any((target.ctypes.data | len(target)) % ALIGNMENT for target in targets)
        if is_aligned and self._is_direct and not offset % ALIGNMENT:
            count = os.preadv(self.descriptor, [target.data for target in targets], offset)
            if count == sum(map(len, targets)):
                return
        for target in targets:
            self.read_into(target, offset)
            offset += len(target) + -len(target) % ALIGNMENT

    def write(self, data: Array, offset: int) -> None:
        """Write a vector of bytes. Its address, its length and the offset must be aligned."""
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:].data, offset + done)
        self._drop_cached(offset, done)

    def _read(self, target: Array, offset: int) -> int:
        """Read aligned bytes, and return how many there were."""
        done = 0
        while done < len(target) and not done % ALIGNMENT:
            if not (count := os.preadv(self.descriptor, [target[done:].data], offset + done)):
                break
            done += count
        self._drop_cached(offset, done)
        return done

    def _drop_cached(self, offset: int, count: int) -> None:
        if count and not self._is_direct:
            with contextlib.suppress(AttributeError, OSError):
                os.posix_fadvise(self.descriptor, offset, count, os.POSIX_FADV_DONTNEED)
