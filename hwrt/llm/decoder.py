"""A model's forward pass as one program over ragged rows, with its KV cache."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from hwrt import Array, DType, OutOfMemoryError, Placement, Program, Runtime, Spec, Tensor
from hwrt.bricks import LogSoftmax, Symbol
from hwrt.llm.architectures.base import Architecture, Batch
from hwrt.llm.generation_config import GenerationConfig
from hwrt.llm.pages import PAGE_SIZE, CachedSequence, PagePool, pages_for
from hwrt.routes import labelled

MAX_ROWS = 256
"""A longer prompt goes in chunks, which bounds both scratch memory and the wait of other work."""
MAX_SEQUENCES = 64
"""Also the most rows of one pass that get logits."""

_PLAN_ROWS = (1, 4, 16, MAX_ROWS)


class Chunk(NamedTuple):
    """The next tokens of a sequence. The last `wanted` of them get logits."""

    sequence: CachedSequence
    tokens: Sequence[int]
    wanted: int
    request_id: str


@dataclass(frozen=True)
class Layout:
    """The shapes of a model's cache and inputs."""

    architecture: Architecture
    context: int
    cache_tokens: int
    cache_dtype: DType
    generation: GenerationConfig = field(default_factory=GenerationConfig)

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
        cache = [self.cache_specs() for _ in range(self.architecture.num_hidden_layers)]
        rows = self.input_specs(MAX_ROWS)
        try:
            placement = await rt.place(self.forward(weights, cache), *rows, device=device)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. {self.advice()}") from None
        return placement, [(placement.device_of(keys), placement.device_of(values)) for keys, values in cache]

    def advice(self) -> str:
        size = self.architecture.num_hidden_layers * sum(spec.nbytes for spec in self.cache_specs())
        return f"The KV cache of {self.cache_tokens:,} tokens takes {size:,} bytes. Set a smaller context."


class Decoder:
    def __init__(self, rt: Runtime, program: Program, layout: Layout, tensors: Sequence[Tensor]) -> None:
        self.rt, self.layout, self.tensors = rt, layout, tensors
        self.pages = PagePool(pages_for(layout.cache_tokens), MAX_SEQUENCES)
        self.program = program

    @classmethod
    async def build(
        cls,
        rt: Runtime,
        layout: Layout,
        weights: Mapping[str, Tensor],
        homes: Sequence[tuple[str, str]],
        fallback: bool,
    ) -> Self:
        async def zeros(spec: Spec, home: str) -> Tensor:
            # A device that runs the references holds all floats as float32, and gains nothing by rounding.
            is_wide = "reference" in rt.device(home).capabilities.features
            return await rt.zeros(spec.shape, "float32" if is_wide else spec.dtype, device=home)

        keys, values = layout.cache_specs()
        try:
            cache = [(await zeros(keys, first), await zeros(values, second)) for first, second in homes]
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. {layout.advice()}") from None
        tensors = [*dict.fromkeys(weights.values()), *(tensor for layer in cache for tensor in layer)]
        devices = list(dict.fromkeys(tensor.device_id for tensor in tensors))
        program = await rt.capture(
            layout.forward(weights, cache),
            *layout.input_specs(_PLAN_ROWS[0]),
            device=devices,
            fallback=fallback,
        )
        return cls(rt, program, layout, tensors)

    async def warm(self) -> None:
        """Make plans that fit every pass, so that no request waits for one."""
        for rows in _PLAN_ROWS[1:]:
            await self.program.warm(*self.layout.input_specs(rows))

    async def step(self, chunks: Sequence[Chunk]) -> Array:
        """Add the chunks to the cache in one pass, and return the wanted rows' log-probabilities.

        If `layout.generation.needs_logits`, it returns their logits.
        """
        tokens, positions, sequences, wanted = list[int](), list[int](), list[int](), list[int]()
        page_table = np.zeros((len(chunks), pages_for(self.layout.context)), np.int32)
        for line, (sequence, new, count, _) in enumerate(chunks):
            tokens += new
            positions += range(sequence.length, sequence.length + len(new))
            sequences += [line] * len(new)
            wanted += range(len(tokens) - count, len(tokens))
            used = pages_for(sequence.length + len(new))
            page_table[line, :used] = sequence.pages[:used]
        rows = np.array([tokens, positions, sequences], np.int32)
        with self._labels(chunks, sequences, positions):
            result = await self.rt.run(self.program, *rows, page_table, np.array(wanted, np.int32))
        for chunk in chunks:
            chunk.sequence.length += len(chunk.tokens)
        logprobs: Array = result.output
        return logprobs

    def _labels(
        self, chunks: Sequence[Chunk], lines: list[int], positions: list[int]
    ) -> AbstractContextManager[None]:
        if not self.layout.architecture.experts:
            return nullcontext()
        return labelled([chunks[line].request_id for line in lines], positions)
