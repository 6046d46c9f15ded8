"""An encoder's folder, as transformers or sentence-transformers wrote it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from hwrt import ModelError
from hwrt.llm.architectures.encoders import ENCODERS
from hwrt.llm.architectures.encoders.bert import WORDS
from hwrt.llm.checkpoints.checkpoint import SINGLE_FILE, list_safetensors, shard_names
from hwrt.llm.checkpoints.files import read_json, validated
from hwrt.llm.checkpoints.stored import StoredTensor, WeightFiles
from hwrt.llm.encoders import modules, stages
from hwrt.llm.encoders.modules import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS, read_modules
from hwrt.llm.text.tokenizer_config import read_settings
from hwrt.llm.text.tokenizer_files import choose_class, find_template

_SPARE = re.compile(
    r"(pooler|cls|lm_head|classifier|pre_classifier|vocab_(transform|layer_norm|projector))\..+"
    r"|embeddings\.(position_ids|token_type_ids)"
)
"""Heads for other tasks, and buffers that only count."""
_WITHOUT_A_TASK = ("Model", "ForMaskedLM", "ForPreTraining")
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}


def transformer_folder(folder: Path) -> Path:
    """Find the transformer's folder.

    Early versions of sentence-transformers gave the transformer a folder of its own.
    """
    listed = read_modules(folder)
    return folder / listed[0].folder if listed else folder


def is_encoder(folder: Path) -> bool:
    if isinstance(model_type := read_json(folder / "config.json", optional=True).get("model_type"), str):
        return model_type in ENCODERS
    return (folder / MODULES).exists()


class EncoderFolder(WeightFiles):
    """An encoder's files: its transformer, and the modules around it."""

    described_by = "config.json"

    def __init__(self, path: Path) -> None:
        self.path, self.transformer, self._modules = path, transformer_folder(path), read_modules(path)
        self._config_path = self.transformer / "config.json"
        config = read_json(self._config_path)
        if not isinstance(model_type := config.get("model_type"), str) or model_type not in ENCODERS:
            raise ModelError(
                f"{self._config_path}: model_type is {model_type!r}, and the encoders that hwrt implements "
                f"are: {', '.join(ENCODERS)}"
            )
        self.architecture = validated(ENCODERS[model_type], config, self._config_path)
        self.settings, self.text_settings = self._read_settings()
        self.tokenizer_settings = read_settings(self.transformer, self.text_settings.tokenizer_overrides())
        self._check_tokenizer()
        self.prompts = {name: text or "" for name, text in self.settings.prompts.items()}
        if (default := self.settings.default_prompt_name) not in (None, *self.prompts):
            raise ModelError(f"{path / MODEL_SETTINGS}: default_prompt_name {default!r} is not in prompts")
        self.kind, self.head = self._find_head(config)

    def files(self) -> list[Path]:
        small = [self.path / MODULES, self.path / MODEL_SETTINGS]
        small += [self.path / module.folder / "config.json" for module in self._modules[1:]]
        small += [*self.transformer.glob("*.json"), self.transformer / "vocab.txt"]
        weights = [self.path / each.folder / SINGLE_FILE for each in self._modules if each.has_weights]
        shards = [self.transformer / name for name in shard_names(self.transformer)]
        return [*sorted({path for path in small if path.is_file()}), *weights, *shards]

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from self.architecture.weight_shapes()
        yield from self.head.weight_shapes().items()

    def list_tensors(self) -> dict[str, StoredTensor]:
        tensors, of_head = {}, self.head.weight_shapes()
        for name, tensor in list_safetensors(self.transformer).items():
            part, _, ending = name.removeprefix(self.architecture.prefix).rpartition(".")
            name = f"{part}.{_OLD_ENDINGS.get(ending, ending)}"
            if name in of_head or not _SPARE.fullmatch(name):
                tensors[name] = tensor
        for module in self._modules:
            stored = list_safetensors(self.path / module.folder) if module.has_weights else {}
            tensors |= {f"{module.folder}/{name}": tensor for name, tensor in stored.items()}
        return tensors

    def is_delicate(self, name: str) -> bool:
        """Whether a matrix stays float32.

        Only the words and the layers are large enough to be worth narrowing.
        """
        return name != WORDS and not name.startswith(self.architecture.layers)

    def _read_settings(self) -> tuple[modules.ModelSettings, modules.TransformerSettings]:
        """Read the transformer's settings.

        sentence-transformers obeys its own files only beside a modules.json. A call may name a prompt.
        """
        settings = modules.read_settings(modules.ModelSettings, self.path / MODEL_SETTINGS)
        if not self._modules:
            kept = modules.ModelSettings(model_type=settings.model_type, prompts=settings.prompts)
            return kept, modules.TransformerSettings()
        candidates = (self.transformer / name for name in TRANSFORMER_SETTINGS)
        return settings, modules.read_settings(modules.TransformerSettings, *candidates)

    def _check_tokenizer(self) -> None:
        choose_class(self.tokenizer_settings)
        template, path = find_template(self.tokenizer_settings)
        if template and not self._modules:
            raise ModelError(
                f"{path} has a chat_template, which sentence-transformers would put around each text. "
                "hwrt does not implement that for an encoder. If the model takes plain texts, remove it"
            )

    def _find_head(self, config: dict[str, Any]) -> tuple[Literal["embedding", "reranking"], stages.Head]:
        names, hidden = config.get("architectures") or ["Model"], self.architecture.hidden_size
        task = str(names[0] if isinstance(names, list) else names)
        if len(self._modules) > 1:
            gives_scores = self.settings.model_type == "CrossEncoder"
            head = modules.read_head(self.path, self._modules[1:], hidden, gives_scores)
            if not gives_scores:
                return "embedding", head
        elif task.endswith("ForSequenceClassification"):
            first, activation, second = self.architecture.classifier
            named = config.get("id2label")
            labels = len(named) if isinstance(named, dict) else config.get("num_labels", 2)
            steps = stages.Dense(first, (hidden, hidden)), stages.Activation(activation)
            head = stages.Head(("cls",), (*steps, stages.Dense(second, (1, hidden))), labels)
        elif task.endswith(_WITHOUT_A_TASK) and self.settings.model_type != "CrossEncoder":
            return "embedding", stages.Head(("mean",), (), hidden)
        else:
            raise ModelError(
                f"{self._config_path}: architectures has {task!r}, whose head hwrt does not implement. "
                "An encoder embeds, or reranks as a ...ForSequenceClassification"
            )
        if head.width != 1:
            raise ModelError(
                f"{self.path} classifies into {head.width!r} labels, and hwrt reranks only with one score"
            )
        return "reranking", replace(head, stages=(*head.stages, *self._score_activation(config)), width=1)

    def _score_activation(self, config: dict[str, Any]) -> list[stages.Stage]:
        """Find a reranker's activation. It has been kept in three places, of which the newest counts."""
        if self.settings.activation_fn:
            return modules.activation(self.settings.activation_fn, self.path / MODEL_SETTINGS)
        section = config.get("sentence_transformers")
        name = config.get("sbert_ce_default_activation_function")
        name = section.get("activation_fn", name) if isinstance(section, dict) else name
        return modules.activation(name or "torch.nn.Sigmoid", self._config_path)
