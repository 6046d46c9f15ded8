"""Load a model onto a device."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from numbers import Integral

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from hwrt import DType, ModelError, Placement, Runtime, Spec
from hwrt.bricks import require
from hwrt.llm import hub
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.decoder import Decoder, Layout
from hwrt.llm.formats import open_checkpoint
from hwrt.llm.model import Model
from hwrt.llm.stored import Checkpoint
from hwrt.llm.weights import FORMATS, Weight, allocate, main_format, match, upload


@dataclass(frozen=True)
class _Blueprint:
    """A model that has been found and placed, with none of its weights read."""

    checkpoint: Checkpoint
    layout: Layout
    weights: dict[str, Weight]
    homes: dict[Weight, str]
    cache_homes: list[tuple[str, str]]
    placement: Placement
    may_move: bool
    """Whether a brick may leave the model's devices, as when its kernel is quarantined."""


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

    `weights` is "float32", "float16", "bfloat16", "q8_0" or "q4_0", and defaults to the stored dtype.
    If several devices are allowed and the first lacks the memory, it takes the layers that fit.
    `context` defaults to the model's own. `cache_tokens` is the size of the KV cache that concurrent
    requests share, and defaults to one context. `progress` shows bars on stderr, by default if it is
    a terminal.
    """
    show = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    plan = await _draw_up(rt, model, weights, device, context, revision, cache_tokens, show)
    async with _built(rt, plan, os.fspath(model), show) as loaded:
        await loaded._decoder.warm()
    return loaded


@asynccontextmanager
async def load_for_one_answer(
    rt: Runtime, model: str, weights: str | None, device: Sequence[str] | None, context: int | None
) -> AsyncIterator[Model]:
    """The shortest way to a first token: plans are made as needed, and the weights are cached afterwards."""
    plan = await _draw_up(rt, model, weights, device, context, None, None, True)
    async with _built(rt, plan, model, True) as loaded:
        yield loaded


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
    return (await _draw_up(rt, model, weights, device, context, revision, cache_tokens, False)).placement


async def _draw_up(
    rt: Runtime,
    model: str | os.PathLike[str],
    weights: str | None,
    device: str | Sequence[str] | None,
    context: int | None,
    revision: str | None,
    cache_tokens: int | None,
    show: bool,
) -> _Blueprint:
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

    path = await rt.to_thread(hub.locate, source, revision, rt.config, show)
    checkpoint = await rt.to_thread(open_checkpoint, path, rt.plugins.values())
    architecture = checkpoint.architecture
    trained = architecture.max_position_embeddings
    if context is not None and context > trained:
        raise ModelError(f"context is {context:,}, but {name} has max_position_embeddings {trained:,}")
    matched = await rt.to_thread(match, checkpoint, weights)

    # Float32 weights ask for float32 throughout. Beside narrower ones, a float16 cache loses little.
    cache_dtype = DType.of("float32" if matched[HEAD].spec.dtype == "float32" else "float16")
    layout = Layout(architecture, context or trained, cache_tokens or context or trained, cache_dtype)
    # Each weight stands as an object of its own, by which the placement knows it.
    specs = {weight: Spec(weight.spec.shape, weight.spec.dtype) for weight in matched.values()}
    stand_ins = {key: specs[weight] for key, weight in matched.items()} | architecture.computed_weights()
    placement, cache_homes = await layout.place(rt, stand_ins, device)
    homes = {weight: placement.device_of(spec) for weight, spec in specs.items()}
    return _Blueprint(
        checkpoint, layout, matched, homes, cache_homes, placement, not (device or rt.config.device.required)
    )


@asynccontextmanager
async def _built(rt: Runtime, plan: _Blueprint, name: str, show: bool) -> AsyncIterator[Model]:
    """Weights that the packed cache lacks go into it at the end."""
    tokenizer, eos = await rt.to_thread(plan.checkpoint.read_vocabulary)
    held = await allocate(rt, plan.weights, plan.homes)
    tensors = {key: held[weight] for key, weight in plan.weights.items()}
    async with rt.cached(
        tensors,
        sources=await rt.to_thread(plan.checkpoint.files),
        title=f"{name} ({main_format(plan.weights)})",
    ) as entry:
        missing = {weight: tensor for weight, tensor in held.items() if tensor in entry.missing}
        total = sum(weight.spec.size for weight in missing)
        with _progress_bar(f"Loading {name}", total, show and bool(missing)) as advance:
            await upload(rt, missing, advance)
        for key, array in plan.layout.architecture.computed_weights().items():
            tensors[key] = await rt.put(array, device=tensors[EMBEDDING].device_id)
        decoder = await Decoder.build(rt, plan.layout, tensors, plan.cache_homes, plan.may_move)
        loaded = Model(name, decoder, tokenizer, eos, plan.placement)
        loaded.weights = main_format(plan.weights)
        yield loaded
    loaded.packed_file = entry.path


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
