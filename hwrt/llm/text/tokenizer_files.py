"""Read the tokenizer in a model's folder, as transformers' AutoTokenizer does."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, models, pre_tokenizers

from hwrt import ModelError
from hwrt.llm.checkpoints.files import read_json, read_text
from hwrt.llm.text import tokenizer_classes as classes
from hwrt.llm.text.chat import ChatTemplate
from hwrt.llm.text.tokenizer import Tokenizer
from hwrt.llm.text.tokenizer_classes import CLASSES, AsStored
from hwrt.llm.text.tokenizer_config import (
    ADDED_TOKENS,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TokenizerSettings,
    read_settings,
)
from hwrt.llm.text.tokenizer_config import TOKENIZER_JSON as TOKENIZER_JSON
from hwrt.llm.text.tokenizer_vocabularies import Vocabulary, read_tokenizer_json

_TEMPLATE_FILES = ("additional_chat_templates/default.jinja", "chat_template.jinja")
"""The first that exists replaces the template in tokenizer_config.json."""
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
"""A multimodal model may have its template only in one of these."""

SETTINGS_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, *_TEMPLATE_FILES, *_PROCESSOR_FILES)
VOCABULARY_FILES = tuple(dict.fromkeys(name for kind in CLASSES.values() for name in kind.old_files))
"""The files of the old layout, which are read only where there is no tokenizer.json."""

_DEFAULT_CLASSES: dict[str, type[AsStored]] = {
    **dict.fromkeys(("llama", "smollm3", "gpt_oss", "deepseek_v3", "lfm2", "lfm2_moe", "lfm2_vl"), AsStored),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), classes.Qwen2),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), classes.Qwen35),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), classes.Gemma),
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), classes.Bert),
    "olmoe": classes.GptNeoX,
    "deberta-v2": classes.DebertaV2,
    "mpnet": classes.MpNet,
    "roberta": classes.Roberta,
    "xlm-roberta": classes.XlmRoberta,
}
"""By `model_type`, for files that name no class."""
_ALWAYS_AS_STORED = ("granite", "mistral", "ministral", "mixtral", "phi3", "modernbert")
"""How the model types start for which transformers passes over the class that the files name."""
_ALWAYS_DEFAULT = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
"""The model types that get their default class whatever the files name."""
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_AS_STORED_ADVICE = (
    f"If the model's {TOKENIZER_JSON} is the whole tokenizer, set tokenizer_class to TokenizersBackend"
)


class LoadedTokenizer(NamedTuple):
    """A tokenizer, and what an encoder needs to know besides."""

    tokenizer: Tokenizer
    library: tokenizers.Tokenizer
    eos: int | None
    truncates_left: bool
    has_token_types: bool
    merge: Callable[[list[int]], list[int]] | None = None
    """If set, `library` gives a token for each character, and this joins them into the model's tokens."""


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (TOKENIZER_JSON, *VOCABULARY_FILES))


def check_tokenizer(folder: Path) -> None:
    """Refuse settings that hwrt does not implement. This reads only config.json and `SETTINGS_FILES`."""
    choose_class(read_settings(folder))


def read_tokenizer(folder: Path) -> tuple[Tokenizer, int | None]:
    """Return the tokenizer, and the token that it calls EOS."""
    loaded = load_tokenizer(read_settings(folder))
    return loaded.tokenizer, loaded.eos


def load_tokenizer(settings: TokenizerSettings) -> LoadedTokenizer:
    builder, vocabulary = _read_vocabulary(settings)
    config, stored_side = settings.config, (vocabulary.library.truncation or {}).get("direction")
    library = builder.build(vocabulary)
    if config.add_prefix_space and _adds_no_space(library):  # transformers 4 obeys the key, and 5 the file.
        raise ModelError(
            f"{settings.folder}: {TOKENIZER_CONFIG} sets add_prefix_space, but {TOKENIZER_JSON} does not. "
            "Make them agree"
        )
    if config.fix_mistral_regex:
        _fix_mistral_regex(library, settings.model)
    library.no_truncation()
    library.no_padding()

    named = {role: token.content for role, token in builder.named.items()}
    template = ChatTemplate(*find_template(settings), named)
    declared = {*named.values(), *(token.content for token in builder.extra_tokens(vocabulary))}
    declared.update(config.chat_control_tokens)
    control = {id for id, token in library.get_added_tokens_decoder().items() if token.content in declared}
    inputs = config.model_input_names
    return LoadedTokenizer(
        Tokenizer(library, template, control=control, cleans_spaces=_cleans_spaces(library, settings)),
        library,
        library.token_to_id(named.get("eos_token", "")),
        truncates_left=(config.truncation_side or stored_side) == "left",
        has_token_types=builder.has_token_types if inputs is None else "token_type_ids" in inputs,
    )


