"""The snapshot of devices, history and config from which a placement is decided."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hwrt.hardware.discovery import backend_of
from hwrt.hardware.limits import Limits
from hwrt.hardware.types import Estimate, Feature, HardwareCapabilities, HardwareType, Survey
from hwrt.scheduling.history import Learned
from hwrt.scheduling.settings import DeviceSettings
from hwrt.scheduling.standby import is_standby


class Candidate(NamedTuple):
    """A device that is online."""

    id: str
    hardware_type: HardwareType
    capabilities: HardwareCapabilities
    priority: float = 1.0
    limits: Limits = Limits()
    queue_us: float = 0.0
    """The time until it would start the call."""
    free: int | None = None
    """Its free bytes. Like `power`, it is read only for a call to which it may matter."""
    power: float | None = None

    def has_name(self, name: str) -> bool:
        return name in (self.id, backend_of(self.id))

    @property
    def is_remote(self) -> bool:
        return Feature.REMOTE in self.capabilities.features

    @property
    def is_standby(self) -> bool:
        return is_standby(self.hardware_type, self.capabilities)

    @property
    def speed(self) -> tuple[bool, ...]:
        """A rank by declared traits: on this machine, then a GPU, compiled programs, and vector units."""
        features, is_gpu = self.capabilities.features, self.hardware_type == HardwareType.GPU
        return not self.is_remote, is_gpu, Feature.COMPILED in features, Feature.VECTOR in features


@dataclass(frozen=True)
class SchedulerState:
    """All that placement knows, apart from the work itself."""

    candidates: Sequence[Candidate]
    settings: DeviceSettings
    missing: Mapping[str, str] = field(default_factory=dict)
    """Why each unusable device or backend is so."""
    source: str = "the config"
    """Where `settings.prefer` was set."""
    learned: Mapping[str, Learned] = field(default_factory=dict)
    """The history of this kind of work, by device."""
    credit_us: float | None = None
    """The time that a trial may lose, or `None` if there is to be none."""
    is_fixed: bool = False
    ask_policy: Callable[[Survey, Sequence[Estimate]], tuple[str, str] | None] | None = None
    """A plugin's choice among the candidates that are left, and its reason."""
    no_trials: frozenset[str] = frozenset()
    """The devices that cannot take a trial run of this call now."""

    def named(self, names: Sequence[str]) -> list[Candidate]:
        """Return the candidates that have one of `names`, in that order."""
        matches = {each.id: each for name in names for each in self.candidates if each.has_name(name)}
        return list(matches.values())

    def explain_absence(self, names: Sequence[str], wanted: str) -> str:
        """Say that none of `names` is here, though it was `wanted`."""
        causes = [
            next(
                (
                    why
                    for id, why in self.missing.items()
                    if name in (id, backend_of(id)) or id == backend_of(name)
                ),
                "no such device is here",
            )
            for name in names
        ]
        available = ", ".join(each.id for each in self.candidates) or "none"
        cause = "; ".join(dict.fromkeys(cause.rstrip(".") for cause in causes))
        return f"{' or '.join(names)} was {wanted}, but {cause}. Available: {available}."
