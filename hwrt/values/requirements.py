"""What an operation asks of a device."""

from dataclasses import dataclass

from hwrt.values.dtypes import DType


@dataclass(frozen=True)
class PerformanceRequirements:
    """Bounds on how a device performs. `None` asks for nothing."""

    max_latency_us: float | None = None
    min_throughput: float | None = None
    """Arithmetic operations a second."""
    memory_bandwidth: float | None = None
    """Bytes a second."""
    power_limit: float | None = None
    """Watts."""


@dataclass(frozen=True)
class OperationRequirements:
    """What a device must have in order to get an operation. Pass it to `rt.capture`."""

    min_memory: int = 0
    """Bytes."""
    compute_units: int = 0
    dtypes: frozenset[DType] = frozenset()
    capabilities: frozenset[str] = frozenset()
    """Names that must be among the device's `features`."""
    performance: PerformanceRequirements = PerformanceRequirements()
