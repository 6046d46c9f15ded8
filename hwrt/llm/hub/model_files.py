"""Work out which of a repository's files make up its model, from the small files alone.

The same steps examine a cached copy and download a new one, so that the two agree on what is complete.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from hwrt import ModelError
from hwrt.hub.cache import Snapshot
from hwrt.llm.adapters.config import ADAPTER_CONFIG, read_config
from hwrt.llm.adapters.files import ADAPTER_WEIGHTS, PICKLED_WEIGHTS, no_adapter_weights
from hwrt.llm.checkpoints.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    SINGLE_FILE,
    is_index,
    shards_in,
    weight_candidates,
)
from hwrt.llm.checkpoints.files import read_json
from hwrt.llm.encoders import modules
from hwrt.llm.encoders.folder import names_an_encoder, transformer_folder
from hwrt.llm.encoders.tasks import saved_class
from hwrt.llm.hub.names import is_other_repository
from hwrt.llm.text.tokenizer_config import ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG
from hwrt.llm.text.tokenizer_files import SETTINGS_FILES, TOKENIZER_JSON, VOCABULARY_FILES


class Source(ABC):
    """A commit of a repository, whose files appear in `snapshot.folder` as they are asked for."""

    snapshot: Snapshot

    @abstractmethod
    def exists(self, file: str, expected: bool = False) -> bool:
        """Whether the commit has the file.

        A source that cannot tell takes the file to exist if it is `expected`, and otherwise to be absent.
        """

    @abstractmethod
    def fetch(self, file: str) -> None:
        """Put a file that exists into the folder."""

    @abstractmethod
    def check_settings(self) -> None:
        """Called once the model's settings are in the folder, before its vocabulary is fetched."""

    @abstractmethod
    def check_small_files(self) -> None:
        """Called once all but the weights are in the folder."""

    def accept(self) -> None:
        """Called when the checks have passed, and only weights are left to fetch."""

    def records_absences(self, prefix: str) -> bool:
        """Whether a library that read the tokenizer would have left a mark for each file that is absent."""
        return False

    def optional(self, file: str, expected: bool = False) -> bool:
        if found := self.exists(file, expected):
            self.fetch(file)
        return found

    def required(self, file: str) -> None:
        if not self.optional(file, expected=True):
            raise ModelError(f"{self.snapshot.repository} has no {file}, which its model needs")


Collect: TypeAlias = Callable[[Source], Path | None]


def collect(source: Source) -> Path | None:
    """Fetch the model's files, with the weights last, and return their folder.

    It is None if the repository has no safetensors model, and so may have one in GGUF. Of one with an adapter
    for another repository's model, only the adapter is fetched.
    """
    folder = source.snapshot.folder
    if has_adapter := source.exists(ADAPTER_CONFIG):
        collect_adapter(source)
        if is_other_repository(read_config(folder).base_model_name_or_path, source.snapshot.repository):
            return folder
    source.optional(CONFIG, expected=not source.snapshot.holds(modules.MODULES))
    config = read_json(folder / CONFIG, optional=True)
    # Without modules.json an embedder would pool in the wrong way. Few classifiers and chat models have one.
    may_embed = names_an_encoder(config) or "model_type" not in config
    source.optional(modules.MODULES, expected=may_embed and "Classification" not in saved_class(config))
    encodes = names_an_encoder(config) or (folder / modules.MODULES).exists()
    transformer = transformer_folder(folder) if encodes else folder
    prefix = "" if transformer == folder else f"{transformer.relative_to(folder).as_posix()}/"
    if prefix:
        if source.exists(prefix + ADAPTER_CONFIG):
            collect_adapter(source, prefix)
        source.required(prefix + CONFIG)
    if (weights := _find_weights(source, prefix)) is None:
        return folder if has_adapter else None

    source.required(prefix + CONFIG)
    if is_index(weights):
        source.fetch(prefix + weights)
    shards = [
        prefix + name for name in (shards_in(transformer / weights) if is_index(weights) else [weights])
    ]
    if encodes:
        shards = [*_collect_modules(source, prefix), *shards]
    else:
        source.optional(GENERATION_CONFIG, expected=True)
    _collect_tokenizer_settings(source, prefix, chats=not encodes or modules.takes_messages(transformer))
    source.check_settings()
    _collect_vocabulary(source, prefix)
    for shard in shards:
        if not source.exists(shard, expected=True):
            raise ModelError(f"{source.snapshot.repository} has no {shard}, which its model needs")
    source.check_small_files()
    source.accept()
    for shard in shards:
        source.fetch(shard)
    return folder


