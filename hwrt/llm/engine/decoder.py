"""A model's forward pass as one program over ragged rows, with its cache."""

import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import anyio
import numpy as np

import hwrt
from hwrt import (
    Array,
    DType,
    Feature,
    HwrtError,
    MemoryNeeds,
    OutOfMemoryError,
    Placement,
    Program,
    Runtime,
    Spec,
    Tensor,
    TokenResult,
)
from hwrt.bricks import LogSoftmax, Symbol
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.inputs import Batch
from hwrt.llm.checkpoints.generation_config import GenerationConfig
from hwrt.llm.closing import ModelClosedError, free_all
from hwrt.llm.engine.cache_layout import CacheLayout
from hwrt.llm.engine.cache_manager import CacheManager
from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence, pages_for
from hwrt.llm.experts.activity import ExpertActivity
from hwrt.routes import labelled

logger = logging.getLogger("hwrt.llm")

MAX_ROWS = 256
"""A longer prompt goes in chunks, which bounds both scratch memory and the wait of other work."""
MAX_SEQUENCES = 64
"""Also the most rows of one pass that get logits."""

_SMALL_PLAN_ROWS = (1, 4, 16)


class Chunk(NamedTuple):
    """The next tokens of a sequence. The last `num_logits` of them get logits."""

    sequence: CachedSequence
    tokens: Sequence[int]
    num_logits: int
    request_id: str


@dataclass(frozen=True)
class DecoderLayout:
    """The shapes of a model's cache and inputs."""

    architecture: Architecture
    context: int
    cache_tokens: int
    cache_dtype: DType
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    has_named_cache: bool = True
    """Whether the user chose `cache_tokens`."""
    affordable: int = MAX_SEQUENCES
    """For how many sequences there is memory for a window and a recurrent state."""
    max_rows: int = MAX_ROWS
    grows: bool = False
    """Whether the cache is allocated as it is used."""

    @cached_property
    def cache(self) -> CacheLayout:
        return CacheLayout(
            layers=tuple(map(self.architecture.cache_of, range(self.architecture.num_hidden_layers))),
            dtype=self.cache_dtype,
            context=self.context,
            tokens=self.cache_tokens,
            is_named=self.has_named_cache,
            max_rows=self.max_rows,
            max_sequences=MAX_SEQUENCES,
            affordable=self.affordable,
            grows=self.grows,
        )

    @cached_property
    def extra_inputs(self) -> tuple[str, ...]:
        """The optional fields of `Batch` that are inputs of the program, in their order."""
        is_needed = {
            "window_table": len(self.cache.pools) > 1,
            "slots": self.cache.state_bytes > 0,
            "lengths": self.architecture.short_context is not None,
        }
        return tuple(name for name in is_needed if is_needed[name])

    @property
    def output_bytes(self) -> int:
        """The size of the largest pass's logits."""
        return Spec((MAX_SEQUENCES, self.architecture.vocab_size)).nbytes

    def input_specs(self, rows: int, context: int | None = None) -> tuple[Spec, ...]:
        each_row, sequences = Spec((rows,), "int32", "rows"), min(rows, MAX_SEQUENCES)
        table = Spec((sequences, pages_for(context or self.context)), "int32", "sequences")
        extra = (table if name == "window_table" else each_row for name in self.extra_inputs)
        return each_row, each_row, each_row, table, Spec((sequences,), "int32", "wanted"), *extra

    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, ...]]) -> Any:
        def forward(*inputs: Symbol) -> Any:
            batch = Batch(*inputs[:5])
            # With a single pool, one page table serves the layers with a window and those without.
            extra = {"window_table": batch.page_table} | dict(zip(self.extra_inputs, inputs[5:], strict=True))
            logits = self.architecture.forward(weights, cache, batch._replace(**extra))
            return logits if self.generation.needs_logits else LogSoftmax()(logits, name="logprobs")

        return forward

    async def place(
        self, rt: Runtime, weights: Mapping[str, Any], device: str | Sequence[str] | None
    ) -> tuple[Placement, list[tuple[str, ...]]]:
        """Choose the model's devices before any of its tensors exist, and those of each layer's cache."""
        forward = self.forward(weights, self._stand_ins)
        placement = await rt.place(forward, *self.input_specs(self.max_rows), device=device)
        return placement, self.cache_homes(placement)

    async def memory_needs(
        self, rt: Runtime, weights: Mapping[str, Any], device: str | Sequence[str] | None
    ) -> MemoryNeeds:
        forward = self.forward(weights, self._stand_ins)
        # The page table is left out, so that only the cache's part of the total depends on the context.
        inputs = self.input_specs(self.max_rows, context=PAGE_SIZE)
        return await rt.memory_needs(forward, *inputs, device=device)

    async def trace(self, rt: Runtime, weights: Mapping[str, Any]) -> hwrt.graph.Graph:
        return await rt.trace(self.forward(weights, self._stand_ins), *self.input_specs(1, context=PAGE_SIZE))

    def cache_homes(self, placement: Placement) -> list[tuple[str, ...]]:
        """Return the devices of the tensors in each layer's cache."""
        return [tuple(map(placement.device_of, specs)) for specs in self._stand_ins]

    @cached_property
    def _stand_ins(self) -> list[tuple[Spec, ...]]:
        """Specs for the cache's tensors.

        A placement knows each tensor of the cache by the identity of its spec.
        """
        return self.cache.specs()


