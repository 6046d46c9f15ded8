"""What a node is lowered to: launches of kernels, as plain values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hwrt import DType, Spec
from hwrt.graph import Value

LANES = 64
"""The work-items in every group. All GPUs take so many, and it fills their waves and warps."""
MAX_AXES = 8
DTYPES = (
    *("float32", "float16", "bfloat16", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"),
    *("int64", "int32", "uint32", "int8", "uint8", "bool"),
)
"""Kernels know a dtype by its place here, and a float by its standing before int64."""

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
    """The arguments for a buffer of any dtype."""
    return operand, np.int32(0 if operand is None else DTYPES.index(operand.dtype.name))


def record(*longs: int) -> bytes:
    """A struct of longs, to pass by value."""
    return np.array(longs, np.int64).tobytes()


def strides(shape: Sequence[int], within: Sequence[int] | None = None) -> list[int]:
    """The steps along the axes of an array in C order, once it is broadcast to the shape `within`."""
    steps = [0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return steps if within is None else [0] * (len(within) - len(shape)) + steps


def walk(shape: Sequence[int], *steps: Sequence[int], starts: Sequence[int] = ()) -> bytes:
    """The kernels' `Walk`. Axes that follow on in every array become one, which spares a division."""
    sizes, axes = list[int](), list[list[int]]()
    for axis in reversed(range(len(shape))):
        along = _padded([each[axis] for each in steps], 4)
        if axes and along == [step * sizes[-1] for step in axes[-1]]:
            sizes[-1] *= shape[axis]
        elif shape[axis] != 1:
            sizes.append(shape[axis])
            axes.append(along)
    flat = _padded([step for along in axes for step in along], 4 * MAX_AXES)
    return record(math.prod(shape), len(sizes), *_padded(starts, 4), *_padded(sizes, MAX_AXES), *flat)


def _padded(numbers: Sequence[int], count: int) -> list[int]:
    return [*numbers, *[0] * (count - len(numbers))]
