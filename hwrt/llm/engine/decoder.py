"""A model's forward pass as one program over ragged rows, with its KV cache."""

import contextvars
import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import anyio
import numpy as np

from hwrt import Array, DType, Feature, HwrtError, MemoryNeeds, Placement, Program, Runtime, Spec, Tensor
from hwrt.bricks import LogSoftmax, Symbol
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.inputs import Batch
from hwrt.llm.checkpoints.generation_config import GenerationConfig
from hwrt.llm.closing import ModelClosedError, free_all
from hwrt.llm.engine.pages import PAGE_SIZE, CachedSequence, PagePool, pages_for
from hwrt.routes import labelled

logger = logging.getLogger("hwrt.llm")

MAX_ROWS = 256
"""A longer prompt goes in chunks, which bounds both scratch memory and the wait of other work."""
MAX_SEQUENCES = 64
"""Also the most rows of one pass that get logits."""

_PLAN_ROWS = (1, 4, 16, MAX_ROWS)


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

    @property
    def output_bytes(self) -> int:
        """The size of the largest pass's logits."""
        return Spec((MAX_SEQUENCES, self.architecture.vocab_size)).nbytes

    def cache_specs(self) -> tuple[Spec, Spec]:
        pages, heads, head_size = (
            pages_for(self.cache_tokens),
            self.architecture.kv_heads,
            self.architecture.head_size,
        )
        return (
            Spec((pages, heads, head_size, PAGE_SIZE), self.cache_dtype),
            Spec((pages, heads, PAGE_SIZE, head_size), self.cache_dtype),
        )

    def input_specs(self, rows: int) -> tuple[Spec, ...]:
        each_row, sequences = Spec((rows,), "int32", "rows"), min(rows, MAX_SEQUENCES)
        page_table = Spec((sequences, pages_for(self.context)), "int32", "sequences")
        return each_row, each_row, each_row, page_table, Spec((sequences,), "int32", "wanted")

    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, Any]]) -> Any:
        def forward(*batch: Symbol) -> Any:
            logits = self.architecture.forward(weights, cache, Batch(*batch))
            return logits if self.generation.needs_logits else LogSoftmax()(logits, name="logprobs")

        return forward

    async def place(
        self, rt: Runtime, weights: Mapping[str, Any], device: str | Sequence[str] | None
    ) -> tuple[Placement, list[tuple[str, str]]]:
        """Choose the model's devices before any of its tensors exist, and those of each layer's cache."""
        forward = self.forward(weights, self._stand_ins)
        placement = await rt.place(forward, *self.input_specs(MAX_ROWS), device=device)
        return placement, self.cache_homes(placement)

    async def memory_needs(
        self, rt: Runtime, weights: Mapping[str, Any], device: str | Sequence[str] | None
    ) -> MemoryNeeds:
        forward = self.forward(weights, self._stand_ins)
        # The page table is left out, so that only the cache's part of the total depends on the context.
        inputs = replace(self, context=PAGE_SIZE).input_specs(MAX_ROWS)
        return await rt.memory_needs(forward, *inputs, device=device)

    def cache_homes(self, placement: Placement) -> list[tuple[str, str]]:
        """Return the devices of each layer's keys and values."""
        return [(placement.device_of(keys), placement.device_of(values)) for keys, values in self._stand_ins]

    @cached_property
    def _stand_ins(self) -> list[tuple[Spec, Spec]]:
        """Specs for the cache's tensors.

        A placement knows each tensor of the cache by the identity of its spec.
        """
        return [self.cache_specs() for _ in range(self.architecture.num_hidden_layers)]


def spec_on(rt: Runtime, device: str, spec: Spec) -> Spec:
    """Return how a device holds a tensor. One that runs the references holds all floats as float32."""
    is_widened = spec.dtype.is_float and Feature.REFERENCE in rt.device(device).capabilities.features
    return Spec(spec.shape, "float32") if is_widened else spec


