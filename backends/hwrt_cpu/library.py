"""The compiled library, and the types of `native/program.h`."""

import ctypes
import functools
import sys
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np

from hwrt import DeviceUnavailableError
from hwrt.hardware import MAX_RANK, digest_of_files

MAX_OPERANDS = 11
MAX_INTEGERS, MAX_REALS = 24, 2
LANES = 16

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
STEP = np.dtype(
    [
        ("kernel", "i4"),
        ("count", "i4"),
        ("inputs", "i8"),
        ("integers", "i8", MAX_INTEGERS),
        ("reals", "f8", MAX_REALS),
        ("operands", OPERAND, MAX_OPERANDS),
    ]
)

ADDRESS_FIELD = object.__basicsize__
"""Where NumPy's ABI keeps an array's address: right after the object's header. The library reads it there,
since asking for it from Python takes longer than a small kernel."""

INDEX_OUT_OF_RANGE, UNDEFINED_RESULT, MISSING_EXPERT = 1, 3, 4


class Fault(ctypes.Structure):
    """Why a run stopped early."""

    _fields_ = [(name, c_int64) for name in ("kind", "step", "value", "limit")]


class RunArguments(ctypes.Structure):
    """The `Run` of `native/program.h`."""

    _fields_ = [
        ("context", c_void_p),
        ("kernels", c_void_p),
        ("steps", c_void_p),
        ("count", c_int64),
        ("next", c_int64),
        ("interrupt", c_void_p),
        ("slots", c_void_p),
        ("address_field", c_int64),
        ("rows", c_void_p),
        ("ends", c_void_p),
        ("fault", Fault),
    ]


_SIGNATURES = {
    "hwrt_kernels": (c_void_p, [c_char_p]),
    "hwrt_find_kernel": (c_int, [c_char_p]),
    "hwrt_open": (c_void_p, [c_int]),
    "hwrt_close": (None, [c_void_p]),
    "hwrt_run": (c_int, [c_void_p]),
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
def build() -> str:
    """Return a digest that changes with the kernels or this package, and so with each new layout of weights.

    It is taken once, since an upgrade may replace the files under a running process.
    """
    return digest_of_files([find(), *sorted(Path(__file__).parent.glob("*.py"))])


@functools.cache
def load() -> ctypes.CDLL:
    """Return the library. ctypes releases the GIL for each call into it."""
    if sys.maxsize < 2**32 or sys.implementation.name != "cpython":
        raise DeviceUnavailableError("it needs a 64-bit CPython")
    array = np.empty(1)
    if c_void_p.from_address(id(array) + ADDRESS_FIELD).value != array.ctypes.data:
        raise DeviceUnavailableError(f"it does not know how NumPy {np.__version__} lays out its arrays")
    try:
        library = ctypes.CDLL(str(find()))
    except OSError as error:
        raise DeviceUnavailableError(f"its kernels cannot be loaded: {error}. Install hwrt again") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
