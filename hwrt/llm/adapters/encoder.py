"""An encoder with adapters merged into it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hwrt import ModelError, Plugin
from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.config import ADAPTER_CONFIG
from hwrt.llm.adapters.merging import Tensors, merge, require_fit, stand_ins
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.checkpoints.checkpoint import CONFIG
from hwrt.llm.checkpoints.files import read_json
from hwrt.llm.encoders.folder import EncoderFolder, transformer_folder
from hwrt.llm.encoders.gguf import EncoderGguf
from hwrt.llm.encoders.modules import MODULES, read_modules
from hwrt.llm.encoders.tasks import saved_class, token_logits
from hwrt.llm.gguf.header import Header
from hwrt.llm.text.tokenizer_files import has_tokenizer

_LABELS = re.compile(r"(classifier(\.out_proj)?|score)\.weight")
_WORDS = re.compile(r"(.+\.)?(word_embeddings|tok_embeddings|embed_tokens)\.weight")


def brings_a_task(adapter: Adapter) -> bool:
    """Whether an adapter has a classifier or sentence-transformers' modules, which set a model's task."""
    return bool(adapter.config.head_class) or (adapter.folder / MODULES).exists()


def require_same_task(adapters: Sequence[Adapter], model: Path) -> None:
    for adapter in filter(brings_a_task, adapters):
        own = f"the task_type {adapter.config.task_type}" if adapter.config.head_class else f"a {MODULES}"
        raise ModelError(
            f"{adapter.folder} has {own}, but a GGUF file such as {model} keeps its own pooling and head. "
            "Load the base model from its safetensors files"
        )


class AdaptedEncoderFolder(EncoderFolder):
    """An encoder's folder and adapters, which may bring a classifier, modules and a tokenizer."""

    def __init__(self, path: Path, plugins: Iterable[Plugin], adapters: Sequence[Adapter]) -> None:
        self._adapters, transformer, changes = adapters, transformer_folder(path), dict[str, Any]()
        tokenizer, config = transformer, read_json(transformer / CONFIG)
        for adapter in adapters:
            changes |= _config_changes(adapter, config | changes)
            tokenizer = adapter.folder if has_tokenizer(adapter.folder) else tokenizer
            if (adapter.folder / MODULES).exists() or (adapter.config.head_class and read_modules(path)[1:]):
                path = adapter.folder
        super().__init__(path, plugins, transformer, tokenizer, changes)
        for adapter in adapters:
            if self.task.kind == "embedding" and _rows_of(adapter, _LABELS):
                raise ModelError(
                    f"{adapter.folder} has a classifier, but its {ADAPTER_CONFIG} does not say for what. "
                    "Set task_type to SEQ_CLS or TOKEN_CLS"
                )
        shapes = dict(self.weight_shapes())
        for _, weight in self.architecture.computed_weights():
            shapes |= weight.sources
        if token_logits(self.task.head):
            shapes[HEAD] = shapes[EMBEDDING]
        for adapter in adapters:
            require_fit(stand_ins(self.transformer, shapes), shapes, adapter, self.arranged, self.transformer)

    def files(self) -> list[Path]:
        return [*super().files(), *(file for adapter in self._adapters for file in adapter.files())]

    def transformer_tensors(self) -> Tensors:
        tensors, stage = super().transformer_tensors(), token_logits(self.task.head)
        if stage and stage.decoder.tie_word_embeddings and EMBEDDING in tensors:
            tensors.setdefault(HEAD, tensors[EMBEDDING])
        for adapter in self._adapters:
            tensors = merge(tensors, adapter, self.arranged, self.transformer)
        return tensors


class AdaptedEncoderGguf(EncoderGguf):
    """An encoder in GGUF, and adapters for its layers."""

    def __init__(
        self,
        headers: Sequence[Header],
        plugins: Iterable[Plugin],
        has_values: bool,
        adapters: Sequence[Adapter],
    ) -> None:
        super().__init__(headers, plugins, has_values)
        self._adapters, shapes = adapters, dict(self.weight_shapes())
        for adapter in adapters:
            require_fit(stand_ins(self.path, shapes), shapes, adapter, self.arranged, self.path)
            if _rows_of(adapter, _LABELS):
                raise ModelError(f"{adapter.folder} has a classifier, but {self.path} keeps its own head")

    def files(self) -> list[Path]:
        return [*super().files(), *(file for adapter in self._adapters for file in adapter.files())]

    def list_tensors(self) -> Tensors:
        tensors = super().list_tensors()
        for adapter in self._adapters:
            tensors = merge(tensors, adapter, self.arranged, self.path)
        return tensors


def _config_changes(adapter: Adapter, config: dict[str, Any]) -> dict[str, Any]:
    """Return what the adapter shows of the config with which the base model was opened for training."""
    changes: dict[str, Any] = {}
    if ending := adapter.config.head_class:
        changes["architectures"] = [re.sub(r"(Text)?Model$|For[A-Z]\w+$", ending, saved_class(config))]
    if tokens := _rows_of(adapter, _WORDS):
        changes["vocab_size"] = tokens
    if labels := _rows_of(adapter, _LABELS):
        own = read_json(adapter.folder / CONFIG, optional=True)
        candidates = (each.get("id2label") for each in (own, config))
        names = next((each for each in candidates if isinstance(each, dict) and len(each) == labels), None)
        problem = own.get("problem_type", config.get("problem_type"))
        changes |= {"num_labels": labels, "id2label": names, "problem_type": problem}
    return changes


def _rows_of(adapter: Adapter, pattern: re.Pattern[str]) -> int | None:
    whole = adapter.replaced | adapter.copies
    return next((tensor.shape[0] for name, tensor in whole.items() if pattern.fullmatch(name)), None)
