"""Find out whether reads reach a disk, and how fast it is. Linux only."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hwrt.routes import measure_disk_rate

_PROBE_S = 0.5


def device_bytes() -> int:
    """Return how much this process has read from block devices."""
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])


def cached_bytes(path: Path) -> int:
    """Return how much of a file is in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)), ctypes.c_void_p(pages.ctypes.data)
        if ctypes.CDLL(None, use_errno=True).mincore(*arguments):
            raise OSError(code := ctypes.get_errno(), os.strerror(code), path)
    return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE


def require_uncached(path: Path) -> None:
    if size := cached_bytes(path):
        raise SystemExit(
            f"{size:,} bytes of {path} are in the page cache, so they would not come from a disk"
        )


def evict(path: Path) -> None:
    """Drop a file from the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if path.stat().st_size:
        require_uncached(path)


def best_rate(path: Path, piece: int) -> float:
    """Return the bytes a second of random direct reads: the best of 1, 2 and 4 probes at once."""
    rates = []
    for count in (1, 2, 4):
        with ThreadPoolExecutor(count) as pool:
            probes = [pool.submit(measure_disk_rate, path, piece, _PROBE_S) for _ in range(count)]
        rates.append(sum(probe.result() for probe in probes))
    return max(rates)
