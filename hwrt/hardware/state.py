"""Whether a device takes work, and the error types that its failures get."""

from dataclasses import dataclass

from hwrt.hardware.quota import refused_by_system
from hwrt.values.errors import DeviceError, HwrtError, describe


@dataclass(eq=False, slots=True)
class DeviceState:
    """The one record of a device's state. Each text is the reason, or `None` if it does not apply.

    A device that has a driver shares this object with its supervisor, so the two cannot disagree.
    """

    lost: str | None = None
    """Its memory is gone. Only a reset clears this."""
    hung: str | None = None
    """A call has not returned in time. Its memory is out of reach until that call does and a probe passes."""
    is_probed: bool = False
    """Whether the call that hung has returned. The device then takes the probe's calls, and no others."""
    out: str | None = None
    """Its circuit breaker is open. It takes no runs, but its tensors can be read."""
    abandoned_bytes: int = 0
    """What it holds while it hangs."""


def typed_error(device_id: str, error: Exception) -> HwrtError:
    """Return a device's failure as one of hwrt's errors. One that is already is returned as it is."""
    if isinstance(error, HwrtError):
        return error
    if isinstance(error, MemoryError):
        return refused_by_system(device_id, str(error))
    return DeviceError(f"{device_id} failed with {describe(error)}")


def cause_of(error: Exception) -> BaseException | None:
    """Return the cause to raise `typed_error(error)` from."""
    return error.__cause__ if isinstance(error, HwrtError) else error
