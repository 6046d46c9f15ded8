"""Choose a model's devices and the size of its KV cache, so that it fits the memory that there is."""

import logging
import math
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

from hwrt import MemoryNeeds, OutOfMemoryError, Placement, Runtime, Spec
from hwrt.llm.engine.cache_layout import Backing
from hwrt.llm.engine.decoder import MAX_SEQUENCES, DecoderLayout, spec_on
from hwrt.llm.engine.pages import PAGE_SIZE, pages_for
from hwrt.llm.experts.plan import TieredFit
from hwrt.llm.memory_budget import (
    FEWEST_TOKENS,
    UNLIMITED,
    USEFUL_TOKENS,
    Borrower,
    CacheSize,
    MemoryBudget,
    free_bytes,
    token_limit,
)

logger = logging.getLogger("hwrt.llm")

_SHARE_FOR_MORE_SEQUENCES = 0.25
"""How much of the memory that one sequence leaves may go to the windows and recurrent states of others."""


class ExpertTiering(Protocol):
    """The choice of keeping only some of a model's experts on its device. `ExpertSizing` implements it."""

    async def is_required(self, demand: "Demand") -> bool: ...

    async def fit(self, demand: "Demand", may_shrink_others: bool) -> "Fit | None": ...

    async def devices_to_spill_to(self, demand: "Demand") -> list[str]: ...

    async def shortage(self, demand: "Demand") -> OutOfMemoryError | None: ...

    async def advice(self, demand: "Demand") -> str | None: ...


@dataclass(frozen=True)
class Demand:
    """The memory that a model would take with all that was asked for."""

    name: str
    weights: Collection[Spec]
    needs: MemoryNeeds
    layout: DecoderLayout | None
    """An encoder has no KV cache."""
    named: Sequence[str]
    """The settings that fix the size of the cache, of "cache_tokens" and "context". The first decides."""
    place: Callable[[DecoderLayout | None], Awaitable[Placement]]
    """Places the model with the memory that is free at the moment."""
    experts: ExpertTiering | None = None
    borrowed: int = 0
    """What to count as free on its `home`, as the experts of other models would lend it."""

    @property
    def home(self) -> str:
        """Return the device that it would have if there were enough memory."""
        return self.needs.placement.device_id

    @property
    def tokens(self) -> int:
        return self.layout.cache_tokens if self.layout else 0

    @property
    def has_default_cache(self) -> bool:
        return self.layout is not None and not self.named

    def layout_within(self, limit: int) -> DecoderLayout | None:
        if self.layout is None or self.named or limit >= self.tokens:
            return self.layout
        return replace(self.layout, context=limit, cache_tokens=limit)


class Fit(NamedTuple):
    """The placement and the cache size that were chosen for a model."""

    placement: Placement
    layout: DecoderLayout | None
    experts: TieredFit | None = None
    """Set if it gets an expert cache."""


class Share(NamedTuple):
    """How large the default KV caches on some devices may be."""

    limit: int
    """The most tokens for a default cache. Zero if the model does not fit."""
    others_shrink: bool
    """Whether the limit applies to the default caches of the loaded models too."""


