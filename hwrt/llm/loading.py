"""Load a model onto a device."""

import logging
import mmap
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from hwrt import CacheEntry, ExpertCache, ModelError, OutOfMemoryError, Placement, Runtime, Tensor
from hwrt.bricks import require
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.checkpoints.checkpoint import ONNX_ADVICE
from hwrt.llm.checkpoints.finding import find_checkpoint
from hwrt.llm.checkpoints.weights import FORMATS, allocate, main_format, match, upload
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.experts.options import ExpertOptions, PolicyName, Recording
from hwrt.llm.experts.plan import TieredFit
from hwrt.llm.fitting import Demand, Fit, Fitter
from hwrt.llm.load_plan import Builder, Built, LoadOptions, LoadPlan, require_context, stand_ins_for
from hwrt.llm.memory_advice import does_not_fit
from hwrt.llm.memory_budget import FEWEST_TOKENS, Borrower, MemoryBudget
from hwrt.llm.model import Model
from hwrt.llm.plan_decoder import plan_decoder
from hwrt.llm.plan_encoder import plan_encoder

logger = logging.getLogger("hwrt.llm")

Adapters: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


async def load(
    rt: Runtime,
    model: str | os.PathLike[str],
    *,
    adapter: Adapters = None,
    weights: str | None = None,
    device: str | Sequence[str] | None = None,
    context: int | None = None,
    revision: str | None = None,
    cache_tokens: int | None = None,
    expert_memory: int | str | None = None,
    expert_policy: PolicyName = None,
    expert_routes: Recording = None,
    progress: bool | None = None,
) -> Model:
    """Load a model that the config names, a folder, a GGUF file or a hub name.

    Arguments override the config's. On the hub a GGUF file is "owner/model/file.gguf" or "owner/model:Q8_0".

    `adapter` is a LoRA adapter in PEFT's format or a list of several, each a folder or a hub name. They are
    merged into the weights in their order. If `model` holds only an adapter, its base model is loaded.
    `weights` is "float32", "float16", "bfloat16", "q8_0" or "q4_0", and defaults to the stored dtype, or for
    a BERT-like encoder in safetensors to float32.
    If several devices are allowed and the first lacks the memory, it takes the layers that fit.
    `cache_tokens` is the size of the KV cache that concurrent requests share, and defaults to one `context`;
    an encoder has none. If neither is given, the context is the model's own, or less where memory is short.
    A mixture of experts that does not fit keeps only some of its experts on the device: `expert_memory` bytes
    of them, by default all the memory that is left. With a size that covers all of them, it is placed as a
    dense model is. `expert_policy` is the `routes.Policy` that chooses them, or its name, and `expert_routes`
    is a recording, or its file, from which they are chosen at the start.
    `progress` shows bars on stderr, by default if it is a terminal.
    """
    show = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    experts = expert_memory, expert_policy, expert_routes
    plan = await plan_load(
        rt, model, weights, device, context, revision, cache_tokens, show, adapter, *experts
    )
    return await load_from_plan(rt, plan, show)


async def load_from_plan(rt: Runtime, plan: LoadPlan, show: bool) -> Model:
    async with _built(rt, plan, show) as built:
        await built.core.warm()
    return built.model


@asynccontextmanager
async def load_for_one_answer(rt: Runtime, plan: LoadPlan) -> AsyncIterator[Model]:
    """Load for the earliest first token: make plans as needed, and cache the weights afterwards."""
    async with _built(rt, plan, True) as built:
        yield built.model


async def place(
    rt: Runtime,
    model: str | os.PathLike[str],
    *,
    adapter: Adapters = None,
    weights: str | None = None,
    device: str | Sequence[str] | None = None,
    context: int | None = None,
    revision: str | None = None,
    cache_tokens: int | None = None,
    expert_memory: int | str | None = None,
) -> Placement:
    """Say where `load` would put a model, without reading its weights. Times are for 256 tokens."""
    plan = await plan_load(
        rt, model, weights, device, context, revision, cache_tokens, False, adapter, expert_memory
    )
    return (await _fit(rt, plan, await plan.measure())).placement


