"""Rules about inputs that several families of bricks share."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from hwrt.values.dtypes import Array, DType, float32, float64
from hwrt.values.errors import InvalidInputError, require
from hwrt.values.sizes import as_size
from hwrt.values.spec import Spec


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that these broadcast to. A symbolic size is compared only where that is needed."""
    sizes = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if type(sizes[axis]) is int and sizes[axis] == 1:
                sizes[axis] = size
            elif not ((type(size) is int and size == 1) or size == sizes[axis] or size == 1):
                if sizes[axis] != 1:
                    raise InvalidInputError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                sizes[axis] = size
    return tuple(sizes)


def promote(*inputs: Spec) -> DType:
    """Return the dtype of a sum or a product: float64 or else float32 if any input is a float, or NumPy's."""
    if any(spec.dtype is float64 for spec in inputs):
        return float64
    if any(spec.dtype.is_float for spec in inputs):
        return float32
    return DType.of(np.result_type(*{spec.dtype.storage for spec in inputs}))


def moved(dtype: DType) -> DType:
    """Return the dtype of values that are only moved: their own, unless they come out of blocks."""
    return dtype if dtype.block == 1 else float32


def axis_of(axis: Any, ndim: int) -> int:
    """Return an axis, counted from the first."""
    require(
        isinstance(axis, Integral) and -ndim <= int(axis) < ndim,
        f"axis {axis!r} is not one of the {ndim} axes of the input",
    )
    return int(axis) % ndim


def as_sizes(name: str, value: Any) -> tuple[int, ...]:
    """Return one integer or several, as a tuple."""
    try:
        return tuple(map(as_size, value if np.iterable(value) else [value]))
    except TypeError:
        raise InvalidInputError(f"{name} must be an integer or a sequence of them, not {value!r}") from None


def require_finite(**parameters: Any) -> None:
    for name, value in parameters.items():
        require(isinstance(value, Real) and math.isfinite(value), f"{name} must be finite, not {value!r}")


def require_counts(**parameters: Any) -> None:
    """Refuse a parameter that is neither `None` nor a whole number above zero."""
    for name, value in parameters.items():
        require(
            value is None or (isinstance(value, Integral) and int(value) > 0),
            f"{name} must be a whole number above 0, not {value!r}",
        )


def require_floats(**inputs: Spec | None) -> None:
    for name, spec in inputs.items():
        require(spec is None or spec.dtype.is_float, f"{name} must hold floats, but is {spec}")


def require_integers(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        require(spec.dtype.is_integer, f"{name} must hold integers, but is {spec}")


def require_in_range(indices: Array, size: int, from_the_end: bool = False) -> None:
    wide = indices if indices.dtype == np.uint64 else indices.astype(np.int64, copy=False)
    outside = wide[(wide < (-size if from_the_end else 0)) | (wide >= size)]
    if outside.size:
        raise InvalidInputError(f"index {outside[0]} is out of range for size {size}")


def as_floats(x: Array) -> Array:
    """Convert an array to floats. An integer that is used as a float is first rounded to float32.

    Where that could lose digits, the tracer has cast it to float64 already.
    """
    return x if x.dtype.kind == "f" else x.astype(np.float32).astype(np.float64)


def alike(*arrays: Array) -> list[Array]:
    """Return the arrays as floats if any is, else in the one integer dtype that `promote` gives."""
    if any(x.dtype.kind == "f" for x in arrays):
        return list(map(as_floats, arrays))
    common = DType.of(np.result_type(*{x.dtype for x in arrays})).storage
    return [x.astype(common, copy=False) for x in arrays]
