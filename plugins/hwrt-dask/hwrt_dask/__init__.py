"""The backend `dask`: the devices of a Dask cluster's workers."""

from hwrt.hardware import hookimpl
from hwrt_dask.backend import DaskBackend

HWRT_API_VERSION = 1


@hookimpl
def hwrt_backends() -> list[DaskBackend]:
    return [DaskBackend()]
