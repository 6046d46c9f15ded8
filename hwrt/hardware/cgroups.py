"""The limits that Linux control groups, v1 or v2, put on this process."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")
_UNLIMITED = 1 << 62
"""cgroup v1 writes "no limit" as a number above this."""


class MemoryLimit(NamedTuple):
    """The memory of one cgroup that has a limit, in bytes."""

    limit: int
    used: int
    """Without the page cache."""
    dirty: int
    """The part of the page cache that has to be written to disk before it can be dropped."""


def cpu_quotas() -> Iterator[float]:
    """Yield the cores allowed by each cgroup that limits this process."""
    for folder in _folders("cpu"):
        v2 = read(folder / "cpu.max").split()
        quota, period = v2 or (read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period"))
        if quota.isdigit():  # No limit is "max" or -1.
            yield int(quota) / int(period)


def memory_limits() -> Iterator[MemoryLimit]:
    """Yield the memory of each cgroup that limits this process."""
    for folder in _folders("memory"):
        if limits := _numbers(folder, "memory.max", "memory.high"):
            usage, stat = _numbers(folder, "memory.current"), fields(folder / "memory.stat")
            cache, dirty = ("active_file", "inactive_file"), ("file_dirty", "file_writeback")
        elif limits := _numbers(folder, "memory.limit_in_bytes"):
            usage, stat = _numbers(folder, "memory.usage_in_bytes"), fields(folder / "memory.stat")
            cache, dirty = ("total_active_file", "total_inactive_file"), ("total_dirty", "total_writeback")
            # This one includes the ancestors that a container cannot see.
            limits.append(stat.get("hierarchical_memory_limit", _UNLIMITED))
        if limits and min(limits) < _UNLIMITED:
            # Shared memory and tmpfs files cannot be dropped, and the kernel leaves them out of these lists.
            used = max(sum(usage) - sum(stat.get(name, 0) for name in cache), 0)
            yield MemoryLimit(min(limits), used, sum(stat.get(name, 0) for name in dirty))


def fields(path: Path) -> dict[str, int]:
    """Return the numbers of a file with a name and a number on each line, such as /proc/meminfo."""
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", read(path), re.MULTILINE)}


def read(path: Path, size: int = -1) -> str:
    """Return the text of one of the kernel's files, which is empty if this system has no such file."""
    try:
        with path.open("rb") as file:
            return os.fsdecode(file.read(size))
    except OSError:
        return ""


def _folders(controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and of its mounted ancestors, for one controller."""
    entries = [line.split(":", 2) for line in read(_ROOT / "proc/self/cgroup").split("\n") if line]
    groups = {name: PurePosixPath(path) for _, names, path in entries for name in names.split(",")}
    is_v1 = controller in groups  # A controller that no v1 hierarchy has belongs to v2, which has no name.
    if (group := groups.get(controller if is_v1 else "")) is None:
        return []
    mounts = list(_mounts(controller if is_v1 else None))
    own = [(point, group.relative_to(root)) for root, point in mounts if group.is_relative_to(root)]
    if not own:  # It was mounted outside this cgroup namespace, so its root has another name in here.
        return [point for _, point in mounts]
    return [
        point / folder
        for point, below in own
        if ".." not in below.parts  # The process has been moved out of the namespace's root.
        for folder in (below, *below.parents)
    ]


def _mounts(v1_controller: str | None) -> Iterator[tuple[str, Path]]:
    """Yield the cgroup at the root of each mount of a hierarchy, and its mount point."""
    for line in read(_ROOT / "proc/self/mountinfo").split("\n"):
        mount, is_cgroup, rest = line.partition(" - cgroup " if v1_controller else " - cgroup2 ")
        if is_cgroup and (v1_controller is None or v1_controller in rest.split(" ")[-1].split(",")):
            root, point = (
                re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
                for path in mount.split(" ")[3:5]
            )
            yield root, _ROOT / point.lstrip("/")


def _numbers(folder: Path, *names: str) -> list[int]:
    return [int(text) for name in names if (text := read(folder / name).strip()).isdigit()]
