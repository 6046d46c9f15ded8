"""How much of its device's memory an expert cache has at the moment."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from hwrt import ExpertCache, OutOfMemoryError, Runtime
from hwrt.llm.experts.plan import TieredFit

_REVIEW_S = 1.0
"""Experts that got less than their share, as other work had taken the memory, try again after this time."""
_LOAN_TO_A_PASS_S = 30.0
_LEAST_GAIN = 1.1
"""A resize empties the slots, so short of their whole share the experts grow by this much or not at all."""


class Loan(NamedTuple):
    """Memory that the experts do without for a time."""

    size: int
    is_over: Callable[[], bool]


class ExpertShare:
    """Sizes the experts to what the KV cache and the loans leave of their budget, as far as it is free."""

    def __init__(self, rt: Runtime, experts: ExpertCache, fit: TieredFit) -> None:
        self._rt, self._experts, self._fit = rt, experts, fit
        self.loans: list[Loan] = []
        self._memory = fit.memory
        """What the slots were last sized to. They take a little less."""
        self._review_at = math.inf

    @property
    def is_due(self) -> bool:
        """Whether a `resize` may give the experts more."""
        return time.monotonic() >= self._review_at or self.has_ended_loan

    @property
    def has_ended_loan(self) -> bool:
        return any(loan.is_over() for loan in self.loans)

    def budget_beside(self, size: int) -> int:
        """Return what is left of the budget beside the loans and so many bytes. A named size has none."""
        return max((self._fit.budget or 0) - sum(loan.size for loan in self.loans) - size, 0)

    def room(self, growth: int) -> float:
        """Return what the experts could have on the device as it is now, if the KV cache had this growth."""
        usage = self._rt.device(self._fit.device_id).status().memory_usage
        return math.inf if usage is None or usage.free is None else usage.free + self._experts.memory - growth

    def loan_for(self, error: OutOfMemoryError, cache_bytes: int) -> Loan | None:
        """Return what to lend to a pass that lacked memory, if the experts have anything to give."""
        fit, held = self._fit, self._experts.memory
        if fit.budget is None or held <= fit.needs.least:
            return None
        usage = self._rt.device(fit.device_id).status().memory_usage
        lacking = error.needed_limit - usage.total if error.needed_limit and usage and usage.total else 0
        size = max(lacking, fit.pass_bytes, held // 16, fit.needs.least)
        until = time.monotonic() + _LOAN_TO_A_PASS_S
        return Loan(size + self.budget_beside(held + cache_bytes), lambda: time.monotonic() >= until)

    async def resize(self, cache_bytes: int, growth: int = 0) -> None:
        """Give the experts what a KV cache of this size leaves, of which `growth` is yet to be allocated."""
        self.loans = [loan for loan in self.loans if not loan.is_over()]
        share = self._fit.memory_beside(cache_bytes + sum(loan.size for loan in self.loans))
        floor = self._fit.needs.least if growth else self._memory
        memory = int(min(share, max(self.room(growth) - self._fit.pass_bytes, floor)))
        if not self._memory <= memory <= (1 if memory == share else _LEAST_GAIN) * self._memory:
            self._memory = await self._allocate(memory)
            if self._experts.host_id is not None:  # From disk, misses refill the slots.
                await self._experts.preload()
        self._review_at = time.monotonic() + _REVIEW_S if self._memory < share else math.inf

    async def _allocate(self, memory: int) -> int:
        """Replace the slots, by fewer if the memory has gone meanwhile. Return the bytes that they got."""
        while memory > self._fit.needs.least:
            with suppress(OutOfMemoryError):
                await self._experts.resize(memory)
                return memory
            memory = 3 * memory // 4
        await self._experts.resize(self._fit.needs.least)
        return self._fit.needs.least
