"""Whether an allocation fits: under the device's limit, and for host memory in what the machine has left."""

import time
import weakref
from typing import Any

from hwrt.hardware.allocations import Allocations
from hwrt.hardware.driver import Driver
from hwrt.hardware.host import host_available
from hwrt.hardware.types import HardwareConfig, HardwareType, MemoryUsage
from hwrt.values.errors import OutOfMemoryError
from hwrt.values.memory import MemoryType

_ASKED_FROM = 16 << 20
"""The kernel is asked what is left once this much has been allocated, or a 16th of its last answer."""
_KEPT_FREE = 128 << 20
_RECENT_S = 1.0

_on_host: "weakref.WeakSet[Quota]" = weakref.WeakSet()


class Quota:
    """Enforces one device's memory limit. Devices in host memory also share what the host has left."""

    def __init__(self, driver: Driver[Any], config: HardwareConfig, allocations: Allocations[Any]) -> None:
        size = driver.capabilities.memory_size
        self.limit = config.memory_limit or (size and size // config.processes)
        self.driver, self._device_id, self.allocations = driver, config.device_id, allocations
        self._unasked, self._asked_from = 0, _ASKED_FROM
        self._passed: tuple[int, int] | None = None
        self._recent = 0.0, 0
        """Until when the last reading of the host's memory holds, and what this device could then hold."""
        # A processor behind OpenCL has buffers of its own, but they are in the host's memory all the same.
        if driver.memory_type is MemoryType.HOST or driver.hardware_type == HardwareType.CPU:
            _on_host.add(self)

    def usage(self, sensed: MemoryUsage | None) -> MemoryUsage:
        """Our own use against our limit. Less is free if others use the device, or the host."""
        used, pooled = self.allocations.used, self.driver.pooled_bytes()
        unused = self._host_room() if sensed is None else sensed.free
        beside_others = None if unused is None else unused + pooled
        bounds = (self.limit and self.limit - used, beside_others)
        free = min((bound for bound in bounds if bound is not None), default=None)
        host_free = beside_others if sensed is None else None
        if host_free is not None and free is not None:
            self._recent = time.monotonic() + _RECENT_S, used + free
        return MemoryUsage(self.limit, used, free, pooled / max(used + pooled, 1), pooled, host_free)

    def recently_had_room(self, size: int) -> bool:
        """Whether `size` more bytes fit by the last second's `usage`. A new reading takes milliseconds."""
        until, most = self._recent
        return time.monotonic() < until and self.allocations.used + size < most

    def has_room(self, size: int) -> bool:
        """Whether `size` more bytes fit under the limit, and in what the host has left."""
        if self.limit is not None and self.allocations.used + size > self.limit:
            return False
        return size < self._asked_from or (room := self._host_room()) is None or size <= room

    def require(self, size: int, passing: int = 0) -> None:
        """Make room for `size` bytes, or raise. `passing` more may be taken for a moment, uncounted."""
        used = self.allocations.used
        is_repeat, self._passed = self._passed == (used, size), None  # Then the pool holds only its memory.
        if not is_repeat and self.limit is not None and used + size + self.driver.pooled_bytes() > self.limit:
            self.driver.trim()
            if used + size > self.limit:
                advice = self._advice(size, used + size - self.limit)
                error = OutOfMemoryError(
                    f"{self._device_id} needs {size:,} more bytes, "
                    f"but {used:,} of its {self.limit:,} are in use. {advice}"
                )
                error.needed_limit = used + size
                raise error
        self._passed = used, size
        self._unasked += size + passing
        if self._unasked >= self._asked_from:
            self._unasked = 0
            self._require_host_room(size + passing)

    def _require_host_room(self, size: int) -> None:
        room = self._host_room()
        self._asked_from = max(_ASKED_FROM, ((room or 0) - size) // 16)
        if room is not None and size > room:
            self.driver.trim()
            if (room := self._host_room()) is not None and size > room:
                advice = self._advice(size, size - room)
                raise OutOfMemoryError(
                    f"{self._device_id} needs {size:,} more bytes, but the host has {room:,} to spare, "
                    f"with {self.allocations.used:,} in use on this device. {advice}"
                )

    def _advice(self, size: int, lacking: int) -> str:
        """Only the steps that would be enough for an allocation of `size` bytes."""
        used, room, steps = self.allocations.used, self._host_room(), ["Work in smaller pieces"]
        if room is None:
            room = (self.driver.capabilities.memory_size or 0) - used
        if (lacking := max(lacking, size - room if self in _on_host else 0)) <= used:
            steps.append(f"close models or free tensors that hold {lacking:,} bytes on {self._device_id}")
        if size <= room:
            steps.append(f"raise device.memory_limit for {self._device_id} to at least {used + size}")
        return ", or ".join(steps)

    def _host_room(self) -> int | None:
        if self not in _on_host:
            return None
        available = host_available(sum(each.allocations.used for each in list(_on_host)))
        return None if available is None else max(available - _KEPT_FREE, 0)


def refused_by_system(who: str, request: str) -> OutOfMemoryError:
    """For a `MemoryError`. Its text is the `request`, and usually has the size."""
    available = host_available()
    has = "" if available is None else f", with {max(available, 0):,} bytes available on the host"
    return OutOfMemoryError(
        f"{who} needs more memory than the system gives it ({request or 'no size was reported'}){has}. "
        "Work in smaller pieces"
    )
