"""GPU memory, from a stream-ordered pool that keeps what is freed."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass

from hwrt.values.errors import OutOfMemoryError
from hwrt_cuda.api import bindings, call
from hwrt_cuda.gpu import Gpu

ALIGNMENT = 16
"""Of every address that a kernel gets, so that it can load 16 bytes at a time."""


@dataclass(eq=False)
class Block:
    """Memory that lasts as long as this object."""

    address: int
    owner: object
    """The `Pool` that made it, or what keeps another library's memory alive."""
    shared: bool = False
    """Whether another library may have work on it."""

    def __del__(self) -> None:
        # This may run on any thread, or inside a capture, so it only leaves word.
        if isinstance(self.owner, Pool):
            self.owner.dropped.append((self.address, self.shared))


class Pool:
    def __init__(self, gpu: Gpu, cleanup: ExitStack) -> None:
        cuda = bindings()
        self.dropped: deque[tuple[int, bool]] = deque()
        self._gpu, self._live = gpu, 0
        self._handle = None
        if gpu.attribute("MEMORY_POOLS_SUPPORTED"):  # Some virtual GPUs have none.
            properties = cuda.CUmemPoolProps()
            properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = gpu.ordinal
            self._handle = gpu.own("cuMemPoolDestroy", call("cuMemPoolCreate", properties))
            threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call("cuMemPoolSetAttribute", self._handle, threshold, cuda.cuuint64_t(2**64 - 1))
        cleanup.callback(self._close)

    def allocate(self, size: int) -> Block:
        self.collect()
        size = aligned(max(size, 1))
        try:
            address = self._reserve(size)
        except OutOfMemoryError:
            self._gpu.wait()
            if self._handle is not None:
                call("cuMemPoolTrimTo", self._handle, 0)
            try:
                address = self._reserve(size)
            except OutOfMemoryError:
                free, total = call("cuMemGetInfo")
                sizes = f"{size:,} more bytes, but {free:,} of its {total:,} are free"
                raise OutOfMemoryError(f"cuda:{self._gpu.ordinal} needs {sizes}") from None
        self._live += 1
        return Block(address, self)

    def collect(self) -> None:
        """Free the blocks that have been dropped."""
        while self.dropped:
            address, shared = self.dropped.popleft()
            self._live -= 1
            if shared:  # The other library lets go when its work is queued, not when it is done.
                call("cuCtxSynchronize")
            if self._handle is None:
                call("cuMemFree", address)
            else:
                call("cuMemFreeAsync", address, self._gpu.stream)

    def _reserve(self, size: int) -> int:
        if self._handle is None:
            return int(call("cuMemAlloc", size))
        return int(call("cuMemAllocFromPoolAsync", size, self._handle, self._gpu.stream))

    def _close(self) -> None:
        self.collect()
        self._gpu.wait()
        if self._live:  # Another library still has some, so the context must outlast the device.
            call("cuDevicePrimaryCtxRetain", self._gpu.handle)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment
