"""What a traced function handles in place of arrays."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import DTypeLike

from hwrt.bricks.base import Brick, known_bricks
from hwrt.bricks.sizing import array_from_sizes
from hwrt.values.arrays import as_array, convert
from hwrt.values.dtypes import DType, bool_, float32, float64
from hwrt.values.errors import TraceError, require
from hwrt.values.memory import Tensor
from hwrt.values.sizes import Size
from hwrt.values.spec import Spec

_Operator = Callable[["Symbol", Any], "Symbol"]

_BRICK_OF: dict[np.ufunc, str] = {}
"""What NumPy calls for an operator with an array on its left."""


@functools.cache
def _built_in(name: str) -> type[Brick]:
    """Find a brick by its name. It cannot be imported here, since its decomposition uses symbols."""
    return next(
        kind
        for kind in known_bricks()
        if kind.__name__ == name and kind.__module__.startswith("hwrt.bricks.")
    )


def _apply(brick: str, *inputs: Any, **parameters: Any) -> "Symbol":
    result: Symbol = _built_in(brick)(**parameters)(*inputs)
    return result


def _beside(symbol: "Symbol", other: Any) -> Any:
    """Convert a number that is combined with a symbol.

    Beside floats a Python integer is a float, so it may be too large for int64. A symbolic size becomes a
    scalar that each run computes.
    """
    if type(other) is Size and symbol.dtype.is_float:
        return array_from_sizes(float, Spec((), float64 if symbol.dtype is float64 else float32), other)
    if type(other) is Size and symbol.dtype.is_integer:
        held = np.iinfo(symbol.dtype.storage)
        is_held = held.min <= other <= held.max
        return array_from_sizes(int, Spec((), symbol.dtype), other) if is_held else int(other)
    other = _plain(other)
    return float(other) if type(other) is int and symbol.dtype.is_float else other


def _plain(number: Any) -> Any:
    return int(number) if type(number) is Size else number


def _operator(brick: str, ufunc: np.ufunc) -> tuple[_Operator, _Operator]:
    """Return the method, and the one for a symbol on the right."""
    _BRICK_OF[ufunc] = brick

    def typed(other: Any, symbol: "Symbol") -> Any:
        """Give a number its dtype.

        As in NumPy, a plain Python integer takes the dtype of the integers that it is combined with.
        """
        is_whole = symbol.dtype.is_integer and ufunc is not np.divide
        other = _beside(symbol, other if is_whole or symbol.dtype.is_float else _plain(other))
        return convert(other, symbol.dtype) if is_whole and type(other) is int else other

    return (
        lambda self, other: _apply(brick, self, typed(other, self)),
        lambda self, other: _apply(brick, typed(other, self), self),
    )


def _comparison(brick: str, ufunc: np.ufunc) -> Callable[["Symbol", Any], Any]:
    _BRICK_OF[ufunc] = brick
    return lambda self, other: NotImplemented if other is None else _apply(brick, self, _beside(self, other))


def _as_indices(part: Any) -> Any:
    if isinstance(part, list):
        part = as_array(part)
        part = part if part.size else part.astype(np.int64)
    dtype = DType.of(part.dtype) if isinstance(part, np.ndarray) else part.spec.dtype
    require(dtype != bool_, "a mask would make the shape depend on the values; use Where")
    return part


def _reduction(brick: str) -> Callable[..., "Symbol"]:
    return lambda self, axis=None, keepdims=False: _apply(brick, self, axis=axis, keepdims=keepdims)


class LiveRows:
    """What `shape` has in place of the size of a ragged axis. Each run brings its own, so it is no number."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def __repr__(self) -> str:
        return f"{self._spec.ragged}≤{self._spec.shape[0]}"

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, LiveRows) and other._spec.ragged == self._spec.ragged):
            self._refuse()
        return True

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(
            f"a traced {self._spec} has no fixed count of rows, so its shape[0] is not a number. "
            "Use `mean`, a size of -1 or an index from the end, or pass the count as an input"
        )

    __index__ = __int__ = __float__ = __bool__ = __array__ = __hash__ = __neg__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse
    __mod__ = __rmod__ = __pow__ = __rpow__ = _refuse


