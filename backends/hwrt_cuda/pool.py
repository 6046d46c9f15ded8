"""GPU memory, from a stream-ordered pool that keeps what is freed."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass

from hwrt import OutOfMemoryError
from hwrt_cuda.api import bindings, call
from hwrt_cuda.gpu import Gpu

ALIGNMENT = 16
"""Of every address that a kernel gets, so that it can load 16 bytes at a time."""

KEPT_BYTES = 512 << 20
"""Free memory that the pool keeps. The rest goes back to the driver, and so to other libraries."""


@dataclass(eq=False)
class Block:
    """Memory that lasts as long as this object."""

    address: int
    size: int
    owner: object
    """The `Pool` that made it, or what keeps another library's memory alive."""
    shared: bool = False
    """Whether another library may have work on it."""

    def __del__(self) -> None:
        # This may run on any thread, or inside a capture, so it only leaves word.
        if isinstance(self.owner, Pool):
            self.owner.dropped.append((self.address, self.size, self.shared))


class Pool:
    """Allocates a GPU's memory, and keeps some of what is freed for reuse."""

    def __init__(self, gpu: Gpu, cleanup: ExitStack) -> None:
        cuda = bindings()
        self.dropped: deque[tuple[int, int, bool]] = deque()
        self.spare = 0
        """The bytes that it holds beyond its blocks. Any thread may read this."""
        self._gpu = gpu
        self._live = self._peak = 0  # bytes: now, and the most since the last trim
        self._is_trimmed = True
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

    def held_bytes(self) -> int:
        """Return all that it has from the driver. Any thread may ask."""
        return self._live + self.spare

    def allocate(self, size: int) -> Block:
        self.collect()
        size = aligned(max(size, 1))
        try:
            address = self._reserve(size)
        except OutOfMemoryError:
            self._release()
            try:
                address = self._reserve(size)
            except OutOfMemoryError:
                free, total = call("cuMemGetInfo")
                sizes = f"{size:,} more bytes, but {free:,} of its {total:,} are free"
                advice = "Work in smaller pieces"
                if size <= total:
                    advice += f", or free {max(size - free, 1):,} bytes in this or another process"
                raise OutOfMemoryError(f"cuda:{self._gpu.ordinal} needs {sizes}. {advice}") from None
        self._live += size
        self._peak = max(self._peak, self._live)
        block = Block(address, size, self)
        self._note_spare()
        return block

    def collect(self) -> None:
        """Free the blocks that have been dropped."""
        if not self.dropped:
            return
        blocks = [self.dropped.popleft() for _ in range(len(self.dropped))]
        # Another library lets go of a block when its work on it is queued, not when that is done.
        if any(shared for *_, shared in blocks) and not self._gpu.wait_for_all_streams():
            self.dropped.extend(blocks)
            return
        for address, size, _ in blocks:
            self._live -= size
            if self._handle is None:
                call("cuMemFree", address)
            else:
                call("cuMemFreeAsync", address, self._gpu.stream)
        self._is_trimmed = False
        if self._peak - self._live > KEPT_BYTES:
            self._release()
        else:
            self._note_spare()

    def trim(self) -> None:
        """Give the driver what can be given. It maps memory in chunks, so some may stay spare."""
        self.collect()
        if not self._is_trimmed:  # Near its memory limit, a device is asked before every run.
            self._release()

    def _release(self) -> None:
        self._gpu.wait()
        self._peak, self._is_trimmed = self._live, True
        if self._handle is not None:
            call("cuMemPoolTrimTo", self._handle, 0)
        self._note_spare()

    def _note_spare(self) -> None:
        if self._handle is not None:
            reserved = bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
            self.spare = max(int(call("cuMemPoolGetAttribute", self._handle, reserved)) - self._live, 0)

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
