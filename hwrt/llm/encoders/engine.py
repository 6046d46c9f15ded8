"""The one task that runs the texts of all of an encoder's callers, in passes that they share."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any, get_args

import anyio
import anyio.lowlevel
import numpy as np

from hwrt import Array, ComputeError, Limiter, ModelError, QueueFullError, RuntimeStateError
from hwrt.bricks import require
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.encoders.labels import Aggregation, Classification, EntityFinder, activated, label_texts
from hwrt.llm.encoders.network import MAX_ROWS, Encoder
from hwrt.llm.encoders.request import EncodeRequest, divide
from hwrt.llm.encoders.texts import Reader, TextFormat
from hwrt.llm.engine.colocation import Colocation
from hwrt.llm.engine.engine import RETRY_S, Activity
from hwrt.llm.failures import without_frames

MAX_TEXTS_IN_A_CALL = 1 << 20
MAX_PROMPT_CHARACTERS = 4096

_PASS_SECONDS = 0.05
"""About how long a pass may take. A newcomer waits for the one that is running."""
_LEAST_ROWS = 128
"""With fewer, a pass would spend its time reading the weights."""
_INLINE_SCORES = 256
"""So many are labelled in less time than the hop to a thread takes."""
_BRIEF, _SLICE = 1 << 12, 1 << 14
"""In characters. Calls up to the first are tokenised together, and one hop to a thread takes the second."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """What `Model.encode` returns."""

    output: Array
    """A vector for each text, or from a reranking model a score.

    A classifier gives the logits of each text, and a token classifier those of each token, text after text.
    """
    token_counts: list[int]
    """How many tokens the model read for each: with the special ones and the query, and after truncation."""


class EncoderEngine:
    """Batches the texts of all callers into shared passes. Its task runs only while there are calls.

    A call is tokenised whole before any of it runs, so a bad text costs the device nothing. A long call does
    that itself, in slices. The brief ones are done between two passes, in one hop to a thread for all.
    """

    def __init__(self, name: str, encoder: Encoder, reader: Reader, checkpoint: EncoderCheckpoint) -> None:
        self.task, self._prompts = checkpoint.task, checkpoint.prompts
        cut = checkpoint.truncate_dim if self.task.kind == "embedding" else None
        self.width = min(self.task.head.width, cut or self.task.head.width)
        self.encoder, self._name, self._rt, self.context = encoder, name, encoder.rt, encoder.network.context
        self._open_reader: Reader | None = reader
        self._calls: dict[EncodeRequest, None] = {}
        """Oldest first."""
        self._limiter = self._rt.config.scheduler.limiter("calls")
        self._reading = Limiter(1)
        """Long calls take turns, and leave the other threads to the brief ones."""
        self._rows, self._totals = _LEAST_ROWS, Counter[str]()
        self._unfinished = 0
        self._running = self._short_went_last = self._gave_way = False
        Colocation(self._rt, self, encoder.tensors)

    @property
    def has_short_work(self) -> bool:
        return not self._is_closed

    def activity(self) -> Activity:
        running = sum(call.is_read for call in self._calls)
        return Activity(running, self._unfinished - running, 0, 0, 0, 0, **self._totals, experts=None)

    async def encode(
        self,
        texts: Any,
        query: Any,
        truncate: bool,
        dimensions: Any,
        prompt_name: Any,
        max_document_tokens: Any = None,
        prompt: Any = None,
    ) -> Encoded:
        require(
            query is None or isinstance(query, str), f"query must be a string, not {type(query).__name__}"
        )
        require(
            dimensions is None or (_is_count(dimensions) and dimensions <= self.width),
            f"dimensions must be from 1 to {self.width}, not {dimensions!r:.80}",
        )
        require(
            dimensions is None or self.task.kind != "token_classification",
            "a token classifier has no dimensions",
        )
        require(
            max_document_tokens is None or (_is_count(max_document_tokens) and query is not None),
            f"max_document_tokens must be 1 or more, and needs a query. It is {max_document_tokens!r:.80}",
        )
        text_format = self._format(truncate, prompt_name, prompt)._replace(
            query=query, max_document_tokens=max_document_tokens
        )
        call = await self._compute(
            _listed(texts, "texts" if query is None else "documents"), text_format, dimensions
        )
        if self.task.kind == "reranking":
            return Encoded(activated(call.output[:, 0], self.task.rank_activation), call.token_counts)
        return Encoded(np.concatenate(call.by_token) if call.by_token else call.output, call.token_counts)

    async def classify(
        self,
        texts: Any,
        truncate: Any,
        raw_scores: Any,
        prompt_name: Any,
        aggregation: Any,
        ignore_labels: Any,
    ) -> list[Classification]:
        task, text_format = self.task, self._format(truncate, prompt_name)
        _require_flag(raw_scores=raw_scores)
        given, activation = _listed(texts, "texts"), None if raw_scores else task.label_activation
        if task.kind != "token_classification":
            for option, value in (("aggregation", aggregation), ("ignore_labels", ignore_labels)):
                require(
                    value is None,
                    f"{option} is for token classification, and {self._name} labels whole texts",
                )
            call = await self._compute(given, text_format._replace(takes_pairs=True))

            def label() -> list[Classification]:
                return label_texts(activated(call.output, activation), task.labels, call.token_counts)

            return label() if call.output.size <= _INLINE_SCORES else await self._rt.to_thread(label)

        known, ignored = (
            get_args(Aggregation),
            ["O"] if ignore_labels is None else _listed(ignore_labels, "ignore_labels", True),
        )
        require(
            aggregation is None or (isinstance(aggregation, str) and aggregation in known),
            f"aggregation must be one of {', '.join(known)}, not {aggregation!r:.80}",
        )
        require(all(isinstance(each, str) for each in ignored), "ignore_labels must be a list of strings")
        require(prompt_name is None, "prompt_name: a token classifier takes no prompt")
        call = await self._compute(given, TextFormat(truncate=text_format.truncate, in_windows=True))
        finder = EntityFinder(task.labels, activation, aggregation or "simple", frozenset(ignored))
        return await self._rt.to_thread(finder.find, given, call.texts, call.by_token)

    def _format(self, truncate: Any, prompt_name: Any, prompt: Any = None) -> TextFormat:
        if self._is_closed:
            raise self._closed()
        _require_flag(truncate=truncate)
        if prompt is not None:
            require(prompt_name is None, "prompt_name cannot be used together with a prompt")
            require(
                isinstance(prompt, str) and len(prompt) <= MAX_PROMPT_CHARACTERS,
                f"prompt must be a string of up to {MAX_PROMPT_CHARACTERS:,} characters, not {prompt!r:.80}",
            )
            return TextFormat(prompt=prompt, truncate=bool(truncate))
        name, prompts = self._prompts.default if prompt_name is None else prompt_name, self._prompts.texts
        require(
            name is None or (isinstance(name, str) and name in prompts),
            f"prompt_name: {self._name} has no prompt named {name!r:.80}. "
            f"It has {', '.join(map(repr, prompts)) or 'none'}",
        )
        return TextFormat(prompt="" if name is None else prompts[name], truncate=bool(truncate))

    async def _compute(
        self, given: Sequence[Any], text_format: TextFormat, dimensions: int | None = None
    ) -> EncodeRequest:
        width, head = int(dimensions or self.width), self.task.head
        # The model's own `truncate_dim` only cuts, as in sentence-transformers.
        rescales = dimensions is not None and head.normalizes and width < head.width
        output = np.empty((len(given) if head.modes else 0, width), np.float32)
        call = EncodeRequest(given, text_format, output, rescales)
        await (self._admit(call) if given else anyio.lowlevel.checkpoint())
        return call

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
        calls, limit = short if self._short_went_last else long, self.encoder.network.most_rows
        shares = divide(calls, rows, limit)
        if calls and (shortest := min(calls, key=lambda call: call.rows_left)) not in shares:
            # The oldest call's text leaves no room for it, so the two take turns.
            self._gave_way = not self._gave_way
            return divide([shortest], rows, limit) if self._gave_way else shares
        return shares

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
        rows = sum(len(text.tokens) for text in texts)
        self._totals.update(steps=1, computed_tokens=rows, prompt_tokens=rows)
        if rows >= _LEAST_ROWS // 2:
            self._rows = min(
                max(int(rows * _PASS_SECONDS * 1e6 / max(result.run_us, 1)), _LEAST_ROWS), MAX_ROWS
            )
        self._hand_out(shares, result.output)

    def _hand_out(self, shares: Mapping[EncodeRequest, int], output: Array) -> None:
        """Give each call its rows of a pass."""
        is_finite, first, is_pooled = np.isfinite(output).min(1), 0, bool(self.task.head.modes)
        for call, count in shares.items():
            sizes = [1] * count if is_pooled else call.token_counts[call.done : call.done + count]
            own = slice(first, first := first + sum(sizes))
            if not is_finite[own].all():
                at = call.done + int(np.searchsorted(np.cumsum(sizes), is_finite[own].argmin(), "right"))
                at = window.text if (window := call.texts[at].window) else at
                call.fail(ComputeError(f"text {at} gives NaN or infinity: {self._name} has damaged weights"))
            elif is_pooled:
                call.add(output[own])
            else:
                call.add_tokens(output[own], count)


def _require_flag(**flags: Any) -> None:
    for name, value in flags.items():
        require(isinstance(value, bool | np.bool_), f"{name} must be True or False, not {value!r:.80}")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _listed(texts: Any, what: str, may_be_a_set: bool = False) -> list[Any]:
    """Copy the texts, so that the caller may change its own list."""
    require(not isinstance(texts, str), f"{what} must be a list of strings. Put a single one in a list")
    require(
        isinstance(texts, Collection)
        and not isinstance(texts, Mapping | bytes | bytearray)
        and (may_be_a_set or not isinstance(texts, Set))
        # A data frame would give the names of its columns. An array's rows may be token ids.
        and getattr(texts, "ndim", 1) in ((1, 2) if isinstance(texts, np.ndarray) else (1,)),
        f"{what} must be a list of strings, not {type(texts).__name__}",
    )
    require(
        len(texts) <= MAX_TEXTS_IN_A_CALL,
        f"one call takes at most {MAX_TEXTS_IN_A_CALL:,} {what}, not {len(texts):,}",
    )
    return list(texts)
