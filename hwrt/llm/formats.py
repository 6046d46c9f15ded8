"""Open a model's files by their format."""

from pathlib import Path

from hwrt.llm.checkpoint import Folder
from hwrt.llm.gguf.checkpoint import GgufFile
from hwrt.llm.stored import Checkpoint


def open_checkpoint(path: Path) -> Checkpoint:
    return Folder(path) if path.is_dir() else GgufFile(path)
