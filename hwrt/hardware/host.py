"""What this process may use of the machine, container limits included."""

import contextlib
import math
import mmap
import os
import platform
import re
from pathlib import Path

import numpy as np

from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec

_CGROUP = Path("/sys/fs/cgroup")
_MAPPED_BYTES = 1 << 16


def host_cores() -> int:
    """The cores that this process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(ValueError):  # No such file, or "max".
            quota, period = map(int, " ".join(_read(_CGROUP / name) for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def host_memory() -> int | None:
    """Bytes of memory, or `None` where that cannot be read."""
    limits = [_read(_CGROUP / name).strip() for name in ("memory.max", "memory/memory.limit_in_bytes")]
    sizes = [int(limit) for limit in limits if limit.isdigit()]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(sizes, default=None)


def host_available(promised: int = 0) -> int | None:
    """Bytes that can still be had without swapping, or `None` where that cannot be read.

    Of the `promised` bytes that this process has allocated, those that it has not written yet count too.
    """
    system = _fields(Path("/proc/meminfo")).get("MemAvailable")
    if system is None:
        return None
    left = [1024 * system]
    for folder, limit, usage, cache in (
        (_CGROUP, "memory.max", "memory.current", "inactive_file"),
        (_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        with contextlib.suppress(ValueError):  # No such file, or "max".
            room = int(_read(folder / limit)) - int(_read(folder / usage))
            left.append(room + _fields(folder / "memory.stat").get(cache, 0))
    written = 1024 * _fields(Path("/proc/self/status")).get("RssAnon", 0)
    return min(left) - max(promised - written, 0)


def host_zeros(spec: Spec) -> Array:
    """Zeros that are committed a page at a time as they are written, and returned at once when dropped.

    A large array's `base` is its own `mmap`. NumPy's allocator would commit it in pieces of 2 MB.
    """
    if spec.nbytes < _MAPPED_BYTES:
        return np.zeros(spec.storage_shape, spec.dtype.storage)
    try:
        mapping = mmap.mmap(-1, spec.nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {spec.nbytes:,} bytes") from error
    return np.ndarray(spec.storage_shape, spec.dtype.storage, mapping)


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo"), 4096), re.MULTILINE)
    return match[1] if match else platform.machine()


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path, size: int = -1) -> str:
    try:
        with path.open() as file:
            return file.read(size)
    except OSError:
        return ""
