"""Bricks that move values and change none. They keep a plain dtype, and give float32 for a block format."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick, Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import alike, as_sizes, axis_of, moved, promote
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import InvalidInputError, require
from hwrt.values.spec import Spec


class Movement(Brick):
    """The base of the bricks that only move values."""

    def tolerance(self, *inputs: Spec, precision: DType | None = None) -> float:
        return 0.0

    def cost(self, *inputs: Spec) -> Cost:
        """Count no more values read from an input than the output has."""
        output = self.infer(*inputs)
        read = sum(x.nbytes * min(output.size, x.size) // max(x.size, 1) for x in inputs)
        return Cost(bytes=read + output.nbytes)


class View(Movement):
    """A copy of what NumPy gives as a view, so one strided copy is a kernel for all of these."""

    def infer(self, x: Spec) -> Spec:
        return Spec(self._view(_stand_in(x.shape)).shape, moved(x.dtype))

    def strides(self, x: Spec) -> tuple[int, tuple[int, ...]]:
        """Return the output's offset into `x` and its strides, both in elements."""
        whole = _stand_in(x.shape)
        view = self._view(whole)
        return view.__array_interface__["data"][0] - whole.__array_interface__["data"][0], view.strides

    def _view(self, x: Array) -> Array:
        try:
            view: Array = self.reference(x)
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidInputError(f"{self!r} does not fit: {error}") from None
        return view


def _stand_in(shape: tuple[int, ...]) -> Array:
    """Return an array with the strides of contiguous bytes, and no memory behind it. It must not be read."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)


@dataclass(frozen=True)
class Reshape(View):
    """The same values in another shape. One size may be -1."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_sizes("shape", self.shape))

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(View):
    """The axes in the order `axes`, or else reversed."""

    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.axes is not None:
            object.__setattr__(self, "axes", as_sizes("axes", self.axes))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class BroadcastTo(View):
    """The values repeated to fill `shape`."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_sizes("shape", self.shape))

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)


@dataclass(frozen=True, init=False, repr=False)
class Slice(View):
    """`x[key]`, for integers, slices, `None` and `...`. Write the key as `np.s_[1:, ::2]`."""

    _parts: tuple[Any, ...]
    """The key, with a tuple for each slice, since those cannot be hashed."""

    def __init__(self, key: Any) -> None:
        def frozen(part: Any) -> Any:
            if isinstance(part, slice):
                return tuple(
                    n if n is None else operator.index(n) for n in (part.start, part.stop, part.step)
                )
            if isinstance(part, bool):
                raise TypeError
            return part if part is None or part is ... else operator.index(part)

        try:
            object.__setattr__(self, "_parts", tuple(map(frozen, key if isinstance(key, tuple) else (key,))))
        except TypeError:
            raise InvalidInputError(
                f"a slice takes integers, slices, None and ..., not {key!r:.80}. "
                "For an array of indices, use Take"
            ) from None

    def __repr__(self) -> str:
        return f"Slice({self.key})"

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple(slice(*part) if isinstance(part, tuple) else part for part in self._parts)

    def reference(self, x: Array) -> Array:
        key = self.key
        return x[key if ... in key else (*key, ...)]  # which keeps even one element a view


@dataclass(frozen=True)
class Concatenate(Movement, Numeric):
    """Any number of arrays, joined along `axis`."""

    axis: int = 0

    def infer(self, *arrays: Spec) -> Spec:
        require(arrays, "it needs an array")
        first, axis = arrays[0], axis_of(self.axis, arrays[0].ndim)
        others = {(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in arrays}
        require(len(others) == 1, f"all axes but {self.axis} must match")
        shape = (*first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :])
        return Spec(shape, moved(first.dtype) if len({x.dtype for x in arrays}) == 1 else promote(*arrays))

    def reference(self, *arrays: Array) -> Array:
        return np.concatenate(alike(*arrays), self.axis)

    def expand(self, *arrays: Symbol) -> Any:
        """Concatenate in groups, for a device whose kernels take few operands."""
        if len(arrays) <= 4:
            return NotImplemented
        size, join = math.ceil(len(arrays) / 4), Concatenate(self.axis)
        return join(*(join(*arrays[first : first + size]) for first in range(0, len(arrays), size)))
