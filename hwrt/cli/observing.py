"""`hwrt parity` and `hwrt profile`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.options import ConfigFile, Device, Json, ModelName, Weights
from hwrt.cli.output import note, show, show_json, show_table
from hwrt.cli.running import UNCHECKED, load, several, with_runtime

if TYPE_CHECKING:
    from hwrt.llm import Model
    from hwrt.observe import Profile

_PARITY_TOKENS = 40
"""More than a page of the KV cache."""


def parity(
    model: ModelName,
    prompt: Annotated[str | None, Argument(help="A text, run as it is. Default: 40 fixed tokens.")] = None,
    device: Device = None,
    against: Annotated[
        str | None, Option(help="Another device, or a stored trace. Default: one that runs the references.")
    ] = None,
    decode: Annotated[int, Option(min=0, help="How many of the last tokens pass one at a time.")] = 2,
    tolerance: Annotated[
        float | None, Option(min=0, help="The distance that counts as drift. Default: 0.14.")
    ] = None,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Exit with 0 if steps only inherit drift, or flip near ties.")
    ] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Store the trace of --device.")] = None,
    weights: Weights = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Name the first step at which two devices part. Exits with 1 if there is one."""
    from hwrt.observe import BrickTracer, trace_model
    from hwrt.observe.parity import DRIFT

    async def trace_on(rt: hwrt.Runtime, name: str | None) -> tuple[str, BrickTracer]:
        room = _PARITY_TOKENS if prompt is None else len(prompt.encode(errors="replace")) + 8
        loaded = await load(rt, model, name, weights=weights, cache_tokens=room)
        note(f"Tracing on {loaded.device_id}")
        try:
            tracer = await trace_model(
                rt, loaded, fixed_tokens(loaded, _PARITY_TOKENS) if prompt is None else prompt, decode
            )
        except hwrt.ComputeError as error:
            note(f"A kernel of {loaded.device_id} fails: {error}")
            raise Exit(1) from None
        await loaded.close()
        return loaded.device_id, tracer

    async def trace_both(rt: hwrt.Runtime) -> tuple[tuple[str, BrickTracer], tuple[str, BrickTracer]]:
        known = {name for each in rt.inventory() for name in (each.id, each.backend)}
        stored = None
        if against and against.lower() not in known and (Path(against).suffix or os.path.exists(against)):
            stored = against, BrickTracer.load(against)
        elif against:
            await rt.place(lambda: None, device=several(against))
        first = await trace_on(rt, device)
        if save:
            first[1].save(save)
        others = sorted(
            rt.devices,
            key=lambda each: (each.device_id == first[0], "reference" not in each.capabilities.features),
        )
        return first, stored or await trace_on(rt, against or others[0].device_id)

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


def profile(
    model: ModelName,
    prompt: Annotated[int, Option(min=1, help="Tokens to prefill.")] = 128,
    generate: Annotated[int, Option(min=0, help="Tokens to decode. With 0, the prefill is profiled.")] = 32,
    every: Annotated[bool, Option("--all", help="List each layer's steps, not their sums.")] = False,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a JSON trace for Perfetto.")] = None,
    device: Device = None,
    weights: Weights = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Time each brick of a model against its budget and its device's limit, and name the bottleneck."""
    from hwrt.observe import Profile
    from hwrt.observe.profiling import HEADINGS

    async def measure(rt: hwrt.Runtime) -> "Profile":
        loaded = await load(rt, model, device, weights=weights, cache_tokens=prompt + generate)
        tokens, result = fixed_tokens(loaded, prompt + generate), Profile(generate or 1000)
        require(len(tokens) == prompt + generate, f"{loaded.name} has a context of {loaded.context:,} tokens")
        with loaded.program.attach(result):
            await loaded.next_logprobs(tokens[:4], decoded=2)
            result.clear()
            for _ in range(1 if generate else 3):
                await loaded.next_logprobs(tokens, decoded=generate)
        return result

    result = with_runtime(measure, config, **UNCHECKED)
    if trace:
        result.export(trace)
    if json:

        def row(step: Any) -> dict[str, Any]:
            return asdict(step) | {"gap": step.gap, "limit_fraction": step.limit_fraction}

        show_json(
            {"runs": len(result), "steps": list(map(row, result.steps)), "bottleneck": row(result.bottleneck)}
        )
    else:
        steps = result.steps if every else result.folded
        show_table(
            HEADINGS, [step.cells() for step in steps], figures=5, styles=[step.status for step in steps]
        )
        total_ms = sum(step.measured_us for step in steps) / 1000
        show(f"One {'decode' if generate else 'prefill'} pass takes {total_ms:,.2f} ms. {result.verdict()}")


def fixed_tokens(model: "Model", count: int) -> list[int]:
    """The same on every machine, and for a model without a tokenizer."""
    return [(7919 * at + 257) % model.vocab_size for at in range(min(count, model.context))]
