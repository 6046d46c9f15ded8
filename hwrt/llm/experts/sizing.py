"""Size an expert cache, and the KV cache beside it, to a device's memory."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from hwrt import ExpertNeeds, Feature, MemoryNeeds, OutOfMemoryError, Runtime, Spec, UnsupportedError
from hwrt.llm.checkpoints.weights import Weight
from hwrt.llm.engine.decoder import MAX_SEQUENCES, DecoderLayout
from hwrt.llm.experts.layers import ExpertLayers
from hwrt.llm.experts.plan import TieredFit
from hwrt.llm.fitting import Demand, Fit, Fitter
from hwrt.llm.memory_advice import free_text, more_room, smaller_cache
from hwrt.llm.memory_budget import FEWEST_TOKENS

logger = logging.getLogger("hwrt.llm")

_PASS_ROWS = (512, 256, 64)
"""The most rows of a pass, in order of preference. Each pass reads about all absent experts once."""
_ROWS_BETWEEN_STAGES = 4
"""The residual, the experts' input and output, and a shared expert's output."""
_SHARE_FOR_PASSES = 0.2
"""A pass gets fewer rows if its memory would be more than this share of what the dense weights leave."""
_SHARE_FOR_OTHERS = 0.1
"""The share of the free memory that stays free, unless `device.memory_limit` is what bounds it."""
_PROCESS_BYTES, _SMALL_LIMIT = 256 << 20, 1 << 30
"""On the host, a 32nd of the limit beyond the second figure is left to the interpreter, up to the first."""


class _Tiered(NamedTuple):
    """A model as if it were dense, with its slots and a pass's memory counted among its weights."""

    demand: Demand
    found: ExpertLayers
    needs: ExpertNeeds
    slot_bytes: int
    working: int
    pass_bytes: int
    """The part of `working` that is allocated only while a pass runs."""


@dataclass(frozen=True)
class ExpertSizing:
    """Fits a model with only some of its experts on its device."""

    rt: Runtime
    stand_ins: Mapping[Weight, Spec]
    memory: int | None
    """The `expert_memory` that was asked for."""
    has_named_devices: bool
    find: Callable[[], Awaitable[ExpertLayers | None]]
    needs_of: Callable[[DecoderLayout], Awaitable[MemoryNeeds]]

    async def is_required(self, demand: Demand) -> bool:
        """Tell whether `expert_memory` was named, and is too little for all of the experts."""
        if self.memory is None:
            return False
        if (needs := await self._expert_needs(demand)) is None:
            raise UnsupportedError(
                f"expert_memory is set, but {demand.name} cannot have an expert cache on "
                f"{' and '.join(demand.needs.placement.devices)}: that needs one local device for all layers"
            )
        if self.memory < needs.least:
            raise OutOfMemoryError(
                f"expert_memory is {self.memory:,} bytes, but the minimum for {demand.name} is "
                f"{needs.least:,}. Set it to {needs.least} or more, or leave it unset"
            )
        return self.memory < needs.most

    async def fit(self, demand: Demand, may_shrink_others: bool) -> Fit | None:
        if (tiered := await self._tiered(demand)) is None:
            return None
        fitter, home = Fitter(self.rt, tiered.demand, may_shrink_others), demand.home
        if (fit := await fitter.fit()) is None or fit.layout is None:
            return None
        needs, layout, budget = tiered.needs, fit.layout, None
        if demand.has_default_cache and layout.cache_tokens < min(FEWEST_TOKENS, demand.tokens):
            # That size left a margin, which `working` has already. The error's minimum must be exact.
            if fitter.spare_bytes([home], is_tight=True) < fitter.least_cache_bytes(home):
                return None
            layout = tiered.demand.layout_within(FEWEST_TOKENS) or layout
        if self.memory is None:
            spare = max(fitter.spare_bytes([home]) - self._left_free(home), fitter.cache_bytes(home, layout))
            budget = needs.least + int(min(spare, needs.most + fitter.cache_bytes(home, layout)))
            layout = replace(layout, grows=True)
        experts = TieredFit(tiered.found, needs, home, tiered.slot_bytes, budget, tiered.pass_bytes)
        memory = experts.memory_beside(fitter.cache_bytes(home, layout, backing=layout.cache.first_backing))
        experts = replace(experts, memory=memory)
        note = f"{memory:,} of the {needs.most:,} bytes of its experts stay on {home}"
        return Fit(replace(fit.placement, reasons=(*fit.placement.reasons, note)), layout, experts)

    async def devices_to_spill_to(self, demand: Demand) -> list[str]:
        """Return where layers may go if not even the smallest cache fits.

        A device that runs the references takes none unless it was named. It would hold all of their experts,
        in the memory that the limit was meant to bound, so the error with the minimum is of more use.
        """
        if self.has_named_devices or await self._keeps_all(demand) or not await self._expert_needs(demand):
            return list(demand.needs.total)
        features = {id: self.rt.device(id).capabilities.features for id in demand.needs.total}
        return [id for id in features if id == demand.home or Feature.REFERENCE not in features[id]]

    async def shortage(self, demand: Demand) -> OutOfMemoryError | None:
        """Return the error that gives the least memory for the model, if an expert cache needs the least."""
        if (tiered := await self._tiered(demand)) is None:
            return None
        fitter, home, needs = Fitter(self.rt, tiered.demand), demand.home, tiered.needs
        whole = Fitter(self.rt, demand).weight_bytes(home) + demand.needs.working
        if self.memory is None and whole <= fitter.weight_bytes(home):
            return None
        cache = fitter.cache_size(home)
        tokens = min(cache.tokens, FEWEST_TOKENS) if demand.has_default_cache else cache.tokens
        dense = fitter.weight_bytes(home) - tiered.slot_bytes - tiered.working
        advice = [await smaller_cache(self.rt, tiered.demand), *more_room(fitter)]
        slots = "the minimum for experts is"
        if tiered.slot_bytes > needs.least:
            slots, most = "expert_memory is", tiered.slot_bytes + fitter.spare_bytes([home])
            if (most := int(most) - 2 * cache.bytes_at(tokens)) >= needs.least:
                advice.insert(0, f"set expert_memory to {most} or less, or leave it unset")
        steps = ", or ".join(filter(None, advice)) or "use a smaller model, or a machine with more memory"
        return OutOfMemoryError(
            f"{demand.name} needs at least {fitter.weight_bytes(home) + cache.bytes_at(tokens):,} bytes "
            f"with an expert cache, but {free_text(self.rt, tiered.demand)}. The dense weights take "
            f"{dense:,}, {slots} {tiered.slot_bytes:,}, a KV cache of {tokens:,} tokens takes "
            f"{cache.bytes_at(tokens):,}, and a forward pass takes {tiered.working:,}. To load it, {steps}"
        )

    async def advice(self, demand: Demand) -> str | None:
        """Return the advice to allow an expert cache, if `expert_memory` rules out one that would fit."""
        if await self._keeps_all(demand) and await replace(self, memory=None).fit(demand, False):
            return "leave expert_memory unset"
        return None

    async def _keeps_all(self, demand: Demand) -> bool:
        """Tell whether `expert_memory` was named, and covers all experts. They are then ordinary weights."""
        needs = None if self.memory is None else await self._expert_needs(demand)
        return needs is not None and needs.most <= (self.memory or 0)

    async def _expert_needs(self, demand: Demand, rows: int = _PASS_ROWS[0]) -> ExpertNeeds | None:
        if len(demand.needs.placement.devices) > 1 or (found := await self.find()) is None:
            return None
        try:
            return self.rt.expert_needs(found.layers, device=demand.home, routes=rows)
        except UnsupportedError as error:
            logger.debug("%s cannot have an expert cache: %s", demand.name, error)
            return None

    async def _tiered(self, demand: Demand) -> _Tiered | None:
        found, home, whole = await self.find(), demand.home, Fitter(self.rt, demand)
        if found is None or demand.layout is None or await self._keeps_all(demand):
            return None
        tiered = {weight for stacks in found.weights for weight in stacks}
        dense = [spec for weight, spec in self.stand_ins.items() if weight not in tiered]
        dense_bytes = Fitter(self.rt, replace(demand, weights=dense)).weight_bytes(home)
        for rows in _PASS_ROWS:
            if (needs := await self._expert_needs(demand, rows)) is None:
                return None
            layout = replace(demand.layout, max_rows=rows, affordable=MAX_SEQUENCES)
            cache_bytes = whole.cache_bytes(home, layout)
            # A pass holds a few copies of its rows between stages, and each route's output until it is added.
            between = Spec((rows, found.k + _ROWS_BETWEEN_STAGES, found.width)).nbytes
            working = (await self.needs_of(layout)).total[home] - cache_bytes - dense_bytes - needs.most
            working += needs.working + between
            room = whole.free_bytes(home) - dense_bytes
            slot_bytes = self.memory or needs.least
            if working <= min(_SHARE_FOR_PASSES * room, room - slot_bytes - whole.least_cache_bytes(home)):
                break
        assert needs is not None
        total = {home: dense_bytes + slot_bytes + working + cache_bytes}
        as_dense = replace(
            demand,
            weights=[*dense, Spec([slot_bytes + working], "uint8")],
            needs=replace(demand.needs, total=total, working=0),
            layout=layout,
            experts=None,
        )
        affordable = Fitter(self.rt, as_dense).with_affordable_sequences()
        return _Tiered(affordable, found, needs, slot_bytes, working, between + layout.output_bytes)

    def _left_free(self, home: str) -> float:
        usage = self.rt.device(home).status().memory_usage
        if usage is None or usage.free is None:
            return 0
        if usage.host_free is not None:
            for_process = min(((usage.total or 0) - _SMALL_LIMIT) / 32, _PROCESS_BYTES)
            return max(usage.free - (1 - _SHARE_FOR_OTHERS) * usage.host_free, for_process, 0)
        is_limited = usage.total is not None and usage.free == usage.total - usage.used
        return 0 if is_limited else _SHARE_FOR_OTHERS * usage.free