def choose_class(settings: TokenizerSettings) -> type[AsStored]:
    """Return the class that tokenizer_config.json or else config.json names, or that of the model type."""
    folder, config, model_config = settings.folder, settings.config, settings.model / "config.json"
    model = read_json(model_config, optional=True)
    model_type, name = str(model.get("model_type")), config.tokenizer_class or model.get("tokenizer_class")
    kind = CLASSES.get(str(name).removesuffix("Fast"))
    code = config.auto_map.get("AutoTokenizer") if isinstance(config.auto_map, dict) else config.auto_map
    if code and not kind:
        raise ModelError(
            f"{folder / TOKENIZER_CONFIG}: auto_map names the tokenizer's own code, {code!r:.200}, "
            f"which hwrt does not run. {_AS_STORED_ADVICE}"
        )
    if model_type.startswith(_ALWAYS_AS_STORED) and (not kind or (folder / TOKENIZER_JSON).exists()):
        return AsStored
    if model_type in _ALWAYS_DEFAULT and not code:
        return _DEFAULT_CLASSES[model_type]
    if name and not kind and model_type in _DEFAULT_CLASSES:
        raise ModelError(
            f"{folder / TOKENIZER_CONFIG if config.tokenizer_class else model_config}: tokenizer_class is "
            f"{name!r:.80}, which hwrt does not implement. {_AS_STORED_ADVICE}"
        )
    default = _DEFAULT_CLASSES.get(model_type, AsStored)
    return default if kind is AsStored and not (folder / TOKENIZER_JSON).exists() else kind or default


def find_template(settings: TokenizerSettings) -> tuple[object, Path]:
    """Return the default chat template, if there is one, and where it is from."""
    for path in (settings.folder / name for name in _TEMPLATE_FILES):
        if path.exists():
            return read_text(path), path
    if source := _default_template(settings.config.chat_template):
        return source, settings.folder / TOKENIZER_CONFIG
    for path in (settings.folder / name for name in _PROCESSOR_FILES):
        if source := _default_template(read_json(path, optional=True).get("chat_template")):
            return source, path
    return None, settings.folder


def _default_template(source: Any) -> object:
    if isinstance(source, list):
        source = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
    return source.get("default") if isinstance(source, dict) else source


def _fix_mistral_regex(library: tokenizers.Tokenizer, folder: Path) -> None:
    """Give a Tekken vocabulary the words that it was trained with. Before transformers 5 it got Llama 3's."""
    model = read_json(folder / "config.json", optional=True)
    is_old = not re.match(r"[5-9]\.|\d\d", str(model.get("transformers_version")))
    is_tekken = (
        model.get("model_type") in ("mistral", "mistral3", "ministral") and library.get_vocab_size() > 1e5
    )
    if is_old and is_tekken and len(steps := classes.steps_of(library.pre_tokenizer)) > 1:
        words = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated")
        library.pre_tokenizer = pre_tokenizers.Sequence([words, *steps[1:]])


def _read_vocabulary(settings: TokenizerSettings) -> tuple[AsStored, Vocabulary]:
    kind, folder = choose_class(settings), settings.folder
    if (folder / TOKENIZER_JSON).exists():
        vocabulary = read_tokenizer_json(folder / TOKENIZER_JSON)
        return (kind if kind.fits(vocabulary.library) else AsStored)(settings), vocabulary
    if not kind.old_files:
        raise ModelError(
            f"{folder} has no {TOKENIZER_JSON}, which hwrt needs for its tokenizer_class. "
            "Load the tokenizer in transformers, and call save_pretrained"
        )
    if not (folder / kind.old_files[0]).exists():
        raise ModelError(f"{folder} has neither {TOKENIZER_JSON} nor {kind.old_files[0]}, and needs one")
    builder = kind(settings)
    return builder, builder.read_old_layout()


def _adds_no_space(library: tokenizers.Tokenizer) -> bool:
    """Whether it works on bytes, and starts a text without the space that stands before other words."""
    pieces = library.pre_tokenizer and library.pre_tokenizer.pre_tokenize_str("a a")
    return bool(pieces) and "".join(piece for piece, _ in pieces) == "aĠa"


def _cleans_spaces(library: tokenizers.Tokenizer, settings: TokenizerSettings) -> bool:
    config = settings.config
    is_forced = config.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    applies = is_forced or not isinstance(library.model, models.BPE)
    return config.clean_up_tokenization_spaces and applies
