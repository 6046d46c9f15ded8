"""`hwrt run`, `hwrt score` and `hwrt bench`."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import hwrt
from hwrt.cli import expert_report
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    Context,
    Device,
    ExpertMemory,
    ExpertPolicy,
    ExpertRoutes,
    Json,
    ModelName,
    Weights,
    read_text,
)
from hwrt.cli.output import note, show, show_json, show_table
from hwrt.cli.running import load_generator, measure_only_to_choose, plan_generator, with_runtime

if TYPE_CHECKING:
    from hwrt.llm import Model


def run(
    model: ModelName,
    prompt: Annotated[str, Argument(help="What the user says.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 256,
    temperature: Annotated[
        float | None, Option(help="Sample. Default: greedy, or 1 with --top-k or --top-p.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the likeliest that reach this mass.")] = None,
    seed: Annotated[int | None, Option(help="Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    device: Device = None,
    weights: Weights = None,
    adapter: Adapters = None,
    context: Context = None,
    expert_memory: ExpertMemory = None,
    expert_policy: ExpertPolicy = None,
    expert_routes: ExpertRoutes = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Stream a model's answer to a prompt."""

    async def answer(loaded: "Model") -> None:
        generation = loaded.generate(
            prompt if raw else [{"role": "user", "content": prompt}],
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
        )
        times = [time.perf_counter()]
        async for piece in generation:
            times.append(time.perf_counter())
            if not json:
                show(piece.text, end="")
        count = len(generation.tokens)
        rate = (count - 1) / (times[-1] - times[1]) if count > 1 else count / (time.perf_counter() - times[0])
        if json:
            fields = ("text", "prompt_tokens", "tokens", "logprobs", "finish_reason")
            experts = expert_report.as_json(loaded, has_decoded=loaded.activity().generated_tokens > 1)
            show_json(
                {f: getattr(generation, f) for f in fields}
                | {"device": loaded.device_id, "tokens_per_s": rate, "experts": experts}
            )
        else:
            show("")
            cut = ", cut at the limit" if generation.finish_reason == "length" else ""
            speed = f"{count} tokens on {loaded.device_id}{cut}: {rate:.1f} tokens/s"
            note(", ".join(filter(None, [speed, expert_report.as_text(loaded)])))

    async def main(rt: hwrt.Runtime) -> None:
        from hwrt.llm.loading import load_for_one_answer

        measure_only_to_choose(rt, device)
        plan = await plan_generator(
            rt,
            model,
            device,
            weights=weights,
            adapter=adapter,
            context=context,
            expert_memory=expert_memory,
            expert_policy=expert_policy,
            expert_routes=expert_routes,
        )
        async with load_for_one_answer(rt, plan) as loaded:
            await answer(loaded)

    with_runtime(main, config)


def score(
    model: ModelName,
    file: Annotated[Path, Argument(help="One UTF-8 text.")],
    device: Device = None,
    weights: Weights = None,
    adapter: Adapters = None,
    context: Context = None,
    expert_memory: ExpertMemory = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Measure how well a model predicts a text."""
    text = read_text(file)

    async def report(loaded: "Model") -> None:
        result = await loaded.score(text)
        if json:
            show_json({"perplexity": result.perplexity, **asdict(result), "device": loaded.device_id})
        else:
            show(f"{loaded.device_id}: perplexity {result.perplexity:.4f}, {len(result.tokens):,} tokens")

    _with_model(
        report,
        config,
        model,
        device=device,
        weights=weights,
        adapter=adapter,
        context=context,
        expert_memory=expert_memory,
    )


def bench(
    model: ModelName,
    prompt: Annotated[int, Option(help="Tokens to prefill.")] = 512,
    generate: Annotated[int, Option(help="Tokens to decode in each stream.")] = 128,
    depth: Annotated[int, Option(help="Tokens in the cache before decoding.")] = 0,
    streams: Annotated[int, Option(help="Sequences that decode together.")] = 1,
    repeat: Annotated[int, Option(help="Each figure is the median of this many.")] = 3,
    device: Device = None,
    weights: Weights = None,
    adapter: Adapters = None,
    expert_memory: ExpertMemory = None,
    expert_policy: ExpertPolicy = None,
    expert_routes: ExpertRoutes = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Measure a model's tokens a second."""
    from hwrt.llm import speed

    work = speed.Workload(prompt, generate, depth, streams, repeat)

    async def report(loaded: "Model") -> None:
        figures = asdict(await speed.measure(loaded, work))
        if json:
            experts = expert_report.as_json(loaded, has_decoded=True)
            show_json(figures | asdict(work) | {"device": loaded.device_id, "experts": experts})
        else:
            rows = [(name.removesuffix("_tokens_per_s"), f"{value:,.1f}") for name, value in figures.items()]
            show_table((loaded.device_id, "tokens/s"), rows)
            if summary := expert_report.as_text(loaded):
                show(f"In decode and generate: {summary}")

    _with_model(
        report,
        config,
        model,
        device=device,
        weights=weights,
        adapter=adapter,
        cache_tokens=work.cache_tokens,
        expert_memory=expert_memory,
        expert_policy=expert_policy,
        expert_routes=expert_routes,
    )


def _with_model(
    use: Callable[["Model"], Awaitable[None]], config: Path | None, name: str, **options: Any
) -> None:
    async def main(rt: hwrt.Runtime) -> None:
        await use(await load_generator(rt, name, **options))

    with_runtime(main, config)
