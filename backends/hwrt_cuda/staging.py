"""Copies between the host and the GPU, through pinned memory."""

import ctypes
from collections.abc import Iterator

import numpy as np

from hwrt import Array, DType, Spec
from hwrt_cuda.api import call
from hwrt_cuda.gpu import Gpu

HALF = 32 << 20

# The bytes of a record that go to each plane of `kernels/blocks.cuh`. Other dtypes are one plane.
_PLANES = {
    "q8_0": (slice(2, 34), slice(0, 2)),
    "q4_0": (slice(2, 18), slice(0, 2)),
    "q5_0": (slice(6, 22), slice(2, 6), slice(0, 2)),
    "q6_k": (slice(0, 208), slice(208, 210)),
}


class Staging:
    """Pinned memory, and its twin on the GPU. Every method returns with the stream empty.

    A long copy takes the two halves in turn, so that the host fills one while the other is on the bus.
    A program's run uses them as `executable.py` describes.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.host_address = int(gpu.own("cuMemFreeHost", call("cuMemHostAlloc", 2 * HALF, 0)))
        self.device_address = int(gpu.own("cuMemFree", call("cuMemAlloc", 2 * HALF)))
        self.host = pinned_bytes(self.host_address, 2 * HALF)

    def upload(self, address: int, data: Array) -> None:
        for start, half, size in _pieces(len(data)):
            self.host[half : half + size] = data[start : start + size]
            if start:
                self._gpu.wait()
            call("cuMemcpyHtoDAsync", address + start, self.host_address + half, size, self._gpu.stream)
        self._gpu.wait()

    def download(self, address: int, count: int) -> Array:
        data, arrived = np.empty(count, np.uint8), (0, 0, 0)
        for piece in (*_pieces(count), None):
            if piece is not None:
                start, half, size = piece
                call("cuMemcpyDtoHAsync", self.host_address + half, address + start, size, self._gpu.stream)
            start, half, size = arrived
            data[start : start + size] = self.host[half : half + size]
            if piece is not None:
                self._gpu.wait()
                arrived = piece
        return data

    def write(self, address: int, spec: Spec, array: Array, at: int) -> None:
        """Overwrite the rows of a tensor from `at` on."""
        for offset, part in placed_planes(spec, array, at):
            self.upload(address + offset, part)

    def read(self, address: int, spec: Spec) -> Array:
        return from_device_layout(self.download(address, spec.nbytes), spec)


def pinned_bytes(address: int, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)


def placed_planes(spec: Spec, array: Array, at: int) -> Iterator[tuple[int, Array]]:
    """For the rows of a tensor from `at` on, yield where each plane's part starts, and its bytes."""
    first, start = at * spec.with_rows(1).size if spec.ndim > 1 else at, 0
    for plane, part in zip(_planes(spec.dtype), to_device_layout(array), strict=True):
        width = plane.stop - plane.start
        yield start + first // spec.dtype.block * width, part
        start += spec.size // spec.dtype.block * width


def to_device_layout(array: Array) -> list[Array]:
    """Return the bytes of each plane of a tensor."""
    records = _as_bytes(np.ascontiguousarray(array))
    return [records[:, plane].ravel() for plane in _planes(DType.of(array.dtype))]


def from_device_layout(data: Array, spec: Spec) -> Array:
    if spec.dtype.name not in _PLANES:
        return data.view(spec.dtype.storage).reshape(spec.storage_shape)
    array = np.empty(spec.storage_shape, spec.dtype.storage)
    for plane in _planes(spec.dtype):
        target = _as_bytes(array)[:, plane]
        target[:], data = data[: target.size].reshape(target.shape), data[target.size :]
    return array


def _planes(dtype: DType) -> tuple[slice, ...]:
    return _PLANES.get(dtype.name, (slice(0, dtype.storage.itemsize),))


def _as_bytes(array: Array) -> Array:
    """Return a contiguous array with a row of bytes for each element."""
    return array.reshape(-1).view(np.uint8).reshape(-1, array.itemsize)


def _pieces(count: int) -> Iterator[tuple[int, int, int]]:
    """Yield where each piece starts, the half that it goes through, and its size."""
    for start in range(0, count, HALF):
        yield start, start % (2 * HALF), min(HALF, count - start)
