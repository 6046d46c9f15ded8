"""Bricks over sequences of any lengths whose rows lie one after another, with no padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from hwrt.bricks.attention import MultiHeadAttention, ScaledDotProductAttention, score_effort
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import require_counts, require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_QUERIES_AT_ONCE = 256  # bounds the size of the reference's scores


def _runs(sequences: Array) -> list[slice]:
    changes = (np.flatnonzero(sequences[1:] != sequences[:-1]) + 1).tolist()
    return [slice(*bounds) for bounds in pairwise([0, *changes, len(sequences)]) if len(sequences)]


def _query_blocks(run: slice) -> list[slice]:
    return [
        slice(at, min(at + _QUERIES_AT_ONCE, run.stop)) for at in range(run.start, run.stop, _QUERIES_AT_ONCE)
    ]


def _distances(queries: slice, keys: slice) -> Array:
    """Return how many rows each key is after each query."""
    return np.arange(keys.start, keys.stop) - np.arange(queries.start, queries.stop)[:, None]


def _by_distance(table: Array, distances: Array) -> Array:
    """Look up distances in a table whose last axis is centred on a distance of 0."""
    reach = table.shape[-1] // 2
    return table[..., np.clip(distances, -reach, reach) + reach]


@dataclass(frozen=True)
class _WithinSequences(Brick):
    """Attention in which each row sees rows of its own sequence and no others."""

    heads: int
    scale: float | None = None

    def scale_for(self, width: int) -> float:
        return 1 / math.sqrt(width // self.heads) if self.scale is None else self.scale

    def _infer(self, q: Spec, k: Spec, v: Spec, sequences: Spec) -> Spec:
        require_floats(q=q, k=k, v=v)
        require_integers(sequences=sequences)
        require(q.ndim == k.ndim == 2 and k.shape == v.shape, "q, k and v must all be (rows, heads × dim)")
        require(sequences.shape == q.shape[:1] == k.shape[:1], "sequences must have one value for each row")
        MultiHeadAttention(self.heads, self.scale).infer(*[Spec((1, *q.shape))] * 3)
        return Spec(q.shape)

    def _split(self, x: Array, width: int) -> Array:
        """Return rows as (heads, rows, dim), where a row of all the query heads has `width` values."""
        heads = self.heads * x.shape[1] // width if width else self.heads
        return x.reshape(len(x), heads, width // self.heads).swapaxes(0, 1)

    def _attend(self, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        """Attend within one sequence."""
        dense, split = ScaledDotProductAttention(scale=self.scale), partial(self._split, width=q.shape[1])
        mixed = dense.reference(split(q), split(k), split(v), mask)
        return mixed.swapaxes(0, 1).reshape(q.shape)

    def reduction_length(self, *inputs: Spec) -> int:
        rows, width = inputs[0].shape
        return rows + width // self.heads

    def term_size(self, *inputs: Array) -> Array:
        width, dense = inputs[0].shape[1], ScaledDotProductAttention(scale=self.scale)
        sizes = dense.term_size(*(self._split(x, width) for x in inputs[:3]))
        return np.repeat(sizes[..., 0].T, width // self.heads, 1)

    def cost(self, *inputs: Spec) -> Cost:
        """Return an upper bound. The lengths are data, so all rows count as one sequence."""
        return self._cost_of(inputs, [inputs[0].shape[0]])

    def cost_given(self, specs: Sequence[Spec], values: Sequence[Array | None]) -> Cost:
        if (sequences := values[3]) is None:
            return self.cost(*specs)
        return self._cost_of(specs, [run.stop - run.start for run in _runs(sequences)])

    def _cost_of(self, specs: Sequence[Spec], lengths: Sequence[int]) -> Cost:
        dim, scores = specs[0].shape[1] // self.heads, sum(self._scores(n, specs) for n in lengths)
        return Cost(scores * self.heads * score_effort(dim, dim), super().cost(*specs).bytes)

    def _scores(self, length: int, specs: Sequence[Spec]) -> int:
        """Return how many scores one head computes for a sequence."""
        raise NotImplementedError


@dataclass(frozen=True)
class RaggedAttention(_WithinSequences):
    """Attention in both directions, in which each row sees the rows of its own sequence and no others.

    `q` is (rows, heads × dim), and `k` and `v` are (rows, kv_heads × dim). Neighbouring heads share a KV
    head. Neighbouring rows with one value in `sequences` are a sequence. `bias` is (heads, 2 × reach + 1),
    and the score of a key `d` rows after its query gains `bias[head, reach + d]`, with `d` clipped to ±reach.
    `scale` defaults to 1 / √dim.

    With `is_causal`, a row sees no later row. With a `window`, it sees only rows that are less than that
    far from it. A row that it does not see has no effect, even if it is NaN.
    """

    is_causal: bool = False
    window: int | None = None

    def infer(self, q: Spec, k: Spec, v: Spec, sequences: Spec, bias: Spec | None = None) -> Spec:
        output = self._infer(q, k, v, sequences)
        require_floats(bias=bias)
        require_counts(window=self.window)
        (width, shared), dim = (q.shape[1], k.shape[1]), q.shape[1] // self.heads
        require(
            shared == width or (0 < shared < width and shared % dim == 0 and width % shared == 0),
            f"rows of k and v must hold a count of heads that divides {self.heads}, each of {dim} values",
        )
        require(
            bias is None or (bias.ndim == 2 and bias.shape[0] == self.heads and bias.shape[1] % 2),
            f"bias must be ({self.heads}, 2 × reach + 1)",
        )
        return output

    def later_features(self, *inputs: Spec) -> Sequence[str]:
        return () if inputs[0].shape[1] == inputs[1].shape[1] else ("kv_heads",)

    def reference(self, q: Array, k: Array, v: Array, sequences: Array, bias: Array | None = None) -> Array:
        output = np.empty_like(q)
        for run in _runs(sequences):
            before = min(self.window or len(q), len(q)) - 1
            after = 0 if self.is_causal else before
            for queries in _query_blocks(run):
                keys = slice(max(run.start, queries.start - before), min(run.stop, queries.stop + after))
                mask = self._mask(_distances(queries, keys), before, after, bias)
                output[queries] = self._attend(q[queries], k[keys], v[keys], mask)
        return output

    def _mask(self, distances: Array, before: int, after: int, bias: Array | None) -> Array | None:
        added = None if bias is None else _by_distance(bias, distances)
        if not (self.is_causal or self.window):
            return added
        seen = (-before <= distances) & (distances <= after)
        return seen if added is None else np.where(seen, added, -np.inf)

    def _scores(self, length: int, specs: Sequence[Spec]) -> int:
        reach = min(self.window or length, length) - 1
        on_one_side = reach * length - reach * (reach + 1) // 2
        return length + on_one_side * (1 if self.is_causal else 2)


@dataclass(frozen=True)
class DisentangledAttention(_WithinSequences):
    """DeBERTa's attention: `RaggedAttention` whose scores also pair each side's content with their distance.

    `q`, `k` and `v` are (rows, heads × dim). `distance_queries` and `distance_keys` are (count, heads × dim).
    `buckets` is (2 × reach + 1,), and for a key `d` rows after its query, with `d` clipped to ±reach, the
    row `b = buckets[reach + d]` of those two stands for the distance. In each head the score is
    `scale * (q @ k + q @ distance_keys[b] + distance_queries[b] @ k)`.
    """

    def infer(
        self,
        q: Spec,
        k: Spec,
        v: Spec,
        sequences: Spec,
        distance_queries: Spec,
        distance_keys: Spec,
        buckets: Spec,
    ) -> Spec:
        output = self._infer(q, k, v, sequences)
        require_floats(distance_queries=distance_queries, distance_keys=distance_keys)
        require_integers(buckets=buckets)
        require(k.shape == q.shape, "q, k and v must have one shape")
        require(
            distance_queries.shape == distance_keys.shape and distance_keys.shape[1:] == q.shape[1:],
            f"distance_queries and distance_keys must both be (count, {q.shape[1]})",
        )
        require(buckets.ndim == 1 and buckets.size % 2, "buckets must be (2 × reach + 1,)")
        return output

    def reference(
        self,
        q: Array,
        k: Array,
        v: Array,
        sequences: Array,
        distance_queries: Array,
        distance_keys: Array,
        buckets: Array,
    ) -> Array:
        require_in_range(buckets, len(distance_keys))
        output, width = np.empty_like(q), q.shape[1]
        for run in _runs(sequences):
            by_query, by_key = (
                self._split(content[run], width) @ self._split(distances, width).swapaxes(1, 2)
                for content, distances in ((q, distance_keys), (k, distance_queries))
            )
            places = np.arange(run.stop - run.start)
            for queries in _query_blocks(run):
                chosen = _by_distance(buckets, _distances(queries, run))
                own = places[queries.start - run.start : queries.stop - run.start, None]
                added = (by_query[:, own, chosen] + by_key[:, places, chosen]) * self.scale_for(width)
                output[queries] = self._attend(q[queries], k[run], v[run], added)
        return output

    def term_size(self, *inputs: Array) -> Array:
        """Each score has three terms."""
        return 2 * super().term_size(*inputs)

    def _scores(self, length: int, specs: Sequence[Spec]) -> int:
        return length * (length + min(2 * length, specs[4].shape[0]))


@dataclass(frozen=True)
class RaggedPool(Brick):
    """For each sequence, the mean or the maximum of the rows `x[start:end]`. With no rows it gives zeros."""

    mode: Literal["mean", "max"] = "mean"

    def infer(self, x: Spec, starts: Spec, ends: Spec) -> Spec:
        require(self.mode in ("mean", "max"), f"mode must be 'mean' or 'max', not {self.mode!r}")
        require_floats(x=x)
        require_integers(starts=starts, ends=ends)
        require(x.ndim == 2, "x must be a matrix")
        require(starts.ndim == 1 and starts.shape == ends.shape, "each sequence needs a start and an end")
        return Spec((starts.shape[0], x.shape[1]))

    def reference(self, x: Array, starts: Array, ends: Array) -> Array:
        require_in_range(starts, len(x) + 1)
        require_in_range(ends, len(x) + 1)
        output = np.zeros((len(starts), x.shape[1]), x.dtype)
        for row, start, end in zip(output, starts.tolist(), ends.tolist(), strict=True):
            if start < end:
                row[:] = x[start:end].max(0) if self.mode == "max" else x[start:end].mean(0)
        return output

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[0] if self.mode == "mean" else 1

    def term_size(self, *inputs: Array) -> Array:
        x, *bounds = inputs
        return self.reference(np.abs(x), *bounds) if self.mode == "mean" else np.zeros(())

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(4 * inputs[0].size, super().cost(*inputs).bytes)
