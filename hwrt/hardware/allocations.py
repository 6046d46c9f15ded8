"""The table that turns each misuse of a memory handle into a typed error."""

import threading
import uuid
from typing import Generic, NamedTuple, TypeVar

from hwrt.values.errors import (
    DoubleFreeError,
    HandleError,
    UseAfterFreeError,
    UseAfterResetError,
    WrongDeviceError,
)
from hwrt.values.memory import DeviceMemory, MemoryType

T = TypeVar("T")


class _Address(NamedTuple):
    table: int
    serial: int


class Allocations(Generic[T]):
    """One device's live allocations. No address is given out twice, so a stale handle is always seen."""

    def __init__(self, device_id: str) -> None:
        self.used = 0
        """Bytes."""
        self.removals = 0
        """Handles that were live at one value of this count are live for as long as it stays."""
        self._device_id = device_id
        self._table = uuid.uuid4().int
        self._live: dict[DeviceMemory, T] = {}
        self._issued = self._issued_before_reset = 0
        self._counting = threading.Lock()
        """A detached run adds its outputs from a thread of its own."""

    def add(self, value: T, size: int, memory_type: MemoryType) -> DeviceMemory:
        with self._counting:
            self._issued += 1
            memory = DeviceMemory(_Address(self._table, self._issued), size, memory_type, self._device_id)
            self._live[memory] = value
            self.used += size
        return memory

    def get(self, memory: DeviceMemory) -> T:
        if memory not in self._live:
            raise self._misuse(memory, UseAfterFreeError, "were used after they had been freed")
        return self._live[memory]

    def remove(self, memory: DeviceMemory) -> T:
        if memory not in self._live:
            raise self._misuse(memory, DoubleFreeError, "were freed twice")
        with self._counting:
            self.used -= memory.size
        self.removals += 1
        return self._live.pop(memory)

    def clear(self) -> list[T]:
        """Forget every allocation, as a reset does, and return them newest first."""
        values = list(reversed(self._live.values()))
        self._live.clear()
        self.used, self._issued_before_reset = 0, self._issued
        self.removals += 1
        return values

    def _misuse(self, memory: object, if_freed: type[HandleError], complaint: str) -> HandleError:
        if not isinstance(memory, DeviceMemory):
            return HandleError(f"{self._device_id} was given a {type(memory).__name__}, not a DeviceMemory")
        subject = f"{memory.size:,} bytes on {memory.device_id}"
        if memory.device_id != self._device_id:
            return WrongDeviceError(f"{subject} were given to {self._device_id}")
        if not isinstance(memory.address, _Address) or memory.address.table != self._table:
            return WrongDeviceError(f"{subject} belong to another runtime")
        if memory.address.serial <= self._issued_before_reset:
            return UseAfterResetError(f"{subject} were allocated before the device was reset")
        return if_freed(f"{subject} {complaint}")
