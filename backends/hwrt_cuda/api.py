"""Calls into NVIDIA's driver, with its error codes as hwrt's errors.

The bindings load on first use, so a machine without a driver never pays for importing them.
"""

import ctypes
import functools
import importlib
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from hwrt import DeviceError, DeviceLostError, DeviceUnavailableError, OutOfMemoryError

_PACKAGES = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-ml-py")
_LEAST_DRIVER = 13_000

_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE = 2, 3, 100
# After one of these, the process cannot use that GPU again.
_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911})


@functools.cache
def bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *arguments: Any) -> Any:
    """Call the driver's function `name`, and return what it gives beside its status."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status == 0:
        return results[0] if len(results) == 1 else results
    cause = f"{name} failed with {status.name} ({int(status)})"
    if status in _STICKY:
        raise DeviceLostError(f"{cause}. This process cannot use the GPU again: restart it")
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError(
            f"the CUDA driver needs more memory than is free. Free some in this or another process. {cause}"
        )
    raise DeviceError(cause)


def count_gpus() -> int:
    """Initialise the driver. If there is no GPU to use, the error has the cause and the remedy."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceUnavailableError(
            "no NVIDIA driver was found. Install version 580 or newer; a container also needs `--gpus all`"
        ) from None
    try:
        for package in _PACKAGES:
            version(package)  # Without NVRTC's own wheel, the bindings would take whatever toolkit they find.
    except PackageNotFoundError as error:
        raise DeviceUnavailableError(
            f"the extra 'cuda' is not installed ({error.name} is missing). "
            'In a checkout of hwrt, run: pip install ".[cuda]"'
        ) from None

    try:
        if (found := call("cuDriverGetVersion")) < _LEAST_DRIVER:
            raise DeviceUnavailableError(
                f"the NVIDIA driver is for CUDA {found // 1000}.{found % 1000 // 10}, and hwrt needs 13. "
                "Install version 580 or newer"
            )
        (status,) = bindings().cuInit(0)
    except RuntimeError as error:
        raise DeviceUnavailableError(
            f"the NVIDIA driver cannot be used ({error}). Install it again"
        ) from None
    if status == _NOT_INITIALIZED:
        raise DeviceUnavailableError("CUDA was used before this process forked. Use it only after the fork")
    if status not in (0, _NO_DEVICE):
        raise DeviceUnavailableError(
            f"the NVIDIA driver did not start: {status.name}. See what nvidia-smi says"
        )
    count: int = 0 if status else call("cuDeviceGetCount")
    if not count:
        raise DeviceUnavailableError(
            "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return count
