"""The shapes of what the layers keep between passes: pools of KV pages, and slots of recurrent state."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from hwrt import DType, Spec
from hwrt.llm.architectures.inputs import KvCache, RecurrentState
from hwrt.llm.engine.pages import PAGE_SIZE, pages_for, window_pages

_DEFAULT_SEQUENCES = 16
"""How many windows, and how many large recurrent states, a cache holds unless `cache_tokens` is named."""
_FEWEST_WINDOW_TOKENS = 4096
"""Those windows get at most a quarter of the cache's tokens, or this many, so that short requests fit."""
_TOKENS_PER_SLOT = 128
"""A cache that shrinks to fit the memory keeps one large recurrent state for so many tokens."""
_SMALL_STATES_BYTES = 32 << 20
"""Recurrent states may take this much however small the cache is."""
_FIRST_TOKENS = 768
"""A cache that grows as it is used starts with pages for so many."""

Backing: TypeAlias = tuple[int, ...]
"""How much of a cache is allocated: the pages of each pool, and last the slots of recurrent state."""


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of a model's cache. It always holds one sequence of `tokens` tokens."""

    layers: tuple[KvCache | RecurrentState, ...]
    dtype: DType
    context: int
    tokens: int
    is_named: bool
    """Whether the user chose `tokens`. Any sequences that have so many together then get pages at once."""
    max_rows: int
    max_sequences: int
    affordable: int
    """For how many sequences there is memory for a recurrent state, and for a window unless `is_named`."""
    grows: bool = False
    """Whether it is allocated as it is used."""

    @cached_property
    def window(self) -> int | None:
        """The largest window of any layer, unless it covers the context."""
        windows = [layer.window for layer in self.layers if isinstance(layer, KvCache) and layer.window]
        return max(windows) if windows and max(windows) < self.context else None

    @cached_property
    def pools(self) -> dict[int | None, int]:
        """The count of pages in each pool, by its window. The pool without a window is first."""
        windows = {self._pool_of(layer) for layer in self.layers if isinstance(layer, KvCache)}
        return {window: self._pages(window) for window in sorted(windows, key=bool)}

    @cached_property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, over all layers."""
        states = (layer for layer in self.layers if isinstance(layer, RecurrentState))
        return sum(Spec(shape, "float32").nbytes for layer in states for shape in layer.shapes)

    @cached_property
    def slots(self) -> int:
        """How many sequences can run at once."""
        if not self.state_bytes:
            return self.max_sequences
        most = min(self.max_sequences, self.affordable, pages_for(self.tokens))
        usual = min(_DEFAULT_SEQUENCES, self.tokens // _TOKENS_PER_SLOT)
        return most if self.is_named else min(most, max(usual, _SMALL_STATES_BYTES // self.state_bytes, 1))

    @cached_property
    def full_backing(self) -> Backing:
        return *self.pools.values(), self.slots

    @cached_property
    def first_backing(self) -> Backing:
        if not self.grows:
            return self.full_backing
        pages = (min(size, pages_for(_FIRST_TOKENS)) for size in self.pools.values())
        return *pages, min(self.slots, max(_SMALL_STATES_BYTES // max(self.state_bytes, 1), 1))

    def fits(self, sequences: int, tokens: int) -> bool:
        """Tell whether so many sequences of `tokens` can run at once, if they are prefilled one by one."""

        def pages(window: int | None, rows: int) -> int:
            return min(pages_for(tokens), window_pages(window or tokens, rows))

        return sequences <= self.slots and all(
            pages(window, self.max_rows) + (sequences - 1) * pages(window, 1) <= size
            for window, size in self.pools.items()
        )

    def specs(self, backing: Backing | None = None) -> list[tuple[Spec, ...]]:
        """Return new specs for the tensors of each layer, by default at their full size."""
        return [self._specs_of(layer, backing or self.full_backing) for layer in self.layers]

    def _specs_of(self, layer: KvCache | RecurrentState, backing: Backing) -> tuple[Spec, ...]:
        if isinstance(layer, RecurrentState):
            return tuple(Spec((backing[-1], *shape), "float32") for shape in layer.shapes)
        pages = backing[list(self.pools).index(self._pool_of(layer))]
        return (
            Spec((pages, layer.heads, layer.key_size, PAGE_SIZE), self.dtype),
            Spec((pages, layer.heads, PAGE_SIZE, layer.value_size), self.dtype),
        )

    def _pool_of(self, layer: KvCache) -> int | None:
        return self.window if layer.window else None

    def _pages(self, window: int | None) -> int:
        whole = pages_for(self.tokens)
        if window is None:
            return whole
        decoding, prefilling = window_pages(window, 1), window_pages(window, self.max_rows)
        if self.is_named:
            return min(whole, prefilling + (self.max_sequences - 1) * decoding)
        share = max(whole // 4, pages_for(_FEWEST_WINDOW_TOKENS), prefilling)
        return min(whole, prefilling + (min(_DEFAULT_SEQUENCES, self.affordable) - 1) * decoding, share)
