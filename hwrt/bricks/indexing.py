"""Bricks that read and write values by index."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hwrt.bricks.arithmetic import Add, Maximum, Minimum, Multiply
from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.layout import Movement
from hwrt.bricks.logic import Where
from hwrt.bricks.operands import (
    alike,
    axis_of,
    moved,
    promote,
    require_floats,
    require_in_range,
    require_integers,
)
from hwrt.bricks.sorting import TopK
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType, float32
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


@dataclass(frozen=True)
class TakeAlongAxis(Movement):
    """For each index, the value of `x` at the same position but for `axis`, where the index applies.

    `indices` has the rank of `x`, and is no longer than it on any other axis, as in `torch.gather`. Negative
    indices count back.
    """

    axis: int = -1

    def infer(self, x: Spec, indices: Spec) -> Spec:
        require_integers(indices=indices)
        _require_within(x, axis_of(self.axis, x.ndim), "indices", indices)
        return Spec(indices.shape, moved(x.dtype))

    def reference(self, x: Array, indices: Array) -> Array:
        values: Array = x[_positions(x.shape, self.axis, indices, indices.shape)]
        return values

    def expand(self, x: Symbol, indices: Symbol) -> Any:
        if x.spec.ragged or indices.spec.ragged:
            return NotImplemented
        return Take()(x, _flat_positions(x.shape, self.axis, indices, indices.shape))


_REDUCTIONS: dict[str, tuple[np.ufunc, Brick]] = {
    "add": (np.add, Add()),
    "multiply": (np.multiply, Multiply()),
    "max": (np.maximum, Maximum()),
    "min": (np.minimum, Minimum()),
}


@dataclass(frozen=True)
class Scatter(Brick):
    """A copy of `x` with each update written at its own position but for `axis`, where its index applies.

    `updates` has the rank of `x`, and is no longer than it on any other axis. `indices` has the shape of the
    updates, or a size of 1 on the axes along which they share an index. Negative indices count back.

    Of the updates that meet at one place the last stays. With a `reduction`, all of them are combined with
    the value of `x`.
    """

    axis: int = 0
    reduction: Literal["add", "multiply", "max", "min"] | None = None

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        require(
            self.reduction in (None, *_REDUCTIONS),
            f"reduction is {self.reduction!r}, not None or one of {', '.join(_REDUCTIONS)}",
        )
        require_integers(indices=indices)
        _require_within(x, axis_of(self.axis, x.ndim), "updates", updates)
        require(
            indices.ndim == x.ndim
            and all(own == size or own == 1 for own, size in zip(indices.shape, updates.shape, strict=True)),
            "each axis of the indices must have the size of the updates' axis, or 1",
        )
        only_moves = self.reduction is None and x.dtype == updates.dtype
        return Spec(x.shape, moved(x.dtype) if only_moves else promote(x, updates))

    def promoted_inputs(self, *inputs: Spec) -> Sequence[int]:
        return (0, 2) if len(inputs) == 3 else ()

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        x, updates = alike(x, updates)
        result, places = x.copy(), _positions(x.shape, self.axis, indices, updates.shape)
        if self.reduction:
            _REDUCTIONS[self.reduction][0].at(result, places, updates)
        elif updates.size:  # NumPy promises an order only for flat indices.
            np.put(result, np.ravel_multi_index(places, x.shape, "wrap"), updates)
        return result

    def expand(self, x: Symbol, indices: Symbol, updates: Symbol) -> Any:
        """Sort the updates by place, and combine those that share one. Each place searches for its own."""
        if any(each.spec.ragged for each in (x, indices, updates)):
            return NotImplemented
        dtype, count = self.infer(x.spec, indices.spec, updates.spec).dtype, updates.size
        if not count:
            return x.astype(dtype)
        places = _flat_positions(x.shape, self.axis, indices, updates.shape).reshape(-1)
        places, order = TopK(count, largest=False)(places)
        values, steps = Take()(updates, order), [1 << level for level in range((count - 1).bit_length())]
        combine: Callable[[Any, Any], Any] = (
            _REDUCTIONS[self.reduction][1] if self.reduction else lambda old, new: new
        )
        for step in steps if self.reduction else ():
            earlier = np.maximum(np.arange(count) - step, 0)
            is_shared = (places[earlier] == places) & (np.arange(count) >= step)
            values = Where()(is_shared, combine(values[earlier], values), values)
        own, last = np.arange(x.size).reshape(x.shape), np.zeros((), np.int64)
        for step in reversed(steps):
            further = Minimum()(Add()(last, step), count - 1)
            last = Where()(Take()(places, further) <= own, further, last)
        found = Take()(values, last)
        return Where()(Take()(places, last) == own, combine(x, found), x).astype(dtype)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[2].shape[self.axis]

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        rounds = self.reduction in ("add", "multiply")
        return super().tolerance(*inputs, precision=precision) if rounds else 0.0

    def term_size(self, *inputs: Array) -> Array | None:
        x, updates = alike(inputs[0], inputs[2])
        return self.reference(np.abs(x), inputs[1], np.abs(updates)) if self.reduction == "add" else None

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(8 * inputs[2].size, super().cost(*inputs).bytes)


def _require_within(x: Spec, axis: int, name: str, part: Spec) -> None:
    require(part.ndim == x.ndim, f"the {name} must have as many axes as the data")
    for other in range(x.ndim):
        require(
            other == axis or part.shape[other] <= x.shape[other],
            f"the {name} are longer than the data on axis {other}",
        )


def _positions(whole: Sequence[int], axis: int, indices: Array, part: Sequence[int]) -> tuple[Array, ...]:
    """Return the NumPy index into an array of shape `whole`, for each element of one of shape `part`."""
    require_in_range(indices, whole[axis], from_the_end=True)
    positions = list(np.indices(part, sparse=True))
    positions[axis] = np.broadcast_to(indices.astype(np.int64, copy=False), part)
    return tuple(positions)


def _flat_positions(whole: Sequence[int], axis: int, indices: Symbol, part: Sequence[int]) -> Symbol:
    """Return the same as offsets into the flattened array. `Take` checks the indices, and counts back."""
    axis %= len(whole)
    flat: Symbol = Take()(np.arange(whole[axis]) * math.prod(whole[axis + 1 :]), indices)
    for other, own in enumerate(np.indices(part, sparse=True)):
        if own.size != 1 and (other != axis or indices.shape[axis] == 1):
            flat = flat + own * (math.prod(whole[other + 1 :]) if other != axis else 0)
    return flat
