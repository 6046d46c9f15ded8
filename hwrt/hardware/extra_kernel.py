"""A kernel that a plugin adds to a backend that is not its own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.parameters import unhandled_parameter
from hwrt.graph.graph import Node
from hwrt.hardware.driver import Kernel
from hwrt.values.arrays import pack, widen
from hwrt.values.dtypes import WIDE_DTYPES, Array, DType
from hwrt.values.errors import BrokenReferenceError
from hwrt.values.spec import Spec


class ExtraKernel(ABC):
    """Runs one class of brick on each device of one backend, ahead of any kernel that the backend has."""

    backend: str
    brick: type[Brick]
    """By exact type: a subclass may have another reference."""
    takes_arrays: bool = True
    """Whether its operands are NumPy arrays, which are copies unless the device's memory is the host's.
    If not, they are the driver's own buffers, and the data stays where it is."""
    wide_dtypes: Collection[DType | str] = ()
    """Which of float64 and uint64 it computes in. A node with another runs the brick's reference instead."""
    parameters: Collection[str] | None = None
    """The brick's parameters that it obeys. `None` means those of plugin API version 1."""

    def supports(self, node: Node) -> str | None:
        """Return `None` if it can run `node`, else the reason. It is pure, and is called from any thread."""
        return None

    @abstractmethod
    def lower(self, node: Node, driver: Any) -> Kernel:
        """Return a function of the node's inputs and then its outputs, which it fills before it returns.

        Both calls come on the device's thread. Ragged operands hold just their live rows.
        """


class ReferenceKernel(ExtraKernel):
    """Runs any brick's NumPy reference."""

    def lower(self, node: Node, driver: Any) -> Kernel:
        return partial(_run_reference, node)


def _run_reference(node: Node, *arrays: Array) -> None:
    given, outputs = arrays[: len(node.inputs)], arrays[len(node.inputs) :]
    inputs = [widen(array, np.float32) for array in given]
    with np.errstate(all="ignore"):
        results = node.brick.evaluate(*inputs)
        found, expected = [each.shape for each in results], [Spec.of(each).shape for each in outputs]
        if found != expected:
            raise BrokenReferenceError(
                f"its reference gave the shapes {found}, but its infer gave {expected}"
            )
        for output, result in zip(outputs, results, strict=True):
            dtype = DType.of(output.dtype)
            output[...] = result if dtype.block == 1 else pack(result.astype(np.float32), dtype)
        for at in node.brick.writes:
            if inputs[at] is not given[at]:
                given[at][...] = inputs[at]


def _handles(kernel: ExtraKernel, node: Node) -> bool:
    declared = {} if kernel.parameters is None else {kernel.brick.__name__: kernel.parameters}
    return unhandled_parameter(node.brick, declared, node.input_specs) is None


def kernel_for(node: Node, kernels: Iterable[ExtraKernel]) -> ExtraKernel | None:
    """Return the first kernel that takes the node, or the reference if its kernels lack the dtypes."""
    candidates = [each for each in kernels if each.brick is type(node.brick) and _handles(each, node)]
    able = [
        each for each in candidates if all(dtype in each.wide_dtypes for dtype in WIDE_DTYPES & node.dtypes)
    ]
    if candidates and not able:
        return ReferenceKernel()
    return next((each for each in able if not each.supports(node)), None)
