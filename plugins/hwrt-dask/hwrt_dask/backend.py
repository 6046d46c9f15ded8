"""The backend: it numbers the workers' devices as they appear."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from hwrt import DeviceUnavailableError
from hwrt.hardware import HardwareConfig, HardwareDevice, HardwareType, Worker
from hwrt_dask.options import DaskOptions
from hwrt_dask.version import VERSION

if TYPE_CHECKING:
    from hwrt_dask.cluster import Cluster, WorkerDevice
    from hwrt_dask.device import RemoteDevice


class DaskBackend:
    """A `HardwareBackend` and a `ChangingBackend`. Dask is imported only once there is an address."""

    name, version, supported_operations = "dask", VERSION, frozenset("*")

    def __init__(self) -> None:
        self._options = DaskOptions()
        self._worker: Worker | None = None
        self._cluster: Cluster | None = None
        self._targets: dict[str, WorkerDevice] = {}
        self._devices: list[RemoteDevice] = []

    def is_compatible(self, hardware_type: HardwareType) -> bool:
        return hardware_type in (
            HardwareType.CPU,
            HardwareType.GPU,
            *(d.hardware_type for d in self._devices),
        )

    def validate_config(self, config: Mapping[str, Any]) -> DaskOptions:
        self._options = DaskOptions.parse(config)
        return self._options

    async def discover_devices(self) -> Sequence[str]:
        if self._options.address is None:
            raise DeviceUnavailableError("no cluster is configured. Set backends.dask.address")
        cluster = await self._look(self._options.connect_timeout)
        while cluster.arrivals:
            self._number(cluster.arrivals.popleft())
        if not self._targets:
            raise DeviceUnavailableError(cluster.explain_emptiness())
        return list(self._targets)

    async def wait_for_device(self) -> str:
        if self._options.address is None:
            await anyio.sleep_forever()
        while not (self._cluster and self._cluster.arrivals):
            await anyio.sleep(self._options.poll_interval)
            await self._look(self._options.poll_interval)
        return self._number(self._cluster.arrivals.popleft())

    async def create_device(self, config: HardwareConfig) -> HardwareDevice:
        if self._cluster is None or config.device_id not in self._targets:
            raise DeviceUnavailableError(f"the cluster has no {config.device_id}")
        self._devices.append(self._cluster.device_for(config.device_id, self._targets[config.device_id]))
        return self._devices[-1]

    async def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            await Worker.once("dask", self._leave)  # This interrupts a slow search for workers.
            worker.stop(last=self._leave)  # The first search may have been about to connect.
            await worker.join()
        self._cluster = None
        self._targets.clear()
        while self._devices:  # Those that hung, or never opened.
            await self._devices.pop().shutdown()

    async def _look(self, patience: float) -> "Cluster":
        def look() -> "Cluster":
            from hwrt_dask.cluster import Cluster

            self._cluster = self._cluster or Cluster(self._options)
            self._cluster.look(patience)
            return self._cluster

        self._worker = self._worker or Worker("dask")
        return await self._worker.call(look)

    def _leave(self) -> None:
        if self._cluster is not None:
            self._cluster.close()

    def _number(self, target: "WorkerDevice") -> str:
        device_id = f"{self.name}:{len(self._targets)}"
        self._targets[device_id] = target
        return device_id
