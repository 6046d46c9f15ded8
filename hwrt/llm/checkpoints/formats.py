"""Open a model's files by their format."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hwrt import Plugin
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.decoder import AdaptedDecoder
from hwrt.llm.adapters.encoder import (
    AdaptedEncoderFolder,
    AdaptedEncoderGguf,
    brings_a_task,
    require_same_task,
)
from hwrt.llm.adapters.files import has_adapter
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.checkpoints.checkpoint import Folder
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.checkpoints.weights import expected_tensors
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.encoders.folder import EncoderFolder, is_encoder, transformer_folder
from hwrt.llm.encoders.gguf import EncoderGguf, is_gguf_encoder
from hwrt.llm.gguf.checkpoint import GgufFile, read_headers
from hwrt.llm.gguf.header import Header


def open_checkpoint(
    path: Path, plugins: Iterable[Plugin] = (), adapters: Sequence[Adapter] = ()
) -> Checkpoint | EncoderCheckpoint:
    """Open a model with these adapters. As in transformers, one in its own folder is applied too."""
    if not path.is_dir():
        return _open_gguf(read_headers(path), plugins, adapters)
    for folder in dict.fromkeys((path, transformer_folder(path))):
        if has_adapter(folder):
            adapters, _ = with_adapter_in(folder, adapters)
    if not (is_encoder(path) or any(map(brings_a_task, adapters))):
        return _adapted(Folder(path, plugins), adapters)
    return AdaptedEncoderFolder(path, plugins, adapters) if adapters else EncoderFolder(path, plugins)


def with_adapter_in(folder: Path, adapters: Sequence[Adapter]) -> tuple[list[Adapter], Adapter]:
    """Return the adapters with that of `folder` first, unless it is among them, and also that one."""
    if own := next((each for each in adapters if each.folder.samefile(folder)), None):
        return list(adapters), own
    return [own := Adapter(folder), *adapters], own


def _open_gguf(
    headers: Sequence[Header], plugins: Iterable[Plugin], adapters: Sequence[Adapter], has_values: bool = True
) -> Checkpoint | EncoderCheckpoint:
    require_same_task(adapters, headers[0].path)
    if not is_gguf_encoder(headers[0]):
        return _adapted(GgufFile(headers, plugins, has_values), adapters)
    if adapters:
        return AdaptedEncoderGguf(headers, plugins, has_values, adapters)
    return EncoderGguf(headers, plugins, has_values)


def _adapted(checkpoint: Checkpoint, adapters: Sequence[Adapter]) -> Checkpoint:
    for adapter in adapters:
        checkpoint = AdaptedDecoder(checkpoint, adapter)
    return checkpoint


def check_headers(
    headers: Iterable[Header], plugins: Iterable[Plugin] = (), adapters: Sequence[Adapter] = ()
) -> Architecture | EncoderArchitecture:
    """Refuse a model for what the headers of its parts show, without reading any tensor's values."""
    checkpoint = _open_gguf(list(headers), plugins, adapters, has_values=False)
    check_small_files(checkpoint)
    expected_tensors(checkpoint)
    return checkpoint.architecture


def check_small_files(checkpoint: Checkpoint | EncoderCheckpoint) -> None:
    """Refuse a model for any fault that shows without its weights, beyond those that opening it finds."""
    if isinstance(checkpoint, EncoderCheckpoint):
        checkpoint.read_vocabulary(str(checkpoint.path), checkpoint.own_context())
    else:
        checkpoint.read_vocabulary()
