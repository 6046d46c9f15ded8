"""What this process may use of the machine, container limits included."""

import math
import mmap
import os
import platform
import re
from pathlib import Path

import numpy as np

from hwrt.hardware.cgroups import cpu_quotas, fields, memory_limits, read
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec

_MAPPED_BYTES = 1 << 16


def host_cores() -> int:
    """Return the cores that this process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, cpu_quotas())])


def host_memory() -> int | None:
    """Bytes of memory, or `None` where that cannot be read."""
    sizes = [group.limit for group in memory_limits()]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(sizes, default=None)


def host_available(promised: int = 0) -> int | None:
    """Bytes that can still be had without swapping, or `None` where that cannot be read.

    Clean page cache counts as available. Of the `promised` bytes that this process has allocated, those that
    it has not written yet count as used, and so do those that it maps from files.
    """
    system = fields(Path("/proc/meminfo")).get("MemAvailable")
    if system is None:
        return None
    import resource  # Only Unix has it.

    status = fields(Path("/proc/self/status"))
    pending = max(promised - 1024 * status.get("RssAnon", 0), 0)
    # Dirty pages and pending bytes are not added up: weights that have just been packed are both, and other
    # dirty pages are on disk long before a KV cache fills.
    groups = [group.limit - group.used - max(group.dirty, pending) for group in memory_limits()]
    ulimits = [
        limit - 1024 * status.get(usage, 0)
        for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min([1024 * system - pending, *groups, *ulimits])


def host_zeros(spec: Spec) -> Array:
    """Zeros that are committed a page at a time as they are written, and returned at once when dropped.

    A large array's `base` is its own `mmap`. NumPy's allocator would commit it in pieces of 2 MB.
    """
    if spec.nbytes < _MAPPED_BYTES:
        return np.zeros(spec.storage_shape, spec.dtype.storage)
    try:
        mapping = mmap.mmap(-1, spec.nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"{spec.nbytes:,} bytes in one piece") from error
    return np.ndarray(spec.storage_shape, spec.dtype.storage, mapping)


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", read(Path("/proc/cpuinfo"), 4096), re.MULTILINE)
    return match[1] if match else platform.machine()
