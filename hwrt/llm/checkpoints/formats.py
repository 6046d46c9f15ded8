"""Open a model's files by their format."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from hwrt import Plugin
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.checkpoints.checkpoint import ADAPTER_CONFIG, Folder, adapter_error
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.checkpoints.weights import expected_tensors
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.encoders.folder import EncoderFolder, is_encoder, transformer_folder
from hwrt.llm.encoders.gguf import EncoderGguf, is_gguf_encoder
from hwrt.llm.gguf.checkpoint import GgufFile, read_headers
from hwrt.llm.gguf.header import Header


def open_checkpoint(path: Path, plugins: Iterable[Plugin] = ()) -> Checkpoint | EncoderCheckpoint:
    if not path.is_dir():
        return _open_gguf(read_headers(path), plugins)
    refuse_adapter(path)
    if not is_encoder(path):
        return Folder(path, plugins)
    refuse_adapter(transformer_folder(path))
    return EncoderFolder(path, plugins)


def _open_gguf(
    headers: Sequence[Header], plugins: Iterable[Plugin], has_values: bool = True
) -> Checkpoint | EncoderCheckpoint:
    return (EncoderGguf if is_gguf_encoder(headers[0]) else GgufFile)(headers, plugins, has_values)


def check_headers(
    headers: Iterable[Header], plugins: Iterable[Plugin] = ()
) -> Architecture | EncoderArchitecture:
    """Refuse a model for what the headers of its parts show, without reading any tensor's values."""
    checkpoint = _open_gguf(list(headers), plugins, has_values=False)
    check_small_files(checkpoint)
    expected_tensors(checkpoint)
    return checkpoint.architecture


def check_small_files(checkpoint: Checkpoint | EncoderCheckpoint) -> None:
    """Refuse a model for any fault that shows without its weights, beyond those that opening it finds."""
    if isinstance(checkpoint, EncoderCheckpoint):
        checkpoint.read_vocabulary(str(checkpoint.path), checkpoint.own_context())
    else:
        checkpoint.read_vocabulary()


def refuse_adapter(folder: Path) -> None:
    """Refuse a model that has an adapter.

    transformers would apply it, so the weights beside it are not the model that is meant.
    """
    for name in (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"):
        if os.path.lexists(folder / name):
            raise adapter_error(folder, name)
