"""The arguments that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import hwrt
from hwrt.bricks import require
from hwrt.bricks.base import known_bricks
from hwrt.values.settings import suggest

MAX_TEXT_BYTES = 64 << 20


def _size(text: str) -> int:
    try:
        return hwrt.parse_size(text)
    except ValueError:
        raise BadParameter(f'{text!r:.80} is no size, such as 600MB or "1.5 GiB"') from None


ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE", help="A TOML file. Default: $HWRT_CONFIG.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
Device = Annotated[
    str | None, Option(help="A backend or a device's id, or several with commas. Default: automatic.")
]
Fallback = Annotated[
    bool, Option("--fallback", help="Run elsewhere the nodes of an ONNX file that the device cannot.")
]
Weights = Annotated[str | None, Option(help="float32, float16, bfloat16, q8_0 or q4_0. Default: as stored.")]
Adapters = Annotated[
    list[str] | None,
    Option("--adapter", help="A LoRA adapter to merge: a folder or a hub name. May be repeated."),
]
Context = Annotated[int | None, Option(help="The most tokens in a sequence. Default: the model's own.")]
ExpertMemory = Annotated[
    int | None,
    Option(
        metavar="SIZE",
        parser=_size,
        help="The memory for a mixture's experts, such as 4GiB. Default: what they need, or what is left.",
    ),
]
ExpertPolicy = Annotated[
    str | None,
    Option(
        metavar="POLICY",
        help="Which experts stay in memory: lrfu (default), lru, lfu, pinned, module:Class or file.py:Class.",
    ),
]
ExpertRoutes = Annotated[
    Path | None,
    Option(metavar="FILE", help="A recording from `hwrt routes --save`, whose experts are loaded first."),
]
ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A hub name, a folder, a GGUF file, or a model named in the config.")
]
ModelNames = Annotated[
    list[str] | None, Argument(metavar="[MODEL]...", help="Default: each model that the config names.")
]


def models_meant(given: list[str] | None, config: hwrt.Config, adapters: list[str] | None) -> list[str]:
    names = given or list(config.models)
    require(names, "name a MODEL, or give a config that has a [models.NAME] table")
    require(
        not (adapters and names[1:]),
        "--adapter is for one MODEL. With several, give each its adapter in its [models.NAME] table",
    )
    return names


def refuse_options(subject: str, **options: object) -> None:
    """Raise if any of these options was given, since they do not apply to this kind of work."""
    given = [
        name if name.isupper() else f"--{name.replace('_', '-')}"
        for name, value in options.items()
        if value is not None
    ]
    require(not given, f"{' and '.join(given)} cannot be used with {subject}")


def sizes_in(text: str) -> tuple[int, ...] | None:
    """Parse a shape such as 512x64 or (512, 64), if the text is one."""
    match = re.fullmatch(
        r"[(\[]?(\d{1,12}([x×,]\d{1,12})*,?)?[)\]]?", re.sub(r"\s*([x×,])\s*", r"\1", text.strip().lower())
    )
    return match and tuple(map(int, re.findall(r"\d+", text)))


def brick_named(name: str) -> type[hwrt.Brick]:
    """Find a brick in the catalogue, or else among those that have been imported, as a plugin's are."""
    others = (kind for kind in known_bricks() if not kind.__module__.startswith("hwrt."))
    kinds = {kind.__name__.lower(): kind for kind in others} | {
        key.lower(): kind
        for key, kind in vars(hwrt.bricks).items()
        if isinstance(kind, type) and issubclass(kind, hwrt.Brick) and kind is not hwrt.Brick
    }
    if name.lower() not in kinds:
        raise hwrt.InvalidInputError(
            f"{name!r} is no brick. {suggest(name, [kind.__name__ for kind in kinds.values()])}"
        )
    return kinds[name.lower()]


def read_text(path: Path) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise hwrt.InvalidInputError(f"{path} is larger than {MAX_TEXT_BYTES:,} bytes. Split it.")
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise hwrt.InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise hwrt.InvalidInputError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