@dataclass(frozen=True, eq=False)
class Symbol:
    """An array whose spec is known, and whose values come only when the program runs.

    Its operators and methods are NumPy's, and each applies a brick.
    """

    spec: Spec

    __add__, __radd__ = _operator("Add", np.add)
    __sub__, __rsub__ = _operator("Subtract", np.subtract)
    __mul__, __rmul__ = _operator("Multiply", np.multiply)
    __truediv__, __rtruediv__ = _operator("Divide", np.divide)
    __floordiv__, __rfloordiv__ = _operator("FloorDivide", np.floor_divide)
    __mod__, __rmod__ = _operator("Remainder", np.remainder)
    __pow__, __rpow__ = _operator("Power", np.power)
    __matmul__, __rmatmul__ = _operator("MatMul", np.matmul)
    __and__, __rand__ = _operator("BitwiseAnd", np.bitwise_and)
    __or__, __ror__ = _operator("BitwiseOr", np.bitwise_or)
    __xor__, __rxor__ = _operator("BitwiseXor", np.bitwise_xor)
    __eq__ = _comparison("Equal", np.equal)
    __ne__ = _comparison("NotEqual", np.not_equal)
    __lt__ = _comparison("Less", np.less)
    __le__ = _comparison("LessEqual", np.less_equal)
    __gt__ = _comparison("Greater", np.greater)
    __ge__ = _comparison("GreaterEqual", np.greater_equal)
    __hash__ = object.__hash__

    sum, mean, max, min = map(_reduction, ("Sum", "Mean", "Max", "Min"))
    argmax, argmin = map(_reduction, ("Argmax", "Argmin"))

    @property
    def shape(self) -> tuple[int, ...]:
        """The first size of a ragged array is a `LiveRows`, which refuses to be used as a number."""
        sizes = self.spec.shape
        return sizes if self.spec.ragged is None else (cast(int, LiveRows(self.spec)), *sizes[1:])

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> int:
        return self.spec.size if self.spec.ragged is None else len(self)

    @property
    def T(self) -> "Symbol":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Symbol":
        return _apply("Transpose", self, axes=axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any) -> "Symbol":
        sizes = tuple(shape[0]) if len(shape) == 1 and np.iterable(shape[0]) else shape
        if sizes and isinstance(sizes[0], LiveRows) and sizes[0] == self.shape[0]:
            parameters = {"shape": sizes[1:]}
            (row,) = _built_in("Reshape")(**parameters).output_specs(Spec(self.shape[1:]))
            sizes = (-1, *row.shape)
        return _apply("Reshape", self, shape=sizes)

    def astype(self, dtype: DType | DTypeLike) -> "Symbol":
        return _apply("Cast", self, dtype=dtype)

    def __neg__(self) -> "Symbol":
        return _apply("Negative", self)

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return _apply("Abs", self)

    def __invert__(self) -> "Symbol":
        return _apply("Invert", self)

    def __getitem__(self, key: Any) -> "Symbol":
        """Take a slice, or with one array of indices, those entries of its axis."""
        parts = key if isinstance(key, tuple) else (key,)
        arrays = [
            at for at, part in enumerate(parts) if isinstance(part, Symbol | Tensor | np.ndarray | list)
        ]
        if not arrays:
            return _apply("Slice", self, key=key)
        at, rest = arrays[0], [*parts[: arrays[0]], *parts[arrays[0] + 1 :]]
        require(
            all(part is ... or isinstance(part, slice) for part in rest),
            "an array of indices can stand beside slices and ... only; index in two steps",
        )
        require(len(parts) - rest.count(...) <= self.ndim, f"too many indices for {self.spec}")
        if any(part not in (..., slice(None)) for part in rest):
            self = self[(*parts[:at], slice(None), *parts[at + 1 :])]
        return _apply("Take", self, _as_indices(parts[at]), axis=at - len(parts) if ... in parts[:at] else at)

    def __len__(self) -> int:
        if not self.shape or self.spec.ragged is not None:
            raise TraceError(f"a traced {self.spec} has no fixed count of rows")
        return self.shape[0]

    def __iter__(self) -> Iterator["Symbol"]:
        return map(self.__getitem__, range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Symbol":
        if method != "__call__" or options or ufunc not in _BRICK_OF:
            self._refuse()
        return _apply(_BRICK_OF[ufunc], *inputs)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(
            f"a traced {self.spec} has no values yet, so NumPy's functions and `if` cannot use it. "
            "Build the function from bricks and operators, or put the NumPy code in a brick's `reference`"
        )

    __array__ = __bool__ = __float__ = __int__ = _refuse
