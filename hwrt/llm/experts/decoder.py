"""A decoder whose experts are in an expert cache."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any, NamedTuple

import anyio

from hwrt import Array, ExpertCache, OutOfMemoryError, RuntimeStateError, TokenResult
from hwrt.llm.closing import free_all
from hwrt.llm.engine.cache_layout import Backing
from hwrt.llm.engine.decoder import Chunk, Decoder, allocate_layer, spec_on
from hwrt.llm.experts.activity import ExpertActivity, ExpertTraffic
from hwrt.llm.experts.learning import Learner
from hwrt.llm.experts.plan import TieredFit

logger = logging.getLogger("hwrt.llm")

_FIRST_PROMPT_ROWS = 64
"""A policy that knows nothing yet learns from the end of a prompt. Later it learns only from decoding."""
_GROWTH = 1.5
_LIGHT_PASSES = 128
"""A KV cache that has grown goes back to its first size after so many passes for which that was enough."""
_REVIEW_S = 1.0
"""Experts that got less than their share, as other work had taken the memory, try again after this time."""
_LOAN_TO_A_PASS_S = 30.0


class _Loan(NamedTuple):
    """Memory that the experts do without for a time."""

    size: int
    is_over: Callable[[], bool]


class TieredDecoder(Decoder):
    """Tells its expert cache which rows decode, feeds its policy, and counts its hits.

    If the experts get all the memory that is left, only the pages of the KV cache that have been needed are
    allocated. When a pass needs more, the cache grows and the experts give way. They also lend memory to
    later models, and to a pass that lacks it.
    """

    def __init__(self, *given: Any, experts: ExpertCache, fit: TieredFit, learner: Learner) -> None:
        super().__init__(*given)
        self._experts, self._fit, self._learner = experts, fit, learner
        self._traffic = {"decode": ExpertTraffic(), "prefill": ExpertTraffic()}
        self._passing = anyio.Lock(fast_acquire=True)
        """Held for a pass or a resize."""
        self._light_passes = 0
        self._loans: list[_Loan] = []
        self._expert_bytes = fit.memory
        """What the slots were last sized to. They take a little less."""
        self._review_at = math.inf

    @property
    def pass_bytes(self) -> int:
        return self._fit.pass_bytes

    @property
    def unallocated_bytes(self) -> int:
        if self._fit.budget is None:
            return 0
        return max(self._budget - self._experts.memory - self._cache_bytes(self.pages.backing), 0)

    @property
    def spare_expert_bytes(self) -> int:
        """What its experts can lend, and still leave room for its whole context."""
        if self._fit.budget is None or self.is_closed:
            return 0
        return max(
            self._budget - self._fit.needs.least - self._cache_bytes(self.layout.cache.full_backing), 0
        )

    def expert_activity(self) -> ExpertActivity:
        experts, policy = self._experts, self._learner.policy_name
        tier = experts.host_id or "disk"
        return ExpertActivity(
            experts.memory, self._fit.needs.most, experts.slots, tier, policy, **self._traffic
        )

    async def lend(self, size: int, is_over: Callable[[], bool]) -> None:
        """Do without so many bytes of experts, until a pass finds that the loan `is_over`."""
        self._loans.append(_Loan(size, is_over))
        await self.change_memory(self._review)

    def note_idle(self) -> None:
        if self._light_passes >= _LIGHT_PASSES and not self.pages.used_slots:
            self._light_passes = 0
            with suppress(RuntimeStateError):
                self.rt.start_soon(self._shrink_when_idle)

    async def close(self) -> None:
        await super().close()
        await self._experts.close()

    async def _run(self, chunks: Sequence[Chunk], inputs: Sequence[Array]) -> TokenResult:
        while True:
            await self._prepare_memory()
            try:
                return await self._run_once(chunks, inputs)
            except OutOfMemoryError as error:
                # Part of the pass may have run. Keys and values can be written twice, but a state cannot.
                if not await self._make_room(error) or self.layout.cache.state_bytes:
                    raise

    async def _run_once(self, chunks: Sequence[Chunk], inputs: Sequence[Array]) -> TokenResult:
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        decoding = [
            end - 1
            for end, chunk in zip(ends, chunks, strict=True)
            if len(chunk.tokens) == 1 and chunk.sequence.num_computed
        ]
        kind = "decode" if len(decoding) == ends[-1] else "prefill"
        async with self._passing:
            self.require_open()
            is_first = not (decoding or self._learner.has_learned)
            learned = range(ends[-1])[-_FIRST_PROMPT_ROWS:] if is_first else decoding
            report = self._experts.next_pass(learned)
            try:
                result = await super()._run(chunks, inputs)
            except BaseException:
                self._learner.forget_pass()
                raise
            finally:
                self._traffic[kind] = self._traffic[kind].with_pass(ends[-1] if report.routes else 0, report)
                self.stalled_s = report.stalled_s
            await self._learner.learn_pass(report, ends[-1], learned)
        if self._fit.budget is not None and self.pages.backing != self.layout.cache.first_backing:
            is_light = self.pages.would_fit(self.layout.cache.first_backing)
            self._light_passes = self._light_passes + 1 if is_light else 0
        return result

    async def _prepare_memory(self) -> None:
        """Take back what was lent, and allocate the pages and states that sequences have been given."""
        if time.monotonic() >= self._review_at or any(loan.is_over() for loan in self._loans):
            await self.change_memory(self._review)
        lacking = 0

        async def grow() -> None:
            nonlocal lacking
            async with self._passing:
                lacking = await self._grow()

        while self.pages.lacks_backing():
            await self.change_memory(grow)
            self.require_open()
            if lacking:
                raise OutOfMemoryError(
                    f"the KV cache of {self.name} cannot grow, as other work has taken its memory. "
                    f"Close models or free tensors that hold {lacking:,} bytes on {self._fit.device_id}"
                )

    async def _make_room(self, error: OutOfMemoryError) -> bool:
        """Shrink the experts for a pass that lacked memory, as one with a tracer may. Tell if they could."""
        before, least = self._experts.memory, self._fit.needs.least
        if self._fit.budget is None or self.is_closed or before <= least:
            return False
        usage = self.rt.device(self._fit.device_id).status().memory_usage
        lacking = error.needed_limit - usage.total if error.needed_limit and usage and usage.total else 0
        size = self.unallocated_bytes + max(lacking, self.pass_bytes, before // 16, least)
        logger.info("the experts of %s make room for a pass, as %s", self.name, error)
        until = time.monotonic() + _LOAN_TO_A_PASS_S
        await self.lend(size, lambda: time.monotonic() >= until)
        return self._experts.memory < before

    async def _review(self) -> None:
        async with self._passing:
            self._loans = [loan for loan in self._loans if not loan.is_over()]
            await self._resize_experts(self.pages.backing)

    async def _grow(self) -> int:
        """Allocate what the cache lacks, and some more. If there is no room, return the bytes that lack."""
        self.require_open()
        self.pages.forget_released()
        if not self.pages.lacks_backing():
            return 0
        await self.program.clear()
        sizes = list(zip(self.pages.backing, self.pages.touched, self.layout.cache.full_backing, strict=True))
        for growth in (_GROWTH, 1):
            backing = tuple(
                now if used <= now else min(int(growth * used), full) for now, used, full in sizes
            )
            if (spare := self._room_beside(backing) - self._fit.needs.least) >= self.pass_bytes:
                break
        if spare < 0:
            return math.ceil(self.pass_bytes - spare)
        await self._resize_experts(backing)
        for index, specs in enumerate(self.layout.cache.specs(backing)):
            self.require_open()
            if (old := self._cache[index])[0].shape != specs[0].shape:
                values = [await self.rt.get(tensor) for tensor in old]
                await free_all(self.rt, old)
                self._cache[index] = await allocate_layer(self.rt, specs, [each.device_id for each in old])
                for tensor, array in zip(self._cache[index], values, strict=True):
                    await self.rt.write(tensor, array)
        self.pages.backing = backing
        await self._warm_if_there_is_room()
        return 0

    async def _shrink_when_idle(self) -> None:
        with suppress(RuntimeStateError):  # The runtime has begun to close.
            await self.change_cache(self._return_to_first_size)

    async def _return_to_first_size(self) -> None:
        async with self._passing:
            await self.replace_cache(self.layout.cache_tokens)
            self.pages.backing = self.layout.cache.first_backing
            await self._resize_experts(self.pages.backing)

    async def _resize_experts(self, backing: Backing) -> None:
        """Give the experts what a KV cache of this size leaves. From disk, misses refill the slots."""
        self.require_open()
        least, lent = self._fit.needs.least, sum(loan.size for loan in self._loans)
        share = self._fit.memory_beside(self._cache_bytes(backing) + lent)
        floor = self._expert_bytes if backing == self.pages.backing else least
        memory = int(min(share, max(self._room_beside(backing) - self.pass_bytes, floor)))
        # A resize empties the slots, which a small gain does not pay for.
        if not self._expert_bytes <= memory <= (1.0 if memory == share else 1.1) * self._expert_bytes:
            memory = await self._allocate_slots(memory)
            self._expert_bytes = memory
            if self._experts.host_id is not None:
                await self._experts.preload()
        self._review_at = time.monotonic() + _REVIEW_S if self._expert_bytes < share else math.inf

    async def _allocate_slots(self, memory: int) -> int:
        """Resize the experts, to less if the memory has gone meanwhile. Return the bytes that they got."""
        while memory > self._fit.needs.least:
            with suppress(OutOfMemoryError):
                await self._experts.resize(memory)
                return memory
            memory = 3 * memory // 4
        await self._experts.resize(self._fit.needs.least)
        return self._fit.needs.least

    def _room_beside(self, backing: Backing) -> float:
        """Return what the experts could have on the device as it is now, beside a KV cache of this size."""
        usage = self.rt.device(self._fit.device_id).status().memory_usage
        free = math.inf if usage is None or usage.free is None else usage.free
        return (
            free + self._experts.memory + self._cache_bytes(self.pages.backing) - self._cache_bytes(backing)
        )

    @property
    def _budget(self) -> int:
        assert self._fit.budget is not None
        return self._fit.budget - sum(loan.size for loan in self._loans)

    def _cache_bytes(self, backing: Backing) -> int:
        specs = chain(*self.layout.cache.specs(backing))
        return sum(spec_on(self.rt, self._fit.device_id, spec).nbytes for spec in specs)
