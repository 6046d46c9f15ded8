"""Operations on values that are either known on the host, and then folded, or else traced into bricks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hwrt import Array, Brick, DType, InvalidInputError, Spec, bricks
from hwrt.bricks import Symbol, give_way, require, surely_equal
from hwrt.onnx.limits import MAX_AXES, MAX_FOLDED_VALUES, MAX_STEPS, MAX_TABLE_BYTES
from hwrt.onnx.sized import Sized, items_of

Value: TypeAlias = Array | Symbol
Known: TypeAlias = Annotated[Array, "known"]
"""An operator's input that must follow from constants and shapes alone."""
Like: TypeAlias = Annotated[Any, "like"]
"""An input of which only the shape and the dtype are read."""
Indices: TypeAlias = Annotated[Value, "indices"]
"""An input that a run may find out of range."""
Ints: TypeAlias = tuple[int, ...]
Memo: TypeAlias = dict[object, tuple[Sequence[Any], Any]]

SMALL = 64
"""Up to this size, constants are told apart by their values, and beyond it by their memory."""
_MANTISSA_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_MOVES = (bricks.Reshape, bricks.Transpose, bricks.BroadcastTo, bricks.Slice, bricks.Take)


class TooLargeToFold(Exception):
    """At load there is no trace to take the work, so its node is left for later."""


@dataclass
class Work:
    """What is left of the limits, for the folding at load or for one trace."""

    is_traced: bool
    folding_bytes: int
    table_bytes: int = MAX_TABLE_BYTES
    steps: int = MAX_STEPS
    memo: Memo = field(default_factory=dict)
    """That of the node in hand."""
    formulas: dict[int, tuple[Symbol, Any]] = field(default_factory=dict)

    def step(self, count: int = 1) -> None:
        give_way()
        self.steps -= count
        if self.steps < 0:
            raise InvalidInputError(f"the model takes more than {MAX_STEPS:,} steps")

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _work.set(self)
        try:
            with np.errstate(all="ignore"), bricks.guarding_text(False):  # Its texts are only messages.
                yield
        finally:
            _work.reset(token)


_work = ContextVar[Work]("work")


def apply(brick: Brick, *operands: Value | float) -> Value:
    """Return the brick's one output.

    A Python number takes the precision or integer dtype of its neighbour.
    """
    work = _work.get()
    work.step()
    inputs: list[Any] = [_operand(x, operands) for x in operands]
    if not (any(isinstance(x, Symbol) for x in inputs) or bricks.has_sizes(brick)):
        spec, effort, doubled = _outlook(brick, *map(Spec.of, inputs))
        if effort <= work.folding_bytes and spec.size <= max(
            MAX_FOLDED_VALUES, 2 * sum(x.size for x in inputs)
        ):
            work.folding_bytes -= effort
            return _fold(brick, inputs, spec.dtype, doubled)
        if not work.is_traced:
            raise TooLargeToFold
    result: Symbol = brick(*map(shared, inputs))
    return result


def _operand(x: Value | Sized | float, beside: Sequence[Any]) -> Value:
    if isinstance(x, np.ndarray | Symbol):
        return x
    if not isinstance(x, Sized):
        arrays = (each for each in reversed(beside) if isinstance(each, np.ndarray | Symbol | Sized))
        other: Any = next(arrays, np.array(0))
        x = known(
            [x], (), precision_of(other) if isinstance(x, float) or is_float(other) else dtype_of(other)
        )
    return x.as_symbol() if isinstance(x, Sized) else x


@lru_cache(1024)
def _outlook(brick: Brick, *inputs: Spec) -> tuple[Spec, int, Sequence[int]]:
    """Return the result, its cost to the host in bytes, and which inputs become float64."""
    doubled = _doubled(brick, inputs)
    [spec] = brick.output_specs(
        *(Spec(x.shape, "float64") if at in doubled else x for at, x in enumerate(inputs))
    )
    effort = spec.nbytes + brick.cost(*inputs).operations // 16
    if isinstance(
        brick, bricks.Conv1d | bricks.Conv2d | bricks.MaxPool2d | bricks.AvgPool2d
    ):  # They loop over taps in Python.
        effort += brick.reduction_length(*inputs) * max(spec.shape[0], 1) * (4096 + 4 * spec.size)
    return spec, int(effort + (0 if isinstance(brick, _MOVES) else sum(x.size for x in inputs))), doubled


def _doubled(brick: Brick, inputs: Sequence[Spec]) -> Sequence[int]:
    """As in a trace, float64 spreads to the other operands, and long integers become float64 as floats."""
    positions = brick.promoted_inputs(*inputs)
    dtypes = [inputs[at].dtype for at in positions]
    if "float64" in dtypes:
        return positions
    if not any(dtype.is_integer and dtype.storage.itemsize > 2 for dtype in dtypes):
        return ()
    return positions if any(x.is_float for x in (*dtypes, brick.output_specs(*inputs)[0].dtype)) else ()


