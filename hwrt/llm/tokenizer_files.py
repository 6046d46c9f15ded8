"""Read tokenizer.json and the files around it, as transformers does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from hwrt import ModelError
from hwrt.llm.chat import ChatTemplate
from hwrt.llm.files import read_json, read_text
from hwrt.llm.tokenizer import Tokenizer

SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
TOKENIZER_JSON = "tokenizer.json"
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model")
"""The files of the old layout, which are read only where there is no tokenizer.json."""


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (TOKENIZER_JSON, *VOCABULARY_FILES))


def read_tokenizer(folder: Path) -> tuple[Tokenizer, int | None]:
    """The tokenizer, and the token that it calls EOS."""
    return complete(read_library(folder), folder, read_settings(folder))


def read_library(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    source = read_text(path)
    try:
        library = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more exact.
        raise ModelError(
            f"{path} is not a valid tokenizer, so it may be damaged or cut short: {error}"
        ) from None
    library.no_truncation()
    library.no_padding()
    return library


def read_settings(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "special_tokens_map.json", optional=True)
    return config | read_json(folder / "tokenizer_config.json", optional=True)


def complete(
    library: tokenizers.Tokenizer, folder: Path, config: Mapping[str, Any]
) -> tuple[Tokenizer, int | None]:
    """Add what only the settings have: special tokens, the chat template, and which token is EOS."""
    if config.get("add_prefix_space") and _adds_no_space(library):
        raise ModelError(
            f"{folder}: tokenizer_config.json sets add_prefix_space, but tokenizer.json does not"
        )
    spelled = {key: spelling(value) for key, value in config.items() if key.endswith("_token")}
    named = {key: text for key, text in spelled.items() if text}

    declared: list[str | None] = [*named.values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        declared += map(spelling, config[key]) if isinstance(config.get(key), list) else ()
    _declare_special(library, declared)
    template = ChatTemplate(*_find_template(folder, config), named)
    return Tokenizer(library, template), library.token_to_id(named.get("eos_token", ""))


def _find_template(folder: Path, config: Mapping[str, Any]) -> tuple[object, Path]:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path), path
    source = config.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    return source, folder / "tokenizer_config.json" if source else folder


def _declare_special(library: tokenizers.Tokenizer, spellings: Sequence[str | None]) -> None:
    """Make special what only tokenizer_config.json calls so."""
    added = {token.content: token for token in library.get_added_tokens_decoder().values()}
    for text in spellings:
        if text and library.token_to_id(text) is not None and not (text in added and added[text].special):
            library.add_special_tokens([added.get(text, text)])


def _adds_no_space(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether it works on bytes, and starts a text without the space that stands before other words."""
    pieces = tokenizer.pre_tokenizer and tokenizer.pre_tokenizer.pre_tokenize_str("a a")
    return bool(pieces) and "".join(piece for piece, _ in pieces) == "aĠa"


def spelling(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
