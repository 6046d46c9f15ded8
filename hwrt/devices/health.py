"""The health settings, the report of a device's health, and which errors count as its faults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from hwrt.values import errors
from hwrt.values.settings import Section


class HealthSettings(Section):
    """The `[health]` table."""

    failures: PositiveInt = 3
    """This many failures in a row open a device's circuit breaker, which takes it out."""
    probes: PositiveInt = 2
    """This many good probes in a row bring it back."""
    probe_interval: PositiveFloat = 5.0
    """Seconds between probes."""
    hang_timeout: PositiveFloat = 300.0
    """Seconds that one call may take on a device, or in code of a user's own, before it fails."""
    link_timeout: PositiveFloat = 3600.0
    """Seconds that a device may take to link a program. Linking does not count toward `hang_timeout`."""


@dataclass(frozen=True)
class Quarantine:
    """A kernel that disagreed with its reference. The device no longer runs the brick with these dtypes."""

    brick: str
    dtypes: tuple[str, ...]
    reason: str
    reproducer: Path | None = None
    """A file for `hwrt verify --replay`."""


@dataclass(frozen=True)
class DeviceHealth:
    """One device's entry in `rt.health()`."""

    device_id: str
    state: Literal["healthy", "out", "lost", "hung"]
    """A device that is out is being probed, and one that is hung comes back if its call returns."""
    reason: str | None
    jobs: int
    """The jobs that are queued or running."""
    faults: int
    budget_misses: int
    quarantined: tuple[Quarantine, ...]
    abandoned_bytes: int
    """What a hung device holds, and cannot free until its call returns."""


def is_fault(error: BaseException) -> bool:
    """Whether an error shows that the device is faulty, rather than that it was asked too much."""
    blameless = (
        errors.BrokenReferenceError,
        errors.DeviceHungError,  # The watchdog has counted it.
        errors.DeviceUnavailableError,
        errors.OutOfMemoryError,
        errors.TensorLostError,
        errors.UnsupportedError,
        errors.UserCodeTimeoutError,
    )
    return isinstance(error, errors.DeviceError | errors.ComputeError) and not isinstance(error, blameless)
