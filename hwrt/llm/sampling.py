"""Choose the next token from a row of log-probabilities."""

import math
from numbers import Integral, Real

import numpy as np

from hwrt import Array, ComputeError
from hwrt.bricks import require


def require_numbers(logprobs: Array) -> None:
    if np.isnan(logprobs).any():
        raise ComputeError(
            "the model's logits are NaN or infinite: its weights are damaged, or its values overflow "
            'the float16 KV cache, which weights="float32" avoids'
        )


class Sampler:
    """Greedy at temperature 0. Otherwise temperature, then top-k, then top-p, as transformers orders them."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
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
        self._temperature, self._top_k, self._top_p = temperature or 0.0, top_k or 0, top_p or 1.0
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)

    @property
    def is_greedy(self) -> bool:
        return not self._temperature

    def choose(self, logprobs: Array) -> tuple[int, float]:
        """A token, and its log-probability under the model itself."""
        require_numbers(logprobs[:1])  # One bad logit spoils the sum, and so the whole row.
        token = int(logprobs.argmax()) if self.is_greedy else self._draw(logprobs)
        return token, float(logprobs[token])

    def _draw(self, logprobs: Array) -> int:
        tokens = np.arange(len(logprobs))
        if 0 < self._top_k < len(logprobs):
            tokens = np.flatnonzero(logprobs >= np.partition(logprobs, -self._top_k)[-self._top_k])
            logprobs = logprobs[tokens]
        with np.errstate(over="ignore"):
            weights = np.exp((logprobs - logprobs.max()).astype(np.float64) / self._temperature)
        if self._top_p < 1:
            falling = np.sort(weights)[::-1]
            mass = np.cumsum(falling)
            weights[weights < falling[np.searchsorted(mass, self._top_p * mass[-1])]] = 0
        mass = np.cumsum(weights)
        return int(tokens[np.searchsorted(mass, self._random.random() * mass[-1], side="right")])
