"""An encoder's folder, as transformers or sentence-transformers wrote it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hwrt import ModelError, Plugin
from hwrt.llm.architectures import BY_MODEL_TYPE
from hwrt.llm.architectures.encoders import ENCODERS
from hwrt.llm.architectures.encoders.decoder import DecoderAsEncoder
from hwrt.llm.architectures.encoders.stages import Head
from hwrt.llm.architectures.multimodal import is_multimodal
from hwrt.llm.checkpoints.checkpoint import SINGLE_FILE, list_safetensors, shard_names
from hwrt.llm.checkpoints.files import read_json, read_text, validated
from hwrt.llm.checkpoints.tensor import StoredTensor
from hwrt.llm.encoders import modules
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint, Prompts
from hwrt.llm.encoders.modules import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS, read_modules
from hwrt.llm.encoders.tasks import CLASSIFIERS, find_task, saved_class, token_logits
from hwrt.llm.encoders.templates import Template, TemplateReader, chat_template, is_for_reranking
from hwrt.llm.encoders.tensors import with_computed, with_token_rows
from hwrt.llm.encoders.texts import Reader
from hwrt.llm.encoders.vocabulary import load_for_encoder, special_tokens
from hwrt.llm.encoders.windows import WindowReader
from hwrt.llm.text.tokenizer import Tokenizer
from hwrt.llm.text.tokenizer_config import read_settings
from hwrt.llm.text.tokenizer_files import SETTINGS_FILES, choose_class, find_template, has_tokenizer

_DOCUMENT_ROLE = re.compile(r"""document\\?["']""")


def transformer_folder(folder: Path) -> Path:
    """Find the transformer's folder.

    Early versions of sentence-transformers gave the transformer a folder of its own.
    """
    listed = read_modules(folder)
    return folder / listed[0].folder if listed else folder


def is_encoder(folder: Path) -> bool:
    """Whether a folder's model embeds, reranks or classifies. One that is made of a decoder may."""
    config = read_json(folder / "config.json", optional=True)
    if names_an_encoder(config) or (folder / MODULES).exists():
        return True
    # Most chat models are ruled out without the time that parsing their tokenizer's settings takes.
    files = (folder / name for name in SETTINGS_FILES)
    mentions_role = any(path.is_file() and _DOCUMENT_ROLE.search(read_text(path)) for path in files)
    return mentions_role and is_for_reranking(*find_template(read_settings(folder)))


def names_an_encoder(config: dict[str, Any]) -> bool:
    """Whether a config.json alone shows that its model does not generate.

    A plugin's class may generate although its name ends in "Model", as GPT2LMHeadModel does.
    """
    model_type, saved = str(config.get("model_type")), saved_class(config)
    is_built_in = model_type in BY_MODEL_TYPE or is_multimodal(config)
    is_headless = is_built_in and bool(config.get("architectures")) and saved.endswith("Model")
    return model_type in ENCODERS or is_headless or saved.endswith(CLASSIFIERS)


