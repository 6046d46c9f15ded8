"""What an expert cache has done so far."""

from dataclasses import dataclass
from typing import Self

from hwrt import ExpertPass


@dataclass(frozen=True)
class ExpertTraffic:
    """The totals of one kind of pass."""

    tokens: int = 0
    hits: int = 0
    """The experts that a layer needed in a pass, and had. Each counts once, however many tokens chose it."""
    misses: int = 0
    bytes_read: int = 0
    """What was read from disk, or copied to a GPU."""
    stalled_s: float = 0.0
    """How long the device waited for the slow tier, with nothing to compute."""

    @property
    def hit_rate(self) -> float | None:
        """The share of hits, once there has been a pass."""
        return self.hits / (self.hits + self.misses) if self.hits + self.misses else None

    @property
    def bytes_read_per_token(self) -> float | None:
        return self.bytes_read / self.tokens if self.tokens else None

    def with_pass(self, tokens: int, report: ExpertPass) -> Self:
        return type(self)(
            self.tokens + tokens,
            self.hits + report.hits,
            self.misses + report.misses,
            self.bytes_read + report.bytes_read,
            self.stalled_s + report.stalled_s,
        )


@dataclass(frozen=True)
class ExpertActivity:
    """The state of a model's expert cache."""

    memory: int
    """The bytes of its slots now."""
    total_bytes: int
    """What all of the model's experts would take."""
    slots: int
    """How many experts it holds, in all layers together."""
    slow_tier: str
    """Where the others are: "disk", or the id of a device."""
    policy: str
    decode: ExpertTraffic
    """The passes in which each sequence had one token."""
    prefill: ExpertTraffic
    """All other passes."""
