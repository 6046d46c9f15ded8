"""Why route telemetry may refuse. No refusal reaches a run."""

from hwrt import HwrtError


class RouteError(HwrtError):
    """Route telemetry cannot do what was asked of it."""


class ArmError(RouteError):
    """Nothing was armed."""


class DeviceMismatchError(ArmError):
    """The routing does not run on that device."""


class ZeroExpertsError(ArmError):
    """There are no experts to record."""


class TopKRangeError(ArmError):
    """k is not between 1 and the number of experts."""


class TopKMismatchError(ArmError):
    """k is not the routing brick's own."""


class RecordAllocationError(ArmError):
    """The device could not allocate the record."""


class StaleCaptureError(ArmError):
    """The device has no pointer cells, so what it has captured could not reach a record."""


class AlreadyArmedError(ArmError):
    """A routing node marks one record, and it has one."""


class CaptureInProgressError(RouteError):
    """A window cannot end while its work is being captured."""


class EpochExhaustedError(RouteError):
    """The window's number would pass 2³² - 1."""
