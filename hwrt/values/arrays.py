"""Conversions of host arrays, between what users bring and what devices hold."""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hwrt.values import blocks, dlpack
from hwrt.values.dtypes import Array, DType, float32, float64
from hwrt.values.errors import InvalidInputError, describe
from hwrt.values.sizes import Size
from hwrt.values.spec import Spec


def as_array(value: Any) -> Array:
    """View an array, a DLPack producer, a number or a nested list as a NumPy array."""
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise InvalidInputError("a masked array would lose its mask; pass array.filled(...) instead")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            if dlpack.device_of(value) is not None:
                raise ValueError("it is not in host memory, so pass it as an input or through `rt.put`")
            return _from_host_producer(value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"cannot read a {type(value).__name__} as an array: {describe(error)}"
        ) from error
    if array.dtype == np.float64 and array.max(initial=0) >= 2**63 and is_weak(value):
        # NumPy makes floats of integers that are partly beyond int64.
        exact = np.array(value, object)
        if all(isinstance(each, int) for each in exact.flat):
            array = exact.astype(np.uint64) if exact.min() >= 0 else exact
    if array.dtype.kind == "O" and is_weak(value):
        raise InvalidInputError("Python integers do not fit int64 or uint64; pass them as floats")
    if array.dtype.kind in "OSU":
        raise InvalidInputError(
            f"expected an array of numbers, not a {type(value).__name__} of {array.dtype}"
        )
    return array


def is_weak(value: Any) -> bool:
    """Whether it is a Python number, or lists of nothing else. NumPy's scalars have a dtype, and are not."""
    level = [value]
    while kinds := set(map(type, level)):
        if not all(issubclass(kind, list | tuple | range) for kind in kinds):
            return all(
                issubclass(kind, int | float | Size) and not issubclass(kind, np.generic) for kind in kinds
            )
        level = list(chain.from_iterable(level))
    return True


def short_type(value: Any) -> type | None:
    """Return `np.int16` or `np.uint16` for an array of that type, which hwrt holds as int32."""
    is_short = isinstance(value, np.ndarray) and value.dtype.type in (np.int16, np.uint16)
    return value.dtype.type if is_short else None


def dtype_of(value: Any, array: Array) -> DType:
    """Return the dtype in which `value`, read as `array`, is held by itself. Python floats are float32."""
    dtype = DType.of(array.dtype)
    return float32 if dtype is float64 and is_weak(value) else dtype


def _from_host_producer(producer: Any) -> Array:
    try:
        return np.from_dlpack(producer)
    except (BufferError, RuntimeError):  # NumPy does not know bfloat16.
        return dlpack.consume(producer.__dlpack__())


def is_plain(array: Array) -> bool:
    """Whether a device can take the array as it is: contiguous, aligned, and in one of hwrt's dtypes."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype == Spec.of(array).dtype.storage


def as_plain(array: Array) -> Array:
    return array if is_plain(array) else convert(array, DType.of(array.dtype))


def convert(values: Any, dtype: DType | DTypeLike) -> Array:
    """Return `values` as a contiguous host array of `dtype`, which may be a block format such as "q8_0".

    Rounding is allowed. A value beyond the dtype's range, or a float for an integer, is an error.
    """
    array, target = as_array(values), DType.of(dtype)
    if array.dtype == target.storage:
        return np.require(array, requirements=["C", "A"])
    array = unpack(array)
    if target.encode is not None:
        floats = convert(array, "float32")
        if not -target.largest <= floats.min(initial=0) <= floats.max(initial=0) <= target.largest:
            raise InvalidInputError(
                f"{target} cannot hold NaN, infinity or values beyond ±{target.largest:.2g}"
            )
        return pack(floats, target)
    if not target.is_float and DType.of(array.dtype).is_float:
        raise InvalidInputError(f"{array.dtype} values cannot be held as {target}")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(target.storage, order="C")
    if not np.can_cast(array.dtype, target.storage):
        lost = np.isinf(converted) & np.isfinite(array) if target.is_float else converted != array
        if lost.any():
            raise InvalidInputError(f"the {array.dtype} value {array[lost].flat[0]} does not fit {target}")
    return converted


def pack(floats: Array, dtype: DType) -> Array:
    """Quantise float32 values to an array of blocks. A NaN spoils its block."""
    assert dtype.encode is not None
    return dtype.encode(floats.reshape(*Spec(floats.shape, dtype).storage_shape, dtype.block))


def unpack(array: Array) -> Array:
    """Return the float32 values of an array of blocks. Any other array is returned as it is."""
    decode = DType.of(array.dtype).decode
    return array if decode is None else decode(array).reshape(Spec.of(array).shape)


def split_blocks(array: Array) -> blocks.Split | None:
    """Return an array in a built-in block format as int8 values, with a scale and an offset for each group.

    Groups are equal runs along the last axis. Any other array gives `None`.
    """
    if (split := blocks.SPLITS.get(array.dtype)) is None:
        return None
    parts = (
        x if x is None else x.reshape(*array.shape[:-1], array.shape[-1] * x.shape[-1]) for x in split(array)
    )
    return blocks.Split._make(parts)


def widen(array: Array, floats: DTypeLike) -> Array:
    """Return the array as a reference takes it: narrower floats become `floats`, and the rest stays."""
    dtype = DType.of(array.dtype)
    return unpack(array).astype(floats, copy=False) if dtype.is_float and dtype is not float64 else array
