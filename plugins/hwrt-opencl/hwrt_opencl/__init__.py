"""The backend `opencl`: any GPU or processor with a driver for OpenCL 1.2."""

import os

# pyopencl would keep files in the home folder, and fail where there is none. Drivers cache their own builds.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

from hwrt.hardware import DriverBackend, hookimpl
from hwrt_opencl.driver import OpenClDriver

HWRT_API_VERSION = 1


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("opencl", "0.1.0", OpenClDriver)]
