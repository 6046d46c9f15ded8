"""Handles to device memory."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum

from hwrt.values.dtypes import DType
from hwrt.values.errors import InvalidInputError
from hwrt.values.spec import Spec


class MemoryType(StrEnum):
    LOCAL = "local"
    HOST = "host"
    SHARED = "shared"
    UNIFIED = "unified"
    PERSISTENT = "persistent"
    CACHE = "cache"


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

    def __repr__(self) -> str:
        return f"Tensor({self.spec} on {self.device_id})"

    def __array__(self, *args: object, **kwargs: object) -> None:
        raise InvalidInputError(f"{self} is not a host array; read it with `await rt.get(tensor)`")

    @property
    def device_id(self) -> str:
        return self.memory.device_id

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype
