"""The backend of a driver."""

from collections.abc import Mapping, Sequence
from typing import Any

from hwrt.hardware.device import DriverDevice
from hwrt.hardware.driver import Driver
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.types import HardwareConfig, HardwareType
from hwrt.hardware.worker import Worker
from hwrt.values.settings import Section


class DriverBackend:
    """A `HardwareBackend` whose devices are `name:0`, `name:1` and so on, each with its own driver."""

    def __init__(self, name: str, version: str, driver: type[Driver[Any]]) -> None:
        self.name, self.version = name, version
        self.supported_operations = frozenset(driver.operations)
        self._driver = driver
        self._options: Section | None = None

    def is_compatible(self, hardware_type: HardwareType) -> bool:
        return hardware_type in (self._driver.hardware_type, *self._driver.other_types)

    def validate_config(self, config: Mapping[str, Any]) -> Section:
        self._options = self._driver.options.parse(config)
        return self._options

    async def discover_devices(self) -> Sequence[str]:
        options = self._options or self.validate_config({})
        count = await Worker.once(f"{self.name} discovery", lambda: self._driver.count(options))
        return [f"{self.name}:{index}" for index in range(count)]

    async def create_device(self, config: HardwareConfig) -> HardwareDevice:
        return DriverDevice(self._driver, config.device_id)
