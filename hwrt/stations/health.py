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
    """Seconds that one call may take on a device before both are given up."""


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
    """A device that is out is being probed. One that is lost or hung is not."""
    reason: str | None
    jobs: int
    """Queued or running."""
    faults: int
    budget_misses: int
    quarantined: tuple[Quarantine, ...]
    abandoned_bytes: int
    """What a hung job holds for good."""


def is_fault(error: BaseException) -> bool:
    """Whether an error from a device speaks against it, rather than against what it was asked."""
    blameless = (
        errors.BrokenReferenceError,
        errors.DeviceUnavailableError,
        errors.OutOfMemoryError,
        errors.TensorLostError,
        errors.UnsupportedError,
    )
    return isinstance(error, errors.DeviceError | errors.ComputeError) and not isinstance(error, blameless)
