"""`hwrt parity` and `hwrt profile`."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.onnx_inputs import InputFile, Shapes, load_with_inputs
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    Device,
    ExpertMemory,
    Fallback,
    Json,
    Weights,
    refuse_options,
)
from hwrt.cli.output import note, show, show_json, show_table
from hwrt.cli.running import UNCHECKED, is_onnx, load, several, with_runtime
from hwrt.hardware import Feature

if TYPE_CHECKING:
    from hwrt.llm import Model
    from hwrt.observe import BrickTime, BrickTracer, Profile

_PARITY_TOKENS = 40
"""More than a page of the KV cache."""
_DECODED, _PROMPT, _GENERATE, _RUNS, _WARM_UPS = 2, 128, 32, 10, 2
_MOST_ROWS = 25

AnyModel = Annotated[str, Argument(metavar="MODEL", help="An ONNX file, or a model as `run` takes it.")]
Traced = tuple[str, "BrickTracer"]


def parity(
    model: AnyModel,
    prompt: Annotated[str | None, Argument(help="A text, run as it is. Default: 40 fixed tokens.")] = None,
    device: Device = None,
    fallback: Fallback = False,
    against: Annotated[
        str | None, Option(help="Another device, or a stored trace. Default: one that runs the references.")
    ] = None,
    decode: Annotated[
        int | None, Option(min=0, help="How many of the last tokens pass one at a time. Default: 2.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="The distance that counts as drift. Default: 0.14.")
    ] = None,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Exit with 0 if steps only inherit drift, or flip near ties.")
    ] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Store the trace of --device.")] = None,
    inputs: InputFile = None,
    shape: Shapes = None,
    weights: Weights = None,
    adapter: Adapters = None,
    expert_memory: ExpertMemory = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Name the first step at which two devices part. Exits with 1 if there is one."""
    from hwrt.observe import BrickTracer
    from hwrt.observe.parity import DRIFT

    options = {"weights": weights, "adapter": adapter, "expert_memory": expert_memory}

    async def trace_both(rt: hwrt.Runtime) -> tuple[Traced, Traced]:
        if is_file := await is_onnx(rt, model):
            refuse_options("an ONNX file", PROMPT=prompt, decode=decode, **options)
        else:
            refuse_options("a language model", fallback=fallback or None, inputs=inputs, shape=shape)
        known = {name for each in rt.inventory() for name in (each.id, each.backend)}
        stored = None
        if against and against.lower() not in known and (Path(against).suffix or os.path.exists(against)):
            stored = against, BrickTracer.load(against)
        elif against:
            await rt.place(lambda: None, device=several(against))
        if is_file:
            loaded = await load_with_inputs(rt, model, device, fallback, inputs, shape)
            trace_on = partial(_trace_file, rt, *loaded, fallback)
        else:
            trace_on = partial(_trace_model, rt, model, options, prompt, decode)
        first = await trace_on(device)
        if save:
            first[1].save(save)
        others = sorted(
            rt.devices,
            key=lambda each: (
                each.device_id == first[0],
                Feature.REFERENCE not in each.capabilities.features,
            ),
        )
        second = stored or await trace_on(against or others[0].device_id)
        if second[0] == first[0] and "," in f"{device}{against}":
            note(
                f"warning: both sides ran on {first[0]}. To give a device all that it can run, use --fallback"
            )
        return first, second

    (a, first), (b, second) = with_runtime(trace_both, config, **UNCHECKED)
    comparison = BrickTracer.compare(first, second, DRIFT if tolerance is None else tolerance)
    if json:
        diffs = [asdict(diff) for diff in comparison.diffs]
        verdict = {"equivalent": comparison.is_equivalent(), "first_divergence": next(iter(diffs), None)}
        show_json({"device": a, "against": b, **verdict, **asdict(comparison)})
    else:
        show(f"a is {a}, and b is {b}.\n{comparison}")
    if any(not allow_drift or diff.verdict not in ("drift", "flip") for diff in comparison.diffs):
        raise Exit(1)


async def _trace_model(
    rt: hwrt.Runtime,
    name: str,
    options: dict[str, Any],
    prompt: str | None,
    decode: int | None,
    device: str | None,
) -> Traced:
    from hwrt.observe import trace_model

    room = _PARITY_TOKENS if prompt is None else len(prompt.encode(errors="replace")) + 8
    model = await load(rt, name, device, cache_tokens=room, **options)
    if model.kind != "generation":
        refuse_options("an encoder", decode=decode)
    given = fixed_tokens(model, _PARITY_TOKENS) if prompt is None else prompt
    with _tracing_on(model.device_id):
        tracer = await trace_model(rt, model, given, _DECODED if decode is None else decode)
    await model.close()
    return model.device_id, tracer


async def _trace_file(
    rt: hwrt.Runtime, program: hwrt.Program, arrays: dict[str, hwrt.Array], fallback: bool, device: str | None
) -> Traced:
    from hwrt.observe.parity import trace_program

    if fallback and (named := several(device)):
        devices = tuple(rt.device(name).device_id for name in named)
    else:
        devices = (await rt.place(program, arrays, device=several(device))).devices
    with _tracing_on(devices[0]):
        tracer = await trace_program(rt, program, [arrays], devices, fallback)
    digest = 0
    for array in arrays.values():
        digest = zlib.crc32(array.tobytes(), digest)
    shapes = ", ".join("x".join(map(str, array.shape)) for array in arrays.values())
    tracer.subject = f"inputs of {shapes} ({digest:08x})"
    return devices[0], tracer


