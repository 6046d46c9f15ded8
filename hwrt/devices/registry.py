"""All devices of one runtime."""

from collections.abc import Callable, Collection

from hwrt.devices.health import HealthSettings
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.devices.tasks import BackgroundTasks
from hwrt.hardware.discovery import backend_of
from hwrt.hardware.loop import Loop
from hwrt.hardware.protocols import HardwareDevice


class DeviceRegistry(dict[str, DeviceSupervisor]):
    """Each device's supervisor, by the device's id. Devices may join, but none is ever removed."""

    def __init__(self, settings: HealthSettings, loop: Loop, tasks: BackgroundTasks) -> None:
        super().__init__()
        self._settings, self.loop, self.tasks = settings, loop, tasks
        self.version = 0
        """Rises when what a device can run, or how fast, changes. Cached estimates carry it in their keys."""
        self.quarantines = 0
        """The count of quarantined kernels. A plan that was built at a lower count may use one of them."""
        self.on_change: Callable[[], None] = lambda: None

    def add(self, device: HardwareDevice) -> DeviceSupervisor:
        supervisor = DeviceSupervisor(device, self._settings, self.loop, self.tasks, self.note_change)
        self[supervisor.id] = supervisor
        return supervisor

    def named(self, names: Collection[str]) -> list[DeviceSupervisor]:
        """Return the online devices whose id or backend is among `names`."""
        return [x for id, x in self.items() if x.is_online and (id in names or backend_of(id) in names)]

    def note_change(self) -> None:
        self.version += 1
        self.quarantines = sum(len(each.quarantined) for each in self.values())
        self.on_change()
