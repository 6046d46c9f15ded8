"""Bricks that pick values by index."""

from dataclasses import dataclass

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Embedding(Brick):
    """The rows of `table` at `indices`. A negative index is out of range, as in PyTorch."""

    def infer(self, indices: Spec, table: Spec) -> Spec:
        require_integers(indices=indices)
        require_floats(table=table)
        require(table.ndim == 2, f"table must be a matrix, but is {table}")
        return Spec((*indices.shape, table.shape[1]))

    def reference(self, indices: Array, table: Array) -> Array:
        require_in_range(indices, len(table))
        return table[indices]

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(bytes=2 * self.infer(*inputs).nbytes)
