"""The `cuda` backend: NVIDIA GPUs through the driver API, with kernels that NVRTC compiles."""

from hwrt import __version__
from hwrt.hardware import DriverBackend, hookimpl
from hwrt_cuda.driver import CudaDriver

HWRT_API_VERSION = 1


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("cuda", __version__, CudaDriver)]
