"""What a device or a driver adds so that its tensors can be kept on disk, and mapped by many processes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from hwrt.values.dtypes import Array
from hwrt.values.memory import DeviceMemory

Buffer = TypeVar("Buffer")


class Image(NamedTuple):
    """A tensor as its device holds it."""

    data: Array
    """Its bytes, along one axis."""
    note: str
    """Whatever else the driver needs to read them."""


@runtime_checkable
class MappingDevice(Protocol):
    """A device whose tensors can be saved as they are laid out, and mapped back from a file."""

    async def image_layout(self) -> str | None:
        """Return what tells its images from those of another build or processor, or `None` if it has none."""

    async def expose(self, memory: DeviceMemory) -> Image:
        """Return a view of the tensor, which is good until the tensor is next written or linked."""

    async def adopt(self, images: Mapping[DeviceMemory, Image]) -> None:
        """From now on each tensor's memory is the image's. Programs that use it go on working."""


class MappingDriver(ABC, Generic[Buffer]):
    """A second base for a `Driver` whose kernels can read host memory where it lies."""

    @abstractmethod
    def image_layout(self) -> str:
        """Must differ wherever an image could be read differently. Derive it from the code that packs."""

    @abstractmethod
    def expose(self, buffer: Buffer) -> Image:
        """Return the buffer as it is laid out now, with no copy."""

    @abstractmethod
    def adopt(self, buffer: Buffer, image: Image) -> None:
        """Drop the buffer's memory for the image's, also in the executables that hold the buffer.

        The image is what `expose` gave for this spec and layout. It starts on a page, and may be
        written, which copies those pages for this process.
        """
