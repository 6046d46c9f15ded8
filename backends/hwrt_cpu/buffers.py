"""Tensors in host memory, plain or packed into the panels of `native/panels.h`."""

import json
import math
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import TypeAlias

import numpy as np

from hwrt import Array, Spec
from hwrt.hardware import DTYPE_CODES, Image
from hwrt_cpu import library
from hwrt_cpu.library import LANES

_BYTES_WORTH_A_THREAD = 8 << 20


@dataclass(eq=False, slots=True)
class Stored:
    """A tensor that outlasts a run."""

    array: Array
    """The memory, in its spec's storage shape even when packed. Only `adopt` changes its address."""
    packed: bool = False
    is_lazy: bool = False
    """Whether some of its pages may never have been written."""

    @property
    def spec(self) -> Spec:
        return Spec.of(self.array)

    def pack(self) -> None:
        if not self.packed:
            self._repack(self.array, pack=True)
            self.packed = True

    def fill(self, array: Array, packed: bool) -> None:
        """Replace all of the values."""
        _bytes(self.array)[:], self.packed = _bytes(np.ascontiguousarray(array)), False
        if packed:
            self.pack()

    def expose(self) -> Image:
        """Return the tensor's bytes as they are laid out.

        Every other field goes in the note, so that a new one is kept too.
        """
        state = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "array"}
        return Image(_bytes(self.array), json.dumps(state | {"is_lazy": False}))

    def adopt(self, image: Image) -> None:
        self.array = image.data.view(self.array.dtype).reshape(self.array.shape)
        for name, value in json.loads(image.note).items():
            setattr(self, name, value)

    def read_into(self, array: Array) -> None:
        _bytes(array)[:] = _bytes(self.array)
        if self.packed:
            self._repack(array, pack=False)

    def write(self, array: Array, at: int) -> None:
        if array.ndim < 2:
            first = at // self.spec.dtype.block
            self.array.reshape(-1)[first : first + array.size] = array
            return
        step = 1 if array.ndim == 3 else LANES
        panels = self.array[at // step * step : -(-(at + len(array)) // step) * step]
        if self.packed:
            self._repack(panels, pack=False)
        _bytes(self.array[at : at + len(array)])[:] = _bytes(array)
        if self.packed:
            self._repack(panels, pack=True)

    def _repack(self, rows: Array, pack: bool) -> None:
        row_axis = 2 if rows.ndim == 3 else 1
        spare = np.empty((LANES, *rows.shape[row_axis:]), rows.dtype)
        dtype, columns = DTYPE_CODES.index(self.spec.dtype.name), math.prod(self.spec.shape[row_axis:])
        for matrix in rows if rows.ndim == 3 else [rows]:
            library.load().hwrt_repack(
                matrix.ctypes.data, dtype, len(matrix) // LANES, columns, pack, spare.ctypes.data
            )


Buffer: TypeAlias = Stored | Array
"""What only passes through a run stays a bare array, which costs no time to wrap."""


def batches_to_pack(buffers: Iterable[Stored], threads: int) -> Iterator[list[Stored]]:
    """Group the buffers that are not packed yet, so that each group takes a few milliseconds."""
    batch, size = [], 0
    for buffer in buffers:
        if not buffer.packed:
            batch.append(buffer)
            size += buffer.array.nbytes
        if size >= threads * _BYTES_WORTH_A_THREAD:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def pack_all(buffers: Collection[Stored], threads: int) -> None:
    """Pack on several threads. One core needs most of a second for a model, and packing frees the GIL."""
    waiting = iter(list(buffers))

    def work() -> None:
        for buffer in waiting:
            buffer.pack()

    count = min(threads, len(buffers), sum(each.array.nbytes for each in buffers) // _BYTES_WORTH_A_THREAD)
    others = [threading.Thread(target=work, name="hwrt-pack") for _ in range(count - 1)]
    for thread in others:
        thread.start()
    try:
        work()
    finally:
        for thread in others:
            thread.join()


def _bytes(array: Array) -> Array:
    """View an array as bytes. NumPy copies records field by field, and bytes at the speed of memory."""
    return array.reshape(-1).view(np.uint8)
