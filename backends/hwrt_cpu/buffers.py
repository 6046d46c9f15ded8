"""Tensors in host memory, plain or packed into the panels of `native/panels.h`."""

import contextlib
import mmap
from dataclasses import dataclass
from typing import Self

import numpy as np

from hwrt.hardware import host_zeros
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec
from hwrt_cpu import library
from hwrt_cpu.library import DTYPES, LANES


@dataclass(eq=False)
class Buffer:
    spec: Spec
    array: Array
    """The memory, in the spec's storage shape even when packed. Its address never changes."""
    packed: bool = False

    @classmethod
    def zeros(cls, spec: Spec) -> Self:
        buffer = cls(spec, host_zeros(spec))
        buffer.advise("MADV_HUGEPAGE")
        return buffer

    @property
    def address(self) -> int:
        address: int = self.array.__array_interface__["data"][0]
        return address

    def advise(self, advice: str) -> None:
        """Pass a hint on to the kernel, where it knows that hint."""
        if isinstance(self.array.base, mmap.mmap):
            with contextlib.suppress(AttributeError, OSError):
                self.array.base.madvise(getattr(mmap, advice))

    def pack(self) -> None:
        if not self.packed:
            self._repack(self.array, pack=True)
            self.packed = True

    def read(self) -> Array:
        array = self.array.copy()
        if self.packed:
            self._repack(array, pack=False)
        return array

    def write(self, array: Array, at: int) -> None:
        if array.ndim < 2:
            first = at // self.spec.dtype.block
            self.array.reshape(-1)[first : first + array.size] = array
            return
        panels = self.array[at // LANES * LANES : -(-(at + len(array)) // LANES) * LANES]
        if self.packed:
            self._repack(panels, pack=False)
        _bytes(self.array[at : at + len(array)])[:] = _bytes(array)
        if self.packed:
            self._repack(panels, pack=True)

    def _repack(self, rows: Array, pack: bool) -> None:
        spare = np.empty_like(rows[:LANES])
        dtype, columns = DTYPES.index(self.spec.dtype.name), self.spec.shape[1]
        library.load().hwrt_repack(
            rows.ctypes.data, dtype, len(rows) // LANES, columns, pack, spare.ctypes.data
        )


def _bytes(array: Array) -> Array:
    """NumPy copies records field by field, and bytes at the speed of memory."""
    return array.reshape(-1).view(np.uint8)
