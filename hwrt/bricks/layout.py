"""Bricks that move values and change none. They keep a plain dtype, and give float32 for a block format."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hwrt.bricks.base import Brick, Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import alike, as_sizes, axis_of, moved, promote
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType
from hwrt.values.errors import InvalidInputError, require
from hwrt.values.sizes import as_size
from hwrt.values.spec import Spec

_MOST_AXES = 64
"""NumPy's limit."""


class Movement(Brick):
    """The base of the bricks that only move values."""

    def tolerance(self, *inputs: Spec, precision: DType | None = None) -> float:
        return 0.0

    def cost(self, *inputs: Spec) -> Cost:
        """Count no more values read from an input than the output has."""
        output = self.infer(*inputs)
        read = sum(x.nbytes * min(output.size, x.size) // max(x.size, 1) for x in inputs)
        return Cost(bytes=read + output.nbytes)


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    start: int = 0


class View(Movement):
    """A copy of what NumPy gives as a view, so one strided copy is a kernel for all of these."""

    def infer(self, x: Spec) -> Spec:
        try:
            spec = Spec(self._layout(x.shape).shape, moved(x.dtype))
            require(spec.ndim <= _MOST_AXES and spec.size < 1 << 63, "the result would be too large")
        except InvalidInputError as error:
            raise InvalidInputError(f"{self!r} does not fit: {error}") from None
        return spec

    def strides(self, x: Spec) -> tuple[int, tuple[int, ...]]:
        """Return the output's offset into `x` and its strides, both in elements."""
        layout = self._layout(x.shape)
        return layout.start, tuple(layout.strides)

    @abstractmethod
    def _layout(self, shape: tuple[int, ...]) -> _Layout:
        """Return what NumPy's view of a contiguous array has. It is plain arithmetic, for symbolic sizes."""


def _contiguous(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _span(part: slice, size: int) -> tuple[int, int, int]:
    """Return the first index, the count and the step of a slice."""
    step = 1 if part.step is None else part.step
    require(step, "slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def within(index: int | None, default: int) -> int:
        return default if index is None else max(index + size, low) if index < 0 else min(index, high)

    first, end = (low, high) if step > 0 else (high, low)
    first, end = within(part.start, first), within(part.stop, end)
    return first, max(-((first - end) // step), 0), step


@dataclass(frozen=True)
class Reshape(View):
    """The same values in another shape. One size may be -1."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_sizes("shape", self.shape))

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def _layout(self, shape: tuple[int, ...]) -> _Layout:
        sizes, total = list(as_sizes("shape", self.shape)), math.prod(shape)
        unknown = [axis for axis, size in enumerate(sizes) if size < 0]
        require(len(unknown) < 2, "only one size can be unknown")
        if unknown and (known := math.prod(size for size in sizes if size >= 0)):
            sizes[unknown[0]] = total // known
        if math.prod(sizes) != total or (unknown and not known):
            raise InvalidInputError(f"cannot reshape an array of size {total} into that shape")
        return _Layout(sizes, _contiguous(sizes))


@dataclass(frozen=True)
class Transpose(View):
    """The axes in the order `axes`, or else reversed."""

    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.axes is not None:
            object.__setattr__(self, "axes", as_sizes("axes", self.axes))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def _layout(self, shape: tuple[int, ...]) -> _Layout:
        ndim, strides = len(shape), _contiguous(shape)
        axes = range(ndim)[::-1] if self.axes is None else [axis_of(axis, ndim) for axis in self.axes]
        require(sorted(axes) == list(range(ndim)), f"it must name each of the {ndim} axes once")
        return _Layout([shape[axis] for axis in axes], [strides[axis] for axis in axes])


@dataclass(frozen=True)
class BroadcastTo(View):
    """The values repeated to fill `shape`."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_sizes("shape", self.shape))

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def _layout(self, shape: tuple[int, ...]) -> _Layout:
        sizes = as_sizes("shape", self.shape)
        require(len(sizes) >= len(shape), "the input has more axes")
        strides = [0] * (len(sizes) - len(shape))
        for size, stride, wanted in zip(shape, _contiguous(shape), sizes[len(strides) :], strict=True):
            is_repeated = type(size) is int and size == 1
            if not is_repeated and size != wanted:
                require(is_repeated := size == 1, f"an axis of {size} cannot be broadcast to {wanted}")
            strides.append(0 if is_repeated else stride)
        return _Layout(sizes, strides)


@dataclass(frozen=True, init=False, repr=False)
class Slice(View):
    """`x[key]`, for integers, slices, `None` and `...`. Write the key as `np.s_[1:, ::2]`."""

    _parts: tuple[Any, ...]
    """The key, with a tuple for each slice, since those cannot be hashed."""

    def __init__(self, key: Any) -> None:
        def frozen(part: Any) -> Any:
            if isinstance(part, slice):
                return tuple(n if n is None else as_size(n) for n in (part.start, part.stop, part.step))
            if isinstance(part, bool):
                raise TypeError
            return part if part is None or part is ... else as_size(part)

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

    def _layout(self, shape: tuple[int, ...]) -> _Layout:
        key = list(self.key)
        gaps = [at for at, part in enumerate(key) if part is ...]
        unnamed = len(shape) - sum(part is not None and part is not ... for part in key)
        require(len(gaps) < 2, "an index can have only one ellipsis")
        require(unnamed >= 0, f"too many indices for an array of {len(shape)} axes")
        gap = gaps[0] if gaps else len(key)
        key[gap : gap + 1] = [slice(None)] * unnamed
        axes, sizes, strides, start = zip(shape, _contiguous(shape), strict=True), [], [], 0
        for part in key:
            size, stride = (1, 0) if part is None else next(axes)
            if part is None or isinstance(part, slice):
                first, count, step = _span(part or slice(None), size)
                sizes.append(count)
                is_needless = abs(step) >= 1 << 31 and count < 2  # Its stride might not fit an int64.
                strides.append(stride if is_needless else stride * step)
            else:
                require(-size <= part < size, f"index {part} is out of bounds for an axis of size {size}")
                first = part + size if part < 0 else part
            start += first * stride
        return _Layout(sizes, strides, start)


@dataclass(frozen=True)
class Concatenate(Movement, Numeric):
    """Any number of arrays, joined along `axis`."""

    axis: int = 0

    def infer(self, *arrays: Spec) -> Spec:
        require(arrays, "it needs an array")
        first, axis = arrays[0], axis_of(self.axis, arrays[0].ndim)
        others = [(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in arrays]
        require(all(each == others[0] for each in others), f"all axes but {self.axis} must match")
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