def collect_adapter(source: Source, prefix: str = "") -> Path:
    """Fetch an adapter's files, with the weights last, and return their folder. All but two are optional."""
    folder, where = source.snapshot.folder / prefix, f"{source.snapshot.repository}/{prefix}"[:-1]
    if not source.optional(prefix + ADAPTER_CONFIG, expected=True):
        raise ModelError(f"{where} has no {ADAPTER_CONFIG}, which PEFT saves with each adapter")
    read_config(folder)
    if not source.exists(prefix + ADAPTER_WEIGHTS, expected=True):
        raise no_adapter_weights(where, source.exists(prefix + PICKLED_WEIGHTS))
    for name in (CONFIG, GENERATION_CONFIG, *SETTINGS_FILES):
        source.optional(prefix + name)
    if not source.optional(prefix + TOKENIZER_JSON):
        for name in VOCABULARY_FILES:
            source.optional(prefix + name)
    weights = _collect_modules(source, prefix, prefix) if source.optional(prefix + modules.MODULES) else []
    source.accept()
    for name in (*weights, prefix + ADAPTER_WEIGHTS):
        source.required(name)
    return folder


def _find_weights(source: Source, prefix: str) -> str | None:
    """Return the name of the transformer's safetensors file, or of the index of its shards."""
    candidates = weight_candidates(source.snapshot.folder / prefix)
    for expected in (False, True):
        for name in candidates:
            if source.exists(prefix + name, expected):
                return name
    if candidates[0] != SINGLE_FILE:
        raise ModelError(
            f"{source.snapshot.repository} has no {candidates[0]}, which its transformers_weights names"
        )
    return None


def _collect_modules(source: Source, prefix: str, root: str = "") -> list[str]:
    """Fetch sentence-transformers' settings, and return the names of its modules' weight files.

    `root` is where its modules.json is, and `prefix` where the transformer is.
    """
    listed = modules.read_modules(source.snapshot.folder / root)
    source.optional(root + modules.MODEL_SETTINGS, expected=bool(listed) and source.records_absences(prefix))
    names = [prefix + name for name in modules.TRANSFORMER_SETTINGS]
    if listed and not any(source.optional(name) for name in names):
        source.optional(names[0], expected=True)
    for module in listed[1:]:
        name = Path(root, module.folder, CONFIG).as_posix()
        if module.kind in ("Pooling", "Dense", "LogitScore"):
            source.required(name)
        else:
            source.optional(name)
    return [Path(root, module.folder, SINGLE_FILE).as_posix() for module in listed if module.has_weights]


def _collect_tokenizer_settings(source: Source, prefix: str, chats: bool) -> None:
    source.optional(prefix + TOKENIZER_CONFIG, expected=True)
    settings = read_json(source.snapshot.folder / prefix / TOKENIZER_CONFIG, optional=True)
    # Many repositories lack these files, so each is expected only where no other file does its job.
    lists_tokens = "added_tokens_decoder" in settings
    needed = {
        SPECIAL_TOKENS_MAP: not lists_tokens,
        ADDED_TOKENS: not lists_tokens,
        "chat_template.jinja": chats and not settings.get("chat_template"),
    }
    for name in SETTINGS_FILES:
        source.optional(prefix + name, expected=needed.get(name, False) and source.records_absences(prefix))


def _collect_vocabulary(source: Source, prefix: str) -> None:
    has_old_layout = any(source.snapshot.holds(prefix + name) for name in VOCABULARY_FILES)
    if not source.optional(prefix + TOKENIZER_JSON, expected=not has_old_layout):
        for name in VOCABULARY_FILES:
            source.optional(
                prefix + name, name == "merges.txt" and source.snapshot.holds(prefix + "vocab.json")
            )
