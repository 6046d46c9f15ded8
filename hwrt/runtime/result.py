"""What a run returns."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from hwrt.bricks.budget import TokenBudget
from hwrt.hardware.records import Placement


@dataclass(frozen=True)
class TokenResult:
    """The output of a run, with how long it took and where it ran."""

    output: Any
    """Mirrors what the work returned: an array, or a tuple or dict of them. Tensors, with `keep`."""
    tokens_processed: int
    run_us: float
    """Time on the devices."""
    queued_us: float
    """The rest of the time since the work was placed: waiting, linking and moving data."""
    budget: TokenBudget
    device_id: str
    """Where most of the work ran."""
    devices: tuple[str, ...]
    placement: Placement
    deadline_met: bool | None = None
    """`None` if the call had no deadline."""

    @property
    def us_per_token(self) -> float:
        return self.run_us / max(self.tokens_processed, 1)

    @property
    def tokens_per_sec(self) -> float:
        return 1e6 / self.us_per_token if self.run_us else 0.0

    @property
    def budget_met(self) -> bool:
        return self.budget.is_met(self.us_per_token)


Run = Callable[[Callable[[], None]], Awaitable[TokenResult]]
"""Placed work. It calls its argument, from any thread, as each of its parts leaves a queue."""
