"""A folder of safetensors files, with transformers' config and tokenizer."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hwrt import Array, ModelError, Plugin, Spec
from hwrt.llm.architectures import architecture_of
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.architectures.multimodal import is_multimodal, keep_text_model, text_config
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.files import damaged, read_json, require_content, validated
from hwrt.llm.checkpoints.generation_config import GenerationConfig
from hwrt.llm.checkpoints.reading import read_bytes
from hwrt.llm.checkpoints.stored import Checkpoint, unused_tensor
from hwrt.llm.checkpoints.tensor import StoredTensor
from hwrt.llm.text.tokenizer import Tokenizer
from hwrt.llm.text.tokenizer_files import has_tokenizer, read_tokenizer

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"

ONNX_ADVICE = (
    "Give an ONNX model to hwrt.onnx.load, or to hwrt prepare, profile, parity or explain. "
    "To work with text, name the model that it was exported from"
)

_OTHER_FORMATS = {
    "*pytorch_model*.bin": "hwrt reads no pickles: load it in transformers, and call save_pretrained",
    "*.onnx": ONNX_ADVICE,
}
_COMPUTED = "rotary_emb.inv_freq"
"""Ends the name of a tensor that old checkpoints store, and that transformers computes anew."""
_DTYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Folder(Checkpoint):
    """A decoder's files in the layout of transformers."""

    described_by = CONFIG

    def __init__(self, path: Path, plugins: Iterable[Plugin] = ()) -> None:
        self.path = path
        config = read_json(path / CONFIG)
        self.architecture = architecture_of(config, path / CONFIG, plugins)
        self._is_multimodal = is_multimodal(config)
        # Before generation_config.json existed, its settings were kept in config.json.
        source = path / (GENERATION_CONFIG if (path / GENERATION_CONFIG).exists() else CONFIG)
        self.generation = read_generation_config(source, self.architecture.vocab_size)

    def files(self) -> list[Path]:
        return [self.path / name for name in (CONFIG, *shard_names(self.path))]

    def list_tensors(self) -> dict[str, StoredTensor]:
        stored = list_safetensors(self.path)
        return self._arranged(stored, stored).tensors()

    def _arranged(self, names: Iterable[str], stored: Mapping[str, StoredTensor]) -> Arrangement:
        tensors = Arrangement(self.path, (n for n in names if not n.endswith(_COMPUTED)), stored.__getitem__)
        if self._is_multimodal:
            keep_text_model(tensors)
        self.architecture.arrange_safetensors(tensors)
        return tensors

    def check_index(self) -> None:
        """Refuse a sharded model whose index shows a tensor too many or too few, without opening a shard."""
        if not (is_index(name := weights_name(self.path)) and (self.path / name).exists()):
            return
        stored = self._arranged(_weight_map(self.path / name), {}).stored_names()
        if self.architecture.tie_word_embeddings and stored.keys() & {EMBEDDING, HEAD}:
            stored |= {EMBEDDING: EMBEDDING, HEAD: HEAD}
        for weight, _ in self.weight_shapes():
            if stored.pop(weight, None) is None:
                raise self.missing_tensor(weight)
        if stored:
            raise unused_tensor(self.path, next(iter(stored.values())), self.described_by)

    def read_vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        tokenizer, its_eos = read_tokenizer(self.path) if has_tokenizer(self.path) else (None, None)
        # A chat model without a generation_config.json may name the end of its turn only in its tokenizer.
        eos = eos_tokens_in(self.path / GENERATION_CONFIG) or ([] if its_eos is None else [its_eos])
        return tokenizer, frozenset([*eos, *eos_tokens_in(self.path / CONFIG)])


def read_generation_config(path: Path, vocab_size: int) -> GenerationConfig:
    ours = {"vocab_size": vocab_size, "repetition_window": None}
    return validated(GenerationConfig, read_json(path) | ours, path)


def eos_tokens_in(path: Path) -> list[int]:
    """Return the `eos_token_id` of a config.json or a generation_config.json, if there is one."""
    settings = read_json(path, optional=True)
    value = settings.get("eos_token_id")
    if value is None and is_multimodal(settings):
        value = text_config(settings).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(id, int) for id in ids):
        raise ModelError(f"{path}: eos_token_id must be an id or a list of ids, not {value!r}")
    return ids


