"""What clients send. A field is implemented, or known not to change the answer, or refused by name."""

import codecs
import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json, to_json

from hwrt.llm.model import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from hwrt.serve.errors import ApiError
from hwrt.serve.nesting import require_simple

MAX_BIASES = 4096
MAX_CHOICES = 128
MAX_LOGPROBS = 1_000_000
"""In one unstreamed answer: choices x tokens x (1 + alternatives)."""
MAX_MESSAGES = 10_000
MAX_TOP_LOGPROBS = 20

TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def unsupported(field: str, what: str = "this parameter") -> PydanticCustomError:
    return PydanticCustomError(
        "unsupported", "hwrt does not implement {what}", {"field": field, "what": what}
    )


class Fields(BaseModel):
    """The base of the request schemas. A null counts as left out, and 2.0 as an integer."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """They cannot change the answer."""
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {}
    """They are not implemented, and with these values, as with an empty one, they ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        sifted, known = {}, cls.model_fields
        for key, value in given.items():
            if key in known and value is not None:
                sifted[key] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif key not in cls.IGNORED and value not in (None, "", [], {}, *cls.NEUTRAL.get(key, ())):
                raise unsupported(key[:80])
        return sifted

    @classmethod
    def parse(cls, body: bytes) -> Self:
        require_simple(body)
        try:
            given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
        is_unsupported = fault["type"] == "unsupported"
        path = (*fault["loc"], fault["ctx"]["field"]) if is_unsupported and "ctx" in fault else fault["loc"]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in path)[1:]
        message = f"{param or 'the body'}: {fault['msg'].removeprefix('Value error, ')}"
        code = "unsupported_parameter" if is_unsupported else "invalid_value"
        raise ApiError(400, code, message, param or None)


class Body(Fields):
    """The fields of every request that a model answers."""

    IGNORED = frozenset(
        {
            "cache_salt",
            "metadata",
            "parallel_tool_calls",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )

    model: str | None = None


def _few(biases: Any) -> Any:
    """Refuse a list that is too long. pydantic would count them only after it had checked each."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"up to {MAX_BIASES:,} tokens may have a bias")
    return biases


class StreamOptions(Fields):
    IGNORED = frozenset({"continuous_usage_stats", "include_obfuscation"})

    include_usage: bool = False


class PromptCacheOptions(Fields):
    IGNORED = frozenset({"ttl"})

    mode: Literal["implicit", "explicit"] = "implicit"
    """With "explicit", only marked prefixes may be cached. hwrt then caches none."""


def _digest(identifier: Any) -> str | None:
    """Hash an identifier to a fixed length. An empty one counts as left out."""
    if not isinstance(identifier, str | int):
        raise ValueError("expected a string")
    return None if identifier == "" else hashlib.sha256(to_json(identifier)).hexdigest()


Identifier = Annotated[str | None, BeforeValidator(_digest)]


class GenerationBody(Body):
    """The fields that the chat and the completions endpoints share."""

    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {
        "best_of": [1],
        "echo": [False],
        "function_call": ["none", "auto"],
        "min_p": [0],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "repeat_penalty": [1],
        "repetition_penalty": [1],
        "response_format": [{"type": "text"}],
        "tool_choice": ["none", "auto"],
        "verbosity": ["medium"],
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Listed] = Field(
        [], max_length=MAX_STOP_STRINGS
    )
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few)] = {}
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Identifier = None
    safety_identifier: Identifier = None
    prompt_cache_key: Identifier = None
    cache_salt: Identifier = None
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    reuse_prefix: bool = True

    @property
    def logprobs_per_token(self) -> int:
        raise NotImplementedError

    @property
    def token_limit(self) -> int | None:
        """The longest answer that it asks for, if it says."""
        raise NotImplementedError

    def options(self, choice: int) -> dict[str, Any]:
        """Return the keywords of `Model.generate` for one of the `n` choices."""
        caller = (self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt)
        return {
            "cache_salt": ",".join(part or "" for part in caller) if any(caller) else None,
            "reuse_prefix": self.reuse_prefix and self.prompt_cache_options.mode == "implicit",
            "top_logprobs": max(self.logprobs_per_token - 1, 0),
            "temperature": self.temperature if self.top_p else 0,
            "top_p": self.top_p or None,
            "top_k": max(self.top_k, 0),
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
            "stop": list(filter(None, self.stop)),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "ignore_eos": self.ignore_eos,
        }


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise unsupported("type", f"parts of the type {kind!r:.80}")
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError('a part is {"type": "text", "text": ...}')
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    """One message of a chat."""

    IGNORED = frozenset({"annotations", "parsed"})

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = Field(None, max_length=256)

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatBody(GenerationBody):
    """A request to `/v1/chat/completions`."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def options(self, choice: int) -> dict[str, Any]:
        return super().options(choice) | {"continues": False}

    @property
    def logprobs_per_token(self) -> int:
        return 1 + self.top_logprobs if self.logprobs else 0

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


def _prompts(given: Any) -> Any:
    def is_one(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(id) is int for id in prompt))

    if is_one(given):
        return [given]
    if not isinstance(given, list) or len(given) > MAX_CHOICES or not all(map(is_one, given)):
        raise ValueError(f"expected a text, a list of token ids, or a list of up to {MAX_CHOICES} of those")
    return given


def _none_if_false(value: Any) -> Any:
    """Return a client that serves both endpoints turns logprobs off as a chat does."""
    return None if value is False else value


class CompletionBody(GenerationBody):
    """A request to `/v1/completions`."""

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: int = Field(16, ge=0)
    logprobs: Annotated[Alternatives | None, BeforeValidator(_none_if_false)] = None
    echo: bool = False

    @model_validator(mode="after")
    def _echoes_text_alone(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "this together with logprobs")
        return self

    @property
    def logprobs_per_token(self) -> int:
        return 0 if self.logprobs is None else 1 + self.logprobs

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens
