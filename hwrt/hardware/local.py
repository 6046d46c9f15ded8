"""What a device in this process offers beyond `HardwareDevice`. Each device that has a driver does."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from hwrt.hardware.limits import MeasuredDevice
from hwrt.hardware.records import Launch
from hwrt.values.dtypes import Array
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec

Direct = Callable[[Sequence[Array]], tuple[list[Array], float] | None]
"""Runs one linked graph on the calling thread, and gives its outputs and its microseconds.

The arrays must have the graph's specs. It gives `None` if the ordinary way has to be taken this time.
"""


@runtime_checkable
class LocalDevice(MeasuredDevice, Protocol):
    def footprint(self, spec: Spec) -> int:
        """The bytes that a tensor of `spec` takes."""

    def launch_inline(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        rows: dict[str, int],
        keep: bool,
        on_start: Callable[[], None],
    ) -> Launch | None:
        """Like `launch`, on the calling thread. `None` if the driver does not allow that, or is busy."""

    def direct(self, linked: DeviceMemory, rows: dict[str, int]) -> Direct | None:
        """The same for host arrays, with the checks made once."""

    async def trim(self) -> None:
        """Give the system the freed memory that the driver keeps for reuse."""

    def suspend(self, reason: str) -> int:
        """Go offline because a call hangs, and keep all memory. Returns the bytes that are held."""

    async def resume(self) -> None:
        """Wait for that call to return, and go online again."""

    def abandon(self, reason: str) -> None:
        """Give up on that call for good, and fail all others."""
