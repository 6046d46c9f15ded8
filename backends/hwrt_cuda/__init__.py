"""The `cuda` backend: NVIDIA GPUs through the driver API, with kernels that NVRTC compiles."""

from hwrt.hardware import DriverBackend, hookimpl
from hwrt.values.version import VERSION
from hwrt_cuda.driver import CudaDriver

HWRT_API_VERSION = 1


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("cuda", VERSION, CudaDriver)]
