"""Host memory that is used again once nothing refers to it.

The first write to each page of a new mapping is a fault, which takes longer than most kernels do.
"""

import contextlib
import mmap
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from hwrt import Array, Spec
from hwrt.hardware import host_zeros

SMALLEST_MAPPED = 1 << 16
"""From this size on, a tensor has a mapping of its own."""
SMALLEST_OUTPUT = 1 << 19
"""Below this, the C library's allocator reuses an output's memory, and in less time."""


class MemoryPool:
    """Lends out mappings, and keeps up to `limit` bytes of those that come back.

    A loan is an array of the mapping's bytes. NumPy makes it the `base` of every array and view over it, so
    it ends only with the last of them. That can be on any thread, and inside any other call, where a lock
    could be held already. So each change to the idle list is one atomic step.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: list[mmap.mmap] = []
        """Oldest first. Their pages are committed, so clearing one takes no more memory."""
        self._scratch: list[Array] = []
        """The scratch memory of programs with symbolic sizes, while none of them runs."""
        self._disowned = weakref.WeakSet[mmap.mmap]()

    @property
    def idle_bytes(self) -> int:
        return sum(map(len, self._idle[:])) + sum(map(len, self._scratch[:]))

    def maker(self, spec: Spec) -> Callable[[], Array]:
        """Return the quickest way to make arrays of `spec` that the caller fills."""
        if spec.nbytes < SMALLEST_OUTPUT:
            return partial(np.empty, spec.storage_shape, spec.dtype.storage)
        return partial(self._empty, spec)

    def zeros(self, spec: Spec) -> Array:
        """Return an array of zeros.

        New memory is committed as it is written, and comes back to the pool only after `keep`.
        """
        if spec.nbytes < SMALLEST_MAPPED:
            return host_zeros(spec)
        if mapping := self._reuse(spec.nbytes):
            np.frombuffer(mapping, np.uint8, spec.nbytes).fill(0)
        return _lend(mapping or _map(spec.nbytes), spec)

    def lend_scratch(self, size: int) -> Array:
        """Lend at least `size` bytes to one run. The next run gets the same, unless it needs more."""
        with contextlib.suppress(IndexError):
            if len(arena := self._scratch.pop()) >= size:
                return arena
            del arena  # The new one must not be beside it.
        return np.frombuffer(_map(_size_class(max(size, SMALLEST_MAPPED))), np.uint8)

    def return_scratch(self, arena: Array) -> None:
        if len(arena) <= self._limit:
            self._scratch[:] = [arena]
            self._shrink()

    def keep(self, array: Array) -> None:
        """Take an array's memory back when it is dropped. Call this at most once, when all is written."""
        if mapping := _mapping_of(array):
            weakref.finalize(array.base, self._take_back, mapping).atexit = False

    def disown(self, array: Array) -> None:
        """Undo `keep`, for memory that nothing like it will follow."""
        if mapping := _mapping_of(array):
            self._disowned.add(mapping)

    def trim(self) -> None:
        self._scratch.clear()
        self._idle.clear()

    def close(self) -> None:
        """Empty the pool. What is still lent stays valid, and goes back to the system."""
        self._limit = 0
        self.trim()

    def _empty(self, spec: Spec) -> Array:
        array = _lend(self._reuse(spec.nbytes) or _map(_size_class(spec.nbytes)), spec)
        self.keep(array)
        return array

    def _reuse(self, size: int) -> mmap.mmap | None:
        for mapping in self._idle[::-1]:  # The newest may still be in the processor's cache.
            if size <= len(mapping) <= size + size // 4:
                with contextlib.suppress(ValueError):  # It has just been dropped.
                    self._idle.remove(mapping)
                    return mapping
        return None

    def _take_back(self, mapping: mmap.mmap) -> None:
        if len(mapping) <= self._limit and mapping not in self._disowned:
            self._idle.append(mapping)
            self._shrink()

    def _shrink(self) -> None:
        while self._idle and self.idle_bytes > self._limit:
            del self._idle[:1]


def advise(array: Array, advice: str) -> None:
    """Pass a hint about a pool's array on to the kernel, where it knows that hint."""
    if mapping := _mapping_of(array):
        _advise(mapping, advice)


def _advise(mapping: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, advice))


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that an array which grows from run to run can reuse memory."""
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


def _map(size: int) -> mmap.mmap:
    mapping = host_zeros(Spec([size], "uint8")).base
    assert isinstance(mapping, mmap.mmap)
    _advise(mapping, "MADV_HUGEPAGE")
    return mapping


def _lend(mapping: mmap.mmap, spec: Spec) -> Array:
    return np.ndarray(spec.storage_shape, spec.dtype.storage, np.ndarray(len(mapping), np.uint8, mapping))


def _mapping_of(array: Array) -> mmap.mmap | None:
    mapping = getattr(array.base, "base", None)
    return mapping if isinstance(mapping, mmap.mmap) else None