@dataclass(frozen=True)
class SafetensorsTensor(StoredTensor):
    """A tensor in a safetensors file."""

    format: str
    offset: int

    @property
    def spec(self) -> Spec:
        if self.format not in _DTYPES:
            raise ModelError(
                f"{self.path}: {self.name} is stored as {self.format}, which hwrt does not implement"
            )
        return Spec(self.shape, _DTYPES[self.format])

    @property
    def holds_bytes(self) -> bool:
        return self.format == "U8"

    @property
    def storage(self) -> np.dtype[Any]:
        """The type of its values in the file."""
        if self.holds_bytes:
            return np.dtype(np.uint8)
        return np.dtype(np.float64) if self.format == "F64" else self.spec.dtype.storage

    def read(self, rows: range) -> Array:
        rows, storage = range(self.shape[0])[rows.start : rows.stop], self.storage
        row_bytes = math.prod(self.shape[1:]) * storage.itemsize
        data = read_bytes(self.path, self.offset + rows.start * row_bytes, len(rows) * row_bytes, self.name)
        return data.view(storage).reshape(len(rows), *self.shape[1:])


def list_safetensors(folder: Path) -> dict[str, StoredTensor]:
    names = shard_names(folder)
    if names == [SINGLE_FILE] and not (folder / SINGLE_FILE).exists():
        files = [*folder.glob("*"), *folder.glob("onnx/*")]
        raise no_weights(str(folder), [file.relative_to(folder).as_posix() for file in files])
    return {name: tensor for file in names for name, tensor in tensors_in_file(folder / file).items()}


def tensors_in_file(path: Path) -> dict[str, SafetensorsTensor]:
    require_content(path)
    try:
        with safe_open(
            path, "np"
        ) as checked:  # The library checks the header, but does not tell its offsets.
            names = checked.keys()
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        entries = ((name, header[name]) for name in names)
        return {
            name: SafetensorsTensor(
                name, path, tuple(x["shape"]), x["dtype"], 8 + size + x["data_offsets"][0]
            )
            for name, x in entries
        }
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(path, str(error)) from None


def has_safetensors(folder: Path) -> bool:
    return any((folder / name).exists() for name in weight_candidates(folder))


def no_weights(where: str, files: Iterable[str]) -> ModelError:
    """Says what to do with the weights that a folder or a repository has instead."""
    message, shortest_first = f"{where} has no {SINGLE_FILE}, {INDEX} or GGUF file", sorted(files, key=len)
    for pattern, advice in _OTHER_FORMATS.items():
        if found := next((file for file in shortest_first if fnmatch(file.lower(), pattern)), None):
            return ModelError(f"{message}. It has {found}. {advice}")
    return ModelError(message)


def shard_names(folder: Path) -> list[str]:
    """Return the safetensors files that transformers would read, relative to `folder`."""
    name = weights_name(folder)
    return shards_in(folder / name) if is_index(name) else [name]


def weights_name(folder: Path) -> str:
    candidates = weight_candidates(folder)
    return next((name for name in candidates if (folder / name).exists()), candidates[0])


def weight_candidates(folder: Path) -> list[str]:
    """List the files that may hold the weights.

    The first of these files that exists holds the weights, or is the index of their shards.
    """
    path = folder / CONFIG
    if (named := read_json(path, optional=True).get("transformers_weights")) is None:
        return [SINGLE_FILE, INDEX]
    if not (isinstance(named, str) and named.removesuffix(".index.json").endswith(".safetensors")):
        raise ModelError(f"{path}: transformers_weights is {named!r}, which is no safetensors file or index")
    return [_within_folder(named, f"{path}: transformers_weights")]


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def shards_in(index: Path) -> list[str]:
    return sorted({_within_folder(name, str(index)) for name in _weight_map(index).values()})


def _weight_map(index: Path) -> dict[str, Any]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map")
    return weight_map


def _within_folder(name: object, subject: str) -> str:
    if isinstance(name, str) and name.isprintable():
        path = PureWindowsPath(name)  # It splits at either slash, and knows drives.
        if path.parts and not path.anchor and ".." not in path.parts:
            return path.as_posix()
    raise ModelError(f"{subject} names {name!r}, which is not a file in the model's own folder")
