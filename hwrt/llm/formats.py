"""Open a model's files by their format."""

from collections.abc import Iterable
from pathlib import Path

from hwrt import Plugin
from hwrt.llm.checkpoint import Folder
from hwrt.llm.gguf.checkpoint import GgufFile
from hwrt.llm.stored import Checkpoint


def open_checkpoint(path: Path, plugins: Iterable[Plugin] = ()) -> Checkpoint:
    return Folder(path, plugins) if path.is_dir() else GgufFile(path)
