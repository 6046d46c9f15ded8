"""Attention over a paged KV cache.

The cache is two pools of pages: `keys` is (pages, kv_heads, head_dim, page_size) and `values` is
(pages, kv_heads, page_size, head_dim), so both products of attention read along the last axis.
Each row has a position and a sequence, and position p of sequence s lives in slot `p % page_size`
of page `page_table[s, p // page_size]`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hwrt.bricks.attention import score_effort, sum_of_seen
from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.normalization import Softmax
from hwrt.bricks.operands import require_finite, require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


def _cache_width(x: Spec, keys: Spec, values: Spec, positions: Spec, sequences: Spec, table: Spec) -> int:
    """Check the inputs that both bricks take, and return `kv_heads * head_dim`."""
    require_floats(rows=x, keys=keys, values=values)
    require_integers(positions=positions, sequences=sequences, page_table=table)
    require(keys.ndim == 4 and all(keys.shape[1:]), "keys must be (pages, kv_heads, head_dim, page_size)")
    pages, kv_heads, head_dim, page_size = keys.shape
    require(values.shape == (pages, kv_heads, page_size, head_dim), "values must be keys, transposed")
    require(keys.dtype == values.dtype and keys.dtype.block == 1, "keys and values need one plain dtype")
    require(x.ndim == table.ndim == 2, "the rows and the page table must be matrices")
    require(positions.shape == sequences.shape == x.shape[:1], "each row needs a position and a sequence")
    return kv_heads * head_dim


def _require_in_table(positions: Array, sequences: Array, page_table: Array, page_size: int) -> None:
    require_in_range(sequences, page_table.shape[0])
    require_in_range(positions, page_table.shape[1] * page_size)


@dataclass(frozen=True)
class StoreKv(Brick):
    """Write each row of `k` and `v` into the cache, at its position. It has no output."""

    writes = (2, 3)

    def infer(
        self, k: Spec, v: Spec, keys: Spec, values: Spec, positions: Spec, sequences: Spec, page_table: Spec
    ) -> tuple[()]:
        width = _cache_width(k, keys, values, positions, sequences, page_table)
        require_floats(v=v)
        require(k.shape == v.shape == (k.shape[0], width), f"k and v must have rows of {width} values")
        return ()

    def reference(
        self,
        k: Array,
        v: Array,
        keys: Array,
        values: Array,
        positions: Array,
        sequences: Array,
        page_table: Array,
    ) -> None:
        _, kv_heads, head_dim, page_size = keys.shape
        _require_in_table(positions, sequences, page_table, page_size)
        entries, slots = np.divmod(positions.astype(np.int64), page_size)
        pages = page_table[sequences, entries]
        require_in_range(pages, len(keys))
        keys[pages, :, :, slots] = k.reshape(-1, kv_heads, head_dim)
        values[pages, :, slots, :] = v.reshape(-1, kv_heads, head_dim)

    def effects(self, *inputs: Array) -> tuple[Array, ...]:
        """Return the rows' keys and values as the cache has them, whichever pages they are in."""
        k, _, keys, values, positions, sequences, page_table = inputs
        entries, slots = np.divmod(positions.astype(np.int64), keys.shape[3])
        pages, shape = page_table[sequences, entries], Spec.of(k).shape
        return keys[pages, :, :, slots].reshape(shape), values[pages, :, slots, :].reshape(shape)

    def cost(self, *inputs: Spec) -> Cost:
        k, v, keys, *_ = inputs
        return Cost(32 * k.size, k.nbytes + v.nbytes + 2 * k.size * keys.dtype.storage.itemsize)


