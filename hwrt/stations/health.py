"""What counts against a device, and what is reported of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from hwrt.values import errors
from hwrt.values.settings import Section


class HealthSettings(Section):
    """The `[health]` table."""

    failures: PositiveInt = 3
    """This many in a row take a device out."""
    probes: PositiveInt = 2
    """This many good ones in a row bring it back."""
    probe_interval: PositiveFloat = 5.0
    """Seconds between probes."""
    hang_timeout: PositiveFloat = 300.0
    """Seconds that one call may take on a device, or in code of a user's own, before it fails."""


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
    device_id: str
    state: Literal["healthy", "out", "lost", "hung"]
    """A device that is out is being probed, and one that is hung comes back if its call returns."""
    reason: str | None
    jobs: int
    """Queued or running."""
    faults: int
    budget_misses: int
    quarantined: tuple[Quarantine, ...]
    abandoned_bytes: int
    """What a hung device holds, and cannot free until its call returns."""


def is_fault(error: BaseException) -> bool:
    """Whether an error from a device speaks against it, rather than against what it was asked."""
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
