"""The `simd` backend: NumPy, running each brick's own reference in float32."""

from hwrt import __version__
from hwrt.hardware import DriverBackend, hookimpl
from hwrt_simd.driver import SimdDriver

HWRT_API_VERSION = 1


@hookimpl
def hwrt_backends() -> list[DriverBackend]:
    return [DriverBackend("simd", __version__, SimdDriver)]
