"""The keywords of a run."""

import functools
import math
from collections.abc import Sequence
from numbers import Integral, Real

from hwrt.bricks.budget import TokenBudget
from hwrt.scheduling.placement import DeviceRequest
from hwrt.scheduling.scheduler import device_request
from hwrt.values.errors import InvalidInputError

_HUGE = 2**63

Devices = str | Sequence[str] | None
"""A backend's name or a device's id, or several to choose from."""


class Options:
    """The checked keywords of `Runtime.run`.

    `None` for `device` or `fallback` means the program's default.
    """

    __slots__ = "budget", "deadline", "device", "devices", "fallback", "keep", "priority", "tokens"

    def __init__(
        self,
        device: Devices = None,
        fallback: bool | None = None,
        keep: bool = False,
        budget: TokenBudget | None = None,
        tokens: int | None = None,
        priority: float = 0,
        deadline: float | None = None,
    ) -> None:
        if not (budget is None or isinstance(budget, TokenBudget)):
            raise InvalidInputError(f"budget must be a TokenBudget, not {budget!r}")
        if not (tokens is None or (isinstance(tokens, Integral) and 0 <= tokens < _HUGE)):
            raise InvalidInputError("tokens must be a count")
        if not (isinstance(priority, (int, Real)) and abs(priority) < _HUGE):
            raise InvalidInputError("priority must be a finite number")
        if not (
            deadline is None
            or (isinstance(deadline, Real) and (abs(deadline) < _HUGE or deadline == math.inf))
        ):
            raise InvalidInputError("deadline must be a number of seconds from now")
        self.device, self.fallback = device, None if fallback is None else bool(fallback)
        self.devices = None if device is None else device_request(device).devices
        """The names in `device`, in lower case."""
        self.keep, self.budget, self.tokens = keep, budget, tokens
        self.priority, self.deadline = priority, deadline

    def request(self, defaults: "Options") -> DeviceRequest:
        """Return the devices that the call asks for, or else those that its program was captured for."""
        devices = defaults.devices if self.devices is None else self.devices
        return DeviceRequest(
            devices or (), bool(defaults.fallback if self.fallback is None else self.fallback)
        )


@functools.lru_cache(256)
def plain_options(device: str | None) -> Options:
    """Return the shared options of the calls that set nothing but one device, or nothing at all."""
    return Options(device)
