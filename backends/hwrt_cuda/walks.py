"""The axes that a kernel goes over, and the strides of its operands along them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hwrt.hardware import Axis, broadcast_strides, merged_axes


class Walk(NamedTuple):
    """The `Walk` of `kernels/prelude.cuh`."""

    axes: Sequence[Axis] = (Axis(1, ()),)
    run: int = 1
    """How many neighbours along the last axis a thread may take at once."""


def merged(sizes: Iterable[int], *strides: Iterable[int]) -> list[Axis]:
    """Return the same walk over as few axes as possible. Kernels need at least one."""
    return merged_axes(sizes, *strides) or [Axis(1, (0,) * len(strides))]


def broadcasting(shape: Sequence[int], *shapes: Sequence[int]) -> list[Axis]:
    """Return the axes of `shape`, for operands of `shapes` that are broadcast to it."""
    return merged(shape, *(broadcast_strides(each, len(shape)) for each in shapes))
