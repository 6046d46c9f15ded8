"""The one task that runs the texts of all of an encoder's callers, in passes that they share."""

from collections import Counter
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import anyio
import anyio.lowlevel
import numpy as np

from hwrt import Array, ComputeError, Limiter, ModelError, QueueFullError, RuntimeStateError
from hwrt.bricks import require
from hwrt.llm.encoders.checkpoint import EncoderFolder
from hwrt.llm.encoders.network import MAX_ROWS, Encoder
from hwrt.llm.encoders.request import EncodeRequest, divide
from hwrt.llm.encoders.texts import Reader, TextFormat
from hwrt.llm.engine.colocation import Colocation
from hwrt.llm.engine.engine import RETRY_S, Activity
from hwrt.llm.failures import without_frames

MAX_TEXTS_IN_A_CALL = 1 << 20

_PASS_SECONDS = 0.05
"""About how long a pass may take. A newcomer waits for the one that is running."""
_LEAST_ROWS = 128
"""With fewer, a pass would spend its time reading the weights."""
_BRIEF, _SLICE = 1 << 12, 1 << 14
"""In characters. Calls up to the first are tokenised together, and one hop to a thread takes the second."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """What `Model.encode` returns."""

    output: Array
    """A vector for each text, or from a reranking model a score."""
    token_counts: list[int]
    """How many tokens the model read for each: with the special ones and the query, and after truncation."""


class EncoderEngine:
    """Batches the texts of all callers into shared passes. Its task runs only while there are calls.

    A call is tokenised whole before any of it runs, so a bad text costs the device nothing. A long call does
    that itself, in slices. The brief ones are done between two passes, in one hop to a thread for all.
    """

    def __init__(self, name: str, encoder: Encoder, reader: Reader, checkpoint: EncoderFolder) -> None:
        self.kind, self._prompts = checkpoint.kind, checkpoint.prompts
        self._default_prompt = checkpoint.settings.default_prompt_name
        self.width = min(checkpoint.head.width, checkpoint.settings.truncate_dim or checkpoint.head.width)
        self.encoder, self._name, self._rt, self.context = encoder, name, encoder.rt, encoder.network.context
        self._open_reader: Reader | None = reader
        self._calls: dict[EncodeRequest, None] = {}
        """Oldest first."""
        self._limiter = self._rt.config.scheduler.limiter("calls")
        self._reading = Limiter(1)
        """Long calls take turns, and leave the other threads to the brief ones."""
        self._rows, self._totals = _LEAST_ROWS, Counter[str]()
        self._unfinished = 0
        self._running = self._short_went_last = False
        Colocation(self._rt, self, encoder.tensors)

    @property
    def has_short_work(self) -> bool:
        return not self._is_closed

    def activity(self) -> Activity:
        running = sum(call.is_read for call in self._calls)
        return Activity(running, self._unfinished - running, 0, 0, 0, 0, **self._totals)

    async def encode(
        self,
        texts: Any,
        query: Any,
        truncate: bool,
        dimensions: Any,
        prompt_name: Any,
        max_document_tokens: Any = None,
    ) -> Encoded:
        if self._is_closed:
            raise self._closed()
        require(
            isinstance(truncate, bool | np.bool_), f"truncate must be True or False, not {truncate!r:.80}"
        )
        require(
            query is None or isinstance(query, str), f"query must be a string, not {type(query).__name__}"
        )
        require(
            dimensions is None or (_is_count(dimensions) and dimensions <= self.width),
            f"dimensions must be from 1 to {self.width}, not {dimensions!r:.80}",
        )
        require(
            max_document_tokens is None or (_is_count(max_document_tokens) and query is not None),
            f"max_document_tokens must be 1 or more, and needs a query. It is {max_document_tokens!r:.80}",
        )
        name = self._default_prompt if prompt_name is None else prompt_name
        require(
            name is None or (isinstance(name, str) and name in self._prompts),
            f"prompt_name: {self._name} has no prompt named {name!r:.80}. "
            f"It has {', '.join(map(repr, self._prompts)) or 'none'}",
        )
        given = _listed(texts, "texts" if query is None else "documents")
        width, head = int(dimensions or self.width), self.encoder.network.head
        prompt = "" if name is None else self._prompts[name]
        text_format = TextFormat(query, prompt, bool(truncate), max_document_tokens)
        # The model's own `truncate_dim` only cuts, as in sentence-transformers.
        rescales = dimensions is not None and head.normalizes and width < head.width
        call = EncodeRequest(given, text_format, np.empty((len(given), width), np.float32), rescales)
        await (self._admit(call) if given else anyio.lowlevel.checkpoint())
        return Encoded(call.output[:, 0] if self.kind == "reranking" else call.output, call.token_counts)

    async def _admit(self, call: EncodeRequest) -> None:
        """Wait for a slot, and then until the call's output is complete."""
        self._unfinished += 1
        try:
            async with self._limiter:
                is_brief = call.next_texts(self._reader, _BRIEF)[1] <= _BRIEF
                while not (is_brief or call.is_read or self._is_closed):
                    async with self._reading:
                        await self._rt.to_thread(call.read, self._reader, _SLICE)
                await self._wait_for(call)
        finally:
            self._unfinished -= 1

    async def close(self) -> None:
        """End the unfinished calls with an error, and free the model's memory."""
        self._open_reader = None
        for call in self._calls:
            call.fail(self._closed())
        await self.encoder.close()

    def _closed(self) -> ModelError:
        return ModelError(f"{self._name} has been closed")

    @property
    def _reader(self) -> Reader:
        if self._open_reader is None:
            raise self._closed()
        return self._open_reader

    @property
    def _is_closed(self) -> bool:
        return self._open_reader is None

    async def _wait_for(self, call: EncodeRequest) -> None:
        if self._is_closed:
            raise self._closed()
        if not self._running:
            self._rt.start_soon(self._run)
            self._running = True
        self._calls[call] = None
        try:
            await call.ended.wait()
        finally:
            del self._calls[call]
        if call.error is not None:
            raise without_frames(call.error)

    def _open_calls(self) -> list[EncodeRequest]:
        return [call for call in self._calls if not call.ended.is_set()]

    async def _run(self) -> None:
        try:
            while self._open_calls():
                await self._read_brief_calls()
                if shares := self._next_pass():
                    await self._step(shares)
                # A caller that asks again at once is then in time for the next pass.
                await anyio.lowlevel.checkpoint()
        except Exception as error:
            for call in self._calls:
                call.fail(error)
        finally:
            for call in self._calls:
                call.fail(RuntimeStateError("the runtime closed before the call was complete"))
            self._running = False

    def _next_pass(self) -> dict[EncodeRequest, int]:
        """Choose the texts of the next pass.

        Calls that fit a pass take turns with those that do not, so a short one has a short pass.
        """
        ready = [call for call in self._open_calls() if call.is_read]
        short = [call for call in ready if call.rows_left <= self._rows]
        long = [call for call in ready if call.rows_left > self._rows]
        self._short_went_last = bool(short) and not (long and self._short_went_last)
        # A queue of short calls drains sooner in longer passes, as each pass has a fixed cost.
        rows = self._rows if long else min(2 * self._rows, MAX_ROWS)
        return divide(short if self._short_went_last else long, rows)

    async def _read_brief_calls(self) -> None:
        def read() -> dict[EncodeRequest, Exception]:
            failures, spent = {}, 0
            for call in unread:
                if spent > 2 * _SLICE:
                    break
                try:
                    spent += call.next_texts(self._reader, _BRIEF)[1]
                    call.read(self._reader, _BRIEF)
                except Exception as error:
                    failures[call] = without_frames(error)
            return failures

        if unread := [call for call in self._open_calls() if not call.is_read]:
            for call, error in (await self._rt.to_thread(read)).items():
                call.fail(error)

    async def _step(self, shares: Mapping[EncodeRequest, int]) -> None:
        texts = [text for call, count in shares.items() for text in call.texts[call.done : call.done + count]]
        try:
            result = await self.encoder.step(texts)
        except QueueFullError:  # Other work has filled the runtime, but these were admitted before it.
            await anyio.sleep(RETRY_S)
            return
        except Exception as error:
            for call in shares:
                call.fail(error)
            return
        rows, first = sum(len(text.tokens) for text in texts), 0
        self._totals.update(steps=1, computed_tokens=rows, prompt_tokens=rows)
        if rows >= _LEAST_ROWS // 2:
            self._rows = min(
                max(int(rows * _PASS_SECONDS * 1e6 / max(result.run_us, 1)), _LEAST_ROWS), MAX_ROWS
            )
        is_finite = np.isfinite(result.output).all(1).tolist()
        for call, count in shares.items():
            if all(own := is_finite[first : first + count]):
                call.add(result.output[first : first + count])
            else:
                at = call.done + own.index(False)
                call.fail(ComputeError(f"text {at} gives NaN or infinity: {self._name} has damaged weights"))
            first += count


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _listed(texts: Any, what: str) -> list[Any]:
    """Copy the texts, so that the caller may change its own list."""
    require(not isinstance(texts, str), f"{what} must be a list of strings. Put a single one in a list")
    require(
        isinstance(texts, Collection)
        and not isinstance(texts, Mapping | Set | bytes | bytearray)
        # A data frame would give the names of its columns. An array's rows may be token ids.
        and getattr(texts, "ndim", 1) in ((1, 2) if isinstance(texts, np.ndarray) else (1,)),
        f"{what} must be a list of strings, not {type(texts).__name__}",
    )
    require(
        len(texts) <= MAX_TEXTS_IN_A_CALL,
        f"one call takes at most {MAX_TEXTS_IN_A_CALL:,} {what}, not {len(texts):,}",
    )
    return list(texts)
