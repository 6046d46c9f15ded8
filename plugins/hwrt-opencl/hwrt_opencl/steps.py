"""What a node is lowered to: launches of kernels, as plain values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hwrt import DType, Spec
from hwrt.graph import Value
from hwrt.hardware import DTYPE_CODES, MAX_RANK, merged_axes

LANES = 64
"""The work-items in every group. All GPUs take so many, and it fills their waves and warps."""

FAULT = object()
"""An argument that stands for two: where to report an input value that is refused, and the node's number."""


class Operand(NamedTuple):
    """A value, with the rows that it has in this run. As an argument it stands for its buffer."""

    value: Value
    spec: Spec

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def dtype(self) -> DType:
        return self.spec.dtype


class Source(NamedTuple):
    """A file in `kernels`, and what is defined for it."""

    name: str
    options: str = ""

    @classmethod
    def for_numbers(cls, name: str, integers: bool) -> "Source":
        return cls(name, "-D INTEGERS" * integers)


class Step(NamedTuple):
    """One launch. Among its arguments an int is a `long`, a float a `float`, and `None` a null pointer."""

    source: Source
    kernel: str
    groups: int
    arguments: Sequence[Any]


def groups_for(items: int, each: int = LANES) -> int:
    return -(-items // each)


def typed(operand: Operand | None) -> tuple[Operand | None, np.int32]:
    """Return the arguments for a buffer of any dtype."""
    return operand, np.int32(0 if operand is None else DTYPE_CODES.index(operand.dtype.name))


def record(*longs: int) -> bytes:
    """Return a struct of longs, to pass by value."""
    return np.array(longs, np.int64).tobytes()


def walk(shape: Sequence[int], *steps: Sequence[int], starts: Sequence[int] = ()) -> bytes:
    """Return the kernels' `Walk`, with the last axis first."""
    axes = merged_axes(shape, *steps)[::-1]
    sizes = _padded([axis.size for axis in axes], MAX_RANK)
    flat = _padded([step for axis in axes for step in _padded(axis.strides, 4)], 4 * MAX_RANK)
    return record(math.prod(shape), len(axes), *_padded(starts, 4), *sizes, *flat)


def _padded(numbers: Sequence[int], count: int) -> list[int]:
    return [*numbers, *[0] * (count - len(numbers))]
