"""The one task that steps all of a model's generations together, and feeds their queues."""

import uuid
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

import anyio

from hwrt import Array, HwrtError, RuntimeStateError
from hwrt.llm.decoder import MAX_ROWS, Chunk, Decoder
from hwrt.llm.pages import CachedSequence
from hwrt.llm.sampling import Sampler
from hwrt.llm.text_stream import TextStream

FinishReason = Literal["stop", "length", "cancelled", "error"]

# A greedy choice among this many values takes less time than a hop to a thread.
_INLINE_VALUES = 1 << 20


@dataclass(frozen=True)
class Piece:
    """One token of an answer. `text` is empty while a character or a stop string is incomplete."""

    text: str
    token: int
    logprob: float


@dataclass(eq=False)
class Request:
    """A generation, as the engine sees it. The engine appends to `pieces` and never waits for the reader."""

    sampler: Sampler
    text: TextStream
    eos: Set[int]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    prompt: list[int] = field(default_factory=list)
    max_tokens: int = 0
    pieces: list[Piece] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    _changed: anyio.Event | None = None

    async def changed(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def upcoming(self, cached: int, most: int) -> list[int]:
        """The tokens that the cache lacks: more of the prompt, or the token that was chosen last."""
        return self.prompt[cached : cached + most] if cached < len(self.prompt) else [self.pieces[-1].token]

    def add(self, token: int, logprob: float) -> None:
        ended, full = token in self.eos, len(self.pieces) + 1 >= self.max_tokens
        self.pieces.append(Piece(self.text.push(None if ended else token, ended or full), token, logprob))
        if ended or full or self.text.stopped:
            self.finish("stop" if ended or self.text.stopped else "length")
        self._notify()

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        if self.finish_reason is None:
            self.finish_reason, self.error = reason, error
            self._notify()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


class Engine:
    """Its task runs only while there are requests."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._active: dict[Request, CachedSequence] = {}
        self._running = False

    async def admit(self, request: Request) -> None:
        """Wait for room in the KV cache, then let the request join the next step."""
        sequence = await self._decoder.pages.reserve(len(request.prompt) + request.max_tokens)
        self._active[request] = sequence
        if not self._running:
            try:
                self._decoder.rt.start_soon(self._run)
            except HwrtError:
                self._decoder.pages.release(self._active.pop(request))
                raise
            self._running = True

    async def _run(self) -> None:
        try:
            while self._retire():
                await self._step()
        finally:
            for request in self._active:
                request.finish(
                    "error", RuntimeStateError("the runtime closed before the answer was complete")
                )
            self._retire()
            self._running = False

    def _retire(self) -> bool:
        """Release what has finished, and tell whether anything is left."""
        for request in [request for request in self._active if request.finish_reason]:
            self._decoder.pages.release(self._active.pop(request))
        return bool(self._active)

    async def _step(self) -> None:
        batch = self._next_batch()
        try:
            logprobs = await self._decoder.step(list(batch.values()))
            due = [request for request, chunk in batch.items() if chunk.wanted]
            if logprobs.size <= _INLINE_VALUES and all(request.sampler.is_greedy for request in due):
                choices = _choose(due, logprobs)
            else:
                choices = await self._decoder.rt.to_thread(_choose, due, logprobs)
            for request, choice in zip(due, choices, strict=True):
                if isinstance(choice, HwrtError):
                    request.finish("error", choice)
                elif request.finish_reason is None:
                    request.add(*choice)
        except Exception as error:
            for request in batch:
                request.finish("error", error)

    def _next_batch(self) -> dict[Request, Chunk]:
        """A row for each answer under way, then prompts in their order, for as many rows as are left."""
        batch, room = {}, MAX_ROWS
        for request in sorted(self._active, key=lambda request: not request.pieces):
            if room:
                sequence = self._active[request]
                tokens = request.upcoming(sequence.length, room)
                batch[request] = Chunk(
                    sequence, tokens, int(sequence.length + len(tokens) >= len(request.prompt)), request.id
                )
                room -= len(tokens)
        return batch


def _choose(requests: Sequence[Request], logprobs: Array) -> list[tuple[int, float] | HwrtError]:
    choices: list[tuple[int, float] | HwrtError] = []
    for request, row in zip(requests, logprobs, strict=True):
        try:
            choices.append(request.sampler.choose(row))
        except HwrtError as error:
            choices.append(error)
    return choices
