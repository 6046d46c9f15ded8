"""How fast a device is, and what that makes of a cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, Self, runtime_checkable

from hwrt.bricks.budget import Cost
from hwrt.hardware.types import HardwareCapabilities


@dataclass(frozen=True)
class Limits:
    """A device's measured or declared speeds.

    Rates are per second. The defaults are modest: one core without vector units, behind a bus.
    """

    throughput: float = 5e9
    """Operations, in a large product of float32 matrices."""
    bandwidth: float = 4e9
    """Bytes read, by a product of one row with a large matrix."""
    fill: float = 2e9
    """Bytes of new output written, by a large sum of two arrays."""
    transfer: float = 2e9
    """Bytes copied between the host and the device."""
    launch_us: float = 50.0
    """The least that a run takes on the device."""
    node_us: float = 10.0
    """What each further node adds."""
    hop_us: float = 100.0
    """From the event loop to the device and back."""
    narrow: Mapping[str, float] = field(default_factory=dict)
    """The throughput against weights of each narrower dtype."""
    borrows: bool = False
    """Whether it reads and returns host arrays without a copy."""
    source: Literal["measured", "declared", "nominal"] = "nominal"

    @classmethod
    def declared(cls, device: HardwareCapabilities) -> Self:
        if not (device.throughput or device.bandwidth):
            return cls()
        bandwidth = device.bandwidth or cls.bandwidth
        return cls(device.throughput or cls.throughput, bandwidth, bandwidth / 2, source="declared")

    def compute_us(self, cost: Cost, dtype: str = "float32") -> float:
        return 1e6 * cost.operations / self.narrow.get(dtype, self.throughput)

    def least_us(self, cost: Cost, dtype: str = "float32") -> float:
        """Return the time that the device's arithmetic or its memory allows, whichever is longer."""
        return max(self.compute_us(cost, dtype), 1e6 * cost.bytes / self.bandwidth)

    def copy_us(self, size: int) -> float:
        return 1e6 * size / self.transfer


@runtime_checkable
class MeasuredDevice(Protocol):
    """A device that can time itself. Another is taken at what its capabilities declare."""

    async def measure(self, on_progress: Callable[[], None], again: bool = False) -> Limits:
        """Time the device, in order with its other work. Unless `again`, an earlier result will do."""
