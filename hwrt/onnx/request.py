"""The arguments of `load`, joined with the config's and checked as far as that needs no file."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from hwrt import Config, InvalidInputError, ModelError
from hwrt.bricks import require


@dataclass(frozen=True)
class Request:
    """Which model to load, and what to change about it."""

    source: str | Path | memoryview
    """Only a string can be a hub name."""
    device: str | Sequence[str] | None
    revision: str | None
    outputs: tuple[str, ...] | None
    initializers: Mapping[str, Any]
    as_inputs: tuple[str, ...]
    seed: int | None
    progress: bool


def request_of(
    config: Config,
    model: Any,
    device: str | Sequence[str] | None = None,
    revision: Any = None,
    outputs: Any = None,
    initializers: Any = None,
    as_inputs: Any = None,
    seed: Any = None,
    progress: bool | None = None,
) -> Request:
    source, named = _source(model), config.models.get(model.lower()) if isinstance(model, str) else None
    if named:
        if unfit := named.language_keys:
            raise ModelError(f"models.{model.lower()} sets {unfit[0]}, which is not for an ONNX model")
        source, revision, device = named.source, revision or named.revision or None, device or named.device
        outputs, seed = named.outputs if outputs is None else outputs, named.seed if seed is None else seed
    require(revision is None or isinstance(revision, str), f"revision must be text, not {revision!r:.100}")
    require(revision is None or not isinstance(source, memoryview), "the bytes of a model have no revision")
    chosen = None if outputs is None else _names("outputs", outputs)
    require(chosen != (), "outputs is empty. Name at least one, or leave it out for the file's own")
    require(
        isinstance(initializers, Mapping | None),
        f"initializers is a dict of arrays by name, not a {type(initializers).__name__}",
    )
    replaced = _names("initializers", initializers or ())
    opened = _names("as_inputs", () if as_inputs is None else as_inputs)
    if both := sorted(set(replaced) & set(opened)):
        raise InvalidInputError(f"{both[0]!r:.200} is in both initializers and as_inputs. Choose one")
    constants = dict(initializers or {})
    if named:
        constants = {name: x for name, x in named.initializers.items() if name not in opened} | constants
        opened = (
            tuple(name for name in named.as_inputs if name not in replaced) if as_inputs is None else opened
        )
    require(
        seed is None or (isinstance(seed, Integral) and 0 <= int(seed) < 2**64),
        f"seed is an integer from 0 to 2**64 - 1, not {seed!r:.50}",
    )
    show = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    seed = None if seed is None else int(seed)
    return Request(source, device, revision, chosen, constants, opened, seed, show)


def _source(model: Any) -> str | Path | memoryview:
    if isinstance(model, str):
        return model
    if isinstance(model, os.PathLike):
        return Path(os.fsdecode(model))
    if isinstance(model, bytes | bytearray | memoryview):
        require(memoryview(model).c_contiguous, "the bytes of a model must be contiguous")
        return memoryview(model)
    methods = (name for name in ("SerializeToString", "read") if hasattr(model, name))
    advice = next((f". Pass its {name}()" for name in methods), "")
    raise InvalidInputError(
        f"load takes the path, the name or the bytes of an ONNX file, not a {type(model).__name__}{advice}"
    )


def _names(option: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    require(all(isinstance(name, str) for name in names), f"{option} takes names, not {names!r:.100}")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidInputError(f"{option} names {twice[0]!r:.200} twice")
    return names
