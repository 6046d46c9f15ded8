"""The one comparison of a kernel's output with its reference."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Mismatch:
    expected: str
    found: str
    index: tuple[int, ...] | None = None

    def within(self, shape: tuple[int, ...], part: Any) -> Self:
        """The mismatch in `array[part]`, with its index in the whole array of `shape`."""
        if self.index is None or part is ...:
            return self
        grids = np.broadcast_arrays(*np.indices(shape, sparse=True))
        return replace(self, index=tuple(int(grid[part][self.index]) for grid in grids))


def first_index(mask: Array) -> tuple[int, ...] | None:
    """Where `mask` is first true, or `None`."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else None


def compare(found: Array, expected: Array, tolerance: float, scale: Array | None = None) -> Mismatch | None:
    """The first element further than `tolerance * (|expected| + scale)` from the reference, if any.

    `scale` is the size of the terms that were summed into each element, which is what rounding is
    relative to when they cancel. It defaults to the root mean square of the output. Integers must
    be equal, and NaN and infinity must stand where the reference has them.
    """
    dtype, found = DType.of(found.dtype), widen(found, np.float64)
    if found.shape != expected.shape:
        return Mismatch(f"shape {expected.shape}", f"shape {found.shape}")
    if not dtype.is_float:
        index = first_index(np.asarray(found != expected))
        return None if index is None else Mismatch(str(expected[index]), str(found[index]), index)

    with np.errstate(all="ignore"):
        rounded = expected.astype(dtype.storage if dtype.block == 1 else np.float32).astype(np.float64)
        if scale is None:
            finite = expected[np.isfinite(rounded)]
            scale = np.sqrt(np.mean(np.square(finite, dtype=np.float64))) if finite.size else np.zeros(())
        allowed = np.asarray(tolerance * (np.abs(expected) + scale) + _SMALLEST_NORMAL)
        close = np.isfinite(expected) & np.isfinite(found) & (np.abs(found - expected) <= allowed)
        same = (found == rounded) | (np.isnan(found) & np.isnan(expected))
    index = first_index(np.asarray(~(close | same)))
    if index is not None:
        return Mismatch(f"{expected[index]:.7g} ± {allowed[index]:.2g}", f"{found[index]:.7g}", index)
    return None
