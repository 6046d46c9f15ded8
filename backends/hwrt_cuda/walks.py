"""The axes that a kernel goes over, and the strides of its operands along them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]


class Walk(NamedTuple):
    """The `Walk` of `kernels/prelude.cuh`."""

    axes: Sequence[Axis] = (Axis(1, ()),)
    run: int = 1
    """How many neighbours along the last axis a thread may take at once."""


def merged(sizes: Iterable[int], *strides: Iterable[int]) -> list[Axis]:
    """The same walk over as few axes as can be, since each costs a division. There is at least one."""
    axes: list[Axis] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1].strides == tuple(step * size for step in steps):
            size *= axes.pop().size
        axes.append(Axis(size, tuple(steps)))
    return axes or [Axis(1, (0,) * len(strides))]


def strides_of(shape: Sequence[int]) -> list[int]:
    """Those of a contiguous array."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast_strides(shape: Sequence[int], ndim: int) -> list[int]:
    """Those of a contiguous array that is broadcast to `ndim` axes."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides_of(shape), strict=True)]
    return [0] * (ndim - len(shape)) + own


def broadcasting(shape: Sequence[int], *shapes: Sequence[int]) -> list[Axis]:
    """The axes of `shape`, for operands of `shapes` that are broadcast to it."""
    return merged(shape, *(broadcast_strides(each, len(shape)) for each in shapes))
