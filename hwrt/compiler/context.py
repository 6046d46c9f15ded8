"""What compiling needs from a runtime."""

from collections.abc import Callable
from typing import NamedTuple

from hwrt.bricks.base import Brick
from hwrt.config.model import Config
from hwrt.devices.calibration import Calibration
from hwrt.devices.registry import DeviceRegistry
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.devices.user_code import UserCode
from hwrt.memory.tensors import Tensors
from hwrt.scheduling.placement import DeviceRequest
from hwrt.scheduling.scheduler import Scheduler


class CompilerContext(NamedTuple):
    """The parts of a runtime that all of its functions are compiled against."""

    config: Config
    devices: DeviceRegistry
    tensors: Tensors
    scheduler: Scheduler
    calibration: Calibration
    user_code: UserCode
    """Runs tracing and other blocking steps off the loop."""
    keeps_unfused: Callable[[Brick], bool]
    """Whether a config rule or a plugin's kernel is for this brick, so that fusion must leave it alone."""

    def named(self, request: DeviceRequest) -> list[DeviceSupervisor]:
        """Return the online devices that the call names, or else those that the config prefers."""
        return self.devices.named(request.devices or self.config.device.prefer)

    def is_strict(self, request: DeviceRequest) -> bool:
        """Whether the call may run only on those devices."""
        return bool(request.devices or self.config.device.required) and not request.fallback
