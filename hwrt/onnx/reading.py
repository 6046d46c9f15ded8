"""The blocking part of `load`: find the file, read it, edit its graph and parse it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hwrt import Config, HwrtError, InvalidInputError, ModelError
from hwrt.onnx.editing import edit
from hwrt.onnx.finding import find
from hwrt.onnx.foreign import Takers
from hwrt.onnx.metadata import Metadata, metadata_of
from hwrt.onnx.model import Model
from hwrt.onnx.ports import printable
from hwrt.onnx.request import Request
from hwrt.onnx.wire import ModelFile, Source, read_model


class Loaded(NamedTuple):
    model: Model
    metadata: Metadata
    path: Path | None
    data_files: list[Path]


def read(request: Request, config: Config, takers: Takers, copies: bool = False) -> Loaded:
    """With `copies`, a model in the user's Hugging Face cache is first copied into hwrt's."""
    if isinstance(request.source, memoryview):
        path, file = None, _read_file(request.source)
    else:
        path, file = find(request, config, _read_file, copies)
    shown = _shown(path)
    metadata = metadata_of(file.proto)
    with _blaming(shown, InvalidInputError):
        edit(file.proto.graph, request, file.external)
    with _blaming(shown, ModelError):
        model = Model(path.name if path else "model.onnx", file, request.seed, takers)
    return Loaded(model, metadata, path, file.external.paths)


def _read_file(source: Source) -> ModelFile:
    with _blaming(_shown(source), ModelError):
        return read_model(source)


def _shown(source: Source | None) -> str:
    return printable(str(source)) if isinstance(source, Path) else "the given bytes"


@contextmanager
def _blaming(model: str, kind: type[HwrtError]) -> Iterator[None]:
    try:
        yield
    except (ModelError, InvalidInputError) as error:
        raise kind(f"cannot load {model}: {error}") from error.__cause__
