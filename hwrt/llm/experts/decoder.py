"""A decoder whose experts are in an expert cache."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import anyio

from hwrt import Array, ExpertCache, OutOfMemoryError, RuntimeStateError, TokenResult
from hwrt.llm.closing import free_all
from hwrt.llm.engine.cache_layout import Backing
from hwrt.llm.engine.decoder import Chunk, Decoder, allocate_layer, spec_on
from hwrt.llm.experts.activity import ExpertActivity, ExpertTraffic
from hwrt.llm.experts.learning import Learner
from hwrt.llm.experts.plan import TieredFit
from hwrt.llm.experts.share import ExpertShare, Loan

logger = logging.getLogger("hwrt.llm")

_FIRST_PROMPT_ROWS = 64
"""A policy that knows nothing yet learns from the end of a prompt. Later it learns only from decoding."""
_GROWTH = 1.5
_LIGHT_PASSES = 128
"""A KV cache that has grown goes back to its first size after so many passes for which that was enough."""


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
        self._share = ExpertShare(self.rt, experts, fit)

    @property
    def pass_bytes(self) -> int:
        return self._fit.pass_bytes

    @property
    def unallocated_bytes(self) -> int:
        return self._share.budget_beside(self._experts.memory + self._cache_bytes(self.pages.backing))

    @property
    def spare_expert_bytes(self) -> int:
        """What its experts can lend, and still leave room for its whole context."""
        return self._share.budget_beside(
            self._fit.needs.least + self._cache_bytes(self.layout.cache.full_backing)
        )

    def expert_activity(self) -> ExpertActivity:
        experts, policy = self._experts, self._learner.policy_name
        tier = experts.host_id or "disk"
        return ExpertActivity(
            experts.memory, self._fit.needs.most, experts.slots, tier, policy, **self._traffic
        )

    async def lend(self, size: int, is_over: Callable[[], bool]) -> None:
        """Do without so many bytes of experts, until a pass finds that the loan `is_over`."""
        self._share.loans.append(Loan(size, is_over))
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
        if self._share.is_due:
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
        before = self._experts.memory
        if loan := self._share.loan_for(error, self._cache_bytes(self.pages.backing)):
            logger.info("the experts of %s make room for a pass, as %s", self.name, error)
            await self.lend(*loan)
        return self._experts.memory < before

    async def _review(self) -> None:
        async with self._passing:
            # What a pass borrowed may still be held by the segments that were linked for it.
            if is_repaid := self._share.has_ended_loan:
                await self.program.clear()
            await self._resize_experts(self.pages.backing)
            if is_repaid:
                await self._warm_if_there_is_room()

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
            spare = self._share.room(self._growth_to(backing)) - self._fit.needs.least
            if spare >= self.pass_bytes:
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
        self.require_open()
        await self._share.resize(self._cache_bytes(backing), self._growth_to(backing))

    def _growth_to(self, backing: Backing) -> int:
        return self._cache_bytes(backing) - self._cache_bytes(self.pages.backing)

    def _cache_bytes(self, backing: Backing) -> int:
        specs = chain(*self.layout.cache.specs(backing))
        return sum(spec_on(self.rt, self._fit.device_id, spec).nbytes for spec in specs)
