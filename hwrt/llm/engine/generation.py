"""What `Model.generate` returns."""

import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any, Self

import anyio
import anyio.lowlevel

from hwrt import JobCancelledError
from hwrt.llm.engine.request import FinishReason, Piece, Request
from hwrt.llm.failures import without_frames


@dataclass(frozen=True)
class Usage:
    """The token counts of one answer."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    """Those of the prompt that were found in the KV cache, and not computed."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Generation:
    """One answer. Nothing runs until it is used, in one of three ways.

    - `async for piece in generation` streams it. Leaving the loop stops the work.
    - `await generation` waits for all of it, and gives the generation back.
    - `async with generation` admits or refuses the request on entry, and frees its place on exit.
    """

    def __init__(self, request: Request, admit: Callable[[], Awaitable[None]]) -> None:
        self.request_id = request.id
        self._request = request
        self._admit: Callable[[], Awaitable[None]] | None = admit
        self._admitting: anyio.CancelScope | None = None
        self._entered = False
        self._read = 0
        weakref.finalize(self, _abandon, weakref.ref(request)).atexit = False

    def __str__(self) -> str:
        return self.text

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._request.pieces)

    @property
    def tokens(self) -> list[int]:
        """The ids so far, with the one that ended the answer."""
        return [piece.token for piece in self._request.pieces]

    @property
    def logprobs(self) -> list[float]:
        """Each token's log-probability under the model, before temperature, top-k and top-p."""
        return [piece.logprob for piece in self._request.pieces]

    @property
    def prompt_tokens(self) -> list[int]:
        return self._request.tokens[: self._request.prompt_length]

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._request.finish_reason

    @property
    def usage(self) -> Usage:
        request = self._request
        return Usage(request.prompt_length, len(request.pieces), request.cached_tokens)

    def cancel(self) -> None:
        """Stop within one step. The pieces so far stay readable."""
        self._request.finish("cancelled")
        self._admit = None  # It holds the prompt and the model.
        if self._admitting is not None:
            self._admitting.cancel()

    async def __aenter__(self) -> Self:
        await self._start()
        self._entered = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._complete().__await__()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        try:
            await self._start()
            request = self._request
            while self._read < len(request.pieces) or request.finish_reason is None:
                if self._read == len(request.pieces):
                    await request.changed()
                    continue
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._read += 1
                yield request.pieces[self._read - 1]
            if request.error is not None:
                raise without_frames(request.error)
        finally:
            if not self._entered:  # Inside `async with`, a second loop may go on where this one stopped.
                self.cancel()

    async def _complete(self) -> Self:
        async for _ in self:
            pass
        if self.finish_reason == "cancelled":
            raise JobCancelledError("the generation was cancelled before it was complete")
        return self

    async def _start(self) -> None:
        admit, self._admit = self._admit, None
        if admit is None or self.finish_reason:
            return
        try:
            with anyio.CancelScope() as self._admitting:
                await admit()
        except Exception as error:
            self._request.finish("error", without_frames(error))
            raise
        except BaseException:
            self.cancel()
            raise


def _abandon(reference: "weakref.ref[Request]") -> None:
    # A finalizer may run on any thread, and nobody is waiting, so it only leaves word for the engine.
    # Its reference is weak, since a request's error can lead back to the generation.
    if (request := reference()) is not None:
        request.finish_reason = request.finish_reason or "cancelled"
