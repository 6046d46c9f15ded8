"""The settings in a model's files that change even a greedy answer.

How a token is chosen (temperature, top-k, beams) and how long an answer may be is up to the call.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from hwrt import Array, ModelError
from hwrt.llm.architectures.base import require_implemented


def _in_vocabulary(token: int, info: ValidationInfo) -> int:
    if not 0 <= token < info.data["vocab_size"]:
        raise ValueError(f"the model has only {info.data['vocab_size']:,} tokens")
    return token


_OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Token = Annotated[int, AfterValidator(_in_vocabulary)]
_Phrase = Annotated[tuple[_Token, ...], Field(min_length=1)]


class GenerationConfig(BaseModel):
    """A generation_config.json, with transformers' names and meanings."""

    model_config = ConfigDict(frozen=True)

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("constraints", "force_words_ids"), ([],)),
        **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
        **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
        "encoder_no_repeat_ngram_size": (0,),
        "token_healing": (False,),
    }

    vocab_size: int = 0
    """The model's, against which token ids are checked."""
    stop_strings: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _OneOrMany] = ()
    sequence_bias: tuple[tuple[_Phrase, Annotated[float, Field(lt=np.inf)]], ...] = ()
    repetition_penalty: float = Field(default=1, gt=0, allow_inf_nan=False)
    repetition_window: int | None = None
    """How many of the latest tokens the penalty counts, if not all. Only GGUF files set it."""
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[_Phrase, ...] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: _Token | None = None
    forced_eos_token_id: Annotated[tuple[_Token, ...], _OneOrMany] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        require_implemented(config, cls.only)
        return {key: value for key, value in config.items() if value is not None}

    @property
    def needs_logits(self) -> bool:
        """Whether the forward pass must give logits.

        The repetition penalty depends on the sign of a logit, which log-probabilities have lost.
        """
        return self.repetition_penalty != 1

    def processor(self, prompt: Sequence[int], max_tokens: int, eos: Set[int]) -> "LogitsProcessor | None":
        """Return the processor for one answer, or None if these settings change no score."""
        changed = self.model_dump(exclude_defaults=True).keys()
        is_needed = changed - {"vocab_size", "stop_strings", "repetition_window"}
        return LogitsProcessor(self, prompt, max_tokens, eos) if is_needed else None


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities of each row, for a model whose forward pass gives logits."""
    with np.errstate(all="ignore"):  # Logits that are not finite give NaN, which the caller reports.
        shifted = logits - logits.max(axis=-1, keepdims=True)
        logprobs: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return logprobs


class LogitsProcessor:
    """Applies a `GenerationConfig` to each step of one answer, in transformers' order."""

    def __init__(
        self, config: GenerationConfig, prompt: Sequence[int], max_tokens: int, eos: Set[int]
    ) -> None:
        self._config, self._eos, self.needs_logits = config, eos, config.needs_logits
        self._tokens = np.zeros(len(prompt) + max_tokens, np.int32)
        self._tokens[: len(prompt)] = prompt
        self._length = self._prompt_length = len(prompt)
        least_new = config.min_new_tokens
        self._min_length = config.min_length if least_new is None else len(prompt) + least_new

    def note(self, token: int) -> None:
        self._tokens[self._length] = token
        self._length += 1

    def apply(self, row: Array) -> Array:
        """Return the scores to choose from.

        `row` holds logits if the config needs them, and is not changed.
        """
        config, tokens, scores = self._config, self._tokens[: self._length], row.copy()
        for phrase, bias in dict(config.sequence_bias).items():
            if self._ends_with(phrase[:-1]):
                scores[phrase[-1]] += bias
        if (penalty := config.repetition_penalty) != 1:
            seen = tokens[-(config.repetition_window or len(tokens)) :]
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if forced := self._forced():
            scores.fill(-np.inf)
            scores[forced] = 0
        else:
            scores[[token for token in self._banned() if 0 <= token < len(scores)]] = -np.inf
        scores[[token for token in self._suppressed() if 0 <= token < len(scores)]] = -np.inf
        if scores.max() == -np.inf:
            raise ModelError("the model's generation config forbids every token that could come next")
        return scores

    def _ends_with(self, phrase: tuple[int, ...]) -> bool:
        return not phrase or tuple(self._tokens[: self._length][-len(phrase) :].tolist()) == phrase

    def _forced(self) -> list[int]:
        config = self._config
        if config.forced_eos_token_id and self._length == len(self._tokens) - 1:
            return list(config.forced_eos_token_id)
        is_first = self._length == 1 and config.forced_bos_token_id is not None
        return [config.forced_bos_token_id or 0] if is_first else []

    def _banned(self) -> list[int]:
        banned = [
            phrase[-1]
            for phrase in self._config.bad_words_ids
            if self._ends_with(phrase[:-1]) and (phrase[1:] or phrase[0] not in self._eos)
        ]
        if 0 < (size := self._config.no_repeat_ngram_size) <= self._length:
            ngrams = sliding_window_view(self._tokens[: self._length], size)
            banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
        return [*banned, *self._eos] if self._length < self._min_length else banned

    def _suppressed(self) -> tuple[int, ...]:
        config = self._config
        begin = self._prompt_length + (self._prompt_length == 1 and config.forced_bos_token_id is not None)
        return config.suppress_tokens + (config.begin_suppress_tokens if self._length == begin else ())
