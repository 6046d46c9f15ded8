"""A kernel that a plugin adds to a backend that is not its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from hwrt.bricks.base import Brick
from hwrt.graph.graph import Node
from hwrt.hardware.driver import Kernel


class ExtraKernel(ABC):
    """Runs one class of brick on each device of one backend, ahead of any kernel that the backend has."""

    backend: str
    brick: type[Brick]
    """By exact type: a subclass may have another reference."""
    takes_arrays: bool = True
    """Whether its operands are NumPy arrays, which are copies unless the device's memory is the host's.
    If not, they are the driver's own buffers, and the data stays where it is."""

    def supports(self, node: Node) -> str | None:
        """`None` if it can run `node`, else the reason. Pure, and called from any thread."""
        return None

    @abstractmethod
    def lower(self, node: Node, driver: Any) -> Kernel:
        """A function of the node's inputs and then its outputs, which it fills before it returns.

        Both calls come on the device's thread. Ragged operands hold just their live rows.
        """


def kernel_for(node: Node, kernels: Iterable[ExtraKernel]) -> ExtraKernel | None:
    return next(
        (each for each in kernels if each.brick is type(node.brick) and not each.supports(node)), None
    )
