"""What a device or a driver adds so that other libraries can share its memory, through DLPack."""

from abc import ABC, abstractmethod
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

Buffer = TypeVar("Buffer")


@runtime_checkable
class SharingDevice(Protocol):
    """A device whose tensors other libraries can share through DLPack."""

    @property
    def dlpack_device(self) -> tuple[int, int] | None:
        """DLPack's type and index for the device's memory, or `None` if it shares none."""

    async def import_dlpack(self, producer: Any, copy: bool) -> tuple[DeviceMemory, Spec]:
        """Return a tensor over the producer's memory.

        It is a copy if `copy`, or if its layout does not suit.
        """

    def export_dlpack(self, memory: DeviceMemory) -> Any:
        """Return a capsule that keeps the memory valid, even past a free."""


class SharingDriver(ABC, Generic[Buffer]):
    """A second base for a `Driver`."""

    dlpack_device: tuple[int, int]
    dlpack_stream: int | None = None
    """What a producer must order its own work before."""

    @abstractmethod
    def import_capsule(self, capsule: Any, copy: bool) -> tuple[Buffer, Spec]: ...

    @abstractmethod
    def export_capsule(self, buffer: Buffer) -> Any:
        """Return a DLPack capsule over the buffer. It must be quick, and is called from any thread."""
