"""Open a model's files by their format."""

from collections.abc import Iterable
from pathlib import Path

from hwrt import Plugin
from hwrt.llm.checkpoint import Folder
from hwrt.llm.encoders.checkpoint import EncoderFolder, is_encoder
from hwrt.llm.gguf.checkpoint import GgufFile
from hwrt.llm.stored import Checkpoint


def open_checkpoint(path: Path, plugins: Iterable[Plugin] = ()) -> Checkpoint | EncoderFolder:
    if not path.is_dir():
        return GgufFile(path)
    return EncoderFolder(path) if is_encoder(path) else Folder(path, plugins)
