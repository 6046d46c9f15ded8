"""A generation, as the engine sees it."""

import uuid
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal

import anyio

from hwrt.llm.engine.sampling import SampledToken, Sampler
from hwrt.llm.text.stream import TextStream

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Piece:
    """One token of an answer. `text` is empty while a character or a stop string is incomplete."""

    text: str
    token: int
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this place with their log-probabilities, from the best, if asked for."""
    bytes: bytes = b""
    """What the token adds to the answer, which may be part of a character. A special token adds nothing."""
    replaces: int = 0
    """How many characters at the end of the prompt's own text the answer replaces: the U+FFFD of a character
    that this token completes, or a space that the tokenizer cleans up before it."""


@dataclass(eq=False)
class Request:
    """One generation's prompt, sampler and output so far.

    The engine appends to `pieces` and never waits for the reader. The context bounds their number.
    """

    sampler: Sampler
    text: TextStream
    eos: Set[int]
    reuse_prefix: bool = True
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    tokens: list[int] = field(default_factory=list)
    """The prompt, and then the answer so far."""
    max_tokens: int = 0
    cached_tokens: int = 0
    pieces: list[Piece] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    _changed: anyio.Event | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.pieces)

    async def changed(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def add(self, choice: SampledToken) -> None:
        ended, full = choice.token in self.eos, len(self.pieces) + 1 >= self.max_tokens
        text = self.text.push(choice.token, ended or full, is_eos=ended)
        self.pieces.append(Piece(text, *choice, self.text.latest_bytes, self.text.latest_replaced))
        self.tokens.append(choice.token)
        if ended or full or self.text.stopped:
            self.finish("stop" if ended or self.text.stopped else "length")
        self._notify()

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if self.finish_reason is None:
            self.finish_reason, self.error = reason, error
            self.text.close()
            self._notify()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
