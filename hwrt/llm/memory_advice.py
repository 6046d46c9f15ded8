"""The error for a model that does not fit. It advises only what would make the same load succeed."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from hwrt import DType, OutOfMemoryError, Runtime, Spec
from hwrt.llm.fitting import Demand, Fitter
from hwrt.llm.memory_budget import FEWEST_TOKENS, USEFUL_TOKENS, free_bytes, largest_limit

_NARROWER_FORMATS = ("bfloat16", "q8_0", "q4_0")


async def does_not_fit(
    rt: Runtime, demand: Demand, weights_as: Callable[[str], Collection[Spec]]
) -> OutOfMemoryError:
    """Build the error. `weights_as` gives the weights in another format, and blocks."""
    if demand.experts is not None and (error := await demand.experts.shortage(demand)):
        return error
    fitter, home = Fitter(rt, demand), demand.home
    weights, cache, working = fitter.weight_bytes(home), fitter.cache_size(home), demand.needs.working
    tokens = min(cache.tokens, FEWEST_TOKENS) if demand.has_default_cache else cache.tokens
    parts = f"The weights take {weights:,} bytes"
    if demand.layout is not None:
        layout = replace(demand.layout.cache, tokens=tokens)
        state = layout.slots * layout.state_bytes
        if layout.pools:
            parts += f", a KV cache of {tokens:,} tokens takes {cache.bytes_at(tokens) - state:,}"
        parts += f", the recurrent state takes {state:,}," if state else ","
    advice = [await smaller_cache(rt, demand), await _narrower_weights(rt, demand, weights_as)]
    advice += [await demand.experts.advice(demand) if demand.experts else None, *more_room(fitter)]
    steps = ", or ".join(filter(None, advice)) or "use a smaller model, or a machine with more memory"
    return OutOfMemoryError(
        f"{demand.name} needs {weights + cache.bytes_at(tokens) + working:,} bytes, but "
        f"{free_text(rt, demand)}. {parts} and a forward pass takes {working:,}. To load it, {steps}"
    )


def free_text(rt: Runtime, demand: Demand) -> str:
    """Say how much memory the model's devices have free."""
    first = f"{demand.home} has {free_bytes(rt, [demand.home]):,.0f} free"
    others = [id for id in demand.needs.total if id != demand.home]
    if not others or math.isinf(together := free_bytes(rt, demand.needs.total)):
        return first
    return f"{first} ({together:,.0f} together with {' and '.join(others)})"


async def smaller_cache(rt: Runtime, demand: Demand) -> str | None:
    """Return the advice to name a smaller cache, if that would do."""
    if demand.layout is None or not demand.named:
        return None
    fitter = Fitter(rt, replace(demand, named=()))
    if (fit := await fitter.fit()) is None or fit.layout is None:
        return None
    largest = largest_limit(fitter.spare_bytes([demand.home]), [fitter.cache_size(demand.home)])
    if (tokens := max(fit.layout.cache_tokens, largest)) >= demand.tokens:
        return None
    return f"set {demand.named[0]} to {tokens} or less" + ", or leave it unset" * (len(demand.named) == 1)


async def _narrower_weights(
    rt: Runtime, demand: Demand, weights_as: Callable[[str], Collection[Spec]]
) -> str | None:
    home, present = demand.home, Fitter(rt, demand).weight_bytes(demand.home)
    widest = max(spec.nbytes / spec.size for spec in demand.weights if spec.ndim > 1)
    for format in _NARROWER_FORMATS:
        if Spec([DType.of(format).block], format).nbytes / DType.of(format).block >= widest:
            continue
        narrower = replace(demand, weights=await rt.to_thread(weights_as, format))
        saved = present - Fitter(rt, narrower).weight_bytes(home)
        needs = replace(demand.needs, total={home: demand.needs.total[home] - saved})
        if saved > 0 and Fitter(rt, replace(narrower, needs=needs)).share([home]).limit >= FEWEST_TOKENS:
            return f"set weights to {format}"
    return None


def more_room(fitter: Fitter) -> Iterator[str]:
    """Yield each way of getting more memory that would do."""
    demand, device = fitter.demand, fitter.rt.device(fitter.demand.home)
    usage, size = device.status().memory_usage, device.capabilities.memory_size
    if usage is None or usage.free is None or usage.total is None:
        return
    cache, spare = fitter.cache_size(demand.home), fitter.spare_bytes([demand.home])
    # A default cache takes only part of what is spare.
    wanted = [2 * cache.bytes_at(tokens) for tokens in (USEFUL_TOKENS, FEWEST_TOKENS)]
    lacking = [math.ceil(n - spare) for n in (wanted if demand.has_default_cache else [cache.bytes_at()])]
    if lacking[-1] <= 0:
        return
    if lacking[-1] <= usage.used:
        yield f"close models or free tensors that hold {lacking[-1]:,} of the {usage.used:,} bytes in use"
    without_limit = (size or 0) - usage.used if usage.host_free is None else usage.host_free
    more = next((n for n in lacking if usage.free + n <= without_limit), None)
    if more and usage.free == usage.total - usage.used:
        yield f"raise device.memory_limit for {demand.home} to {usage.total + more}"
