"""Bricks that pick values by index."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hwrt.bricks.base import Portion
from hwrt.bricks.layout import Movement
from hwrt.bricks.operands import axis_of, moved, require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Embedding(Movement):
    """The rows of `table` at `indices`. A negative index is out of range, as in PyTorch."""

    def infer(self, indices: Spec, table: Spec) -> Spec:
        require_integers(indices=indices)
        require_floats(table=table)
        require(table.ndim == 2, f"table must be a matrix, but is {table}")
        return Spec((*indices.shape, table.shape[1]))

    def reference(self, indices: Array, table: Array) -> Array:
        require_in_range(indices, len(table))
        return table[indices]

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        indices, table = inputs
        yield Portion((np.arange(indices.size).reshape(indices.shape), table[indices.reshape(-1)]))


@dataclass(frozen=True)
class Take(Movement):
    """The entries of `x` at `indices` along `axis`, or of the flattened `x`. Negative ones count back."""

    axis: int | None = None

    def infer(self, x: Spec, indices: Spec) -> Spec:
        require_integers(indices=indices)
        if self.axis is None:
            return Spec(indices.shape, moved(x.dtype))
        axis = axis_of(self.axis, x.ndim)
        return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), moved(x.dtype))

    def reference(self, x: Array, indices: Array) -> Array:
        require_in_range(indices, x.size if self.axis is None else x.shape[self.axis], from_the_end=True)
        return np.take(x, indices, self.axis)
