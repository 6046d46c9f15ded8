"""Kernel launches, and the `Step` of `kernels/prelude.cuh` that each takes."""

import functools
import math
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hwrt import Array, Spec
from hwrt.bricks import Brick
from hwrt.graph import Node, Value
from hwrt.hardware import DTYPE_CODES, MAX_RANK, Axis
from hwrt_cuda.api import call
from hwrt_cuda.walks import Walk

MAX_OPERANDS, WARP = 16, 32
SQUARE_SIDE = 64
"""Of the outputs that a block makes in `kernels/squares.cuh`."""
DTYPES = (*DTYPE_CODES, "float64")
"""It holds float64 only to round it to float32."""
FAULT_WORDS = 4

_MAX_PARAMETERS, _MAX_OPTIONS, _MAX_WALKED = 2, 26, 7
# A `Step` is a head, its operands and a walk. An `Operand` says where a value is, and then what it is.
_HEAD = struct.Struct(f"3Q{_MAX_PARAMETERS}d{_MAX_OPTIONS}q")  # mailbox, node, stamp, parameters, options
_WHERE = struct.Struct("Qii")  # address, slot, axis
_WHAT = struct.Struct(f"iiq{MAX_RANK}q")  # dtype, rank, row_size, shape
_ABSENT = _WHERE.pack(0, -1, -1) + _WHAT.pack(-1, 0, 0, *[0] * MAX_RANK)
_STAMP_WORD = 2


class KernelLaunch(NamedTuple):
    """One launch of a kernel, with its grid and its operands."""

    family: str
    kernel: str
    blocks: int
    threads: int
    operands: Sequence[Value | None]
    makes: Sequence[Value] = ()
    """The operands that it is the first to write."""
    parameters: Sequence[float] = ()
    options: Sequence[int] = ()
    walk: Walk = Walk()
    marks: bool = False
    """Whether its node's route record follows its operands."""
    views: Mapping[int, Spec] = {}
    """By position, the operands that the kernel is to see in another shape."""
    depends_on: tuple[Hashable, ...] | None = None
    """For work that a model's layers would repeat: the values and sizes that alone decide its result."""

    @staticmethod
    def of(node: Node, family: str, kernel: str, blocks: int, threads: int = 256) -> "KernelLaunch":
        """Return a kernel that takes the node's inputs and then its outputs."""
        return KernelLaunch(family, kernel, blocks, threads, node.inputs + node.outputs, node.outputs)

    def replacing(self, values: Mapping[Any, Value]) -> "KernelLaunch":
        """Return the same launch, reading other values in place of some."""
        depends_on = self.depends_on and tuple(values.get(each, each) for each in self.depends_on)
        return self._replace(
            operands=[values.get(each, each) for each in self.operands], depends_on=depends_on
        )

    def merged_by(self, kernel: str, partials: Spec, target: "Target") -> list["KernelLaunch"]:
        """This launch with `partials` as a last operand, and then one that merges those into its output."""
        (out,), between = self.makes, Value(partials)
        first = self._replace(operands=[*self.operands, between], makes=[out, between])
        blocks = target.blocks_for(out.spec.size)
        return [first, first._replace(kernel=kernel, blocks=blocks, threads=256, makes=())]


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
        """Return the blocks for a strided kernel: a thread for each item, up to a few waves of the GPU."""
        return max(1, min(math.ceil(items / per_block), 32 * self.multiprocessors))


Lower: TypeAlias = Callable[[Node, Target], list[KernelLaunch]]
Lowerings: TypeAlias = dict[type[Brick], Lower]


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def threads_for(items: int) -> int:
    """Return the width of a block that takes one row."""
    return min(1024, max(WARP, power_of_two(items)))


def operand(spec: Spec, place: Place, axis: int = -1) -> bytes:
    return _WHERE.pack(*place, axis) + _described(spec)


@functools.lru_cache(4096)
def _described(spec: Spec) -> bytes:
    shape = spec.shape or (1,)
    return _WHAT.pack(
        DTYPES.index(spec.dtype.name), spec.ndim, math.prod(shape[1:]), *_filled(shape, MAX_RANK)
    )


def pack(launch: KernelLaunch, mailbox: int, node: int, operands: Sequence[bytes | None]) -> Array:
    parameters, options = _filled(launch.parameters, _MAX_PARAMETERS), _filled(launch.options, _MAX_OPTIONS)
    parts = [
        _HEAD.pack(mailbox, node, 0, *parameters, *map(int, options)),
        *(each or _ABSENT for each in operands),
        _ABSENT * (MAX_OPERANDS - len(operands)),
        _packed_walk(tuple(launch.walk.axes), launch.walk.run),
    ]
    return np.frombuffer(bytearray().join(parts), np.uint64)


def stamping(step: Array, address: int) -> Array:
    """Return the same step, for a kernel that notes at `address` when it starts."""
    step = step.copy()
    step[_STAMP_WORD] = address
    return step


@functools.lru_cache(256)
def _packed_walk(axes: tuple[Axis, ...], run: int) -> bytes:
    table = np.zeros((1 + _MAX_WALKED, MAX_RANK), np.int64)  # the sizes, and then each operand's strides
    for index, axis in enumerate(axes):
        table[: 1 + len(axis.strides), index] = axis.size, *axis.strides
    return struct.pack("ii", len(axes), run) + table.tobytes()


def _filled(numbers: Sequence[float], count: int) -> tuple[float, ...]:
    return *numbers, *[0] * (count - len(numbers))


def enqueue(stream: object, function: object, launch: KernelLaunch, step: Array) -> None:
    """Launch a kernel on a stream. The driver copies the step before this returns."""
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
