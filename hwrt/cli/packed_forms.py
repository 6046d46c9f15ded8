"""Predict which models a server on `cpu` will hold whole, and which will get an expert cache.

The two forms have different packed entries. The server's memory is taken from its config, never from the
machine that builds its image.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import hwrt
from hwrt.cli.running import blaming, mixtures_among
from hwrt.llm.experts.sizing import ExpertSizing
from hwrt.llm.fitting import Demand, Fitter
from hwrt.llm.loading import plan_load
from hwrt.llm.memory_budget import FEWEST_TOKENS, UNLIMITED, USEFUL_TOKENS, CacheSize, token_limit


@dataclass(frozen=True)
class Form:
    """One way to pack a model."""

    model: str
    is_tiered: bool = False
    expert_memory: int | None = None
    """What makes a load take this form. The entries do not depend on it, so a tiered one has the minimum."""


async def forms_for_server(
    rt: hwrt.Runtime, names: list[str], options: dict[str, Any], expert_memory: int | None, limit: int | None
) -> list[Form]:
    """Return what to pack for a server whose `device.memory_limit` is `limit`.

    A mixture that fits alone but not beside the other models gets both forms, since the order of the
    server's loads decides.
    """
    flagged = [] if expert_memory is None else await mixtures_among(rt, names)
    demands = {}
    for name in names:
        named = rt.config.models.get(name.lower())
        if limit is not None or name in flagged or (named and named.expert_memory is not None):
            memory = expert_memory if name in flagged else None
            with blaming(name):
                plan = await plan_load(rt, name, device="cpu", expert_memory=memory, **options)
                demands[name] = await plan.measure()
    forms = []
    for name in names:
        others = [demand for other, demand in demands.items() if other != name]
        with blaming(name):
            forms += await _forms(rt, demands[name], others, limit) if name in demands else [Form(name)]
    return forms


async def _forms(rt: hwrt.Runtime, demand: Demand, others: list[Demand], limit: int | None) -> list[Form]:
    sizing = demand.experts
    if not isinstance(sizing, ExpertSizing):
        return [Form(demand.name)]
    is_required, whole = await sizing.is_required(demand), Form(demand.name, False, sizing.memory)
    if (found := await sizing.find()) is None:
        return [whole]
    tiered = Form(demand.name, True, rt.expert_needs(found.layers, device=demand.home).least)
    if sizing.memory is not None:
        return [tiered if is_required else whole]
    if limit is not None and not _fits(rt, demand, limit):
        return [tiered]
    if limit is None or _fits(rt, demand, limit - sum(_usual_bytes(rt, other) for other in others)):
        return [whole]
    return [whole, tiered]


def _fits(rt: hwrt.Runtime, demand: Demand, memory: int) -> bool:
    """Tell whether a load that finds so much memory free keeps all experts, as `Fitter.fit` would."""
    spare = memory - _bytes_beside_cache(rt, demand) - demand.needs.working
    cache = _cache_of_one_sequence(rt, demand)
    return (
        token_limit(spare, [cache]) >= FEWEST_TOKENS
        if demand.has_default_cache
        else spare >= cache.bytes_at()
    )


def _usual_bytes(rt: hwrt.Runtime, demand: Demand) -> int:
    """Return the most that a loaded model keeps when a later one needs room."""
    cache = Fitter(rt, demand).cache_size(demand.home)
    kept = cache.bytes_at(USEFUL_TOKENS if demand.has_default_cache else UNLIMITED)
    return _bytes_beside_cache(rt, demand) + kept


def _bytes_beside_cache(rt: hwrt.Runtime, demand: Demand) -> int:
    return demand.needs.total[demand.home] - Fitter(rt, demand).cache_size(demand.home).bytes_at()


def _cache_of_one_sequence(rt: hwrt.Runtime, demand: Demand) -> CacheSize:
    """Return the KV cache without the windows and states of more sequences, which only spare memory gets."""
    assert demand.layout is not None
    layout = replace(demand.layout, affordable=1)
    return CacheSize(demand.tokens, partial(Fitter(rt, demand).cache_bytes, demand.home, layout))