class Decoder:
    """Runs a model's forward pass. It owns the weights, the KV cache and the cache's `PagePool`."""

    def __init__(
        self,
        rt: Runtime,
        program: Program,
        layout: DecoderLayout,
        weights: Sequence[Tensor],
        cache: list[tuple[Tensor, Tensor]],
        name: str,
    ) -> None:
        self.rt, self.program, self.layout, self.name = rt, program, layout, name
        self._weights, self._cache = weights, cache
        self.pages = PagePool(pages_for(layout.cache_tokens), MAX_SEQUENCES)
        self.is_closed = False

    @classmethod
    async def build(
        cls,
        rt: Runtime,
        layout: DecoderLayout,
        weights: Mapping[str, Tensor],
        homes: Sequence[tuple[str, str]],
        fallback: bool,
        name: str = "the model",
    ) -> Self:
        held = list(dict.fromkeys(weights.values()))
        cache = [await _allocate_layer(rt, layout, pair) for pair in homes]
        program = await rt.capture(
            layout.forward(weights, cache),
            *layout.input_specs(_PLAN_ROWS[0]),
            device=list(dict.fromkeys(tensor.device_id for tensor in chain(held, *cache))),
            fallback=fallback,
        )
        return cls(rt, program, layout, held, cache, name)

    @property
    def tensors(self) -> list[Tensor]:
        return list(chain(self._weights, *self._cache))

    @property
    def context(self) -> int:
        return min(self.layout.context, self.layout.cache_tokens)

    def page_bytes_on(self, devices: Collection[str]) -> int:
        """Return what one page of the cache takes on some devices, over all layers."""
        held = (tensor for tensor in chain(*self._cache) if tensor.device_id in devices)
        return 0 if self.is_closed else sum(tensor.memory.size // tensor.shape[0] for tensor in held)

    async def warm(self) -> None:
        """Make plans that fit every pass, so that no request waits for one."""
        for rows in _PLAN_ROWS:
            await self.program.warm(*self.layout.input_specs(rows))

    async def shrink(self, tokens: int) -> None:
        """Replace the cache with a smaller one, once the sequences that are queued ahead have finished."""
        try:
            holder = await self.pages.reserve(self.pages.size * PAGE_SIZE)
        except ModelClosedError:
            return
        done = anyio.Event()

        async def replace_cache() -> None:
            try:
                await self._replace_cache(tokens)
            except HwrtError as error:
                if not self.is_closed:
                    logger.error("%s is closed, as its KV cache could not be replaced: %s", self.name, error)
                await self.close()
            finally:
                self.pages.shrink(holder, pages_for(tokens))
                done.set()

        # Neither a cancellation of the caller nor its `rt.scope()` may reach this model's new tensors.
        contextvars.Context().run(self.rt.start_soon, replace_cache)
        await done.wait()

    async def _replace_cache(self, tokens: int) -> None:
        self.layout = replace(self.layout, cache_tokens=tokens)
        await self.program.clear()
        for index, pair in enumerate(list(self._cache)):
            self.require_open()
            await free_all(self.rt, pair)
            self._cache[index] = await _allocate_layer(self.rt, self.layout, [t.device_id for t in pair])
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

        If `layout.generation.needs_logits`, it returns their logits.
        """
        self.require_open()
        tokens, positions, sequences, wanted = list[int](), list[int](), list[int](), list[int]()
        page_table = np.zeros((len(chunks), pages_for(self.layout.context)), np.int32)
        for index, (sequence, new, count, _) in enumerate(chunks):
            tokens += new
            positions += range(sequence.num_computed, sequence.num_computed + len(new))
            sequences += [index] * len(new)
            wanted += range(len(tokens) - count, len(tokens))
            used = pages_for(sequence.num_computed + len(new))
            page_table[index, :used] = sequence.pages[:used]
        rows = [np.array(each, np.int32) for each in (tokens, positions, sequences)]
        with self._labels(chunks, sequences, positions):
            result = await self.rt.run(self.program, *rows, page_table, np.array(wanted, np.int32))
        for chunk in chunks:
            chunk.sequence.num_computed += len(chunk.tokens)
        logprobs: Array = result.output
        return logprobs

    def _labels(
        self, chunks: Sequence[Chunk], indices: list[int], positions: list[int]
    ) -> AbstractContextManager[None]:
        if not self.layout.architecture.experts:
            return nullcontext()
        return labelled([chunks[index].request_id for index in indices], positions)


async def _allocate_layer(rt: Runtime, layout: DecoderLayout, homes: Sequence[str]) -> tuple[Tensor, Tensor]:
    specs = [spec_on(rt, home, spec) for spec, home in zip(layout.cache_specs(), homes, strict=True)]
    keys, values = [
        await rt.zeros(s.shape, s.dtype, device=home) for s, home in zip(specs, homes, strict=True)
    ]
    return keys, values
