"""One OpenCL device: its queue, its memory, and what its failures mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hwrt import DeviceLostError, OutOfMemoryError, Spec
from hwrt_opencl.compiler import Compiler

_CODES = cl.status_code
_FULL = {_CODES.MEM_OBJECT_ALLOCATION_FAILURE, _CODES.OUT_OF_HOST_MEMORY, _CODES.OUT_OF_RESOURCES}
_LOST = {
    _CODES.DEVICE_NOT_AVAILABLE,
    _CODES.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
    _CODES.INVALID_COMMAND_QUEUE,
    _CODES.INVALID_CONTEXT,
}


class Buffer(NamedTuple):
    """Values in C order, byte for byte as the host has them."""

    memory: cl.Buffer
    spec: Spec


class Device:
    """One OpenCL device's context and queue."""

    def __init__(self, id: str, hardware: cl.Device) -> None:
        self._id, self._largest, self._size = id, hardware.max_mem_alloc_size, hardware.global_mem_size
        self._alignment: int = hardware.mem_base_addr_align // 8
        self._context = cl.Context([hardware])
        self.queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.compiler = Compiler(self._context)

    def aligned(self, size: int) -> int:
        """Round a size up to where the next part of a buffer may start. No part is empty."""
        return -(-max(size, 1) // self._alignment) * self._alignment

    def reserve(self, size: int) -> cl.Buffer:
        """Allocate memory without clearing it. Most drivers find room for it only when it is first used."""
        if size > self._largest:
            raise OutOfMemoryError(
                f"{self._id} needs {size:,} bytes in one piece, and its driver allows {self._largest:,}. "
                "Work in smaller pieces"
            )
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1))

    def zeros(self, size: int) -> cl.Buffer:
        memory = self.reserve(size)
        cl.enqueue_fill_buffer(self.queue, memory, np.uint8(0), 0, memory.size).wait()
        return memory

    @contextmanager
    def typed_errors(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if error.code in _FULL:
                raise OutOfMemoryError(
                    f"{self._id} needs more memory than is free of its {self._size:,} bytes. Work in smaller "
                    f"pieces, or free memory in this or another process. Its driver says: {error}"
                ) from error
            if error.code in _LOST:
                raise DeviceLostError(f"its OpenCL driver failed: {error}") from error
            raise