async def plan_load(
    rt: Runtime,
    model: str | os.PathLike[str],
    weights: str | None = None,
    device: str | Sequence[str] | None = None,
    context: int | None = None,
    revision: str | None = None,
    cache_tokens: int | None = None,
    show: bool = False,
    adapter: Adapters = None,
    expert_memory: int | str | None = None,
    expert_policy: PolicyName = None,
    expert_routes: Recording = None,
) -> LoadPlan:
    require(isinstance(model, str | os.PathLike), f"a model is a name or a path, not {model!r}")
    name = source = os.fspath(model)
    adapters = _adapter_names(adapter)
    if named := rt.config.models.get(name.lower()):
        if unfit := named.onnx_keys:
            raise ModelError(f"models.{name.lower()} sets {unfit[0]}, so it is an ONNX model. {ONNX_ADVICE}")
        source, revision, device = named.source, revision or named.revision, device or named.device
        weights, context = weights or named.weights, named.context if context is None else context
        adapters = list(named.adapter) if adapter is None else adapters
        cache_tokens = named.cache_tokens if cache_tokens is None else cache_tokens
        expert_memory = named.expert_memory if expert_memory is None else expert_memory
        expert_policy, expert_routes = (
            expert_policy or named.expert_policy,
            expert_routes or named.expert_routes,
        )
    weights = None if weights is None else str(weights).lower()
    require(weights in (None, *FORMATS), f"weights must be one of {', '.join(FORMATS)}, not {weights!r}")
    for option, value in (("context", context), ("cache_tokens", cache_tokens)):
        require(
            value is None or (isinstance(value, Integral) and value > 0),
            f"{option} must be above 0, not {value!r}",
        )
    require(revision is None or isinstance(revision, str), f"revision must be text, not {revision!r}")
    given = {"expert_memory": expert_memory, "expert_policy": expert_policy, "expert_routes": expert_routes}
    named_for_experts = [option for option, value in given.items() if value is not None]
    experts = (
        await rt.to_thread(ExpertOptions.read, *given.values()) if named_for_experts else ExpertOptions()
    )
    if device:
        await rt.place(lambda: None, device=device)  # A missing device is better found before a download.

    def check(architecture: Architecture | EncoderArchitecture) -> None:
        require_context(name, context, architecture)
        has_experts = isinstance(architecture, Architecture) and architecture.experts
        require(
            has_experts or not named_for_experts,
            f"{name} has no experts, so it takes no {(*named_for_experts, '')[0]}",
        )

    checkpoint = await rt.to_thread(
        find_checkpoint, source, revision, adapters, rt.config, show, rt.plugins.values(), check
    )
    check(checkpoint.architecture)
    may_move = not (device or rt.config.device.required)
    options = LoadOptions(name, weights, device, context, cache_tokens, may_move, experts)
    if isinstance(checkpoint, EncoderCheckpoint):
        return replace(await plan_encoder(rt, checkpoint, options), adapters=adapters)
    return replace(await plan_decoder(rt, checkpoint, options), adapters=adapters)


def _adapter_names(adapter: Adapters) -> list[str]:
    given = [] if adapter is None else adapter if isinstance(adapter, list | tuple) else [adapter]
    names = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    require(
        all(isinstance(name, str) for name in names),
        f"adapter is a folder or a hub name, or a list of those, not {adapter!r:.80}",
    )
    return list(map(str, names))


async def _fit(rt: Runtime, plan: LoadPlan, demand: Demand, borrower: Borrower | None = None) -> Fit:
    """Size a model. Without a `borrower` it takes nothing from other models, and only says what it would."""
    may_shrink_others, borrowed = borrower is not None, await Fitter(rt, demand).bytes_to_borrow()
    if borrower is None:
        demand = replace(demand, borrowed=borrowed)
    else:
        await Fitter(rt, demand).borrow(borrowed, borrower)
    fit = await Fitter(rt, demand, may_shrink_others).fit()
    if fit is None:
        raise await _out_of_memory(rt, plan, demand)
    if fit.layout is None or fit.layout.cache_tokens == demand.tokens:
        return fit
    aim = "leaves room for its experts in" if fit.experts else "fits"
    note = (
        f"{plan.name} gets a context of {fit.layout.context:,} tokens instead of {demand.tokens:,}, so that "
        f"its {'full ' * fit.layout.grows}KV cache {aim} the memory of {demand.home}. "
        "Set context to choose another size"
    )
    if may_shrink_others:
        logger.warning("%s", note)
    return fit._replace(placement=replace(fit.placement, reasons=(*fit.placement.reasons, note)))


async def _out_of_memory(rt: Runtime, plan: LoadPlan, demand: Demand) -> OutOfMemoryError:
    return await does_not_fit(
        rt, demand, lambda format: stand_ins_for(match(plan.checkpoint, format)).values()
    )


