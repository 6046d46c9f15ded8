"""`hwrt serve`."""

import logging
from contextlib import closing
from typing import Annotated

import anyio
from typer import Option

import hwrt
from hwrt.cli.options import ConfigFile, Context, Device, Json, ModelName, Weights
from hwrt.cli.output import note, show_json
from hwrt.cli.running import load


def serve(
    model: ModelName,
    host: Annotated[str | None, Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: 8000. With 0, any free one.")] = None,
    name: Annotated[str | None, Option(help="What clients call the model. Default: MODEL.")] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="Require this key. Default: $HWRT_SERVE__API_KEY, or none.")
    ] = None,
    max_requests: Annotated[
        int | None, Option(min=1, help="Refuse requests past this many unfinished ones. Default: 256.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(min=1, help="The size of the KV cache that requests share. Default: one context.")
    ] = None,
    access_log: Annotated[bool, Option("--access-log", help="Log a line for each request.")] = False,
    device: Device = None,
    weights: Weights = None,
    context: Context = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Serve a model over HTTP, with OpenAI's protocol."""
    from hwrt.serve import application
    from hwrt.serve.server import Listener

    given = {"host": host, "port": port, "api_key": api_key, "max_requests": max_requests}
    settings = hwrt.Config.load(
        config, serve={key: value for key, value in given.items() if value is not None}
    )
    if access_log:
        logging.getLogger("hwrt.serve").setLevel(logging.INFO)
    name = name or model

    async def main(listener: Listener) -> None:
        async with hwrt.Runtime(settings) as rt:
            loaded = await load(
                rt, model, device, weights=weights, context=context, cache_tokens=cache_tokens
            )
            await loaded.next_logprobs([0])  # The first pass is slow, and a model that cannot run fails here.

            def announce() -> None:
                note(
                    f"Serving {name} at {listener.url}/v1, on {', '.join(loaded.devices)}, with a context of "
                    f"{loaded.context:,} tokens and a KV cache of {loaded.activity().cache_tokens:,}"
                )
                if json:
                    show_json({"url": listener.url, "models": [name]})

            async with application(rt, {name: loaded}) as app:
                await listener.serve(app, announce)

    with closing(Listener(settings)) as listener:
        anyio.run(main, listener)
