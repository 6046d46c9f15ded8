"""Load a model onto a device."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from hwrt import DType, ModelError, OutOfMemoryError, Placement, Runtime, Spec, Tensor
from hwrt.bricks import require
from hwrt.llm import hub
from hwrt.llm.architectures.base import EMBEDDING, HEAD, Architecture
from hwrt.llm.architectures.bert import Bert
from hwrt.llm.checkpoints.formats import open_checkpoint
from hwrt.llm.checkpoints.stored import Checkpoint, WeightFiles
from hwrt.llm.checkpoints.weights import FORMATS, Weight, allocate, main_format, match, upload
from hwrt.llm.encoders.checkpoint import EncoderFolder
from hwrt.llm.encoders.engine import EncoderEngine
from hwrt.llm.encoders.network import Encoder, Network
from hwrt.llm.encoders.vocabulary import own_context, read_vocabulary
from hwrt.llm.engine.decoder import MAX_ROWS, Decoder, DecoderLayout
from hwrt.llm.fitting import Demand, Fit, Fitter
from hwrt.llm.memory_advice import does_not_fit
from hwrt.llm.memory_budget import FEWEST_TOKENS, MemoryBudget
from hwrt.llm.model import Model

logger = logging.getLogger("hwrt.llm")

_Devices = str | Sequence[str] | None


class ContextLimitError(ModelError):
    """The `context` that was asked for is longer than the model's positions allow."""


class _Built(NamedTuple):
    model: Model
    core: Decoder | Encoder


