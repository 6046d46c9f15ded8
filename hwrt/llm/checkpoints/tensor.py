"""A tensor in a model's files, and tensors that are computed from such ones as they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwrt import Array, DType, ModelError, Spec, convert

_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A tensor on disk, read a few rows at a time. A row of a stack is one expert."""

    name: str
    """As its file spells it."""
    path: Path
    shape: tuple[int, ...]

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """How it is held unless the user asks otherwise."""

    @property
    def foreign_type(self) -> str | None:
        """Its type in the file, if that is narrower than any in which hwrt can hold it."""
        return None

    @property
    def holds_bytes(self) -> bool:
        """Whether it holds plain bytes, which are no weight until they are decoded."""
        return False

    @abstractmethod
    def read(self, rows: range) -> Array: ...

    def chunks(self, times: int = 1) -> list[range]:
        step = max(1, times * _CHUNK_VALUES * self.shape[0] // self.spec.size)
        return [range(start, min(start + step, self.shape[0])) for start in range(0, self.shape[0], step)]

    def require_shape(self, expected: object, fits: bool) -> None:
        if not fits:
            raise ModelError(f"{self.path}: {self.name} has the shape {self.shape}, not {expected}")

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self.read(r), other.read(r)) for r in self.chunks()
        )


@dataclass(frozen=True)
class Derived(StoredTensor):
    """A tensor whose rows are computed from a stored one, whose name and file it has in errors."""

    dtype: DType
    compute: Callable[[range], Array]
    narrow_type: str | None

    @staticmethod
    def of(
        source: StoredTensor,
        shape: tuple[int, ...],
        compute: Callable[[range], Array],
        dtype: str | None = None,
    ) -> "Derived":
        held = DType.of(dtype) if dtype else source.spec.dtype
        return Derived(source.name, source.path, shape, held, compute, source.foreign_type)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def foreign_type(self) -> str | None:
        return self.narrow_type

    def read(self, rows: range) -> Array:
        return self.compute(rows)


def taken(source: StoredTensor, indices: Array, axis: int = 0) -> StoredTensor:
    """Return some of a tensor's entries along its first or second axis, which must not cut its blocks."""

    def compute(rows: range) -> Array:
        if axis:
            return _take(source.read(rows), indices, axis)
        wanted = indices[rows.start : rows.stop]
        first = int(wanted.min())
        return _take(source.read(range(first, int(wanted.max()) + 1)), wanted - first, 0)

    return Derived.of(source, (*source.shape[:axis], len(indices), *source.shape[axis + 1 :]), compute)


def _take(values: Array, indices: Array, axis: int) -> Array:
    """Take entries as plain bytes, since NumPy copies records field by field."""
    return np.take(values.view(f"V{values.itemsize}"), indices, axis).view(values.dtype)


def in_float32(
    source: StoredTensor, change: Callable[[Array], Array], shape: tuple[int, ...]
) -> StoredTensor:
    """Return a function of all the values of a small tensor."""

    def compute(rows: range) -> Array:
        return change(convert(source.read(range(source.shape[0])), "float32"))[rows.start : rows.stop]

    return Derived.of(source, shape, compute, "float32")


def stacked(source: StoredTensor, count: int) -> StoredTensor:
    """Return a matrix as a stack of `count` matrices, each with neighbouring rows of it."""
    each = source.shape[0] // count

    def compute(rows: range) -> Array:
        return source.read(range(rows.start * each, rows.stop * each)).reshape(len(rows), each, -1)

    return Derived.of(source, (count, each, source.shape[1]), compute)


def transposed(source: StoredTensor) -> StoredTensor:
    """Return a stack with each of its matrices transposed. Blocks cannot be, so they become float32."""
    source.require_shape("that of a stack of matrices", len(source.shape) == 3)
    dtype = source.spec.dtype.name if source.spec.dtype.block == 1 else "float32"

    def compute(rows: range) -> Array:
        return np.ascontiguousarray(convert(source.read(rows), dtype).swapaxes(1, 2))

    return Derived.of(source, (source.shape[0], source.shape[2], source.shape[1]), compute, dtype)


def taps_first(filters: StoredTensor) -> StoredTensor:
    """Return the filters of a convolution, (channels, taps) or (channels, 1, taps), as (taps, channels)."""
    shape = filters.shape
    filters.require_shape("(channels, 1, taps)", len(shape) > 1 and shape[1:-1] in ((), (1,)))
    return in_float32(filters, lambda values: values.reshape(shape[0], shape[-1]).T, (shape[-1], shape[0]))


def as_one_row(tensor: StoredTensor) -> StoredTensor:
    """Return a vector as a matrix of one row. GGUF files may drop an axis of size 1."""
    return tensor if tensor.shape[1:] else in_float32(tensor, np.atleast_2d, (1, *tensor.shape))
