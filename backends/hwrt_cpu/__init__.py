"""The `cpu` backend: compiled kernels on their own threads, a whole program in one call."""

from hwrt import __version__
from hwrt.hardware import DriverBackend, hookimpl
from hwrt_cpu.driver import CpuDriver

HWRT_API_VERSION = 1


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("cpu", __version__, CpuDriver)]