class Fitter:
    """Fits one model into the free memory.

    Without `may_shrink_others` it changes nothing, and only says what a load would do.
    """

    def __init__(self, rt: Runtime, demand: Demand, may_shrink_others: bool = False) -> None:
        self.rt, self.demand, self._may_shrink_others = rt, demand, may_shrink_others
        self._budget = MemoryBudget.of(rt)

    async def fit(self) -> Fit | None:
        """Choose the devices and the cache size.

        A default cache shrinks first, then those of other models, and only then do layers spill. A mixture of
        experts gets an expert cache instead, unless the devices of one backend can hold it between them.
        """
        demand, usable = self.demand, list(self.demand.needs.total)
        if (experts := demand.experts) is None:
            return await self._fit_whole(usable) or await self._fit_whole(usable, is_tight=True)
        if await experts.is_required(demand):
            return await experts.fit(demand, self._may_shrink_others)
        peers = [id for id in usable if id.partition(":")[0] == demand.home.partition(":")[0]]
        # With no room for a second plan a model may fail as it runs, which an expert cache would not.
        cautious = Fitter(self.rt, replace(demand, borrowed=demand.borrowed - demand.needs.working))
        fit = await self._fit_whole(peers) if cautious.share(peers).limit >= FEWEST_TOKENS else None
        if fit is not None and set(fit.placement.devices) <= set(peers):
            return fit
        if fit := await experts.fit(demand, self._may_shrink_others):
            return fit
        usable = await experts.devices_to_spill_to(demand)
        return await self._fit_whole(usable) or await self._fit_whole(usable, is_tight=True)

    async def bytes_to_borrow(self) -> int:
        """Return what the expert caches that took all the free memory must lend for this model to fit.

        Another mixture of experts gets half of what they can spare, unless it needs more. A model that would
        not fit its device even so gets nothing.
        """
        demand, home = self.demand, self.demand.home
        if not (most := sum(self._budget.spare_expert_bytes(home).values())):
            return 0
        cache, spare = self.cache_size(home), self.spare_bytes([home])
        wanted = 2 * cache.bytes_at(USEFUL_TOKENS) if demand.has_default_cache else cache.bytes_at()
        if wanted <= spare:
            return 0
        for offer in (most // 2, most) if demand.experts else (most,):
            size = int(min(wanted - spare, offer))
            fit = await Fitter(self.rt, replace(demand, borrowed=size)).fit()
            if fit is not None and fit.placement.devices == (home,):
                return size
        return 0

    async def borrow(self, size: int, borrower: Borrower) -> None:
        """Shrink the expert caches by the `bytes_to_borrow`, until the borrower is gone."""
        lenders = self._budget.spare_expert_bytes(self.demand.home) if size else {}
        for decoder, spare in lenders.items():
            await decoder.lend(lent := math.ceil(size * spare / sum(lenders.values())), borrower.is_gone)
            logger.warning(
                "the experts of %s give up %s bytes while %s is loaded. Set expert_memory to keep them",
                decoder.name,
                f"{lent:,}",
                self.demand.name,
            )

    def share(self, devices: Sequence[str], is_tight: bool = False) -> Share:
        """Size the default caches on some devices. If it `is_tight`, scratch memory gets no margin."""
        spare, own = self.spare_bytes(devices, is_tight), [self.cache_size(devices[0])]
        if not self.demand.has_default_cache:
            spare -= own.pop().bytes_at()
        others = list(self._budget.default_caches(devices).values())
        if (limit := token_limit(spare, own)) >= USEFUL_TOKENS or not others:
            return Share(limit, False)
        return Share(token_limit(spare + sum(cache.bytes_at() for cache in others), own + others), True)

    def spare_bytes(self, devices: Sequence[str], is_tight: bool = False) -> float:
        """Return what some devices would have left for the model's cache."""
        demand, first = self.demand, devices[0]
        free = free_bytes(self.rt, devices) + (demand.borrowed if demand.home in devices else 0)
        if not is_tight:
            beside_cache = demand.needs.total[first] - self.cache_size(first).bytes_at()
            return free - beside_cache - self._budget.pass_bytes(devices)
        # A size that was named is tried if there is any chance.
        working = demand.needs.working if demand.has_default_cache else 0
        return free + sum(demand.needs.reclaimable[id] for id in devices) - self.weight_bytes(first) - working

    def free_bytes(self, device: str) -> float:
        return free_bytes(self.rt, [device]) + (self.demand.borrowed if device == self.demand.home else 0)

    def least_cache_bytes(self, device: str) -> int:
        return self.cache_size(device).bytes_at(FEWEST_TOKENS if self.demand.has_default_cache else UNLIMITED)

    def weight_bytes(self, device: str) -> int:
        return sum(spec_on(self.rt, device, spec).nbytes for spec in self.demand.weights)

    def cache_size(self, device: str) -> CacheSize:
        if (layout := self.demand.layout) is None:
            return CacheSize(0, lambda _: 0)
        return CacheSize(layout.cache_tokens, partial(self.cache_bytes, device, layout))

    def with_affordable_sequences(self) -> Demand:
        """Return the demand with windows and recurrent states for no more sequences than memory allows."""
        demand, home, layout = self.demand, self.demand.home, self.demand.layout
        if layout is None or not (layout.cache.window or layout.cache.state_bytes):
            return demand
        tokens = min(demand.tokens, USEFUL_TOKENS) if demand.has_default_cache else demand.tokens
        fewest = min(tokens, FEWEST_TOKENS) if demand.has_default_cache else tokens

        def size(sequences: int, tokens: int = tokens) -> int:
            return self.cache_bytes(home, replace(layout, affordable=sequences), tokens)

        if (spare := self.spare_bytes([home])) < size(1, fewest):  # Its layers will be spread over devices.
            spare = self.spare_bytes(list(demand.needs.total))
        room = size(1) + _SHARE_FOR_MORE_SEQUENCES * max(spare - size(1), 0)
        fewer = replace(layout, affordable=bisect_right(range(1, MAX_SEQUENCES + 1), room, key=size))
        total = {
            id: total - self.cache_size(id).bytes_at() + self.cache_bytes(id, fewer, demand.tokens)
            for id, total in demand.needs.total.items()
        }
        return replace(demand, layout=fewer, needs=replace(demand.needs, total=total))

    def cache_bytes(
        self, device: str, layout: DecoderLayout, tokens: int | None = None, backing: Backing | None = None
    ) -> int:
        specs = (layout.cache if tokens is None else replace(layout.cache, tokens=tokens)).specs(backing)
        return sum(spec_on(self.rt, device, spec).nbytes for spec in chain(*specs))

    async def _fit_whole(self, usable: Sequence[str], is_tight: bool = False) -> Fit | None:
        """Fit all of the weights on the model's first choice, or else on the `usable` devices together."""
        demand, fewest = self.demand, PAGE_SIZE if is_tight else FEWEST_TOKENS
        share = self.share([demand.home], is_tight)
        if len(demand.needs.placement.devices) == 1 and share.limit >= fewest:
            if share.others_shrink:
                await self._shrink_others([demand.home], share.limit)
            return Fit(demand.needs.placement, demand.layout_within(share.limit))
        if len(usable) > 1 and (share := self.share(usable, is_tight)).limit >= fewest:
            if share.others_shrink:
                await self._shrink_others(usable, share.limit)
            with suppress(OutOfMemoryError):
                return await self._spread(min(share.limit, USEFUL_TOKENS), fewest)
        return None

    async def _spread(self, limit: int, fewest: int) -> Fit:
        """Place a model that its first choice cannot hold. A small cache leaves more layers there."""
        demand, limit = self.demand, min(limit, max(self.demand.tokens, fewest))
        while True:
            try:
                fit = await self._place(limit)
                break
            except OutOfMemoryError:
                if limit <= fewest or not demand.has_default_cache:
                    raise
                limit = max(pages_for(limit // 4) * PAGE_SIZE, fewest)
        devices = list(dict.fromkeys(id for _, id in fit.placement.homes)) or [fit.placement.device_id]
        if len({id.partition(":")[0] for id in devices}) > 1:
            is_changed = demand.home in devices and await self._shrink_others([demand.home], USEFUL_TOKENS)
            return await self._place(limit) if is_changed else fit
        # Among devices of one backend, a larger cache sends no layer to a slower one.
        if demand.has_default_cache and limit < demand.tokens and set(devices) <= demand.needs.total.keys():
            share = self.share(devices)
            with suppress(OutOfMemoryError):
                if share.limit > limit and not share.others_shrink:
                    larger = await self._place(share.limit)
                    if {larger.placement.device_id, *(id for _, id in larger.placement.homes)} <= {*devices}:
                        return larger
        return fit

    async def _place(self, limit: int = UNLIMITED) -> Fit:
        layout = self.demand.layout_within(limit)
        return Fit(await self.demand.place(layout), layout)

    async def _shrink_others(self, devices: Sequence[str], limit: int) -> bool:
        """Shrink the other models' default caches, and return whether any was larger."""
        tokens = max(limit, FEWEST_TOKENS)
        caches = self._budget.default_caches(devices) if self._may_shrink_others else {}
        # If every layer has a window, a shorter context may free nothing.
        larger = {
            decoder: cache.tokens
            for decoder, cache in caches.items()
            if cache.bytes_at() > cache.bytes_at(tokens)
        }
        for decoder, before in larger.items():
            await decoder.shrink(tokens)
            logger.warning(
                "%s goes from a context of %s tokens to %s, to make room for %s. Set context to keep it",
                decoder.name,
                f"{before:,}",
                f"{tokens:,}",
                self.demand.name,
            )
        return bool(larger)
