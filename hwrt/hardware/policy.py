"""The part of scheduling that a plugin can replace."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from hwrt.hardware.types import Estimate, Survey


@runtime_checkable
class PlacementPolicy(Protocol):
    """Chooses where work runs, among the devices that may run it.

    The runtime's `HardwareScheduler` asks it whenever the caller, the config, support, memory and health
    have left more than one. So no policy can put work where it cannot run, or was forbidden to.
    """

    def choose(self, work: Survey, candidates: Sequence[Estimate]) -> tuple[str, str] | None:
        """Return a candidate's `device_id` and the reason, or `None` for the first, which is hwrt's choice.

        It is called on the loop for each such call, so it must be quick and must not block.
        """
