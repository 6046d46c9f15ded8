"""`hwrt serve`."""

import logging
import os
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import anyio
from typer import Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    Context,
    Device,
    ExpertMemory,
    ExpertPolicy,
    ExpertRoutes,
    Json,
    ModelNames,
    Weights,
    models_meant,
)
from hwrt.cli.output import note, show_json, size_text
from hwrt.cli.running import blaming, load, mixtures_among
from hwrt.hub.onnx_files import names_onnx

if TYPE_CHECKING:
    from hwrt.llm import Model


def serve(
    models: ModelNames = None,
    host: Annotated[str | None, Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: 8000. With 0, any free one.")] = None,
    name: Annotated[
        list[str] | None,
        Option(help="What clients call a model, once for each. Default: MODEL, or the end of its path."),
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="Require this key. Default: $HWRT_SERVE__API_KEY, or none.")
    ] = None,
    max_requests: Annotated[
        int | None, Option(min=1, help="Refuse requests past this many for one model. Default: 256.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(min=1, help="The size of the KV cache that requests share. Default: one context.")
    ] = None,
    access_log: Annotated[bool, Option("--access-log", help="Log a line for each request.")] = False,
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
    """Serve models over HTTP, with OpenAI's protocol."""
    from hwrt.serve import application
    from hwrt.serve.server import Listener

    given = {"host": host, "port": port, "api_key": api_key, "max_requests": max_requests}
    settings = hwrt.Config.load(
        config, serve={key: value for key, value in given.items() if value is not None}
    )
    if access_log:
        logging.getLogger("hwrt.serve").setLevel(logging.INFO)
    sources = _by_name(models_meant(_servable(models, settings), settings, adapter), name)
    experts = {"expert_memory": expert_memory, "expert_policy": expert_policy, "expert_routes": expert_routes}

    async def main(listener: Listener) -> None:
        async with hwrt.Runtime(settings) as rt:
            loaded, mixtures = {}, []
            if any(value is not None for value in experts.values()):
                mixtures = await mixtures_among(rt, list(dict.fromkeys(sources.values())))
            require(
                not (expert_routes and mixtures[1:]),
                "--expert-routes is for one mixture of experts. With several, give each its expert_routes "
                "in its [models.NAME] table",
            )
            for alias, source in sources.items():
                with blaming(alias):
                    loaded[alias] = await _load(
                        rt,
                        source,
                        device,
                        context,
                        weights=weights,
                        adapter=adapter,
                        cache_tokens=cache_tokens,
                        **(experts if source in mixtures else {}),
                    )
                    await _try_out(loaded[alias])

            def announce() -> None:
                for alias, model in loaded.items():
                    note(f"Serving {alias} at {listener.url}/v1, {_described(model)}")
                if json:
                    show_json({"url": listener.url, "models": list(loaded)})

            async with application(rt, loaded) as app:
                await listener.serve(app, announce)

    with closing(Listener(settings)) as listener:
        anyio.run(main, listener)


def _servable(given: list[str] | None, config: hwrt.Config) -> list[str]:
    """Return the given models, or else the config's without those in ONNX, for which there is no endpoint."""
    left_out = [name for name in given or config.models if names_onnx(name, config)]
    names = [name for name in given or config.models if name not in left_out]
    require(
        not left_out or (names and not given),
        f"hwrt serve takes no ONNX model, as such a file has no tokenizer: {', '.join(left_out)}. Name the "
        "model that it was exported from, or load it in an application of your own with hwrt.onnx.load",
    )
    for name in left_out:
        note(f"{name} is left out, as it is an ONNX model")
    return names


def _by_name(models: list[str], names: list[str] | None) -> dict[str, str]:
    names = names or [_public_name(model, models) for model in models]
    require(
        len(names) == len(models),
        f"give one --name for each model, in the same order: {len(models)}, not {len(names)}",
    )
    require(all(map(str.strip, names)), "a model's name cannot be empty")
    (commonest, count), *_ = Counter(map(str.casefold, names)).most_common(1)
    require(count == 1, f"two models are called {commonest}. Tell them apart with --name")
    return dict(zip(names, models, strict=True))


def _public_name(model: str, models: list[str]) -> str:
    """Choose the name that a model is served under.

    Clients see a model's name, so of an absolute path it has only enough to tell the models apart.
    """
    if not os.path.isabs(model):
        return model
    parts, others = Path(model).parts, [Path(each.casefold()).parts for each in models if each != model]
    for count in range(1, len(parts)):
        if all(other[-count:] != tuple(map(str.casefold, parts[-count:])) for other in others):
            return "/".join(parts[-count:])
    return model


async def _load(
    rt: hwrt.Runtime, source: str, device: str | None, context: int | None, **options: Any
) -> "Model":
    """Load one model.

    A model that cannot have so long a context is loaded as if the flag had not been given.
    """
    from hwrt.llm.load_plan import ContextLimitError

    try:
        return await load(rt, source, device, context=context, **options)
    except ContextLimitError as error:
        if context is None:
            raise
        note(f"--context is left out for one model: {error}")
    return await load(rt, source, device, **options)


async def _try_out(model: "Model") -> None:
    """Run a model once before it is served.

    The first pass is slow, and a model that cannot run fails here.
    """
    await (model.next_logprobs([0]) if model.kind == "generation" else model.encode([[0]]))


def _described(model: "Model") -> str:
    cache = f" and a KV cache of {model.activity().cache_tokens:,}" if model.kind == "generation" else ""
    text = (
        f"for {model.kind} on {', '.join(model.devices)}, with a context of {model.context:,} tokens{cache}"
    )
    if (experts := model.activity().experts) is None:
        return text
    held = f"{size_text(experts.memory)} of its {size_text(experts.total_bytes)} of experts"
    return f"{text}. It holds {held}, and the rest is on {experts.slow_tier}"