def _fold(brick: Brick, inputs: Sequence[Array], dtype: DType, doubled: Sequence[int]) -> Array:
    if isinstance(brick, _MOVES):
        return brick.evaluate(*inputs)[0]
    dtypes = (
        np.float64 if at in doubled else np.float32 if x.itemsize == 2 else x.dtype
        for at, x in enumerate(inputs)
    )
    [result] = brick.evaluate(*(x.astype(each, copy=False) for x, each in zip(inputs, dtypes, strict=True)))
    return result.astype(dtype.storage, copy=False)


def shared(x: Value | Sized) -> Value:
    """Return one array for all equal small constants, so that a new trace uploads none again."""
    if isinstance(x, Sized):
        return x.as_symbol()
    if isinstance(x, Symbol) or x.size > SMALL:
        return x
    return _interned(x.tobytes(), x.dtype, x.shape)


@lru_cache(4096)
def _interned(data: bytes, dtype: np.dtype[Any], shape: Ints) -> Array:
    return np.frombuffer(data, dtype).reshape(shape)


def remembered(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Cache `function`'s result for the current node and these constants, so that traces share it."""
    if any(map(_is_traced, arguments)):
        return function(*arguments, **options)
    memo = _work.get().memo
    if (last := memo.get(function)) and all(map(_same, last[0], arguments)):
        return last[1]
    result = function(*arguments, **options)
    parts = result.values() if isinstance(result, dict) else [result]
    if all(isinstance(x, np.ndarray) for x in parts) and sum(x.size for x in parts) > SMALL:
        memo[function] = arguments, result
    return result


def _is_traced(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_is_traced, x))
    return isinstance(x, Symbol | Sized | bricks.Size)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a is b or (
            a.size <= SMALL and b.size <= SMALL and a.dtype == b.dtype and shared(a) is shared(b)
        )
    return a is b or (isinstance(a, tuple | int | np.dtype) and type(a) is type(b) and a == b)


def formulas() -> dict[int, tuple[Symbol, Any]]:
    """Return, by its id, each symbol that follows from constants and sizes alone, with its formula."""
    return work.formulas if (work := _work.get(None)) else {}


def reserve(count: int) -> None:
    """Call it before making a table of `count` indices or weights with NumPy."""
    work = _work.get()
    work.table_bytes -= 8 * max(count, 0)
    require(
        work.table_bytes >= 0, f"a table of {count:,} values passes the limit of {MAX_TABLE_BYTES:,} bytes"
    )


def table(function: Callable[..., Any], shape: Sequence[int], dtype: DTypeLike, *arguments: Any) -> Value:
    """Return `function(*arguments)`, which the host computes for each run if those hold symbolic sizes."""
    reserve(math.prod(shape))
    result: Value = bricks.array_from_sizes(function, Spec(shape, dtype), *arguments)
    return result


def counting(count: int) -> Value:
    count = max(count, 0)
    return table(np.arange, (count,), np.int64, count)


