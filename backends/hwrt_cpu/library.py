"""The compiled library, and the types of `native/program.h`."""

import ctypes
import functools
import sys
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np

from hwrt.values.errors import DeviceUnavailableError

MAX_RANK = MAX_OPERANDS = 8
LANES = 16
DTYPES = ("float32", "float16", "bfloat16", "q8_0", "int64", "int32", "uint32", "int8", "uint8", "bool")

SLOT = np.dtype([("data", "u8"), ("packed", "i8")])
OPERAND = np.dtype(
    [
        ("slot", "i4"),
        ("dtype", "i4"),
        ("rank", "i4"),
        ("axis", "i4"),
        ("offset", "i8"),
        ("shape", "i8", MAX_RANK),
    ]
)
STEP = np.dtype([("kernel", "i4"), ("count", "i4"), ("parameter", "f8"), ("operands", OPERAND, MAX_OPERANDS)])

INDEX_OUT_OF_RANGE, OUT_OF_MEMORY = 1, 2


class Fault(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("kind", "step", "value", "limit")]


_SIGNATURES = {
    "hwrt_kernels": (c_void_p, [c_char_p]),
    "hwrt_find_kernel": (c_int, [c_char_p]),
    "hwrt_open": (c_void_p, [c_int]),
    "hwrt_close": (None, [c_void_p]),
    "hwrt_run": (
        None,
        [c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, ctypes.POINTER(Fault), c_void_p],
    ),
    "hwrt_repack": (None, [c_void_p, c_int, c_int64, c_int64, c_int, c_void_p]),
}


def find() -> Path:
    # An editable install keeps the library apart from the sources, so the package has two folders.
    for folder in sys.modules[__package__].__path__:
        if (path := Path(folder, "libhwrt_cpu.so")).exists():
            return path
    raise DeviceUnavailableError(
        "its kernels were not compiled, as no C compiler was found when hwrt was installed. "
        "Install gcc or clang, then install hwrt again"
    )


@functools.cache
def load() -> ctypes.CDLL:
    """The library. ctypes releases the GIL for each call into it."""
    if sys.maxsize < 2**32:
        raise DeviceUnavailableError("it needs a 64-bit Python")
    try:
        library = ctypes.CDLL(str(find()))
    except OSError as error:
        raise DeviceUnavailableError(f"its kernels cannot be loaded: {error}. Install hwrt again") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