@contextmanager
def _tracing_on(device_id: str) -> Iterator[None]:
    note(f"Tracing on {device_id}")
    try:
        yield
    except hwrt.ComputeError as error:
        note(f"A kernel of {device_id} fails: {error}")
        raise Exit(1) from None


def profile(
    model: AnyModel,
    prompt: Annotated[int | None, Option(min=1, help="Tokens to prefill or to encode. Default: 128.")] = None,
    generate: Annotated[
        int | None, Option(min=0, help="Tokens to decode. With 0, the prefill is profiled. Default: 32.")
    ] = None,
    inputs: InputFile = None,
    shape: Shapes = None,
    runs: Annotated[
        int | None, Option(min=1, max=1000, help="Timed runs of an ONNX file or an encoder. Default: 10.")
    ] = None,
    every: Annotated[
        bool, Option("--all", help="List every step in its order, not the sums of like ones.")
    ] = False,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a JSON trace for Perfetto.")] = None,
    device: Device = None,
    fallback: Fallback = False,
    weights: Weights = None,
    adapter: Adapters = None,
    expert_memory: ExpertMemory = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Time each brick of a model against its budget and its device's limit, and name the bottleneck."""

    from hwrt import observe

    options = {"weights": weights, "adapter": adapter, "expert_memory": expert_memory}

    async def of_file(rt: hwrt.Runtime) -> tuple[str, "Profile"]:
        refuse_options("an ONNX file", prompt=prompt, generate=generate, **options)
        program, arrays = await load_with_inputs(rt, model, device, fallback, inputs, shape)
        return "run", await observe.profile(
            rt, program, arrays, device=several(device), runs=runs or _RUNS, warmups=_WARM_UPS
        )

    async def of_model(rt: hwrt.Runtime) -> tuple[str, "Profile"]:
        refuse_options("a language model", fallback=fallback or None, inputs=inputs, shape=shape)
        decoded = _GENERATE if generate is None else generate
        loaded = await load(rt, model, device, cache_tokens=(prompt or _PROMPT) + decoded, **options)
        if loaded.kind == "generation":
            refuse_options("a model that generates", runs=runs)
            timed = await _profile_decoder(loaded, (prompt or _PROMPT) + decoded, decoded)
            return "decode pass" if decoded else "prefill pass", timed
        refuse_options("an encoder", generate=generate)
        count = prompt or min(_PROMPT, loaded.context)
        return f"pass of {count:,} tokens", await _profile_encoder(loaded, count, runs or _RUNS)

    async def of_either(rt: hwrt.Runtime) -> tuple[str, "Profile"]:
        return await (of_file if await is_onnx(rt, model) else of_model)(rt)

    what, result = with_runtime(of_either, config, **UNCHECKED)
    require(result.steps, f"{model} computes nothing, so there is no step to time")
    if trace:
        result.export(trace)
    if json:

        def row(step: Any) -> dict[str, Any]:
            return asdict(step) | {"gap": step.gap, "limit_fraction": step.limit_fraction}

        show_json(
            {"runs": len(result), "steps": list(map(row, result.steps)), "bottleneck": row(result.bottleneck)}
        )
    else:
        _show_steps(result.steps if every else result.folded, None if every else _MOST_ROWS)
        total_ms = sum(step.measured_us for step in result.steps) / 1000
        show(f"One {what} takes {total_ms:,.2f} ms. {result.verdict()}")


def _show_steps(steps: Sequence["BrickTime"], most: int | None) -> None:
    """Print the steps. If there are too many, print the slowest, still in their order."""
    from hwrt.observe.profiling import HEADINGS

    slowest = {id(step) for step in sorted(steps, key=lambda step: -step.measured_us)[:most]}
    shown = [step for step in steps if id(step) in slowest]
    show_table(HEADINGS, [step.cells() for step in shown], figures=5, styles=[step.status for step in shown])
    if len(shown) < len(steps):
        rest = sum(step.share for step in steps if id(step) not in slowest)
        show(f"The other {len(steps) - len(shown):,} rows take {rest:.1%}. --all lists every step.")


async def _profile_decoder(model: "Model", count: int, decoded: int) -> "Profile":
    from hwrt.observe import Profile

    tokens, result = _exactly(model, count), Profile(decoded or 1000)
    with model.program.attach(result):
        await model.next_logprobs(tokens[:4], decoded=2)
        result.clear()
        for _ in range(1 if decoded else 3):
            await model.next_logprobs(tokens, decoded=decoded)
    return result


async def _profile_encoder(model: "Model", count: int, runs: int) -> "Profile":
    from hwrt.observe import Profile

    tokens, result = _exactly(model, count), Profile(runs)
    with model.program.attach(result):
        for _ in range(_WARM_UPS + runs):
            await model.encode([tokens])
    return result


def _exactly(model: "Model", count: int) -> list[int]:
    require(count <= model.context, f"{model.name} has a context of {model.context:,} tokens")
    return fixed_tokens(model, count)


def fixed_tokens(model: "Model", count: int) -> list[int]:
    """Return token ids that are the same on every machine, and need no tokenizer."""
    return [(7919 * at + 257) % model.vocab_size for at in range(min(count, model.context))]
