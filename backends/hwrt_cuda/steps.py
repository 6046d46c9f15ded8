"""Kernel launches, and the `Step` of `kernels/prelude.cuh` that each takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwrt.graph import Value
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec
from hwrt_cuda.api import call

MAX_RANK, MAX_OPERANDS, WARP = 8, 10, 32
DTYPES = (
    "float32",
    "float16",
    "bfloat16",
    "q8_0",
    "int64",
    "int32",
    "uint32",
    "int8",
    "uint8",
    "bool",
    "float64",
)
FAULT_WORDS = 4

_OPERAND = np.dtype(
    [
        ("address", "u8"),
        ("slot", "i4"),
        ("axis", "i4"),
        ("dtype", "i4"),
        ("rank", "i4"),
        ("row_size", "i8"),
        ("shape", "i8", MAX_RANK),
    ]
)
_STEP = np.dtype(
    [
        ("mailbox", "u8"),
        ("node", "u8"),
        ("parameter", "f8"),
        ("options", "i8", MAX_RANK),
        ("operands", _OPERAND, MAX_OPERANDS),
    ]
)
_ABSENT = (0, -1, -1, -1, 0, 0, (0,) * MAX_RANK)


class Launch(NamedTuple):
    family: str
    kernel: str
    blocks: int
    threads: int
    operands: Sequence[Value | None]
    makes: Sequence[Value] = ()
    """The operands that it is the first to write."""
    parameter: float = 0
    options: Sequence[int] = ()


class Place(NamedTuple):
    """Where a value is: at a fixed address, or at the one in a word of the mailbox."""

    address: int = 0
    slot: int = -1


class Target(NamedTuple):
    """What lowering needs to know of the GPU."""

    multiprocessors: int
    tile_formats: frozenset[str]
    """The dtypes whose products go to tensor cores."""

    def blocks_for(self, items: int, per_block: int = 256) -> int:
        """For a kernel that strides over its items: one each, up to a few waves of the whole GPU."""
        return max(1, min(math.ceil(items / per_block), 32 * self.multiprocessors))


def threads_for(items: int) -> int:
    """The width of a block that takes one row."""
    return min(1024, max(WARP, 1 << (max(items, 1) - 1).bit_length()))


def operand(spec: Spec, place: Place, axis: int = -1, dtype: str | None = None) -> tuple[object, ...]:
    shape = spec.shape or (1,)
    padded = shape + (0,) * (MAX_RANK - len(shape))
    return *place, axis, DTYPES.index(dtype or spec.dtype.name), spec.ndim, math.prod(shape[1:]), padded


def pack(launch: Launch, mailbox: int, node: int, operands: Sequence[tuple[object, ...] | None]) -> Array:
    padded = [each or _ABSENT for each in (*operands, *[None] * (MAX_OPERANDS - len(operands)))]
    options = (*launch.options, *[0] * (MAX_RANK - len(launch.options)))
    return np.array([(mailbox, node, launch.parameter, options, padded)], _STEP)


def enqueue(stream: object, function: object, launch: Launch, step: Array) -> None:
    """The driver copies the step before this returns."""
    arguments = np.array([step.ctypes.data], np.uint64)
    call(
        "cuLaunchKernel",
        function,
        launch.blocks,
        1,
        1,
        launch.threads,
        1,
        1,
        0,
        stream,
        arguments.ctypes.data,
        0,
    )
