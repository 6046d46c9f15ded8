"""The order in which reshapes and transposes leave an array's elements, without touching any.

An order is a list of (count, stride) from the slowest to the fastest, as the loops that would read the
original array in that order. A reshape leaves it as it is.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

from hwrt.bricks import Transpose
from hwrt.graph.graph import Node
from hwrt.values.sizes import Size, surely_equal

Order = list[tuple[int, int]]


def order_after(views: Iterable[Node], size: int) -> Order | None:
    """Return the order after a reshape or a transpose.

    It is `None` if there are no elements, or if a transpose cuts across a loop.
    """
    order: Order | None = _merged([(size, 1)]) if size else None
    for node in views:
        if order is not None and type(node.brick) is Transpose:
            order = _transposed(order, node.inputs[0].spec.shape, axes_of(node))
    return order


def order_of(shape: Sequence[int], axes: Sequence[int]) -> Order:
    """Return the order that one transpose leaves."""
    return _merged((shape[axis], math.prod(shape[axis + 1 :])) for axis in axes)


def axes_of(node: Node) -> list[int]:
    axes, ndim = cast(Transpose, node.brick).axes, node.inputs[0].spec.ndim
    return list(reversed(range(ndim))) if axes is None else [axis % ndim for axis in axes]


def _transposed(order: Order, shape: Sequence[int], axes: Sequence[int]) -> Order | None:
    waiting, by_axis = order[::-1], []
    for size in shape:
        loops = []
        while _may_repeat(size):
            if not waiting:
                return None
            count, stride = waiting.pop()
            if not surely_equal(size % count, 0):
                if not surely_equal(count % size, 0):
                    return None
                waiting.append((count // size, stride))
                count, stride = size, stride * (count // size)
            loops.append((count, stride))
            size //= count
        by_axis.append(loops)
    return _merged(loop for axis in axes for loop in by_axis[axis])


def _merged(loops: Iterable[tuple[int, int]]) -> Order:
    order: Order = []
    for count, stride in (loop for loop in loops if _may_repeat(loop[0])):
        if order and surely_equal(order[-1][1], count * stride):
            order[-1] = (order[-1][0] * count, stride)
        else:
            order.append((count, stride))
    return order


def _may_repeat(count: Any) -> bool:
    """A symbolic count is kept as a loop, so that one trace also serves the calls in which it is 1."""
    return type(count) is Size or count > 1