def spec_on(rt: Runtime, device: str, spec: Spec) -> Spec:
    """Return how a device holds a tensor. One that runs the references holds all floats as float32."""
    is_widened = spec.dtype.is_float and Feature.REFERENCE in rt.device(device).capabilities.features
    return Spec(spec.shape, "float32") if is_widened else spec


class Decoder:
    """Runs a model's forward pass. It owns the weights, the cache and its `CacheManager`."""

    def __init__(
        self,
        rt: Runtime,
        program: Program,
        layout: DecoderLayout,
        weights: Sequence[Tensor],
        cache: list[tuple[Tensor, ...]],
        name: str,
    ) -> None:
        self.rt, self.program, self.layout, self.name = rt, program, layout, name
        self._weights, self._cache = weights, cache
        self.pages = CacheManager(layout.cache)
        self.is_closed = False
        self.stalled_s = 0.0
        """How long the last pass waited for experts."""

    @classmethod
    async def build(
        cls,
        rt: Runtime,
        layout: DecoderLayout,
        weights: Mapping[str, Tensor],
        homes: Sequence[tuple[str, ...]],
        fallback: bool,
        name: str = "the model",
        **others: Any,
    ) -> Self:
        """`others` are the further arguments of a subclass."""
        held = list(dict.fromkeys(weights.values()))
        specs = layout.cache.specs(layout.cache.first_backing)
        cache = [await allocate_layer(rt, *each) for each in zip(specs, homes, strict=True)]
        program = await rt.capture(
            layout.forward(weights, cache),
            *layout.input_specs(_SMALL_PLAN_ROWS[0]),
            device=list(dict.fromkeys(tensor.device_id for tensor in chain(held, *cache))),
            fallback=fallback,
        )
        return cls(rt, program, layout, held, cache, name, **others)

    @property
    def tensors(self) -> list[Tensor]:
        return list(chain(self._weights, *self._cache))

    @property
    def context(self) -> int:
        return min(self.layout.context, self.layout.cache_tokens)

    @property
    def pass_bytes(self) -> int:
        """What must be free for a pass to run."""
        return self.layout.output_bytes

    @property
    def unallocated_bytes(self) -> int:
        """What looks free, but is meant for a cache that grows."""
        return 0

    def has_cache_on(self, devices: Collection[str]) -> bool:
        return not self.is_closed and any(tensor.device_id in devices for tensor in chain(*self._cache))

    def cache_bytes_on(self, devices: Collection[str], tokens: int) -> int:
        """Return what the cache would take on some devices, if it had this size."""
        specs = replace(self.layout.cache, tokens=tokens).specs()
        return sum(
            tensor.memory.size // tensor.shape[0] * spec.shape[0]
            for tensor, spec in zip(chain(*self._cache), chain(*specs), strict=True)
            if tensor.device_id in devices
        )

    async def warm(self) -> None:
        """Make plans that fit every pass, so that no request waits for one."""
        for rows in (*_SMALL_PLAN_ROWS, self.layout.max_rows):
            await self.program.warm(*self.layout.input_specs(rows))

    def expert_activity(self) -> ExpertActivity | None:
        return None

    def note_idle(self) -> None:
        """Called when the last generation, or a call that runs its own passes, has ended."""

    async def shrink(self, tokens: int) -> None:
        """Replace the cache with a smaller one, once the sequences that are queued ahead have finished."""
        await self.change_cache(partial(self.replace_cache, tokens))

    async def change_cache(self, change: Callable[[], Awaitable[None]]) -> None:
        """Wait until no sequence runs, make a change that loses the cache's contents, and start afresh."""
        try:
            await self.pages.reserve_all()
        except ModelClosedError:
            return
        await self.change_memory(change, then=lambda: self.pages.restart(self.layout.cache))

    async def change_memory(
        self, change: Callable[[], Awaitable[None]], then: Callable[[], None] = lambda: None
    ) -> None:
        """Replace some of its tensors. If that fails half-way the model cannot go on, and is closed."""
        done = anyio.Event()

        async def change_model_memory() -> None:
            try:
                await change()
            except HwrtError as error:
                if not self.is_closed:
                    logger.error("%s is closed, as its memory could not be resized: %s", self.name, error)
                await self.close()
            finally:
                then()
                done.set()

        # Neither a cancellation of the caller nor its `rt.scope()` may reach this model's new tensors.
        contextvars.Context().run(self.rt.start_soon, change_model_memory)
        await done.wait()

    async def replace_cache(self, tokens: int) -> None:
        self.layout = replace(self.layout, cache_tokens=tokens)
        await self.program.clear()
        for index, specs in enumerate(self.layout.cache.specs(self.layout.cache.first_backing)):
            self.require_open()
            await free_all(self.rt, old := self._cache[index])
            self._cache[index] = await allocate_layer(self.rt, specs, [tensor.device_id for tensor in old])
        await self._warm_if_there_is_room()

    async def _warm_if_there_is_room(self) -> None:
        with suppress(OutOfMemoryError):  # Each pass then makes its plan, or fails alone.
            await self.warm()

    async def close(self) -> None:
        """Free all memory, after the pass that is running."""
        self.is_closed = True
        self.pages.refuse_waiting(ModelClosedError.of(self.name))
        with anyio.CancelScope(shield=True):
            await free_all(self.rt, self.tensors)
            await self.program.close()

    def require_open(self) -> None:
        if self.is_closed:
            raise ModelClosedError.of(self.name)

    async def step(self, chunks: Sequence[Chunk]) -> Array:
        """Add the chunks to the cache in one pass, and return the wanted rows' log-probabilities.

        If `layout.generation.needs_logits`, it returns their logits. Only a `QueueFullError` leaves the
        sequences as they were. After another error or a cancellation, part of their recurrent state may have
        changed, so they must not go on.
        """
        self.require_open()
        tokens, positions, sequences, wanted = list[int](), list[int](), list[int](), list[int]()
        for index, (sequence, new, count, _) in enumerate(chunks):
            tokens += new
            positions += range(sequence.num_computed, sequence.num_computed + len(new))
            sequences += [index] * len(new)
            wanted += range(len(tokens) - count, len(tokens))
        inputs = [np.array(each, np.int32) for each in (tokens, positions, sequences)]
        inputs += self._page_table(chunks, 0), np.array(wanted, np.int32)
        for name in self.layout.extra_inputs:
            inputs.append(self._extra_input(name, chunks, sequences))
        with self._labels(chunks, sequences, positions):
            result = await self._run(chunks, inputs)
        for chunk in chunks:
            self.pages.advance(chunk.sequence, len(chunk.tokens))
        logprobs: Array = result.output
        return logprobs

    async def _run(self, chunks: Sequence[Chunk], inputs: Sequence[Array]) -> TokenResult:
        return await self.rt.run(self.program, *inputs)

    def _page_table(self, chunks: Sequence[Chunk], pool: int) -> Array:
        lines = np.zeros((len(chunks), pages_for(self.layout.context)), np.int32)
        for index, (sequence, new, _, _) in enumerate(chunks if self.pages.pools else ()):
            table, end = sequence.tables[pool], pages_for(sequence.num_computed + len(new))
            lines[index, table.first : end] = table.pages[: end - table.first]
        return lines

    def _extra_input(self, name: str, chunks: Sequence[Chunk], sequences: list[int]) -> Array:
        if name == "window_table":
            return self._page_table(chunks, 1)
        values = [chunk.sequence.slot if name == "slots" else chunk.sequence.num_tokens for chunk in chunks]
        return np.array([values[index] for index in sequences], np.int32)

    def _labels(
        self, chunks: Sequence[Chunk], indices: list[int], positions: list[int]
    ) -> AbstractContextManager[None]:
        if not self.layout.architecture.experts:
            return nullcontext()
        return labelled([chunks[index].request_id for index in indices], positions)


async def allocate_layer(rt: Runtime, specs: Sequence[Spec], homes: Sequence[str]) -> tuple[Tensor, ...]:
    held = [(spec_on(rt, home, spec), home) for spec, home in zip(specs, homes, strict=True)]
    return tuple([await rt.zeros(spec.shape, spec.dtype, device=home) for spec, home in held])