def known(items: Sequence[Any], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Return the host array with these items. If some are symbolic sizes, a `Sized` stands in for it."""
    dtype, shape = np.dtype(dtype), tuple(map(int, shape))
    if not bricks.has_sizes(tuple(items)):
        return np.array(items, dtype).reshape(shape)
    sized: Any = Sized(items, shape, dtype)
    sizes: list[Any] = [item for item in items if type(item) is bricks.Size]
    is_exact = dtype.kind != "b" and holds(dtype, sizes)
    result: Array = sized if is_exact else np.asarray(sized)
    return result


def holds(dtype: np.dtype[Any], items: Sequence[int]) -> bool:
    """Whether a dtype has each of these whole numbers exactly."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        high = 1 << _MANTISSA_BITS.get(dtype.name, 0)
        low = -high
    return all(low <= item <= high for item in items)


def dtype_of(x: Value) -> np.dtype[Any]:
    return x.dtype.storage if isinstance(x, Symbol) else x.dtype


def is_float(x: Value) -> bool:
    return DType.of(x.dtype).is_float


def precision_of(x: Value) -> np.dtype[Any]:
    """Return the floats in which arithmetic on `x` is done."""
    return np.dtype(np.float64 if dtype_of(x) == np.float64 else np.float32)


def ints(x: Array, most: int = 2 * MAX_AXES) -> Ints:
    """Return a constant that lists sizes or axes."""
    if x.dtype.kind not in "iu" or x.size > most:
        raise InvalidInputError(f"expected at most {most:,} integers, not {Spec.of(x)}")
    return tuple(items_of(x))


def one_int(x: Array) -> int:
    require(x.size == 1, f"expected one integer, not {x.size}")
    return ints(x)[0]


def axis_of(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise InvalidInputError(f"axis {axis} is not one of {ndim} axes")
    return axis % ndim


def axes_of(axes: Sequence[int], ndim: int) -> Ints:
    counted = tuple(axis_of(axis, ndim) for axis in axes)
    require(len(set(counted)) == len(counted), "an axis is named twice")
    return counted


def cast(x: Value, dtype: np.dtype[Any]) -> Value:
    if dtype_of(x) == dtype:
        return x
    return _saturated(x, dtype) if is_float(x) and dtype.kind in "iu" else apply(bricks.Cast(dtype), x)


def _saturated(x: Value, dtype: np.dtype[Any]) -> Value:
    """Floats as integers, with the nearest limit for one that is out of range, and zero for NaN.

    ONNX leaves those undefined. They cannot be errors, since models such as T5 cast log(0) and then drop it.
    """
    held, floats = np.iinfo(dtype), precision_of(x).type
    beyond = float(held.max + 1)
    inside = apply(bricks.Clip(float(held.min), float(np.nextafter(floats(beyond), floats(0)))), x)
    whole = apply(bricks.Cast(dtype), where(equal(inside, inside), inside, 0.0))
    return where(apply(bricks.GreaterEqual(), x, beyond), held.max, whole)


def typed_as(result: Value, x: Value) -> Value:
    """Bricks give floats or wider types where ONNX keeps that of `x`. Narrow floats stay in float32."""
    if not is_float(x):
        return cast(result, dtype_of(x))
    return result if precision_of(result) == precision_of(x) else cast(result, precision_of(x))


def widened(x: Value, dtype: np.dtype[Any] | None) -> Value:
    """`x` for a step that an attribute wants in `dtype`. A step is never less precise than its input."""
    return cast(x, dtype) if dtype is not None and dtype == np.float64 else x


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if surely_equal(x.shape, shape):
        return x
    if isinstance(x, np.ndarray) and x.flags.c_contiguous:
        return x.reshape(shape)
    return apply(bricks.Reshape(shape), x)


def along(x: Value, axis: int, ndim: int) -> Value:
    """Return a vector, shaped to broadcast along one of `ndim` axes."""
    return reshape(x, (x.size, *[1] * (ndim - axis - 1)))


def transpose(x: Value, axes: Sequence[int]) -> Value:
    if list(axes) == list(range(x.ndim)):
        return x
    return x.transpose(axes) if isinstance(x, np.ndarray) else apply(bricks.Transpose(axes), x)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    return x if surely_equal(x.shape, shape) else apply(bricks.BroadcastTo(shape), x)


def full(shape: Sequence[int], fill: Value | float, like: Value) -> Value:
    return broadcast_to(
        fill if isinstance(fill, np.ndarray | Symbol) else np.array(fill, dtype_of(like)), shape
    )


def resized(shape: Ints, axis: int, size: int) -> Ints:
    return (*shape[:axis], size, *shape[axis + 1 :])


def sliced(x: Value, axis: int, part: slice | int) -> Value:
    if isinstance(part, slice) and is_whole(part, x.shape[axis]):
        return x
    return apply(bricks.Slice((*[slice(None)] * axis, part)), x)


def is_whole(part: slice, size: int) -> bool:
    """Whether a slice takes all of an axis in every call."""
    starts_first = part.start is None or surely_equal(part.start, 0)
    ends_last = part.stop is None or part.stop is size or (type(part.stop) is int and part.stop >= size)
    return starts_first and part.step in (None, 1) and ends_last


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    return parts[0] if len(parts) == 1 else apply(bricks.Concatenate(axis), *parts)


def padded(x: Value, axis: int, before: int, after: int, fill: Value | float = 0) -> Value:
    """Pad one axis. A negative amount crops it."""
    if x.shape[axis] + min(before, 0) + min(after, 0) < 0:
        require(x.shape[axis] + before + after >= 0, "the pads crop more than there is")
        return full(resized(x.shape, axis, x.shape[axis] + before + after), fill, x)
    x = sliced(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
    first, last = ([full(resized(x.shape, axis, n), fill, x)] if n > 0 else [] for n in (before, after))
    return concatenate([*first, x, *last], axis)


def take(x: Value, indices: Value, axis: int | None) -> Value:
    return apply(bricks.Take(axis), x, indices)


def as_matrix(x: Value, axis: int) -> Value:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _binary(brick: Brick) -> Callable[[Value | float, Value | float], Value]:
    return lambda a, b: apply(brick, a, b)


add, subtract, multiply, divide = map(
    _binary, (bricks.Add(), bricks.Subtract(), bricks.Multiply(), bricks.Divide())
)
less, equal, matmul = map(_binary, (bricks.Less(), bricks.Equal(), bricks.MatMul()))


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return apply(bricks.Where(), condition, a, b)
