"""ONNX's element types and tensors as NumPy's."""

import math
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from hwrt import Array, DType, ModelError
from hwrt.onnx.external import ExternalData
from hwrt.onnx.limits import MAX_AXES

_NAMES = {
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.INT64: "int64",
    TensorProto.INT32: "int32",
    TensorProto.UINT64: "uint64",
    TensorProto.UINT32: "uint32",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "uint8",
    TensorProto.BOOL: "bool",
}
DTYPES: dict[int, DType] = {code: DType.of(name) for code, name in _NAMES.items()}
"""What a model may take and give."""
STORAGE: dict[int, np.dtype[Any]] = {code: dtype.storage for code, dtype in DTYPES.items()}


def _narrow(bits: int, is_signed: bool) -> np.dtype[Any]:
    low, held = -is_signed << bits - 1, np.int32 if bits > 8 else np.int8 if is_signed else np.uint8
    return np.dtype(held, metadata={"bits": bits, "limits": (low, low + (1 << bits) - 1)})


# Releases of `onnx` before 1.20 have no names for the last two.
NARROW_INTEGERS = {
    TensorProto.UINT16: _narrow(16, False),
    TensorProto.INT16: _narrow(16, True),
    TensorProto.UINT4: _narrow(4, False),
    TensorProto.INT4: _narrow(4, True),
    25: _narrow(2, False),
    26: _narrow(2, True),
}
"""Types that only a graph's constants may have. Each is held in a wider dtype, which notes its range."""


def limits_of(dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """Return the range of one of the `NARROW_INTEGERS`, or `None` for any other dtype."""
    return dtype.metadata["limits"] if dtype.metadata else None


class Lacking(Exception):
    """Something valid that hwrt does not implement. These are gathered into one error."""


def type_name(code: int) -> str:
    return (
        TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"
    )


def storage_of(code: int) -> np.dtype[Any] | None:
    """Return NumPy's dtype for any of ONNX's element types, whether or not hwrt holds it."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code in helper.get_all_tensor_dtypes() else None


def array_of(tensor: TensorProto | SparseTensorProto, external: ExternalData) -> Array:
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor, external)
    if (dtype := (STORAGE | NARROW_INTEGERS).get(tensor.data_type)) is None:
        raise Lacking(f"tensors of type {type_name(tensor.data_type)}")
    shape, what = tuple(tensor.dims), f"the tensor {tensor.name!r:.200}"
    _require_possible(shape, what)
    bits = dtype.metadata["bits"] if dtype.metadata else 8 * dtype.itemsize
    size, raw = -(-math.prod(shape) * bits // 8), None
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = external.read({entry.key: entry.value for entry in tensor.external_data}, size, what)
    elif tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, np.uint8)
    if raw is None:
        try:
            array = numpy_helper.to_array(tensor).astype(dtype, copy=False).view(dtype)
        except (ValueError, TypeError):
            raise ModelError(f"{what} does not hold the values of its shape {list(shape)}") from None
    elif len(raw) != size:
        raise ModelError(f"{what} has {len(raw):,} bytes, but {dtype}{list(shape)} takes {size:,}")
    elif dtype.metadata:
        array = _widened(raw, bits, dtype)[: math.prod(shape)].reshape(shape)
    else:
        array = (raw != 0 if dtype == np.bool_ else raw.view(dtype)).reshape(shape)
    array.flags.writeable = False
    return array


def _require_possible(shape: tuple[int, ...], what: str) -> None:
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) >> 56:
        raise ModelError(f"{what} has the impossible shape {list(shape[: MAX_AXES + 1])}")


def _dense(tensor: SparseTensorProto, external: ExternalData) -> Array:
    """Each value has a flat index, or a row of coordinates."""
    values, indices = array_of(tensor.values, external), array_of(tensor.indices, external)
    shape, what = tuple(tensor.dims), f"the sparse tensor {tensor.values.name!r:.200}"
    _require_possible(shape, what)
    array = np.zeros(shape, values.dtype)
    target = array if indices.ndim == 2 else array.reshape(-1)
    places = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    if places.dtype.kind != "i" or (values.ndim, places.shape) != (1, (values.size, target.ndim)):
        raise ModelError(f"{what} does not have an index for each value")
    if ((places < 0) | (places >= target.shape)).any():
        raise ModelError(f"{what} has an index that is out of range")
    target[tuple(places.T)] = values
    array.flags.writeable = False
    return array


def _widened(raw: Array, bits: int, dtype: np.dtype[Any]) -> Array:
    """Return the values of narrow integers. In a byte, the lowest bits come first."""
    low, _ = limits_of(dtype) or (0, 0)
    if bits == 16:
        return raw.view("<i2" if low else "<u2").astype(dtype)
    fields = np.empty((len(raw), 8 // bits), dtype)
    for at in range(8 // bits):
        fields[:, at] = (raw << 8 - bits * (at + 1)).view(dtype) >> 8 - bits
    return fields.reshape(-1)
