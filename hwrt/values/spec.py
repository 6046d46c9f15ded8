"""What is known of an array before it has values."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import InvalidInputError
from hwrt.values.sizes import Size, Sizes, active_environment, as_size


@dataclass(frozen=True, init=False, repr=False, eq=False, slots=True)
class Spec:
    """A shape and a dtype.

    With `ragged`, the first axis is a capacity: each run brings its own count of live rows, up to
    `shape[0]`, and all arrays whose axis has the same name bring the same count.

    In a symbolic trace, a size that changes between calls is a `Size`.
    """

    shape: tuple[int, ...]
    dtype: DType
    ragged: str | None
    size: int = field(init=False, compare=False)
    nbytes: int = field(init=False, compare=False)
    storage_shape: tuple[int, ...] = field(init=False, compare=False)
    """The shape of the host array, whose last axis counts blocks."""
    is_symbolic: bool = field(init=False, compare=False)
    _hash: int = field(init=False, compare=False)

    def __init__(
        self, shape: Iterable[int], dtype: DType | DTypeLike = float32, ragged: str | None = None
    ) -> None:
        is_traced = active_environment() is not None
        try:
            sizes = tuple(map(as_size if is_traced else operator.index, shape))
        except TypeError:
            raise InvalidInputError(f"a shape is a sequence of integers, not {shape!r}") from None
        dtype = DType.of(dtype)
        is_symbolic = is_traced and Size in map(type, sizes)
        if sizes and (any(size < 0 for size in sizes) if is_symbolic else min(sizes) < 0):
            raise InvalidInputError(f"shape {sizes} has a negative size")
        if dtype.block > 1 and (not sizes or sizes[-1] % dtype.block):
            raise InvalidInputError(f"{dtype} needs a last axis divisible by {dtype.block}, not {sizes}")
        if ragged is not None and len(sizes) < (2 if dtype.block > 1 else 1):
            raise InvalidInputError(f"{dtype}{list(sizes)} has no rows, so it cannot be ragged")
        size = math.prod(sizes)
        fields = {"shape": sizes, "dtype": dtype, "ragged": ragged, "size": size, "is_symbolic": is_symbolic}
        fields |= {
            "nbytes": size // dtype.block * dtype.storage.itemsize,
            "storage_shape": sizes if dtype.block == 1 else (*sizes[:-1], sizes[-1] // dtype.block),
            "_hash": 0 if is_symbolic else hash((sizes, dtype, ragged)),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        """Symbolic sizes are compared last, since that limits the calls which the trace serves."""
        if type(other) is not Spec:
            return NotImplemented
        if self.dtype is not other.dtype or self.ragged != other.ragged:
            return False
        if self.is_symbolic or other.is_symbolic:
            pairs = zip(self.shape, other.shape, strict=False)
            if self.ndim != other.ndim or any(type(a) is type(b) is int and a != b for a, b in pairs):
                return False
        return self.shape == other.shape

    def __hash__(self) -> int:
        return self._hash or hash((self.shape, self.dtype, self.ragged))

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.dtype, self.ragged)

    @staticmethod
    def of(array: Array) -> "Spec":
        """Return the spec of the values that a host array stands for."""
        return _of_array(array.shape, array.dtype)

    def __repr__(self) -> str:
        sizes = [str(size.example if isinstance(size, Size) else size) for size in self.shape]
        if self.ragged is not None:
            sizes[0] = f"{self.ragged}≤{sizes[0]}"
        return f"{self.dtype}[{', '.join(sizes)}]"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def with_rows(self, rows: int, ragged: str | None = None) -> "Spec":
        return _with_rows(self, rows, ragged)

    def live(self, rows: dict[str, int]) -> "Spec":
        """Return the plain spec of the live rows, given the count of each ragged axis or symbolic size."""
        if self.is_symbolic:
            assert isinstance(rows, Sizes)
            return spec_with(rows.shape_of(self.shape), self.dtype)
        return self if self.ragged is None else _with_rows(self, rows[self.ragged], None)


# Every run asks for the same few specs, and finding one is far cheaper than checking it again.


@functools.lru_cache(4096)
def _of_array(shape: tuple[int, ...], storage: np.dtype[Any]) -> Spec:
    dtype = DType.of(storage)
    return Spec((*shape[:-1], shape[-1] * dtype.block) if shape else shape, dtype)


@functools.lru_cache(1024)
def spec_with(shape: tuple[int, ...], dtype: DType) -> Spec:
    return Spec(shape, dtype)


@functools.lru_cache(4096)
def _with_rows(spec: Spec, rows: int, ragged: str | None) -> Spec:
    return Spec((rows, *spec.shape[1:]), spec.dtype, ragged)
