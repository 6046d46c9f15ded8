"""Attention over a paged KV cache.

The cache is two pools of pages: `keys` is (pages, kv_heads, head_dim, page_size) and `values` is
(pages, kv_heads, page_size, value_dim), so both products of attention read along the last axis.
Each row has a position and a sequence, and position p of sequence s lives in slot `p % page_size`
of page `page_table[s, p // page_size]`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwrt.bricks.attention import score_effort, sum_of_seen
from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.normalization import Softmax
from hwrt.bricks.operands import (
    require_counts,
    require_finite,
    require_floats,
    require_in_range,
    require_integers,
)
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_ROWS_AT_ONCE = 32  # bounds the size of the reference's scores
_NO_WINDOW = 1 << 62
_LEAST_WEIGHT = 1e-30  # Float32 loses a weight that is much smaller.


class _Block(NamedTuple):
    """Some rows of one sequence, with the positions that any of the sequence's rows sees."""

    rows: Array
    queries: Array
    """(group, kv_heads, rows, head_dim)"""
    k: Array
    """(kv_heads, head_dim, positions)"""
    v: Array
    """(kv_heads, positions, value_dim)"""
    seen: Array
    """(rows, positions)"""


def _cache_width(x: Spec, keys: Spec, values: Spec, positions: Spec, sequences: Spec, table: Spec) -> int:
    """Check the inputs that both bricks take, and return `kv_heads * head_dim`."""
    require_floats(rows=x, keys=keys, values=values)
    require_integers(positions=positions, sequences=sequences, page_table=table)
    require(keys.ndim == 4 and all(keys.shape[1:]), "keys must be (pages, kv_heads, head_dim, page_size)")
    pages, kv_heads, head_dim, page_size = keys.shape
    require(
        values.shape[:-1] == (pages, kv_heads, page_size) and values.shape[3],
        f"values must be ({pages}, {kv_heads}, {page_size}, value_dim), to go with the keys",
    )
    require(keys.dtype == values.dtype and keys.dtype.block == 1, "keys and values need one plain dtype")
    require(x.ndim == table.ndim == 2, "the rows and the page table must be matrices")
    require(positions.shape == sequences.shape == x.shape[:1], "each row needs a position and a sequence")
    return kv_heads * head_dim


def _value_dim_feature(keys: Spec, values: Spec) -> tuple[str, ...]:
    return () if values.shape[3] == keys.shape[2] else ("value_dim",)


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
        value_width = values.shape[1] * values.shape[3]
        require(
            k.shape[1] == width and v.shape == (k.shape[0], value_width),
            f"k and v must have rows of {width} and {value_width} values",
        )
        return ()

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return _value_dim_feature(*inputs[2:4])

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
        values[pages, :, slots, :] = v.reshape(-1, kv_heads, values.shape[3])

    def effects(self, *inputs: Array) -> tuple[Array, ...]:
        """Return the rows' keys and values as the cache has them, whichever pages they are in."""
        k, v, keys, values, positions, sequences, page_table = inputs
        entries, slots = np.divmod(positions.astype(np.int64), keys.shape[3])
        pages = page_table[sequences, entries]
        stored_k, stored_v = keys[pages, :, :, slots], values[pages, :, slots, :]
        return stored_k.reshape(Spec.of(k).shape), stored_v.reshape(Spec.of(v).shape)

    def cost(self, *inputs: Spec) -> Cost:
        k, v, keys, *_ = inputs
        size = k.size + v.size
        return Cost(16 * size, k.nbytes + v.nbytes + size * keys.dtype.storage.itemsize)


