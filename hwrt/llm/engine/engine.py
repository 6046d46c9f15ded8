"""The one task that steps all of a model's generations together, and feeds their queues."""

import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from hwrt import Array, ContextLengthError, HwrtError, QueueFullError, RuntimeStateError
from hwrt.llm.closing import ModelClosedError
from hwrt.llm.engine.batching import Batcher
from hwrt.llm.engine.cache_manager import PoolUsage
from hwrt.llm.engine.colocation import Colocation
from hwrt.llm.engine.decoder import Chunk, Decoder
from hwrt.llm.engine.pages import CachedSequence
from hwrt.llm.engine.request import Request
from hwrt.llm.engine.sampling import SampledToken
from hwrt.llm.experts.activity import ExpertActivity
from hwrt.llm.failures import without_frames

# A greedy choice among this many values takes less time than a hop to a thread.
_INLINE_VALUES = 1 << 20
RETRY_S = 0.01


@dataclass(frozen=True)
class Activity:
    """What a model's generations are doing now, and from `steps` to `generated_tokens` the totals so far.

    An encoder counts its calls as `running` and `waiting`, and has no cache.
    """

    running: int
    waiting: int
    """Those that wait for a slot, to be tokenised, or for their first pages."""
    paused: int
    """Those that have been preempted, and wait for pages again."""
    cache_tokens: int
    """The size of the KV cache, in the layers without a window if there are any."""
    used_tokens: int
    """The tokens in the pages that sequences hold."""
    kept_tokens: int
    """The tokens in the pages that nobody holds, and that are kept for their prefix."""
    steps: int = 0
    pauses: int = 0
    """How many preemptions there have been."""
    computed_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of `prompt_tokens` that were found in the cache."""
    generated_tokens: int = 0
    window_cache_tokens: int = 0
    """Like `cache_tokens`, for the layers with a sliding window. Zero if none is shorter than the context."""
    window_used_tokens: int = 0
    window_kept_tokens: int = 0
    state_slots: int = 0
    """For how many sequences there is room for recurrent state. Zero if the model has no such state."""
    used_state_slots: int = 0
    experts: ExpertActivity | None = None
    """Its expert cache. A model that holds all of its experts has none."""


class Engine:
    """Schedules all of a model's generations with continuous batching, in one task.

    A request is admitted with KV pages for its prompt, and gets more as it grows. When none are free, the
    youngest is preempted and recomputed later. The cache holds one full context, so the oldest always
    finishes. A preempted request loses its recurrent state too. The task runs only while there are
    requests.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._rt, self._pages = decoder, decoder.rt, decoder.pages
        self._batcher, self._totals = Batcher(decoder.layout.max_rows), Counter[str]()
        self._active: dict[Request, CachedSequence] = {}
        """The running and the preempted requests, oldest first."""
        self._limiter = self._rt.config.scheduler.limiter("generations")
        """Limits concurrent generations. It is acquired before the prompt is tokenised."""
        self._waiting = 0
        self._running = False
        self._short_context = decoder.layout.architecture.short_context
        self._colocation = Colocation(self._rt, self, decoder.tensors)

    @property
    def has_short_work(self) -> bool:
        return bool(self._active)

    @property
    def context(self) -> int:
        return self.decoder.context

    def activity(self) -> Activity:
        running, pages = sum(sequence.slot is not None for sequence in self._active.values()), self._pages
        usages, has_state = pages.usage() or [PoolUsage()], bool(pages.layout.state_bytes)
        window = usages[-1] if pages.layout.window else PoolUsage()
        return Activity(
            running,
            self._waiting,
            len(self._active) - running,
            *usages[0],
            **self._totals,
            window_cache_tokens=window.size,
            window_used_tokens=window.used,
            window_kept_tokens=window.kept,
            state_slots=pages.layout.slots if has_state else 0,
            used_state_slots=pages.used_slots if has_state else 0,
            experts=self.decoder.expert_activity(),
        )

    async def admit(self, request: Request, prepare: Callable[[], Awaitable[None]]) -> None:
        """Wait for a slot, prepare the request, wait for KV pages, and add it to the batch."""
        self._waiting += 1
        try:
            await self._limiter.acquire()
            try:
                self.decoder.require_open()
                await prepare()
                self.decoder.require_open()
                if request.finish_reason is None:
                    await self._join(request)
            finally:
                if request not in self._active:
                    self._limiter.release()
        finally:
            self._waiting -= 1

    @asynccontextmanager
    async def sequence(self, tokens: int) -> AsyncIterator[CachedSequence]:
        """Give a caller that runs its own passes, as `score` does, a slot and private pages."""
        async with self._limiter:
            sequence = await self._pages.reserve(tokens)
            try:
                yield sequence
            finally:
                self._pages.release(sequence)
        self.decoder.note_idle()

    async def _join(self, request: Request) -> None:
        sequence = CachedSequence(
            0, self._prefix_root(request), has_state=bool(self._pages.layout.state_bytes)
        )
        sequence.update_tokens(request.tokens)
        await self._pages.enter(sequence)
        try:
            self.decoder.require_open()
            self._fit_context(request)
            if not self._running:
                self._rt.start_soon(self._run)
                self._running = True
        except HwrtError:
            self._pages.release(sequence)
            raise
        self._active[request] = sequence
        self._totals["prompt_tokens"] += len(request.tokens)
        self._count_cache_hit(request, sequence.num_computed)

    def _fit_context(self, request: Request) -> None:
        """Hold the request to the present context.

        The cache may have shrunk since the request was prepared.
        """
        if (room := self.decoder.context - len(request.tokens)) <= 0:
            raise ContextLengthError(
                f"the prompt has {len(request.tokens):,} tokens, but {self.decoder.name} has a context of "
                f"{self.decoder.context:,} tokens, and the answer needs one of them"
            )
        request.max_tokens = min(request.max_tokens, room)

    async def close(self) -> None:
        """End the unfinished generations with an error, and free the model's memory."""
        for request in self._active:
            request.finish("error", ModelClosedError.of(self.decoder.name))
        await self.decoder.close()

    def _prefix_root(self, request: Request) -> bytes | None:
        """Return the root of a request's page digests. Only requests with the same root share prefixes.

        It differs for each `cache_salt`, and on the two sides of the architecture's `short_context`. It also
        changes when a kernel is found to be wrong, so that nothing that kernel computed is used again.
        """
        if not request.reuse_prefix:
            return None
        quarantined = [len(device.quarantined) for device in self._rt.health().values()]
        is_long = self._short_context is not None and len(request.tokens) > self._short_context
        return json.dumps([quarantined, request.cache_salt, is_long]).encode()

    def _count_cache_hit(self, request: Request, cached_tokens: int) -> None:
        request.cached_tokens += cached_tokens
        self._totals["cached_tokens"] += cached_tokens

    async def _run(self) -> None:
        """The engine loop: retire finished requests, allocate pages, build a batch, and step."""
        try:
            while self._retire():
                self._allocate_or_preempt()
                if batch := self._next_batch():
                    await self._step(batch)
                else:  # All are preempted, and `score` holds the pages.
                    await anyio.sleep(RETRY_S)
            self.decoder.note_idle()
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
            if request.finish_reason in ("stop", "length"):
                self._pages.finish(self._active.pop(request))
            else:
                self._pages.release(self._active.pop(request))
            self._limiter.release()
        return bool(self._active)

    def _allocate_or_preempt(self) -> None:
        """Give each running request its next page, preempting the youngest if none is free."""
        for request, sequence in self._active.items():
            if sequence.slot is None:
                continue
            if (skipped := self._pages.catch_up(sequence)) and not sequence.was_preempted:
                self._count_cache_hit(request, skipped)
            while sequence.slot is not None and not self._pages.grow(sequence):
                self._pages.preempt(
                    next(each for each in reversed(self._active.values()) if each.slot is not None)
                )
                self._totals["pauses"] += 1
        self._pages.schedule()

    def _next_batch(self) -> dict[Request, Chunk]:
        """Return each request's tokens for this step. Only a chunk that ends its sequence gets logits."""
        owners = {
            sequence: request for request, sequence in self._active.items() if sequence.slot is not None
        }
        batch = {}
        for sequence, rows in self._batcher.divide(list(owners), self._colocation.others_have_work()).items():
            request, end = owners[sequence], sequence.num_computed + rows
            tokens = request.tokens[sequence.num_computed : end]
            batch[request] = Chunk(sequence, tokens, int(end == sequence.num_tokens), request.id)
        return batch

    async def _step(self, batch: dict[Request, Chunk]) -> None:
        """Run one forward pass and sample. An error fails the whole batch."""
        rows, began = sum(len(chunk.tokens) for chunk in batch.values()), time.perf_counter()
        try:
            logprobs = await self.decoder.step(list(batch.values()))
            self._batcher.record_step_time(rows, time.perf_counter() - began, self.decoder.stalled_s)
            self._totals["steps"] += 1
            self._totals["computed_tokens"] += rows
            await self._sample([request for request, chunk in batch.items() if chunk.num_logits], logprobs)
        except QueueFullError:  # Other work has filled the runtime, but these were admitted before it.
            await anyio.sleep(RETRY_S)
        except Exception as error:
            for request in batch:
                request.finish("error", without_frames(error))

    async def _sample(self, requests: Sequence[Request], logprobs: Array) -> None:
        if logprobs.size <= _INLINE_VALUES and all(request.sampler.is_quick for request in requests):
            choices = _choose(requests, logprobs)
        else:
            choices = await self._rt.to_thread(_choose, requests, logprobs)
        for request, choice in zip(requests, choices, strict=True):
            if isinstance(choice, Exception):
                request.finish("error", choice)
            elif request.finish_reason is None:
                request.add(choice)
                self._allocate_next_page(request)
                self._totals["generated_tokens"] += 1

    def _allocate_next_page(self, request: Request) -> None:
        """Allocate the request's next page now, before waiting requests can take it."""
        if request.finish_reason is None:
            sequence = self._active[request]
            if sequence.num_tokens == self._short_context:
                self._start_again(request, sequence)
            else:
                sequence.update_tokens(request.tokens)
                self._pages.grow(sequence)

    def _start_again(self, request: Request, sequence: CachedSequence) -> None:
        """Queue a request that has outgrown the `short_context`, to be computed from its start."""
        self._pages.preempt(sequence)
        sequence.prefix_root, sequence.digests = self._prefix_root(request), []
        sequence.update_tokens(request.tokens)


def _choose(requests: Sequence[Request], logprobs: Array) -> list[SampledToken | Exception]:
    choices: list[SampledToken | Exception] = []
    for request, row in zip(requests, logprobs, strict=True):
        try:
            choices.append(request.sampler.choose(row))
        except HwrtError as error:
            choices.append(without_frames(error))
    return choices
