"""`hwrt top`."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from json import loads
from pathlib import Path
from typing import Annotated

import anyio
from typer import Argument, Option

import hwrt
from hwrt.bricks import require
from hwrt.cli.observing import fixed_tokens
from hwrt.cli.options import (
    Adapters,
    ConfigFile,
    Device,
    ExpertMemory,
    ExpertPolicy,
    ExpertRoutes,
    Weights,
    refuse_options,
)
from hwrt.cli.output import show_json, show_view
from hwrt.cli.running import load, with_runtime

_PROMPT_TOKENS, _ANSWER_TOKENS = 32, 224
_RATE_S = 1.0
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:]+\]):\d+(/.*)?")


def top(
    target: Annotated[
        str, Argument(metavar="MODEL|URL", help="A model to run, or the address of an `hwrt serve` to watch.")
    ],
    streams: Annotated[
        int, Option(min=1, max=64, help="Generations or calls of MODEL that run together.")
    ] = 1,
    seconds: Annotated[
        float | None, Option(min=0, help="End after this long. Default: at the key q.")
    ] = None,
    screenshot: Annotated[Path | None, Option(metavar="FILE", help="Save the last view as SVG.")] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="The server's key. Default: $HWRT_SERVE__API_KEY.")
    ] = None,
    device: Device = None,
    weights: Weights = None,
    adapter: Adapters = None,
    expert_memory: ExpertMemory = None,
    expert_policy: ExpertPolicy = None,
    expert_routes: ExpertRoutes = None,
    config: ConfigFile = None,
    json: Annotated[bool, Option("--json", help="Print the status of URL as one JSON value.")] = False,
) -> None:
    """Watch a server's devices, requests and routes, or a model's bricks against their budgets."""
    experts = {"expert_memory": expert_memory, "expert_policy": expert_policy, "expert_routes": expert_routes}
    if _HOST_AND_PORT.fullmatch(target) and not Path(target).exists():
        target = f"http://{target}"
    if target.lower().startswith(("http://", "https://")):
        require(
            streams == 1 and not (device or weights or adapter),
            "--streams, --device, --weights and --adapter are for a MODEL",
        )
        refuse_options("a URL", **experts)
        settings = hwrt.Config.load(config, serve={} if api_key is None else {"api_key": api_key})
        _watch_server(target, settings, seconds, screenshot, json)
        return
    require(not (json or api_key), "--json and --api-key are for a URL, such as http://127.0.0.1:8000")
    with _needing_viz():
        from hwrt.cli.top_screen import ModelTop

    async def main(rt: hwrt.Runtime) -> None:
        room = streams * (_PROMPT_TOKENS + _ANSWER_TOKENS)
        model = await load(rt, target, device, weights=weights, adapter=adapter, cache_tokens=room, **experts)
        prompt = fixed_tokens(model, _PROMPT_TOKENS)[: model.context // 2]
        await ModelTop(rt, model, seconds, screenshot).show_answers(prompt, _ANSWER_TOKENS, streams)

    with_runtime(main, config)


def _watch_server(
    url: str, config: hwrt.Config, seconds: float | None, screenshot: Path | None, json: bool
) -> None:
    from hwrt.cli.remote import Remote
    from hwrt.cli.top_views import server_view

    remote = Remote(url, config.serve.api_key)
    first, text = remote.read()
    if json:
        show_json(loads(text))
    elif screenshot is None and not sys.stdout.isatty():
        time.sleep(_RATE_S if seconds is None else seconds)
        show_view(server_view(remote.url, remote.read()[0], first))
    else:
        with _needing_viz():
            from hwrt.cli.top_screen import ServerTop
        anyio.run(ServerTop(remote, first, seconds, screenshot).show_server)


@contextmanager
def _needing_viz() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise hwrt.MissingExtraError("viz", error.name) from error
