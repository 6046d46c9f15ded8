"""Open a model's files by their format."""

import os
from collections.abc import Iterable
from pathlib import Path

from hwrt import Plugin
from hwrt.llm.checkpoints.checkpoint import ADAPTER_CONFIG, Folder, adapter_error
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.encoders.checkpoint import EncoderFolder, is_encoder, transformer_folder
from hwrt.llm.encoders.vocabulary import own_context, read_vocabulary
from hwrt.llm.gguf.checkpoint import GgufFile, read_headers


def open_checkpoint(path: Path, plugins: Iterable[Plugin] = ()) -> Checkpoint | EncoderFolder:
    if not path.is_dir():
        return GgufFile(read_headers(path), plugins)
    refuse_adapter(path)
    if not is_encoder(path):
        return Folder(path, plugins)
    refuse_adapter(transformer_folder(path))
    return EncoderFolder(path)


def check_small_files(checkpoint: Checkpoint | EncoderFolder) -> None:
    """Refuse a model for any fault that shows without its weights, beyond those that opening it finds."""
    if isinstance(checkpoint, EncoderFolder):
        read_vocabulary(checkpoint, str(checkpoint.path), own_context(checkpoint))
    else:
        checkpoint.read_vocabulary()


def refuse_adapter(folder: Path) -> None:
    """Refuse a model that has an adapter.

    transformers would apply it, so the weights beside it are not the model that is meant.
    """
    for name in (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"):
        if os.path.lexists(folder / name):
            raise adapter_error(folder, name)
