"""Rules about inputs that several families of bricks share."""

import numpy as np

from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import InvalidInputError, require
from hwrt.values.spec import Spec


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidInputError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def promote(*inputs: Spec) -> DType:
    """The dtype of a sum or a product: float32 if any input is a float, else what NumPy gives."""
    if any(spec.dtype.is_float for spec in inputs):
        return float32
    return DType.of(np.result_type(*(spec.dtype.storage for spec in inputs)))


def require_floats(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        require(spec.dtype.is_float, f"{name} must hold floats, but is {spec}")


def require_integers(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        require(spec.dtype.is_integer, f"{name} must hold integers, but is {spec}")


def require_in_range(indices: Array, size: int) -> None:
    outside = indices[(indices < 0) | (indices >= size)]
    if outside.size:
        raise InvalidInputError(f"index {outside[0]} is out of range for size {size}")


def as_floats(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)
