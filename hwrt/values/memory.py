"""Handles to device memory."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from hwrt.values.dtypes import DType
from hwrt.values.errors import InvalidInputError
from hwrt.values.spec import Spec


class MemoryType(StrEnum):
    """The kind of memory that an allocation is in."""

    LOCAL = "local"
    HOST = "host"
    SHARED = "shared"
    UNIFIED = "unified"
    PERSISTENT = "persistent"
    CACHE = "cache"
    TIERED = "tiered"
    """A stack of an expert cache. It takes no memory of its own."""


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """One allocation. Only the device that made it knows what `address` means."""

    address: Hashable
    size: int
    memory_type: MemoryType
    device_id: str


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An array in one device's memory. `rt.put` makes one, and `rt.get` reads it back."""

    memory: DeviceMemory
    spec: Spec
    sharer: Any = None
    """Its device, if other libraries can share that device's memory."""
    is_frozen: bool = False
    """Whether `rt.freeze` has made it read-only."""

    def __repr__(self) -> str:
        return f"Tensor({self.spec} on {self.device_id})"

    def __array__(self, *args: object, **kwargs: object) -> None:
        raise InvalidInputError(f"{self} is not a host array; read it with `await rt.get(tensor)`")

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.sharer is None:
            raise InvalidInputError(
                f"{self.device_id} shares no memory; read {self} with `await rt.get(tensor)`"
            )
        device: tuple[int, int] = self.sharer.dlpack_device
        return device

    def __dlpack__(self, *, dl_device: Any = None, copy: bool | None = None, **options: object) -> Any:
        """Share the memory. Every call that has returned is complete, so no stream needs to wait."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"{self} can be shared, not copied; read it with `await rt.get(tensor)`")
        return self.sharer.export_dlpack(self.memory)

    @property
    def device_id(self) -> str:
        return self.memory.device_id

    @property
    def is_tiered(self) -> bool:
        """Whether it is a stack of an `ExpertCache`, and so only partly on its device."""
        return self.memory.memory_type is MemoryType.TIERED

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype
