"""DLPack capsules for any device and for bfloat16.

NumPy already parses, makes and releases capsules, but only for the host and its own dtypes. So a
capsule passes through NumPy under a false label. For memory that is not the host's, the array that
results is only a description and an owner: its values must never be touched.
"""

import ctypes
from operator import attrgetter
from typing import Any

import numpy as np

from hwrt.values.dtypes import Array, bfloat16
from hwrt.values.spec import Spec

HOST, CUDA = 1, 2
"""DLPack's device types."""
_CUDA_PINNED_HOST = 3
_UINT, _BFLOAT = 1, 4


class _Header(ctypes.Structure):
    """How a DLTensor starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Holder:
    """Offers NumPy a capsule, or an address that `owner` keeps valid."""

    def __init__(self, owner: Any, interface: dict[str, Any] | None = None) -> None:
        self.owner, self.__array_interface__ = owner, interface

    def __dlpack__(self, **options: object) -> Any:
        return self.owner


def device_of(value: Any) -> tuple[int, int] | None:
    """Return the type and index of a DLPack producer's device, or `None` if it is on the host."""
    if isinstance(value, np.ndarray | type) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    return None if kind in (HOST, _CUDA_PINNED_HOST) else (int(kind), int(index))


def consume(capsule: Any) -> Array:
    """Return the capsule's tensor as an array, which releases it when dropped. See `Foreign` for a GPU's."""
    header = _header(capsule)
    kind, code = header.device_type, header.code
    header.device_type, header.code = HOST, _UINT if code == _BFLOAT else code
    try:
        array = np.from_dlpack(_Holder(capsule))
    finally:
        header.device_type, header.code = kind, code
    return array.view(bfloat16.storage) if code == _BFLOAT else array


class Foreign:
    """Memory that is not the host's. It hides its array, since even printing that would crash the process."""

    def __init__(self, capsule: Any) -> None:
        self._owner = _Holder(consume(capsule))
        self.address: int = self._owner.owner.ctypes.data
        self.shape, self.strides, self.dtype, self.is_contiguous = attrgetter(
            "shape", "strides", "dtype", "flags.c_contiguous"
        )(self._owner.owner)


def produce(address: int, spec: Spec, device: tuple[int, int], owner: object) -> Any:
    """Return a capsule for contiguous memory. It holds `owner` until its consumer is done."""
    if spec.dtype.block > 1:
        raise BufferError(f"DLPack has no dtype for {spec.dtype}")
    typestr = np.dtype(np.uint16 if spec.dtype is bfloat16 else spec.dtype.storage).str
    interface = {"version": 3, "data": (address, False), "shape": spec.shape, "typestr": typestr}
    capsule = np.asarray(_Holder(owner, interface)).__dlpack__()
    header = _header(capsule)
    header.device_type, header.device_id = device
    if spec.dtype is bfloat16:
        header.code = _BFLOAT
    return capsule


def _header(capsule: Any) -> _Header:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _Header.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
