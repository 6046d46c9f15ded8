"""Seeded choices of the sizes, dtypes and values that find faults in kernels."""

import random
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from hwrt import Array, Brick, DType, convert

T = TypeVar("T")
Drawn = tuple[Brick, list[Array]]

TILES = (4, 8, 16, 32, 48, 64, 128, 192, 256)
"""The widths of vectors and tiles."""
SIZES = (0, 1, 2, 6, *(tile + step for tile in TILES for step in (-1, 0, 1)), 300)
BLOCKS = (0, 32, 64, 96, 224, 256, 288, 544, 1056)
LONG_BLOCKS = (0, 256, 256, 256, 512, 512, 768, 1280, 2304)
WIDE_DTYPES = (1025, 4099, 50_003)
FLOATS = ("float32", "float32", "float32", "float16", "bfloat16")
BLOCK_FORMATS = ("q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k")
WEIGHTS = ("float32", "float16", "bfloat16", *BLOCK_FORMATS)
INTEGERS = ("int64", "int32", "uint32", "int8", "uint8")
PLAIN = (*FLOATS, *FLOATS, *INTEGERS, "bool")

_FLOAT_EDGES = (
    0.0,
    -0.0,
    0.5,
    1,
    -1,
    2.5,
    88.5,
    -104,
    65504,
    65520,
    2**31,
    1e-40,
    3e38,
    np.inf,
    -np.inf,
    np.nan,
)


class Draw:
    """The choices of one case.

    Cases are numbered, and the nth choice goes through all of its options as the number rises, in an
    order of its own. So a few dozen cases meet every size and dtype at each place where one is chosen.
    """

    def __init__(self, name: str, number: int, seed: int = 0) -> None:
        self._key, self._number, self._choices = f"{name} {seed}", number, 0
        self.random = np.random.default_rng([zlib.crc32(self._key.encode()), number])

    @property
    def wide(self) -> int:
        """In every fifth case, return the width of a real model's rows, of which there are then few.

        Else return 0.
        """
        return WIDE_DTYPES[self._number // 5 % len(WIDE_DTYPES)] if self._number % 5 == 4 else 0

    def one(self, options: Sequence[T]) -> T:
        self._choices += 1
        lap, place = divmod(self._number, len(options))
        return random.Random(f"{self._key} {self._choices} {lap}").sample(options, len(options))[place]

    def size(self, least: int = 0, most: int = 300) -> int:
        return self.one([size for size in SIZES if least <= size <= most])

    def depth(self, dtypes: Sequence[str], most: int = 2304) -> int:
        """Return a length of row that all of these dtypes can hold."""
        block = max(DType.of(dtype).block for dtype in dtypes)
        options = SIZES if block == 1 else BLOCKS if block == 32 else LONG_BLOCKS
        return self.one([size for size in options if size <= most])

    def leading(self) -> tuple[int, ...]:
        """Return the axes before a row."""
        if self.wide:
            return (3,)
        small = self.random.integers(0, 5, self.one([0, 2, 3])).tolist()
        return self.one([(self.size(),), (self.size(),), tuple(small)])

    def shape(self, least: int = 0) -> tuple[int, ...]:
        """Draw a shape of any rank, which now and then is large enough to be shared among threads."""
        small = self.random.integers(least, 6, self.one([0, 1, 3, 4, 5])).tolist()
        first, second = self.size(least), self.size(least)
        large = self.one([(70_001,), (3, 40_003), (40_003, 3), (9, 40, 129), (2, 33, 17, 65)])
        return self.one(
            [tuple(small), tuple(small), (first,), (first, second), (3, first, min(second, 33)), large]
        )

    def broadcasting(self, count: int) -> list[tuple[int, ...]]:
        shape = self.shape()
        narrowed = [
            tuple(size if self.random.random() < 0.7 else 1 for size in shape[self.random.integers(3) :])
            for _ in range(count)
        ]
        return [self.one([shape, each]) for each in narrowed]

    def array(self, shape: Sequence[int], dtype: str = "float32", scale: float = 1, mean: float = 0) -> Array:
        """Draw ordinary values of about the size `scale`."""
        target = DType.of(dtype)
        if not target.is_float:
            return self._laid_out(
                self.random.integers(*((0, 2) if dtype == "bool" else (-300, 300)), shape), dtype
            )
        values = self.random.standard_normal(shape, np.float32) * scale + mean
        if target.block > 32:  # Groups of unlike sizes use every bit of their own scales.
            values *= np.repeat(self.random.uniform(0, 1.7, values.size // 32), 32).reshape(shape)
        limit = 65504 if dtype == "float16" else target.largest
        return self.laid_out(convert(np.clip(values, -limit, limit), target))

    def stressful(self, shape: Sequence[int], dtype: str) -> Array:
        """Draw values from all over the dtype's range, or with its edges and its non-numbers among them."""
        kind, target = self.one(["ordinary", "whole", "wide", "edges"]), DType.of(dtype)
        if dtype == "bool" or target.block > 1:
            return self.array(shape, dtype)
        values: Any
        if target.is_float:
            values, edges = self.random.standard_normal(shape) * 3, np.array(_FLOAT_EDGES)
            if kind == "wide":
                values = values * 10 ** self.random.uniform(-self.one([2, 30]), self.one([2, 5, 30]), shape)
                values = np.asarray(values)
                values.flat[-1:] = 70_000  # Even a short array has a value that overflows float16.
            values = np.round(values) if kind == "whole" else values
        else:
            held = np.iinfo(target.storage)
            low, high = (held.min, held.max) if kind == "wide" else (-9, 9)
            widest = np.uint64 if high > np.iinfo(np.int64).max else np.int64
            values = self.random.integers(low, high, shape, widest)
            edges = np.array([0, 1, -1, held.min, min(held.max, 2**63 - 1)])
        if kind == "edges":
            values = np.where(self.random.random(shape) < 0.2, self.random.choice(edges, shape), values)
        return self._laid_out(values, dtype)

    def laid_out(self, array: Array) -> Array:
        """Return the same values as C, as Fortran or with a stride."""
        layout = self.one(["c", "c", "fortran", "strided"])
        if layout == "c" or not array.ndim:
            return array
        return np.asfortranarray(array) if layout == "fortran" else np.repeat(array, 2, axis=-1)[..., ::2]

    def _laid_out(self, values: Any, dtype: str) -> Array:
        with np.errstate(all="ignore"):
            return self.laid_out(np.asarray(values).astype(DType.of(dtype).storage))