_Builder = Callable[[dict[str, Tensor], Fit], Awaitable[_Built]]


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`, merged with the config's entry for the model."""

    name: str
    weights: str | None
    device: _Devices
    context: int | None
    cache_tokens: int | None
    may_move: bool
    """Whether a brick may leave the model's devices, as when its kernel is quarantined."""


@dataclass(frozen=True)
class LoadPlan:
    """A model that has been found, with none of its weights read."""

    name: str
    kind: str
    checkpoint: WeightFiles
    weights: dict[str, Weight]
    stand_ins: dict[Weight, Spec]
    measure: Callable[[], Awaitable[Demand]]
    prepare: Callable[[], _Builder]
    """Reads the tokenizer, which blocks, and gives what makes the model from its weights."""


async def load(
    rt: Runtime,
    model: str | os.PathLike[str],
    *,
    weights: str | None = None,
    device: str | Sequence[str] | None = None,
    context: int | None = None,
    revision: str | None = None,
    cache_tokens: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Load a model that the config names, a folder, a GGUF file or a hub name.

    Arguments override the config's. On the hub a GGUF file is "owner/model/file.gguf" or "owner/model:Q8_0".

    `weights` is "float32", "float16", "bfloat16", "q8_0" or "q4_0", and defaults to the stored dtype, or for
    an encoder to float32.
    If several devices are allowed and the first lacks the memory, it takes the layers that fit.
    `cache_tokens` is the size of the KV cache that concurrent requests share, and defaults to one `context`;
    an encoder has none. If neither is given, the context is the model's own, or less where memory is short.
    `progress` shows bars on stderr, by default if it is a terminal.
    """
    show = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    plan = await plan_load(rt, model, weights, device, context, revision, cache_tokens, show)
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
    weights: str | None = None,
    device: str | Sequence[str] | None = None,
    context: int | None = None,
    revision: str | None = None,
    cache_tokens: int | None = None,
) -> Placement:
    """Say where `load` would put a model, without reading its weights. Times are for 256 tokens."""
    plan = await plan_load(rt, model, weights, device, context, revision, cache_tokens)
    return (await _fit(rt, plan, await plan.measure(), may_shrink_others=False)).placement


async def plan_load(
    rt: Runtime,
    model: str | os.PathLike[str],
    weights: str | None = None,
    device: str | Sequence[str] | None = None,
    context: int | None = None,
    revision: str | None = None,
    cache_tokens: int | None = None,
    show: bool = False,
) -> LoadPlan:
    require(isinstance(model, str | os.PathLike), f"a model is a name or a path, not {model!r}")
    name = source = os.fspath(model)
    if named := rt.config.models.get(name.lower()):
        source, revision, device = named.source, revision or named.revision, device or named.device
        weights, context = weights or named.weights, named.context if context is None else context
        cache_tokens = named.cache_tokens if cache_tokens is None else cache_tokens
    weights = None if weights is None else str(weights).lower()
    require(weights in (None, *FORMATS), f"weights must be one of {', '.join(FORMATS)}, not {weights!r}")
    for option, value in (("context", context), ("cache_tokens", cache_tokens)):
        require(
            value is None or (isinstance(value, Integral) and value > 0),
            f"{option} must be above 0, not {value!r}",
        )
    require(revision is None or isinstance(revision, str), f"revision must be text, not {revision!r}")
    if device:
        await rt.place(lambda: None, device=device)  # A missing device is better found before a download.

    check = partial(require_context, name, context)
    path = await rt.to_thread(hub.locate, source, revision, rt.config, show, rt.plugins.values(), check)
    checkpoint = await rt.to_thread(open_checkpoint, path, rt.plugins.values())
    options = LoadOptions(
        name, weights, device, context, cache_tokens, not (device or rt.config.device.required)
    )
    if isinstance(checkpoint, EncoderFolder):
        return await _plan_encoder(rt, checkpoint, options)
    return await _plan_decoder(rt, checkpoint, options)


def require_context(name: str, context: int | None, architecture: Architecture | Bert) -> None:
    """Refuse a context that the model has no positions for. None stands for the model's own."""
    if context is None:
        return
    if isinstance(architecture, Bert):
        if not 0 < context <= (most := architecture.most_tokens):
            raise ContextLimitError(f"context is {context:,}, but {name} has positions for {most:,} tokens")
    elif context > (trained := architecture.max_position_embeddings):
        raise ContextLimitError(f"context is {context:,}, but {name} has max_position_embeddings {trained:,}")


async def _plan_decoder(rt: Runtime, checkpoint: Checkpoint, options: LoadOptions) -> LoadPlan:
    architecture, name = checkpoint.architecture, options.name
    context = options.context or architecture.max_position_embeddings
    require_context(name, context, architecture)
    matched = await rt.to_thread(match, checkpoint, options.weights)

    # Float32 weights ask for float32 throughout. Beside narrower ones, a float16 cache loses little.
    cache_dtype = DType.of("float32" if matched[HEAD].spec.dtype == "float32" else "float16")
    layout, specs = (
        DecoderLayout(
            architecture, context, options.cache_tokens or context, cache_dtype, checkpoint.generation
        ),
        _specs(matched),
    )
    stand_ins = {key: specs[weight] for key, weight in matched.items()} | architecture.computed_weights()
    named = [setting for setting in ("cache_tokens", "context") if getattr(options, setting)]

    async def place(sized: DecoderLayout | None) -> Placement:
        return (await (sized or layout).place(rt, stand_ins, options.device))[0]

    async def measure() -> Demand:
        needs = await layout.memory_needs(rt, stand_ins, options.device)
        return Demand(name, list(specs.values()), needs, layout, named, place)

    def prepare() -> _Builder:
        tokenizer, eos = checkpoint.read_vocabulary()

        async def build(tensors: dict[str, Tensor], fit: Fit) -> _Built:
            for key, array in architecture.computed_weights().items():
                tensors[key] = await rt.put(array, device=tensors[EMBEDDING].device_id)
            sized = fit.layout or layout
            homes = sized.cache_homes(fit.placement)
            decoder = await Decoder.build(rt, sized, tensors, homes, options.may_move, name)
            MemoryBudget.of(rt).add(decoder, has_default_cache=not named)
            return _Built(Model(name, decoder, tokenizer, eos, fit.placement), decoder)

        return build

    return LoadPlan(name, "generation", checkpoint, matched, specs, measure, prepare)


async def _plan_encoder(rt: Runtime, checkpoint: EncoderFolder, options: LoadOptions) -> LoadPlan:
    name, context = options.name, int(options.context or await rt.to_thread(own_context, checkpoint))
    require_context(name, context, checkpoint.architecture)
    matched = await rt.to_thread(match, checkpoint, options.weights or "float32")
    network, specs = Network(checkpoint.architecture, checkpoint.head, context), _specs(matched)
    forward = network.forward({key: specs[weight] for key, weight in matched.items()})

    async def place(layout: DecoderLayout | None) -> Placement:
        return await rt.place(forward, *network.input_specs(MAX_ROWS), device=options.device)

    async def measure() -> Demand:
        needs = await rt.memory_needs(forward, *network.input_specs(MAX_ROWS), device=options.device)
        # Working memory grows with the rows, and the largest pass has more than a placement is made for.
        working = needs.working * network.most_rows // MAX_ROWS
        needs = replace(needs, working=working, total={id: n + working for id, n in needs.total.items()})
        return Demand(name, list(specs.values()), needs, None, (), place)

    def prepare() -> _Builder:
        tokenizer, reader = read_vocabulary(checkpoint, name, context)

        async def build(tensors: dict[str, Tensor], fit: Fit) -> _Built:
            encoder = await Encoder.build(rt, network, tensors, fit.placement.devices, options.may_move)
            engine = EncoderEngine(name, encoder, reader, checkpoint)
            return _Built(Model(name, engine, tokenizer, frozenset(), fit.placement), encoder)

        return build

    return LoadPlan(name, checkpoint.kind, checkpoint, matched, specs, measure, prepare)


def _specs(weights: dict[str, Weight]) -> dict[Weight, Spec]:
    """Return a spec for each weight.

    Each weight stands as an object of its own, by which the placement knows it.
    """
    return {weight: Spec(weight.spec.shape, weight.spec.dtype) for weight in weights.values()}


async def _fit(rt: Runtime, plan: LoadPlan, demand: Demand, may_shrink_others: bool) -> Fit:
    fit = await Fitter(rt, demand, may_shrink_others).fit()
    if fit is None:
        raise await _out_of_memory(rt, plan, demand)
    if fit.layout is None or fit.layout is demand.layout:
        return fit
    note = (
        f"{plan.name} gets a context of {fit.layout.context:,} tokens instead of {demand.tokens:,}, so that "
        f"its KV cache fits the memory of {demand.home}. Set context to choose another size"
    )
    if may_shrink_others:
        logger.warning("%s", note)
    return fit._replace(placement=replace(fit.placement, reasons=(*fit.placement.reasons, note)))


async def _out_of_memory(rt: Runtime, plan: LoadPlan, demand: Demand) -> OutOfMemoryError:
    return await does_not_fit(rt, demand, lambda format: _specs(match(plan.checkpoint, format)).values())


@asynccontextmanager
async def _built(rt: Runtime, plan: LoadPlan, show: bool) -> AsyncIterator[_Built]:
    """Size the model to the free memory, and load it. A load that fails leaves nothing allocated."""
    build = await rt.to_thread(plan.prepare)
    async with MemoryBudget.of(rt).loading:
        demand = await plan.measure()
        fit = await _fit(rt, plan, demand, may_shrink_others=True)
        try:
            async with rt.scope() as scope, _loaded(rt, plan, build, fit, show) as built:
                yield built
                for tensor in built.core.tensors:
                    scope.keep(tensor)
        except OutOfMemoryError as error:
            if Fitter(rt, demand).share([demand.home]).limit >= FEWEST_TOKENS:
                raise  # The estimate was wrong, so only the device's own error is of use.
            raise await _out_of_memory(rt, plan, demand) from error


@asynccontextmanager
async def _loaded(
    rt: Runtime, plan: LoadPlan, build: _Builder, fit: Fit, show: bool
) -> AsyncIterator[_Built]:
    """Load the weights, and build the model. Weights that the packed cache lacks go into it at the end."""
    homes = {weight: fit.placement.device_of(spec) for weight, spec in plan.stand_ins.items()}
    held = await allocate(rt, plan.weights, homes)
    tensors = {key: held[weight] for key, weight in plan.weights.items()}
    async with AsyncExitStack() as on_failure:
        async with rt.cached(
            tensors,
            sources=await rt.to_thread(plan.checkpoint.files),
            title=f"{plan.name} ({main_format(plan.weights)})",
        ) as entry:
            missing = {weight: tensor for weight, tensor in held.items() if tensor in entry.missing}
            total = sum(weight.spec.size for weight in missing)
            with _progress_bar(f"Loading {plan.name}", total, show and bool(missing)) as advance:
                await upload(rt, missing, advance)
            built = await build(tensors, fit)
            on_failure.push_async_callback(built.model.close)
            built.model.weights = main_format(plan.weights)
            yield built
        on_failure.pop_all()
    built.model.packed_file = entry.path


@contextmanager
def _progress_bar(title: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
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
        *columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("".join(filter(str.isprintable, title)), total=total)
        yield lambda count: bar.advance(task, count)