@dataclass(frozen=True)
class PagedAttention(Brick):
    """Causal grouped-query attention: each row of `q` sees its sequence up to its own position.

    `q` is (rows, heads * head_dim), and neighbouring heads share a KV head. `scale` defaults to
    1 / √head_dim. The result is (rows, heads * value_dim).

    With a `window`, a row sees only that many positions, of which its own is the last. The page table's
    entries for pages that no row sees are never used. With a `softcap`, each scaled score `s` becomes
    `softcap * tanh(s / softcap)`. `sinks` has one more score for each head, which takes part in the softmax
    as it is, and whose value is zero.
    """

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None

    def infer(
        self,
        q: Spec,
        keys: Spec,
        values: Spec,
        positions: Spec,
        sequences: Spec,
        page_table: Spec,
        sinks: Spec | None = None,
    ) -> Spec:
        width = _cache_width(q, keys, values, positions, sequences, page_table)
        require(q.shape[1] and q.shape[1] % width == 0, f"rows of q must hold a multiple of {width} values")
        require_finite(scale=self.scale_for(keys.shape[2]), softcap=self.softcap or 0)
        require(self.softcap is None or self.softcap > 0, f"softcap must be above 0, not {self.softcap!r}")
        require_counts(window=self.window)
        require_floats(sinks=sinks)
        heads = q.shape[1] // keys.shape[2]
        require(
            sinks is None or sinks.shape == (heads,), f"sinks must have a score for each of {heads} heads"
        )
        return Spec((q.shape[0], heads * values.shape[3]))

    def scale_for(self, head_dim: int) -> float:
        return 1 / math.sqrt(head_dim) if self.scale is None else self.scale

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return *_value_dim_feature(*inputs[1:3]), *(["sinks"] if inputs[6:] else [])

    def reference(
        self,
        q: Array,
        keys: Array,
        values: Array,
        positions: Array,
        sequences: Array,
        page_table: Array,
        sinks: Array | None = None,
    ) -> Array:
        output = np.empty((len(q), q.shape[1] // keys.shape[2] * values.shape[3]), q.dtype)
        for block in self._blocks(q, keys, values, positions, sequences, page_table):
            scores = self._scores(block)
            output[block.rows] = _by_row(sum_of_seen(_softmax_beside(scores, sinks), block.v, scores))
        return output

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the weighted values.

        A score's rounding grows with its size, and moves weight from one value to another.
        """
        q, keys, values = inputs[:3]
        sizes = np.empty((len(q), q.shape[1] // keys.shape[2] * values.shape[3]))
        for block in self._blocks(*inputs[:6]):
            weights = (
                np.maximum(_softmax_beside(self._scores(block), *inputs[6:]), _LEAST_WEIGHT) * block.seen
            )
            terms = np.sqrt(_finite_squares(block.queries) @ _finite_squares(block.k)) * block.seen
            score = terms.max(-1, keepdims=True) * abs(self.scale_for(keys.shape[2]))
            squares = _finite_squares(weights) @ _finite_squares(block.v)
            sizes[block.rows] = _by_row(
                np.maximum(score, 1) * np.sqrt(squares + squares.mean(-1, keepdims=True))
            )
        return sizes

    def _blocks(
        self, q: Array, keys: Array, values: Array, positions: Array, sequences: Array, page_table: Array
    ) -> Iterator[_Block]:
        _, kv_heads, head_dim, page_size = keys.shape
        _require_in_table(positions, sequences, page_table, page_size)
        for sequence in np.unique(sequences):
            rows = np.flatnonzero(sequences == sequence)
            own = positions[rows].astype(np.int64)
            entries = self._entries_seen(own, page_size)
            pages = page_table[sequence, entries]
            require_in_range(pages, len(keys))
            places = (entries[:, None] * page_size + np.arange(page_size)).reshape(-1)
            places = places[places <= own.max()]
            k = keys[pages].transpose(1, 2, 0, 3).reshape(kv_heads, head_dim, -1)[:, :, : len(places)]
            v = values[pages].transpose(1, 0, 2, 3).reshape(kv_heads, -1, values.shape[3])[:, : len(places)]
            for some in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / _ROWS_AT_ONCE)):
                queries = q[rows[some]].reshape(len(some), kv_heads, -1, head_dim).transpose(2, 1, 0, 3)
                seen = (self._first_seen(own[some, None]) <= places) & (places <= own[some, None])
                yield _Block(rows[some], queries, k, v, seen)

    def _scores(self, block: _Block) -> Array:
        scores = block.queries @ block.k * self.scale_for(block.k.shape[1])
        scores = scores if self.softcap is None else self.softcap * np.tanh(scores / self.softcap)
        return np.where(block.seen, scores, -np.inf)

    @property
    def _reach(self) -> int:
        """The window, as a count that int64 holds."""
        return min(self.window or _NO_WINDOW, _NO_WINDOW)

    def _first_seen(self, positions: Array) -> Array:
        first: Array = np.maximum(positions + 1 - self._reach, 0)
        return first

    def _entries_seen(self, positions: Array, page_size: int) -> Array:
        """Return the entries of one line of the page table that rows at these positions read, in order."""
        spans = set(zip(self._first_seen(positions) // page_size, positions // page_size, strict=True))
        return np.unique(np.concatenate([np.arange(first, last + 1) for first, last in spans]))

    def _context(self, *inputs: Spec) -> int:
        """Return the most positions that a row can see."""
        whole = inputs[5].shape[1] * inputs[1].shape[3]
        return min(whole, self.window or whole)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[1].shape[2] + self._context(*inputs)

    def cost(self, *inputs: Spec) -> Cost:
        """Return an upper bound. The positions are data, so every sequence counts as full."""
        rows, context = inputs[0].shape[0], self._context(*inputs)
        return self._cost_of(inputs, rows * context, min(rows, inputs[5].shape[0]) * context)

    def cost_given(self, specs: Sequence[Spec], values: Sequence[Array | None]) -> Cost:
        positions, sequences = values[3:5]
        if positions is None or sequences is None:
            return self.cost(*specs)
        context = self._context(*specs)
        seen = [min(position + 1, context) for position in positions.tolist()]
        lengths = dict(sorted(zip(sequences.tolist(), seen, strict=True)))  # which keeps each one's longest
        return self._cost_of(specs, sum(seen), sum(lengths.values()))

    def _cost_of(self, specs: Sequence[Spec], seen: int, slots: int) -> Cost:
        """Return the cost of rows that see `seen` positions in all, in `slots` distinct cache slots."""
        q, keys, values, *_ = specs
        (_, kv_heads, head_dim, _), value_dim = keys.shape, values.shape[3]
        read = slots * kv_heads * (head_dim + value_dim) * keys.dtype.storage.itemsize
        operations = seen * q.shape[1] // head_dim * score_effort(head_dim, value_dim)
        return Cost(operations, q.nbytes + self.infer(*specs).nbytes + read)

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        """Check the run in one portion, without the pages that no row can reach."""
        q, keys, values, positions, sequences, table, *sinks = inputs
        reach = int(positions.max(initial=0)) // keys.shape[3] + 1
        pages, renumbered = np.unique(np.clip(table[:, :reach], 0, len(keys) - 1), return_inverse=True)
        shrunk = renumbered.reshape(table[:, :reach].shape)
        yield Portion(
            (q, keys[pages], values[pages], positions, sequences, shrunk, *sinks) if len(keys) else inputs
        )


def _by_row(mixed: Array) -> Array:
    """Return (group, kv_heads, rows, value_dim) as rows of the output."""
    return mixed.transpose(2, 1, 0, 3).reshape(mixed.shape[2], -1)


def _finite_squares(x: Array) -> Array:
    return np.square(np.where(np.isfinite(x), x, 0), dtype=np.float64)


def _softmax_beside(scores: Array, sinks: Array | None = None) -> Array:
    """Return the weights of `scores`, which are (group, kv_heads, rows, keys)."""
    if sinks is None:
        return Softmax().reference(scores)
    column = np.broadcast_to(sinks.reshape(scores.shape[1], -1).T[..., None, None], (*scores.shape[:3], 1))
    return Softmax().reference(np.concatenate([scores, column], -1))[..., :-1]
