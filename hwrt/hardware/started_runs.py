"""The launches that a device has started and not ended, and what may go ahead while they are paused."""

from collections.abc import Sequence
from typing import NamedTuple

from hwrt.hardware.linked import LinkedGraph
from hwrt.hardware.quota import Quota
from hwrt.hardware.types import RouteMarks
from hwrt.hardware.worker import Call
from hwrt.values.dtypes import Array
from hwrt.values.memory import DeviceMemory


class LaunchArguments(NamedTuple):
    """The arguments of one launch, as `HardwareDevice.launch` describes them."""

    handle: DeviceMemory
    inputs: Sequence[Array | DeviceMemory]
    rows: dict[str, int]
    keep: bool
    timed: bool = False
    routes: RouteMarks | None = None


class StartedRuns(dict[Call, tuple[LinkedGraph, LaunchArguments]]):
    """The linked graph and the arguments of each launch that has started and not ended."""

    def allocated(self) -> int:
        """Return the bytes that they have taken."""
        total, seen = 0, set[LinkedGraph]()
        for linked, arguments in list(self.values()):
            total += linked.sizes(arguments.rows).allocated + (linked in seen) * linked.executable.held_bytes
            seen.add(linked)
        return total

    def leave_room(self, quota: Quota, size: int) -> bool:
        """Whether `size` more bytes can be allocated while they hold theirs."""
        return quota.has_room(size + self.allocated())

    def leave_unused(self, handle: DeviceMemory) -> bool:
        """Whether none of them uses this tensor or linked graph."""
        return not any(
            handle == run.handle
            or handle in linked.constants
            or any(isinstance(each, DeviceMemory) and each == handle for each in run.inputs)
            or (run.routes is not None and handle == run.routes.memory)
            or handle in linked.exclusive_handles()
            for linked, run in list(self.values())
        )

    def allow(self, quota: Quota, linked: LinkedGraph, arguments: LaunchArguments, size: int) -> bool:
        """Whether a launch that takes `size` bytes can start. The runtime has ordered their tensors."""
        paused = list(self.values())
        # Routes are recorded in the order of the runs, and an executable has one target for them.
        if any(run.routes and (arguments.routes or other is linked) for other, run in paused):
            return False
        if any(linked.exclusive_handles() & other.exclusive_handles() for other, _ in paused):
            return False
        is_repeat = any(other is linked for other, _ in paused)
        size += is_repeat * linked.executable.held_bytes
        return not (is_repeat and arguments.routes) and self.leave_room(quota, size)
