"""A decoder whose experts are in an expert cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import anyio

from hwrt import Array, ExpertCache, TokenResult
from hwrt.llm.closing import free_all
from hwrt.llm.engine.cache_layout import Backing
from hwrt.llm.engine.decoder import Chunk, Decoder, allocate_layer, spec_on
from hwrt.llm.experts.activity import ExpertActivity, ExpertTraffic
from hwrt.llm.experts.learning import Learner
from hwrt.llm.experts.plan import TieredFit

_FIRST_PROMPT_ROWS = 64
"""A policy that knows nothing yet learns from the end of a prompt. Later it learns only from decoding."""
_GROWTH = 1.5
_LIGHT_PASSES = 128
"""A KV cache that has grown goes back to its first size after so many passes for which that was enough."""


class TieredDecoder(Decoder):
    """Tells its expert cache which rows decode, feeds its policy, and counts its hits.

    If the experts get all the memory that is left, only the pages of the KV cache that have been needed are
    allocated. When a pass needs more, the cache grows and the experts give way.
    """

    def __init__(self, *given: Any, experts: ExpertCache, fit: TieredFit, learner: Learner) -> None:
        super().__init__(*given)
        self._experts, self._fit, self._learner = experts, fit, learner
        self._traffic = {"decode": ExpertTraffic(), "prefill": ExpertTraffic()}
        self._passing = anyio.Lock(fast_acquire=True)
        """Held for a pass or a resize."""
        self._light_passes = 0

    @property
    def spare_expert_bytes(self) -> int:
        """What its experts can give up for good, and still leave room for its whole context."""
        if self._fit.budget is None or self.is_closed:
            return 0
        return max(
            self._fit.budget - self._fit.needs.least - self._cache_bytes(self.layout.cache.full_backing), 0
        )

    def expert_activity(self) -> ExpertActivity:
        experts, policy = self._experts, self._learner.policy_name
        tier = experts.host_id or "disk"
        return ExpertActivity(
            experts.memory, self._fit.needs.most, experts.slots, tier, policy, **self._traffic
        )

    async def give_up(self, size: int) -> None:
        """Leave so many of its `spare_expert_bytes` to another model."""
        assert self._fit.budget is not None
        self._fit = replace(self._fit, budget=self._fit.budget - size)

        async def shrink() -> None:
            async with self._passing:
                await self._resize_experts(self.pages.backing)

        await self.change_memory(shrink)

    def note_idle(self) -> None:
        if self._light_passes >= _LIGHT_PASSES and not self.pages.used_slots:
            self._light_passes = 0
            self.rt.start_soon(partial(self.change_cache, self._return_to_first_size))

    async def close(self) -> None:
        await super().close()
        await self._experts.close()

    async def _run(self, chunks: Sequence[Chunk], inputs: Sequence[Array]) -> TokenResult:
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        decoding = [
            end - 1
            for end, chunk in zip(ends, chunks, strict=True)
            if len(chunk.tokens) == 1 and chunk.sequence.num_computed
        ]
        kind = "decode" if len(decoding) == ends[-1] else "prefill"
        is_first = not (decoding or self._learner.has_learned)
        learned = range(ends[-1])[-_FIRST_PROMPT_ROWS:] if is_first else decoding
        while self.pages.lacks_backing():
            await self.change_memory(self._grow)
            self.require_open()
        async with self._passing:
            self.require_open()
            report = self._experts.next_pass(learned)
            try:
                result = await super()._run(chunks, inputs)
            except BaseException:
                self._learner.forget_pass()
                raise
            finally:
                self._traffic[kind], self.stalled_s = (
                    self._traffic[kind].with_pass(ends[-1], report),
                    report.stalled_s,
                )
            await self._learner.learn_pass(report, learned)
        if self._fit.budget is not None and self.pages.backing != self.layout.cache.first_backing:
            is_light = self.pages.would_fit(self.layout.cache.first_backing)
            self._light_passes = self._light_passes + 1 if is_light else 0
        return result

    async def _grow(self) -> None:
        """Allocate the pages and states that sequences have been given, and some more."""
        async with self._passing:
            if not self.pages.lacks_backing():
                return
            sizes = zip(self.pages.backing, self.pages.touched, self.layout.cache.full_backing, strict=True)
            backing = tuple(
                now if used <= now else min(int(_GROWTH * used), full) for now, used, full in sizes
            )
            await self._resize_experts(backing)
            await self.program.clear()
            for index, specs in enumerate(self.layout.cache.specs(backing)):
                self.require_open()
                if (old := self._cache[index])[0].shape != specs[0].shape:
                    values = [await self.rt.get(tensor) for tensor in old]
                    await free_all(self.rt, old)
                    self._cache[index] = await allocate_layer(
                        self.rt, specs, [each.device_id for each in old]
                    )
                    for tensor, array in zip(self._cache[index], values, strict=True):
                        await self.rt.write(tensor, array)
            self.pages.backing = backing
            await self.warm()

    async def _return_to_first_size(self) -> None:
        async with self._passing:
            await self.replace_cache(self.layout.cache_tokens)
            await self._resize_experts(self.layout.cache.first_backing)

    async def _resize_experts(self, backing: Backing) -> None:
        """Give the experts what a KV cache of this size leaves. From disk, misses refill the slots."""
        memory = self._fit.memory_beside(self._cache_bytes(backing))
        if not self._experts.memory == memory == self._fit.needs.most:
            await self._experts.resize(memory)
            if self._experts.host_id is not None:
                await self._experts.preload()

    def _cache_bytes(self, backing: Backing) -> int:
        specs = chain(*self.layout.cache.specs(backing))
        return sum(spec_on(self.rt, self._fit.device_id, spec).nbytes for spec in specs)
