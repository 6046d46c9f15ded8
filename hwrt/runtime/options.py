"""The keywords of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from hwrt.bricks.budget import TokenBudget
from hwrt.scheduling.placement import Wish
from hwrt.scheduling.scheduler import wish_for
from hwrt.values.errors import InvalidInputError

_HUGE = 2**63

Devices = str | Sequence[str] | None
"""A backend's name or a device's id, or several to choose from."""


@dataclass(frozen=True, slots=True)
class Options:
    device: Devices = None
    fallback: bool | None = None
    keep: bool = False
    budget: TokenBudget | None = None
    tokens: int | None = None
    priority: float = 0
    deadline: float | None = None

    def __post_init__(self) -> None:
        if not (self.budget is None or isinstance(self.budget, TokenBudget)):
            raise InvalidInputError(f"budget must be a TokenBudget, not {self.budget!r}")
        if not (self.tokens is None or (isinstance(self.tokens, Integral) and 0 <= self.tokens < _HUGE)):
            raise InvalidInputError("tokens must be a count")
        if not (isinstance(self.priority, (int, Real)) and abs(self.priority) < _HUGE):
            raise InvalidInputError("priority must be a finite number")
        deadline = self.deadline
        if not (
            deadline is None
            or (isinstance(deadline, Real) and (abs(deadline) < _HUGE or deadline == math.inf))
        ):
            raise InvalidInputError("deadline must be a number of seconds from now")

    def wish(self, defaults: "Options") -> Wish:
        """The device that the call asks for, or else the one that its program was captured for."""
        device = defaults.device if self.device is None else self.device
        return wish_for(device, defaults.fallback if self.fallback is None else self.fallback)


USUAL = Options()
