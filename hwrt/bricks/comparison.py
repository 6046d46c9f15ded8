"""The one comparison of a kernel's output with its reference."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hwrt.bricks.accuracy import Accuracy
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float64

_WIDE = 0.01
"""Above this tolerance a fault can hide in every element, so the errors are also judged together."""
_SHARED = 0.2
"""How much of each allowance may err in step with the rest, as outputs of one rounded activation do."""
_TYPICAL = 0.35
"""How much of it the root mean square error may use. An allowance is for the worst of many elements."""


@dataclass(frozen=True)
class Mismatch:
    """The first element at which an output differs from its reference."""

    expected: str
    found: str
    index: tuple[int, ...] | None = None

    def within(self, shape: tuple[int, ...], part: Any) -> Self:
        """Return the mismatch in `array[part]`, with its index in the whole array of `shape`."""
        if self.index is None or part is ...:
            return self
        grids = np.broadcast_arrays(*np.indices(shape, sparse=True))
        return replace(self, index=tuple(int(grid[part][self.index]) for grid in grids))


def first_index(mask: Array) -> tuple[int, ...] | None:
    """Return where `mask` is first true, or `None`."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else None


def compare(
    found: Array,
    expected: Array,
    tolerance: float,
    scale: Array | None = None,
    *,
    as_rounding: bool = False,
    extra: Accuracy | None = None,
) -> Mismatch | None:
    """Return the first element further than `tolerance * (|expected| + scale)` from the reference, if any.

    `scale` is the size of the terms that were summed into each element, which is what rounding is
    relative to when they cancel. It defaults to the root mean square of the output. Integers must
    be equal, and NaN and infinity must stand where the reference has them.

    With `as_rounding`, the tolerance is for rounding alone, and the errors together must look like it.
    Of the `extra` that a device declares, its relative error is expected to be in `tolerance` already.
    """
    dtype, found, extra = DType.of(found.dtype), widen(found, np.float64), extra or Accuracy()
    if found.shape != expected.shape:
        return Mismatch(f"shape {expected.shape}", f"shape {found.shape}")
    if not dtype.is_float:
        index = first_index(np.asarray(found != expected))
        return None if index is None else Mismatch(str(expected[index]), str(found[index]), index)

    arithmetic, digits = (np.float64, 17) if dtype is float64 else (np.float32, 7)
    with np.errstate(all="ignore"):
        rounded = expected.astype(dtype.storage if dtype.block == 1 else np.float32).astype(np.float64)
        if scale is None:
            finite = expected[np.isfinite(rounded)]
            scale = np.sqrt(np.mean(np.square(finite, dtype=np.float64))) if finite.size else np.zeros(())
        least = extra.absolute + float(np.finfo(arithmetic).tiny)
        allowed = np.asarray(tolerance * (np.abs(expected) + scale) + least)
        close = np.isfinite(expected) & np.isfinite(found) & (np.abs(found - expected) <= allowed)
        same = (found == rounded) | ((np.isnan(found) | extra.drops_nan) & np.isnan(expected))
    index = first_index(np.asarray(~(close | same)))
    if index is not None:
        return Mismatch(
            f"{expected[index]:.{digits}g} ± {allowed[index]:.2g}", f"{found[index]:.{digits}g}", index
        )
    if not (as_rounding and tolerance - extra.relative > _WIDE):
        return None
    with np.errstate(all="ignore"):
        errors, values = (np.where(close, each / allowed, 0) for each in (found - expected, expected))
    count = int(np.count_nonzero(close))
    return _wrong_scale(errors, values) or _too_noisy(errors, count) if count else None


def _wrong_scale(errors: Array, values: Array) -> Mismatch | None:
    """Fit `found = factor * expected` by least squares. Both arrays are in units of each allowance.

    Independent errors, each as large as is allowed, would move the factor by about `1 / √energy`, which
    shrinks as elements are added. Errors with a common cause do not average out, and add a fixed part.
    That part doubles where the values have one sign, since a common offset then passes for a factor.
    """
    energy = float(np.square(values).sum())
    if not energy:
        return None
    excess = float((errors * values).sum()) / energy
    shared = _SHARED * float(np.abs(values).sum() + abs(values.sum()))
    limit = math.hypot(energy**-0.5, shared / energy)
    if abs(excess) <= limit:
        return None
    first = first_index(np.asarray(errors * values * excess > 0))
    return Mismatch(f"the reference times 1 ± {limit:.2g} overall", f"{1 + excess:.4g} times it", first)


def _too_noisy(errors: Array, count: int) -> Mismatch | None:
    used, limit = math.sqrt(np.square(errors).sum() / count), math.hypot(count**-0.5, _TYPICAL)
    if used <= limit:
        return None
    expected = f"a root mean square error within {limit:.0%} of the tolerance"
    return Mismatch(expected, f"{used:.0%}", first_index(np.asarray(np.abs(errors) > limit)))
