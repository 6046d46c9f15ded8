"""What a driver adds so that its buffers can be written while its device runs."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from hwrt.values.dtypes import Array

Buffer = TypeVar("Buffer")


class BackgroundDriver(ABC, Generic[Buffer]):
    """A second base for a `Driver`. An expert cache then admits experts without using the device's thread."""

    @abstractmethod
    def write_in_background(self, buffer: Buffer, array: Array, at: int) -> None:
        """Like `write`, but called from any thread, while runs read the buffer's other rows.

        Runs that start after it has returned must see the values. The buffer may be freed meanwhile.
        """
