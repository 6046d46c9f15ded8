"""Every error that hwrt raises."""


class HwrtError(Exception):
    """The base of every error that hwrt raises."""

    device_id: str | None = None
    """The device that it came from, if it came from one."""


class ConfigError(HwrtError):
    """A setting is unknown or has a bad value."""


class MissingExtraError(HwrtError, ImportError):
    """A feature needs packages that are not installed."""

    def __init__(self, extra: str, module: str | None) -> None:
        super().__init__(
            f"this needs the extra '{extra}' (no module named {module!r}). "
            f'In a checkout of hwrt, run: pip install ".[{extra}]"'
        )


class RuntimeStateError(HwrtError):
    """The runtime is not open, or belongs to another process or thread."""


class JobCancelledError(HwrtError):
    """The job was cancelled, so it has no result."""


class BrickError(HwrtError):
    """A brick could not give a result, or gave a wrong or late one."""


class InvalidInputError(BrickError, ValueError):
    """An input or a parameter has a shape, dtype or value that the operation does not take."""


class ComputeError(BrickError):
    """A kernel or a reference failed while it ran."""


class BrokenReferenceError(ComputeError):
    """A brick's own `reference` failed, which is no fault of the device."""


class UserCodeTimeoutError(ComputeError, TimeoutError):
    """A user's own brick, assertion or function did not return within `health.hang_timeout`."""


class AssertionFailedError(BrickError):
    """A brick's output broke one of its assertions."""

    def __init__(
        self, assertion: str, expected: str, found: str, index: tuple[int, ...] | None = None
    ) -> None:
        where = "" if index is None else f" at index {index}"
        super().__init__(f"assertion {assertion} failed{where}: expected {expected}, found {found}")
        self.assertion, self.expected, self.found, self.index = assertion, expected, found, index


class BudgetExceededError(BrickError):
    """A run took longer than its budget, and an assertion or the config demands that it does not."""

    def __init__(self, limit_us: float, actual_us: float) -> None:
        super().__init__(f"assertion budget_met failed: {actual_us:.1f} µs a token, over {limit_us:.4g} µs")
        self.limit_us, self.actual_us = limit_us, actual_us


class TraceError(HwrtError):
    """A function cannot be traced into a graph."""


class DeviceError(HwrtError):
    """A device could not do what was asked of it."""


class DeviceUnavailableError(DeviceError):
    """The device or backend does not exist here, or is not running."""


class DeviceLostError(DeviceError):
    """The device stopped working, and its memory is gone."""


class DeviceHungError(DeviceLostError):
    """The job did not end in the configured time. Its device takes no work until it does."""


class TensorLostError(DeviceLostError):
    """The tensor was on a device that has been lost."""


class UnsupportedError(DeviceError):
    """The device has no way to run a node or to hold a dtype."""


class OutOfMemoryError(DeviceError):
    """An allocation does not fit. The device stays usable."""

    needed_limit: int | None = None
    """The `device.memory_limit` that its message advises, if that limit was the cause."""


class QueueFullError(HwrtError):
    """The runtime holds as many jobs as it may, and the config says to refuse more."""


class HandleError(HwrtError):
    """A memory handle was misused."""


class DoubleFreeError(HandleError):
    """The memory had been freed already."""


class UseAfterFreeError(HandleError):
    """The memory was used after it had been freed."""


class UseAfterResetError(HandleError):
    """The memory was allocated before its device was reset or shut down."""


class WrongDeviceError(HandleError):
    """The memory belongs to another device."""


class FileFormatError(HwrtError):
    """A file of hwrt's own cannot be read or written: it is cut short, damaged, or from a newer version."""


class ModelError(HwrtError):
    """A model cannot be found, is damaged, or uses a setting that hwrt does not implement."""


class ExpertReadError(ModelError):
    """An expert that a run needs cannot be read, or its file has changed. The device stays usable."""


class ContextLengthError(InvalidInputError):
    """A prompt does not fit the model's context."""


def require(condition: object, message: str) -> None:
    """Raise `InvalidInputError(message)` unless `condition` holds."""
    if not condition:
        raise InvalidInputError(message)


def locate(error: Exception, where: str) -> None:
    """Put the place at which an error arose before its message."""
    error.args = (f"{where}: {error}",)


def describe(error: BaseException) -> str:
    """Return the cause in one phrase, with the error's type unless the message is hwrt's own."""
    return str(error) if isinstance(error, HwrtError) else f"{type(error).__name__}: {error}"


def printable(name: str) -> str:
    """Return a name from a file, with line ends and whatever else is not a visible character spelled out."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
