"""What a run returns."""

from dataclasses import dataclass
from typing import Any

from hwrt.bricks.budget import TokenBudget
from hwrt.hardware.types import Placement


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

    def repeated(self, output: Any, run_us: float) -> "TokenResult":
        """Return the result of another run like this one, which did not wait.

        It is quicker than `replace`.
        """
        result = object.__new__(TokenResult)
        result.__dict__.update(self.__dict__, output=output, run_us=run_us, queued_us=0.0)
        return result
