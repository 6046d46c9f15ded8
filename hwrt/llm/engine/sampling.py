"""Choose the next token from a row of log-probabilities."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from hwrt import Array, ComputeError
from hwrt.bricks import require
from hwrt.llm.checkpoints.generation_config import LogitsProcessor, log_softmax

MAX_TOP_LOGPROBS = 100
_MOST_BIAS = 100
_BLOCK = 256
_COLDEST = 1e-30
"""A lower temperature would be 0 in float32."""


class SampledToken(NamedTuple):
    """A token. The log-probabilities are the model's own, from before the bias and the temperature."""

    token: int
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...]


def require_number(logprob: float) -> None:
    """One bad logit spoils the sum, and so every log-probability of its row. Any of them shows it."""
    if math.isnan(logprob):
        raise ComputeError(
            "the model's logits are NaN or infinite: its weights are damaged, or its values overflow "
            'the float16 KV cache, which weights="float32" avoids'
        )


class Bias:
    """What is added to the logits: a fixed amount for some tokens, less the penalties for repeating one."""

    def __init__(
        self, presence: float, frequency: float, fixed: Mapping[int, float] | None, vocab_size: int
    ) -> None:
        for name, penalty in (("presence_penalty", presence), ("frequency_penalty", frequency)):
            require(_is_bias(penalty), f"{name} must be from -{_MOST_BIAS} to {_MOST_BIAS}, not {penalty!r}")
        fixed = {} if fixed is None else fixed
        require(isinstance(fixed, Mapping), "logit_bias must be a mapping from token ids to numbers")
        for token, bias in fixed.items():
            require(
                isinstance(token, Integral) and 0 <= token < vocab_size and _is_bias(bias),
                f"logit_bias takes token ids below {vocab_size:,} and numbers from -{_MOST_BIAS} to "
                f"{_MOST_BIAS}, not {token!r}: {bias!r}",
            )
        self._presence, self._frequency = presence, frequency
        self._amounts = {int(token): float(bias) for token, bias in fixed.items()}
        self._used = set[int]()

    def __bool__(self) -> bool:
        return bool(self._presence or self._frequency or self._amounts)

    def add_to(self, logprobs: Array) -> Array:
        scores = logprobs.copy()
        scores[list(self._amounts)] += np.array(list(self._amounts.values()), scores.dtype)
        return scores

    def note(self, token: int) -> None:
        """Count a token for the penalties. Only the answer's tokens count, and not the prompt's."""
        penalty = self._frequency + (0 if token in self._used else self._presence)
        self._amounts[token] = self._amounts.get(token, 0) - penalty
        self._used.add(token)


def _is_bias(value: object) -> bool:
    return isinstance(value, Real) and abs(float(value)) <= _MOST_BIAS


class Sampler:
    """Chooses one answer's tokens.

    The bias comes first. Then it is greedy at temperature 0, and else applies that, top-k and top-p.

    The temperature defaults to 0, or to 1 if top-k or top-p is switched on, since greedy would ignore them.
    """

    def __init__(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        top_logprobs: int = 0,
        bias: Bias | None = None,
    ) -> None:
        require(
            temperature is None or (isinstance(temperature, Real) and 0 <= temperature < math.inf),
            f"temperature must be a finite number from 0 up, not {temperature!r}",
        )
        require(
            top_k is None or (isinstance(top_k, Integral) and top_k >= 0),
            f"top_k must be a count, not {top_k!r}",
        )
        require(
            top_p is None or (isinstance(top_p, Real) and 0 < top_p <= 1),
            f"top_p must be in (0, 1], not {top_p!r}",
        )
        require(seed is None or isinstance(seed, Integral), f"seed must be an integer, not {seed!r}")
        require(
            isinstance(top_logprobs, Integral) and 0 <= top_logprobs <= MAX_TOP_LOGPROBS,
            f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}, not {top_logprobs!r}",
        )
        if temperature is None:
            temperature = 1 if top_k or top_p not in (None, 1) else 0
        self._temperature, self._top_k, self._top_p = float(temperature), top_k or 0, top_p or 1.0
        self._top_logprobs, self._bias = top_logprobs, bias or None
        self.processor: LogitsProcessor | None = None
        """Applies the model's generation config, before the bias. It is set once the prompt is known."""
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)

    @property
    def is_quick(self) -> bool:
        """Whether a choice takes only one pass over the row."""
        return not (self._temperature or self._top_logprobs or self._bias or self.processor)

    def choose(self, row: Array) -> SampledToken:
        """Choose a token. `row` holds log-probabilities, or logits if the processor needs them."""
        processor = self.processor
        logprobs = log_softmax(row) if processor and processor.needs_logits else row
        require_number(logprobs.item(0))
        scores = processor.apply(row) if processor else row
        scores = self._bias.add_to(scores) if self._bias else scores
        token = self._draw(scores) if self._temperature else int(scores.argmax())
        if self._bias:
            self._bias.note(token)
        if processor:
            processor.note(token)
        likeliest: tuple[tuple[int, float], ...] = ()
        if count := self._top_logprobs:
            tokens = _at_least_the_best(logprobs, count)
            tokens = tokens[np.argsort(-logprobs[tokens], kind="stable")[:count]]
            likeliest = tuple(zip(tokens.tolist(), logprobs[tokens].tolist(), strict=True))
        return SampledToken(token, logprobs.item(token), likeliest)

    def _draw(self, logprobs: Array) -> int:
        tokens = _at_least_the_best(logprobs, self._top_k) if self._top_k else None
        kept = logprobs if tokens is None else logprobs[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((kept - kept.max()) * np.float32(1 / max(self._temperature, _COLDEST)))
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            tokens, weights = nucleus if tokens is None else tokens[nucleus], weights[nucleus]
        at = _place_of(self._random.random(), weights)
        return at if tokens is None else int(tokens[at])


def _at_least_the_best(logprobs: Array, count: int) -> Array:
    """Return the `count` likeliest tokens, with any that tie with the last."""
    count = min(count, len(logprobs))
    return np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])


def _nucleus(weights: Array, share: float) -> Array:
    """Return the fewest of the heaviest that reach a share of the total, with any that tie with the last."""
    total = float(weights.sum())
    # All the lighter ones together are less than what is left out, so they need no sorting.
    heavy = np.flatnonzero(weights >= min((1 - share) * total / len(weights), weights.max()))
    candidates = weights[heavy]
    falling = np.sort(candidates)[::-1]
    last = min(int(np.searchsorted(falling.cumsum(dtype=np.float64), share * total)), len(falling) - 1)
    nucleus: Array = heavy[candidates >= falling[last]]
    return nucleus


def _place_of(share: float, weights: Array) -> int:
    """Return where the running sum passes a share of the total.

    It is slow, so it is taken within one block.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    wanted = share * blocks[-1]
    block = int(np.searchsorted(blocks, wanted, "right"))
    within = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=np.float64)
    at = np.searchsorted(within, wanted - (blocks[block - 1] if block else 0), "right")
    return block * _BLOCK + int(min(at, within.argmax()))  # The two sums may differ in their rounding.
