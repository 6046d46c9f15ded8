"""What a trace keeps of an array: a few figures, and a sketch from which distances can be estimated.

The sketch is four random projections onto 16 numbers each. In one projection every value is added, with
a random sign, to one of the 16. So the squared distance between two sketches is, on average, four times
that between their arrays. The signs come from SplitMix64 of the index, the same on every machine.
"""

import functools
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array
from hwrt.values.errors import InvalidInputError, describe

PROJECTIONS, BUCKETS = 4, 16
_HEAD, _PIECE = 8, 1 << 16


@dataclass(frozen=True)
class TraceEvent:
    """One step's values, in summary.

    The norm, the mean, the extremes and the sketch are those of the finite values.
    """

    name: str
    position: int
    shape: tuple[int, ...]
    l2_norm: float
    mean: float
    min: float
    max: float
    head: tuple[float, ...]
    """The first 8 values."""
    nans: int
    infinities: int
    """A checksum of where they are and of their signs, or 0 if there is none."""
    sketch: tuple[float, ...] = field(repr=False)
    device_id: str | None = None
    is_checked: bool = False
    """Whether the step was recomputed from its own inputs."""
    fault: str | None = None
    """What that found wrong."""
    values: Any = field(default=None, repr=False, compare=False)
    """All of them, flat and in float64, if the tracer is verbose."""
    contest: Any = field(default=None, repr=False, compare=False)
    """Of a routing step, each row's experts and their closest rivals. Its values are the gate weights."""
    chooses_groups: bool = field(default=False, repr=False)
    """Whether the contest is among groups of experts. Its values are then the kept groups' ranking sums."""

    @property
    def length(self) -> int:
        return math.prod(self.shape)


def numbers_of(values: Any) -> Array:
    """Return a float64 copy of anything that NumPy reads as real numbers, or of a block format."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cOSUMm":
            raise TypeError(f"it holds {array.dtype}")
        return np.array(widen(array, np.float64) if array.dtype.names else array, np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"a trace takes an array of real numbers: {describe(error)}") from None


def summarize(name: str, position: int, array: Array, verbose: bool) -> TraceEvent:
    values = array.reshape(-1)
    is_finite = np.isfinite(values)
    finite, infinities = values, 0
    if not is_finite.all():
        finite, where = values[is_finite], np.flatnonzero(np.isinf(values))
        infinities = (
            zlib.crc32((2 * where + (values[where] < 0)).astype("<i8").tobytes(), 1) if where.size else 0
        )
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    unit = max(-low, high) or 1.0  # So that no square overflows.
    return TraceEvent(
        name,
        position,
        array.shape,
        l2_norm=unit * math.sqrt(np.square(finite / unit).sum()),
        mean=unit * float((finite / unit).mean()) if finite.size else 0.0,
        min=low,
        max=high,
        head=tuple(values[:_HEAD].tolist()),
        nans=int(np.isnan(values).sum()),
        infinities=infinities,
        sketch=tuple(_sketch(np.where(is_finite, values, 0)).tolist()),
        values=values if verbose else None,
    )


def relative_distance(a: TraceEvent, b: TraceEvent) -> float:
    """Return ‖a − b‖ over the larger norm.

    It is exact if both have their values, and else good to about 20%.
    """
    unit = max(a.l2_norm, b.l2_norm) or 1.0
    if a.values is None or b.values is None:
        estimate = (
            math.dist([each / unit for each in a.sketch], [each / unit for each in b.sketch])
            / PROJECTIONS**0.5
        )
        return min(max(estimate, abs(a.l2_norm - b.l2_norm) / unit), (a.l2_norm + b.l2_norm) / unit)
    first, second = (np.nan_to_num(each.values, posinf=0, neginf=0) / unit for each in (a, b))
    return math.sqrt(np.square(first - second).sum())


def _sketch(values: Array) -> Array:
    sums = np.zeros((PROJECTIONS, 2 * BUCKETS))
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE]
        for row, slots in zip(sums, _slots(start), strict=True):
            row += np.bincount(slots[: len(piece)], piece, 2 * BUCKETS)
    return (sums[:, :BUCKETS] - sums[:, BUCKETS:]).reshape(-1)


@functools.lru_cache(16)
def _slots(start: int) -> Array:
    """Return the bucket of each projection and index, plus `BUCKETS` if its sign is negative."""
    z = np.arange(start + 1, start + 1 + _PIECE, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    shifts = 8 * np.arange(PROJECTIONS, dtype=np.uint64)[:, None]
    return np.asarray((z >> shifts) % np.uint64(2 * BUCKETS), np.uint8)