@dataclass(frozen=True)
class PagedAttention(Brick):
    """Causal grouped-query attention: each row of `q` sees its sequence up to its own position.

    `q` is (rows, heads * head_dim), and neighbouring heads share a KV head. `scale` defaults to
    1 / √head_dim.
    """

    scale: float | None = None

    def infer(
        self, q: Spec, keys: Spec, values: Spec, positions: Spec, sequences: Spec, page_table: Spec
    ) -> Spec:
        width = _cache_width(q, keys, values, positions, sequences, page_table)
        require(q.shape[1] and q.shape[1] % width == 0, f"rows of q must hold a multiple of {width} values")
        require_finite(scale=self.scale_for(keys.shape[2]))
        return Spec(q.shape)

    def scale_for(self, head_dim: int) -> float:
        return 1 / math.sqrt(head_dim) if self.scale is None else self.scale

    def reference(
        self, q: Array, keys: Array, values: Array, positions: Array, sequences: Array, page_table: Array
    ) -> Array:
        _, kv_heads, head_dim, page_size = keys.shape
        _require_in_table(positions, sequences, page_table, page_size)
        output = np.empty_like(q)
        for sequence in np.unique(sequences):
            rows = np.flatnonzero(sequences == sequence)
            length = int(positions[rows].max()) + 1
            pages = page_table[sequence, : math.ceil(length / page_size)]
            require_in_range(pages, len(keys))
            k = keys[pages].transpose(1, 2, 0, 3).reshape(kv_heads, head_dim, -1)[:, :, :length]
            v = values[pages].transpose(1, 0, 2, 3).reshape(kv_heads, -1, head_dim)[:, :length]
            for block in np.array_split(rows, math.ceil(len(rows) / 32)):  # bounds the scores' size
                queries = q[block].reshape(len(block), kv_heads, -1, head_dim).transpose(2, 1, 0, 3)
                seen = np.arange(length) <= positions[block, None]
                scores = np.where(seen, queries @ k * self.scale_for(head_dim), -np.inf)
                mixed = sum_of_seen(Softmax().reference(scores), v, scores)
                output[block] = mixed.transpose(2, 1, 0, 3).reshape(len(block), -1)
        return output

    def _context(self, *inputs: Spec) -> int:
        _, keys, *_, page_table = inputs
        return page_table.shape[1] * keys.shape[3]

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[1].shape[2] + self._context(*inputs)

    def cost(self, *inputs: Spec) -> Cost:
        """Return an upper bound. The positions are data, so every sequence counts as full."""
        q, keys, *_, page_table = inputs
        rows, context = q.shape[0], self._context(*inputs)
        return self._cost_of(q, keys, rows * context, min(rows, page_table.shape[0]) * context)

    def cost_given(self, specs: Sequence[Spec], values: Sequence[Array | None]) -> Cost:
        q, keys, *_ = specs
        positions, sequences = values[3:5]
        if positions is None or sequences is None:
            return self.cost(*specs)
        seen = [position + 1 for position in positions.tolist()]
        lengths = dict(sorted(zip(sequences.tolist(), seen, strict=True)))  # which keeps each one's longest
        return self._cost_of(q, keys, sum(seen), sum(lengths.values()))

    def _cost_of(self, q: Spec, keys: Spec, seen: int, slots: int) -> Cost:
        """Return the cost of rows that see `seen` positions in all, in `slots` distinct cache slots."""
        _, kv_heads, head_dim, _ = keys.shape
        read = 2 * slots * kv_heads * head_dim * keys.dtype.storage.itemsize
        return Cost(seen * q.shape[1] // head_dim * score_effort(head_dim, head_dim), 2 * q.nbytes + read)

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        """Check the run in one portion, without the pages that no row can reach."""
        q, keys, values, positions, sequences, table = inputs
        reach = int(positions.max(initial=0)) // keys.shape[3] + 1
        pages, renumbered = np.unique(np.clip(table[:, :reach], 0, len(keys) - 1), return_inverse=True)
        shrunk = renumbered.reshape(table[:, :reach].shape)
        yield Portion((q, keys[pages], values[pages], positions, sequences, shrunk) if len(keys) else inputs)
