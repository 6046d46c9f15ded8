"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE", help="A TOML file. Default: $HWRT_CONFIG.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
Device = Annotated[str | None, Option(help="A backend's name or a device's id. Default: automatic.")]
Weights = Annotated[str | None, Option(help="float32, float16, bfloat16 or q8_0. Default: as stored.")]
Context = Annotated[int | None, Option(help="The most tokens in a sequence. Default: the model's own.")]
ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A hub name, a folder, or a model named in the config.")
]
