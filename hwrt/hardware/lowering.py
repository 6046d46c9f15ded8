"""What backends share to lower bricks to kernels: the table, parameter checks, dtype codes and strides."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from hwrt.bricks.base import Brick
from hwrt.bricks.parameters import unhandled_parameter
from hwrt.graph.graph import Node
from hwrt.hardware.types import Feature, HardwareCapabilities

T = TypeVar("T")

DTYPE_CODES = (
    *("float32", "float16", "bfloat16", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"),
    *("int64", "int32", "uint32", "int8", "uint8", "bool"),
)
"""Kernels know a dtype by its index here. All floats come before int64."""
MAX_RANK = 8
"""The most axes that the built-in kernels take."""


@dataclass(frozen=True)
class Lowering(Generic[T]):
    """How a backend runs one class of brick."""

    lower: T
    """Whatever the backend needs to make the kernel, usually a function."""
    parameters: Collection[str] | None = None
    """The brick's parameters that the kernel obeys. `None` means those of plugin API version 1."""
    refusal: Callable[[Node], str | None] | None = None
    """Returns why the kernel cannot run a node, or `None` if it can."""


class LoweringTable(dict[type[Brick], Lowering[T]]):
    """A backend's lowerings, by the exact class of the brick: a subclass may have another reference."""

    @property
    def operations(self) -> tuple[str, ...]:
        """The value for `Driver.operations`."""
        return tuple(kind.__name__ for kind in self)

    @property
    def parameters(self) -> Mapping[str, frozenset[str]]:
        """The value for `HardwareCapabilities.parameters`."""
        return {k.__name__: frozenset(x.parameters) for k, x in self.items() if x.parameters is not None}

    def refusal(self, node: Node) -> str | None:
        """Return why no kernel here can run the node, or `None` if one can."""
        if (lowering := self.get(type(node.brick))) is None:
            return "it has no kernel for this brick"
        return rank_refusal(node) or (lowering.refusal(node) if lowering.refusal else None)


def rank_refusal(node: Node) -> str | None:
    is_too_deep = any(value.spec.ndim > MAX_RANK for value in (*node.inputs, *node.outputs))
    return f"it takes at most {MAX_RANK} axes" if is_too_deep else None


def parameter_refusal(node: Node, device: HardwareCapabilities) -> str | None:
    """Return a refusal if the brick sets a parameter that the device's kernel would ignore."""
    if Feature.REFERENCE in device.features:
        return None
    name = unhandled_parameter(node.brick, device.parameters, node.input_specs)
    return f"its kernel does not declare the parameter {name}" if name else None


class Axis(NamedTuple):
    """One axis that a kernel loops over, with the stride of each operand along it."""

    size: int
    strides: tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    """Return the strides, in elements, of an array in C order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast_strides(shape: Sequence[int], ndim: int | None = None) -> list[int]:
    """Return the strides of an array in C order that is broadcast to `ndim` axes, or to its own count."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, contiguous_strides(shape), strict=True)]
    return [0] * ((ndim or 0) - len(shape)) + own


def merged_axes(sizes: Iterable[int], *strides: Iterable[int]) -> list[Axis]:
    """Merge the axes that follow on in every operand, and drop those of size 1. Each costs a division."""
    axes: list[Axis] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1].strides == tuple(step * size for step in steps):
            size *= axes.pop().size
        axes.append(Axis(size, tuple(steps)))
    return axes
