"""The devices of a runtime at one moment, as plain values."""

from dataclasses import dataclass

from hwrt import Runtime
from hwrt.telemetry.metrics import DEVICE_METRICS, Reading, read_device

__all__ = ["DEVICE_METRICS", "DeviceReading", "Reading", "read_devices", "read_metrics"]


@dataclass(frozen=True)
class DeviceReading:
    """One device's state and counts. `None` is a figure that the device does not know. Memory is in bytes."""

    id: str
    state: str
    reason: str | None
    jobs: int
    memory_used: int | None
    memory_limit: int | None
    memory_pooled: int | None
    utilization: float | None
    budget_misses: int
    faults: int
    quarantined: tuple[str, ...]
    """The bricks whose kernels it no longer runs."""


def read_devices(rt: Runtime) -> list[DeviceReading]:
    readings = []
    for id, health in rt.health().items():
        status = rt.device(id).status()
        usage = status.memory_usage
        readings.append(
            DeviceReading(
                id,
                health.state,
                health.reason,
                health.jobs,
                memory_used=usage.used if usage else None,
                memory_limit=usage.total if usage else None,
                memory_pooled=usage.pooled if usage else None,
                utilization=status.utilization,
                budget_misses=health.budget_misses,
                faults=health.faults,
                quarantined=tuple(each.brick for each in health.quarantined),
            )
        )
    return readings


def read_metrics(rt: Runtime) -> list[Reading]:
    """Return the present value of each of `DEVICE_METRICS` on each device."""
    health, scheduler = rt.health(), rt.scheduler.statistics()
    readings = (
        read_device(health[x.device_id], x.status(), scheduler.operations_per_device[x.device_id])
        for x in rt.devices
    )
    return [reading for each in readings for reading in each]
