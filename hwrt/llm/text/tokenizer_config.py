"""A tokenizer's settings, merged from its small files with the precedence that transformers gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, RootModel, model_validator
from tokenizers import AddedToken

from hwrt.llm.checkpoints.files import read_json, validated

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
"""The special tokens that any tokenizer may name. Those that its vocabulary lacks get ids in this order."""

_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


class Token(BaseModel):
    """An added token, which is found in a text before the rest is tokenised."""

    model_config = ConfigDict(frozen=True)

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False
    is_plain: bool = False
    """Whether the file gives only its spelling, which leaves the flags to the tokenizer's class."""

    @model_validator(mode="before")
    @classmethod
    def _from_spelling(cls, value: Any) -> Any:
        return {"content": value, "special": True, "is_plain": True} if isinstance(value, str) else value

    def as_special(self) -> "Token":
        return self.model_copy(update={"special": True})

    def for_library(self) -> AddedToken:
        normalized = not self.special if self.normalized is None else self.normalized
        flags = self.model_dump(include={"single_word", "lstrip", "rstrip", "special"})
        return AddedToken(self.content, normalized=normalized, **flags)


class TokenizerConfig(BaseModel):
    """The keys of tokenizer_config.json that can change a result. None leaves a default to the class."""

    model_config = ConfigDict(frozen=True)

    tokenizer_class: str | None = None
    auto_map: dict[str, Any] | list[Any] = {}
    fast_tokenizer_files: Annotated[None, BeforeValidator(lambda files: files or None)] = None
    added_tokens_decoder: dict[NonNegativeInt, Token] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool = False
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    keep_accents: bool = False
    tokenize_chinese_chars: bool = True
    split_by_punct: bool = False
    split_special_tokens: bool = False
    fix_mistral_regex: bool = False
    model_max_length: float | None = None
    max_len: float | None = None
    truncation_side: Literal["left", "right"] | None = None
    model_input_names: list[str] | None = None
    clean_up_tokenization_spaces: bool = False
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output: bool = False
    chat_template: Any = None
    chat_control_tokens: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in config.items() if value is not None}


@dataclass(frozen=True)
class TokenizerSettings:
    """A tokenizer's config and its special tokens, from all of its files."""

    folder: Path
    model: Path
    """The folder with the model's config.json, which is another one for an adapter's tokenizer."""
    config: TokenizerConfig
    named: Mapping[str, Token | None]
    """The special tokens by role, such as `eos_token`. None removes the default of the class."""
    extra: list[Token] | None
    """The special tokens that have no role, if the files list any."""
    added: Mapping[int, Token]
    """The added tokens by id, from `added_tokens_decoder` or else from added_tokens.json."""
    fallback_extra: list[Token] | None = None
    """The older list in special_tokens_map.json, which counts only where no other does."""


def read_settings(
    folder: Path, overrides: Mapping[str, Any] | None = None, model: Path | None = None
) -> TokenizerSettings:
    """Read the settings. `overrides` are arguments to the tokenizer, which replace those in the files."""
    path, overrides, model = folder / TOKENIZER_CONFIG, overrides or {}, model or folder
    stated = read_json(path, optional=True)
    if (folder / TOKENIZER_JSON).exists():  # Its post-processor says which tokens surround a text.
        stated |= {"add_bos_token": None, "add_eos_token": None}
    stated |= overrides
    config, named = validated(TokenizerConfig, stated, path), _named_tokens(stated, path)
    key = _ADDITIONAL if _ADDITIONAL in stated and not stated.get(_EXTRA) else _EXTRA
    extra = _token_list(stated, key, path)
    if config.added_tokens_decoder is not None:  # It replaced the other two files.
        return TokenizerSettings(folder, model, config, named, extra, config.added_tokens_decoder)

    path = folder / SPECIAL_TOKENS_MAP
    mapped = {key: value for key, value in read_json(path, optional=True).items() if not overrides.get(key)}
    named |= _named_tokens(mapped, path)
    if isinstance(mapped.get(_EXTRA), dict):
        extra = None
    elif (more := _token_list(mapped, _EXTRA, path)) is not None:
        extra = [*(extra or ()), *(token.as_special() for token in more)]
    special = {token.content for token in (*map(named.get, ROLES), *(extra or ())) if token}
    ids = validated(_Ids, read_json(folder / ADDED_TOKENS, optional=True), folder / ADDED_TOKENS).root
    added = {id: Token(content=text, special=text in special) for text, id in ids.items()}
    return TokenizerSettings(
        folder, model, config, named, extra, added, _token_list(mapped, _ADDITIONAL, path)
    )


_Ids = RootModel[dict[str, NonNegativeInt]]
_NamedTokens = RootModel[dict[str, Token | None]]
_TokenLists = RootModel[dict[str, list[Token]]]


def _named_tokens(content: Mapping[str, Any], path: Path) -> dict[str, Token | None]:
    """Collect the special tokens by role.

    Besides the usual roles, a model may name its own, as `image_token`.
    """
    named = {
        key: value
        for key, value in content.items()
        if key in ROLES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    if isinstance(content.get(_EXTRA), dict):
        named |= content[_EXTRA]
    return validated(_NamedTokens, named, path).root


def _token_list(content: Mapping[str, Any], key: str, path: Path) -> list[Token] | None:
    if content.get(key) is None or (key == _EXTRA and isinstance(content[key], dict)):
        return None
    return validated(_TokenLists, {key: content[key]}, path).root[key]