class EncoderFolder(EncoderCheckpoint):
    """An encoder's files: its transformer, and the modules around it."""

    described_by = "config.json"

    def __init__(
        self,
        path: Path,
        plugins: Iterable[Plugin] = (),
        transformer: Path | None = None,
        tokenizer: Path | None = None,
        config_changes: Mapping[str, Any] | None = None,
    ) -> None:
        """With an adapter, the modules (in `path`), the transformer and the tokenizer may lie apart."""
        self.path, self._modules = path, read_modules(path)
        self.transformer = transformer or transformer_folder(path)
        self._config_path = self.transformer / "config.json"
        config = read_json(self._config_path) | dict(config_changes or {})
        if kind := ENCODERS.get(str(config.get("model_type"))):
            self.architecture, self.default_weights = validated(kind, config, self._config_path), "float32"
        else:
            self.architecture = DecoderAsEncoder.read(config, self._config_path, plugins)
        self.settings, self.text_settings = self._read_settings()
        overrides = self.text_settings.tokenizer_overrides()
        self.tokenizer_settings = read_settings(tokenizer or self.transformer, overrides, self.transformer)
        self.prompts = Prompts(
            {name: text or "" for name, text in self.settings.prompts.items()},
            self.settings.default_prompt_name,
        )
        if (default := self.prompts.default) not in (None, *self.prompts.texts):
            raise ModelError(f"{path / MODEL_SETTINGS}: default_prompt_name {default!r} is not in prompts")
        choose_class(self.tokenizer_settings)
        self.truncate_dim, head = self.settings.truncate_dim, self._read_head(config)
        self.task = find_task(self.architecture, head, config, self.settings, path, self._config_path)
        self._template = self._read_template()

    def files(self) -> list[Path]:
        small = [self.path / MODULES, self.path / MODEL_SETTINGS]
        small += [self.path / module.folder / "config.json" for module in self._modules[1:]]
        small += [*self.transformer.glob("*.json"), self.transformer / "vocab.txt"]
        weights = [self.path / each.folder / SINGLE_FILE for each in self._modules if each.has_weights]
        shards = [self.transformer / name for name in shard_names(self.transformer)]
        return [*sorted({path for path in small if path.is_file()}), *weights, *shards]

    def transformer_tensors(self) -> dict[str, StoredTensor]:
        """Return the transformer's stored tensors, under the architecture's names."""
        return self.arranged(list_safetensors(self.transformer))

    def list_tensors(self) -> dict[str, StoredTensor]:
        tensors = with_computed(self.architecture, self.transformer_tensors(), self)
        if stage := token_logits(self.task.head):
            tensors = with_token_rows(stage, tensors, self)
        for module in self._modules:
            stored = list_safetensors(self.path / module.folder) if module.has_weights else {}
            tensors |= {f"{module.folder}/{name}": tensor for name, tensor in stored.items()}
        return tensors

    def own_context(self) -> int:
        config, most = self.tokenizer_settings.config, self.architecture.most_tokens
        if not self.text_settings.max_seq_length:
            most = min(most, self.architecture.max_position_embeddings)
        stated = config.model_max_length or config.max_len or most
        return int(stated) if 1 <= stated < most else most

    def read_vocabulary(self, name: str, context: int) -> tuple[Tokenizer, Reader]:
        loaded = load_for_encoder(self.tokenizer_settings, self.text_settings.do_lower_case)
        loaded = loaded._replace(has_token_types=self.architecture.types > 1 and loaded.has_token_types)
        arguments = name, loaded, context, self.architecture.vocab_size
        if self.task.kind == "token_classification":
            unknown = special_tokens(self.tokenizer_settings).get("unk_token")
            return loaded.tokenizer, WindowReader(unknown, *arguments)
        reader = TemplateReader(self._template, *arguments) if self._template else Reader(*arguments)
        return loaded.tokenizer, reader

    def _read_settings(self) -> tuple[modules.ModelSettings, modules.TransformerSettings]:
        """Read the transformer's settings.

        sentence-transformers obeys its own files only beside a modules.json. A call may name a prompt.
        """
        settings = modules.read_settings(modules.ModelSettings, self.path / MODEL_SETTINGS)
        if not self._modules:
            kept = modules.ModelSettings(model_type=settings.model_type, prompts=settings.prompts)
            return kept, modules.TransformerSettings()
        candidates = (transformer_folder(self.path) / name for name in TRANSFORMER_SETTINGS)
        return settings, modules.read_settings(modules.TransformerSettings, *candidates)

    def _read_head(self, config: dict[str, Any]) -> Head | None:
        """Return what follows the transformer, unless that is a head of the class that it was saved from."""
        architecture, after = self.architecture, self._modules[1:]
        if isinstance(architecture, DecoderAsEncoder):
            if after and after[0].kind == "LogitScore":
                return architecture.answer_head(
                    modules.read_answer_tokens(self.path, after, architecture.vocab_size)
                )
            if not self._modules and not names_an_encoder(config):
                return architecture.answer_head(self._yes_and_no())
        gives_scores = self.settings.model_type == "CrossEncoder"
        return modules.read_head(self.path, after, architecture.hidden_size, gives_scores) if after else None

    def _yes_and_no(self) -> tuple[int, ...]:
        """Return the tokens that a reranker answers with if its files name none."""
        # A download checks the settings before it has the vocabulary.
        if not has_tokenizer(self.transformer):
            return (0, 0)
        library = load_for_encoder(self.tokenizer_settings, False).library
        ids = [library.token_to_id(word) for word in ("yes", "no")]
        known = tuple(id for id in ids if id is not None and id < self.architecture.vocab_size)
        if len(known) < len(ids):
            raise ModelError(
                f"{self.path} is a reranker by its chat template, but has no tokens 'yes' and 'no'"
            )
        return known

    def _read_template(self) -> Template | None:
        """Return the chat template, if sentence-transformers would put it around the texts."""
        (source, path), kind = find_template(self.tokenizer_settings), self.task.kind
        is_asked_for = "message" in self.text_settings.modality_config
        if not (is_asked_for or (source and not self._modules and kind in ("embedding", "reranking"))):
            return None
        opens_answer = self.text_settings.processing_kwargs.chat_template.add_generation_prompt
        texts, tokens = 1 if kind == "embedding" else 2, special_tokens(self.tokenizer_settings)
        template = chat_template(source, path, tokens, texts, opens_answer) if source else None
        # A classifier may have kept the template of the chat model that it was made from.
        if template is None and (is_asked_for or kind == "embedding"):
            roles = "the role user" if texts == 1 else "the roles query and document"
            raise ModelError(
                f"{path} has no chat template that shows messages with {roles}, as the model needs"
            )
        return template
