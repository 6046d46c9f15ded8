"""Kernel launches, and the `Step` of `kernels/prelude.cuh` that each takes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from hwrt import Array, Spec
from hwrt.bricks import Brick
from hwrt.graph import Node, Value
from hwrt.hardware import DTYPE_CODES, MAX_RANK
from hwrt_cuda.api import call
from hwrt_cuda.walks import Walk

MAX_OPERANDS, WARP = 13, 32
SQUARE_SIDE = 64
"""Of the outputs that a block makes in `kernels/squares.cuh`."""
DTYPES = (*DTYPE_CODES, "float64")
"""It holds float64 only to round it to float32."""
FAULT_WORDS = 4

_MAX_PARAMETERS, _MAX_OPTIONS, _MAX_WALKED = 2, 26, 7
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
_WALK = np.dtype(
    [("rank", "i4"), ("run", "i4"), ("sizes", "i8", MAX_RANK), ("strides", "i8", (_MAX_WALKED, MAX_RANK))]
)
_STEP = np.dtype(
    [
        ("mailbox", "u8"),
        ("node", "u8"),
        ("stamp", "u8"),
        ("parameters", "f8", _MAX_PARAMETERS),
        ("options", "i8", _MAX_OPTIONS),
        ("operands", _OPERAND, MAX_OPERANDS),
        ("walk", _WALK),
    ]
)
_ABSENT = (0, -1, -1, -1, 0, 0, (0,) * MAX_RANK)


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

    @staticmethod
    def of(node: Node, family: str, kernel: str, blocks: int, threads: int = 256) -> "KernelLaunch":
        """Return a kernel that takes the node's inputs and then its outputs."""
        return KernelLaunch(family, kernel, blocks, threads, node.inputs + node.outputs, node.outputs)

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


def operand(spec: Spec, place: Place, axis: int = -1) -> tuple[object, ...]:
    shape = spec.shape or (1,)
    padded = _filled(shape, MAX_RANK)
    return *place, axis, DTYPES.index(spec.dtype.name), spec.ndim, math.prod(shape[1:]), padded


def pack(
    launch: KernelLaunch, mailbox: int, node: int, operands: Sequence[tuple[object, ...] | None]
) -> Array:
    padded = [each or _ABSENT for each in (*operands, *[None] * (MAX_OPERANDS - len(operands)))]
    parameters, options = _filled(launch.parameters, _MAX_PARAMETERS), _filled(launch.options, _MAX_OPTIONS)
    return np.array([(mailbox, node, 0, parameters, options, padded, _packed_walk(launch.walk))], _STEP)


def stamping(step: Array, address: int) -> Array:
    """Return the same step, for a kernel that notes at `address` when it starts."""
    step = step.copy()
    step["stamp"] = address
    return step


def _packed_walk(walk: Walk) -> tuple[object, ...]:
    strides = np.zeros((_MAX_WALKED, MAX_RANK), np.int64)
    for index, axis in enumerate(walk.axes):
        strides[: len(axis.strides), index] = axis.strides
    return len(walk.axes), walk.run, _filled([axis.size for axis in walk.axes], MAX_RANK), strides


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
