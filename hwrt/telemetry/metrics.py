"""The one table of device metrics, which both OpenTelemetry and the server's Prometheus endpoint export."""

from collections.abc import Callable
from typing import NamedTuple

from hwrt.devices.health import DeviceHealth
from hwrt.hardware.types import DeviceStatus, MemoryUsage


class _Snapshot(NamedTuple):
    health: DeviceHealth
    status: DeviceStatus
    memory: MemoryUsage | None
    runs: int


class Metric(NamedTuple):
    """One figure of each device."""

    name: str
    """Its name in OpenTelemetry."""
    prometheus_name: str
    """It ends in `_total` for a counter. Any other metric is a gauge."""
    unit: str
    description: str
    read: Callable[[_Snapshot], float | None]

    @property
    def is_counter(self) -> bool:
        return self.prometheus_name.endswith("_total")


# fmt: off
DEVICE_METRICS = (
    Metric("hwrt.device.online", "hwrt_device_healthy", "1",
           "1 if the device takes work", lambda x: int(x.health.state == "healthy")),
    Metric("hwrt.device.utilization", "hwrt_device_utilization_ratio", "1",
           "The share of the time that the device is busy", lambda x: x.status.utilization),
    Metric("hwrt.queue.jobs", "hwrt_device_jobs", "{job}",
           "Jobs that are queued or running", lambda x: x.health.jobs),
    Metric("hwrt.memory.used", "hwrt_device_memory_used_bytes", "By",
           "Memory in use", lambda x: x.memory.used if x.memory else None),
    Metric("hwrt.memory.pooled", "hwrt_device_memory_pooled_bytes", "By",
           "Memory that was freed and is kept for reuse", lambda x: x.memory.pooled if x.memory else None),
    Metric("hwrt.memory.limit", "hwrt_device_memory_limit_bytes", "By",
           "The limit on memory", lambda x: x.memory.total if x.memory else None),
    Metric("hwrt.kernels.quarantined", "hwrt_device_kernels_quarantined", "{kernel}",
           "Kernels that disagreed with their reference", lambda x: len(x.health.quarantined)),
    Metric("hwrt.runs", "hwrt_device_runs_total", "{run}",
           "Calls that were placed on the device", lambda x: x.runs),
    Metric("hwrt.budget.misses", "hwrt_device_budget_misses_total", "{run}",
           "Runs and bricks that missed their budget", lambda x: x.health.budget_misses),
    Metric("hwrt.faults", "hwrt_device_faults_total", "{fault}",
           "Failures that counted against the device", lambda x: x.health.faults),
)
# fmt: on


class Reading(NamedTuple):
    """The present value of a metric on one device."""

    metric: Metric
    value: float
    device_id: str


def read_device(health: DeviceHealth, status: DeviceStatus, runs: int) -> list[Reading]:
    """Return each metric that the device has a value for."""
    snapshot = _Snapshot(health, status, status.memory_usage, runs)
    values = ((metric, metric.read(snapshot)) for metric in DEVICE_METRICS)
    return [Reading(metric, value, health.device_id) for metric, value in values if value is not None]
