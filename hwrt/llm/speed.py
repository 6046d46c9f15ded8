"""Time a model, on the same programs that `generate` uses."""

import random
import statistics
import time
from dataclasses import dataclass

import anyio

from hwrt import ContextLengthError
from hwrt.bricks import require
from hwrt.llm.engine.decoder import MAX_SEQUENCES, Chunk
from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence, pages_for
from hwrt.llm.model import Model


@dataclass(frozen=True)
class Speed:
    """A model's tokens a second, in three kinds of work."""

    prefill_tokens_per_s: float
    """One prompt into an empty cache, with logits for its last token."""
    decode_tokens_per_s: float
    """Random tokens, one a stream a step, after `depth` cached ones. Summed over the streams."""
    generate_tokens_per_s: float
    """The same steps through `generate`, with sampling, decoding to text and streaming."""


@dataclass(frozen=True)
class Workload:
    """The sizes of the work that is timed."""

    prompt: int = 512
    generate: int = 128
    depth: int = 0
    streams: int = 1
    repeat: int = 3

    def __post_init__(self) -> None:
        require(
            min(self.prompt, self.generate, self.repeat) >= 1,
            "prompt, generate and repeat must be at least 1",
        )
        require(self.depth >= 0, "depth cannot be negative")
        require(1 <= self.streams <= MAX_SEQUENCES, f"streams must be from 1 to {MAX_SEQUENCES}")

    @property
    def stream_tokens(self) -> int:
        return self.depth + 1 + self.generate

    @property
    def cache_tokens(self) -> int:
        return max(self.prompt, self.streams * pages_for(self.stream_tokens) * PAGE_SIZE)


async def measure(model: Model, work: Workload) -> Speed:
    """Time a model.

    Each figure is the median of the repeats. The model needs a cache of `work.cache_tokens`.
    """
    longest = max(work.prompt, work.stream_tokens)
    if longest > model.context:
        raise ContextLengthError(
            f"the benchmark needs a context of {longest:,}, but {model.name} has {model.context:,}"
        )
    timer = Timer(model, work)
    await timer.prefill(min(8, work.prompt))  # The first pass pays for faults and cold caches.
    rounds = [
        (await timer.prefill(work.prompt), await timer.decode(), await timer.generate())
        for _ in range(work.repeat)
    ]
    return Speed(*(statistics.median(figures) for figures in zip(*rounds, strict=True)))


class Timer:
    """Times one model. Each method does its work once, and returns tokens a second."""

    def __init__(self, model: Model, work: Workload) -> None:
        self._model, self._decoder, self._work = model, model.decoder, work
        self._random = random.Random(0)

    async def prefill(self, count: int) -> float:
        sequence, tokens = await self._decoder.pages.reserve(count), self._tokens(count)
        try:
            start = time.perf_counter()
            await self._fill(sequence, tokens)
            return count / (time.perf_counter() - start)
        finally:
            self._decoder.pages.release(sequence)

    async def decode(self) -> float:
        work, pages = self._work, self._decoder.pages
        require(
            pages.layout.fits(work.streams, work.stream_tokens),
            f"the cache of {self._model.name} cannot hold {work.streams} streams of {work.stream_tokens:,} "
            f"tokens. Use fewer streams, or load it with cache_tokens={work.cache_tokens} and enough memory",
        )
        sequences = list[CachedSequence]()
        try:
            for _ in range(work.streams):
                sequences.append(await pages.reserve(work.stream_tokens))
                await self._fill(sequences[-1], self._tokens(work.depth))
                pages.limit_rows(sequences[-1], 1)
            steps = [
                [Chunk(sequence, self._tokens(1), 1, "bench") for sequence in sequences]
                for _ in range(work.generate)
            ]
            start = time.perf_counter()
            for chunks in steps:
                await self._decoder.step(chunks)
            return work.generate * work.streams / (time.perf_counter() - start)
        finally:
            for sequence in sequences:
                pages.release(sequence)

    async def generate(self) -> float:
        """Time until the last piece, from the call or, with a `depth`, from the end of the last prompt."""
        work, arrivals = self._work, list[list[float]]()

        async def stream(prompt: list[int]) -> None:
            generation = self._model.generate(prompt, max_tokens=work.generate, ignore_eos=True)
            arrivals.append([time.perf_counter() async for _ in generation])

        start = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(work.streams):
                tasks.start_soon(stream, self._tokens(work.depth + 1))
        if work.depth and work.generate > 1:
            start = max(times[0] for times in arrivals)
        counted = [moment for times in arrivals for moment in times if moment > start]
        return len(counted) / (max(counted) - start)

    async def _fill(self, sequence: CachedSequence, tokens: list[int]) -> None:
        rows = self._decoder.layout.max_rows
        for start in range(0, len(tokens), rows):
            is_last = start + rows >= len(tokens)
            await self._decoder.step([Chunk(sequence, tokens[start : start + rows], int(is_last), "bench")])

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._model.vocab_size), k=count)
