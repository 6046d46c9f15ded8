"""Measure how fast a disk delivers experts."""

import contextlib
import errno
import os
import random
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hwrt import DirectFile, InvalidInputError
from hwrt.bricks import require
from hwrt.values.direct_io import ALIGNMENT, aligned_bytes

LARGE_BYTES = 64 << 20
"""The size of the smallest file that is worth measuring, and of a temporary one."""

_THREADS = 4
_WRITE_BYTES = 1 << 20


def measure_disk_rate(path: str | os.PathLike[str], expert_bytes: int, seconds: float = 0.3) -> float:
    """Return the bytes a second of random reads of an expert's size, past the page cache. It blocks.

    `path` is a large file, or a folder in which a temporary one is written. Raises `InvalidInputError` if
    that cannot be read or written.
    """
    require(seconds > 0, f"seconds must be positive, not {seconds!r}")
    try:
        with _file_at(Path(path)) as file:
            return _read_rate(file, expert_bytes, seconds)
    except (OSError, EOFError) as error:
        cause = error.strerror if isinstance(error, OSError) else "the file is too short"
        raise InvalidInputError(f"cannot measure the disk at {path}: {cause}") from None


def largest_file(paths: Iterable[Path]) -> Path | None:
    """Return the largest that is worth measuring. One with holes is not, since they are read from no disk."""
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and 512 * status.st_blocks >= 0.95 * status.st_size:
                sizes[path] = status.st_size
    return max((path for path in sizes if sizes[path] >= LARGE_BYTES), key=sizes.__getitem__, default=None)


@contextlib.contextmanager
def _file_at(path: Path) -> Iterator[DirectFile]:
    if not path.is_dir():
        with DirectFile(path) as file:
            yield file
        return
    if shutil.disk_usage(path).free < 2 * LARGE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    # The name is removed at once, so that nothing stays behind even if the process is killed.
    with tempfile.NamedTemporaryFile(dir=path) as named:
        file = DirectFile(Path(named.name), writable=True)
    with file:
        data, generator = aligned_bytes(_WRITE_BYTES), np.random.default_rng()
        for offset in range(0, LARGE_BYTES, _WRITE_BYTES):
            # A disk may compress zeros, or store equal blocks once.
            data.view(np.uint64)[:] = generator.bit_generator.random_raw(_WRITE_BYTES // 8)
            file.write(data, offset)
        yield file


def _read_rate(file: DirectFile, expert_bytes: int, seconds: float) -> float:
    with contextlib.suppress(OSError):
        os.fsync(file.descriptor)  # Reads of a file that was just packed would wait for it to be written.
    blocks = os.fstat(file.descriptor).st_size // ALIGNMENT
    length = max(min(expert_bytes // ALIGNMENT, blocks // _THREADS, LARGE_BYTES // ALIGNMENT), 1)
    if blocks < length:
        raise EOFError

    def read() -> int:
        target, choice, done = aligned_bytes(length * ALIGNMENT), random.Random(), 0
        while not done or time.perf_counter() < start + seconds:
            file.read_into(target, choice.randint(0, blocks - length) * ALIGNMENT)
            done += len(target)
        return done

    start = time.perf_counter()
    with ThreadPoolExecutor(_THREADS) as pool:
        readers = [pool.submit(read) for _ in range(_THREADS)]
    return sum(reader.result() for reader in readers) / (time.perf_counter() - start)
