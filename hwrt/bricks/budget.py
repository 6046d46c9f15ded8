"""How long an operation may take."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

from hwrt.values.errors import InvalidInputError, require


@dataclass(frozen=True)
class TokenBudget:
    """A limit on the time that one token takes."""

    us_per_token: float = 100.0
    batch_size: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.us_per_token, float | Real) and 0 <= self.us_per_token < math.inf):
            raise InvalidInputError(f"a budget must be finite and not negative, not {self.us_per_token!r} µs")
        if not self.batch_size >= 1:
            raise InvalidInputError(f"a budget's batch size must be at least 1, not {self.batch_size}")

    @classmethod
    def from_latency(cls, us_per_token: float) -> Self:
        return cls(us_per_token)

    @classmethod
    def from_throughput(cls, tokens_per_sec: float) -> Self:
        require(
            0 < tokens_per_sec < math.inf,
            f"a throughput must be finite and positive, but is {tokens_per_sec} tokens a second",
        )
        return cls(1e6 / tokens_per_sec)

    @property
    def tokens_per_sec(self) -> float:
        return 1e6 / self.us_per_token if self.us_per_token else 0.0

    def with_batch_size(self, batch_size: int) -> Self:
        return replace(self, batch_size=batch_size)

    def is_met(self, actual_us_per_token: float) -> bool:
        return actual_us_per_token <= self.us_per_token

    def gap_factor(self, actual_us_per_token: float) -> float:
        """Return how many times its budget a token took. Above 1 is a miss."""
        return actual_us_per_token / self.us_per_token if self.us_per_token else math.inf


@dataclass(frozen=True)
class Cost:
    """The work in one run: arithmetic operations, and bytes read or written.

    An operation is an add or a multiply inside a matrix product. Slower ones count as several.
    """

    operations: int = 0
    bytes: int = 0
