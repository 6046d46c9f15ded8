"""The blocking part of `load`: find the file, read it, edit its graph and parse it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hwrt import Config, HwrtError, InvalidInputError, ModelError
from hwrt.onnx.editing import edit
from hwrt.onnx.metadata import Metadata, metadata_of
from hwrt.onnx.model import Model
from hwrt.onnx.ports import printable
from hwrt.onnx.request import Request
from hwrt.onnx.wire import read_model


class Loaded(NamedTuple):
    model: Model
    metadata: Metadata
    path: Path | None


def read(request: Request, config: Config) -> Loaded:
    source = request.source
    found = source if isinstance(source, memoryview) else Path(os.path.expanduser(source))
    path = found if isinstance(found, Path) else None
    shown = printable(str(path)) if path else "the given bytes"
    with _blaming(shown, ModelError):
        file = read_model(found)
    metadata = metadata_of(file.proto)
    with _blaming(shown, InvalidInputError):
        edit(file.proto.graph, request, file.external)
    with _blaming(shown, ModelError):
        return Loaded(Model(path.name if path else "model.onnx", file, request.seed), metadata, path)


@contextmanager
def _blaming(model: str, kind: type[HwrtError]) -> Iterator[None]:
    try:
        yield
    except (ModelError, InvalidInputError) as error:
        raise kind(f"cannot load {model}: {error}") from error.__cause__