@asynccontextmanager
async def _built(rt: Runtime, plan: LoadPlan, show: bool) -> AsyncIterator[Built]:
    """Size the model to the free memory, and load it. A load that fails leaves nothing allocated."""
    build = await rt.to_thread(plan.prepare)
    async with MemoryBudget.of(rt).loading_model() as borrower:
        demand = await plan.measure()
        fit = await _fit(rt, plan, demand, borrower)
        try:
            async with rt.scope() as scope, _loaded(rt, plan, build, fit, show) as built:
                yield built
                for tensor in built.core.tensors:
                    scope.keep(tensor)
            borrower.hold_until_closed(built.core)
        except OutOfMemoryError as error:
            if fit.experts or Fitter(rt, demand).share([demand.home]).limit >= FEWEST_TOKENS:
                raise  # The estimate was wrong, so only the device's own error is of use.
            raise await _out_of_memory(rt, plan, demand) from error


@asynccontextmanager
async def _loaded(rt: Runtime, plan: LoadPlan, build: Builder, fit: Fit, show: bool) -> AsyncIterator[Built]:
    """Load the weights, and build the model. Weights that the packed cache lacks go into it at the end."""
    title = f"{' + '.join([plan.name, *plan.adapters])} ({main_format(plan.weights)})"
    async with AsyncExitStack() as on_failure:
        experts, tiered = None, {}
        if fit.experts is not None:
            experts = await _expert_cache(rt, plan, fit.experts, fit, title, show)
            on_failure.push_async_callback(experts.close)
            tiered = dict(zip(chain(*fit.experts.found.weights), chain(*experts.tensors), strict=True))
        dense = {key: weight for key, weight in plan.weights.items() if weight not in tiered}
        homes = {weight: fit.placement.device_of(spec) for weight, spec in plan.stand_ins.items()}
        held = await allocate(rt, dense, homes)
        labelled = {key: held[weight] for key, weight in dense.items()}
        async with await _cached(rt, plan, labelled, title, experts) as entry:
            missing = {weight: tensor for weight, tensor in held.items() if tensor in entry.missing}
            total = sum(weight.spec.size for weight in missing)
            with _progress_bar(f"Loading {plan.name}", total, show and bool(missing)) as advance:
                await upload(rt, missing, advance)
            await rt.freeze(*held.values())
            if experts is not None:
                await rt.to_thread(experts.require_unchanged)
            held |= tiered
            built = await build({key: held[weight] for key, weight in plan.weights.items()}, fit, experts)
            on_failure.push_async_callback(built.model.close)
            built.model.weights = main_format(plan.weights)
            yield built
        on_failure.pop_all()
    built.model.packed_file, built.model.packed_experts = entry.path, experts.path if experts else None


async def _expert_cache(
    rt: Runtime, plan: LoadPlan, experts: TieredFit, fit: Fit, title: str, show: bool
) -> ExpertCache:
    assert fit.layout is not None
    total = sum(weight.spec.nbytes for weight in chain(*experts.found.weights))
    with _progress_bar(f"Preparing the experts of {plan.name}", total, show, is_transient=True) as advance:
        return await rt.expert_cache(
            experts.found.layers,
            memory=experts.memory,
            device=experts.device_id,
            sources=await rt.to_thread(plan.checkpoint.files),
            title=title,
            label=" ".join(weight.stored.name for weight in chain(*experts.found.weights)),
            routes=fit.layout.max_rows,
            progress=advance,
        )


async def _cached(
    rt: Runtime, plan: LoadPlan, tensors: Mapping[str, Tensor], title: str, experts: ExpertCache | None
) -> AbstractAsyncContextManager[CacheEntry]:
    """Return the entry for a model's tensors. Beside an expert cache, its files are not read to find that."""
    if experts is None:
        return rt.cached(tensors, sources=await rt.to_thread(plan.checkpoint.files), title=title)
    size = sum(tensor.spec.nbytes + 2 * mmap.PAGESIZE for tensor in set(tensors.values()))
    if experts.path is not None and size + experts.packed_bytes > rt.config.packed_cache_size:
        # The new entry would evict that of the experts.
        return nullcontext(CacheEntry(frozenset(tensors.values())))
    return rt.cached(tensors, sources=[], title=f"{title} without its experts", version=experts.identity)


@contextmanager
def _progress_bar(
    title: str, total: int, show: bool, is_transient: bool = False
) -> Iterator[Callable[[int], None]]:
    if not show:
        yield lambda count: None
        return
    # In a plain `Column` a long path gives way, and leaves room for the bar.
    columns = (
        TextColumn("{task.description}", markup=False, table_column=Column()),
        BarColumn(),
        TaskProgressColumn(),
    )
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=is_transient,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("".join(filter(str.isprintable, title)), total=total)
        yield lambda count: bar.advance(task, count)
