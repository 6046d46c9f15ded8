"""Attention over plain arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import broadcast, moved, require_finite, require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, bool_
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_QUERIES_AT_ONCE = 128  # bounds the size of the reference's scores


def score_effort(dim: int, value_dim: int) -> int:
    """The operations that one query spends on one key: two products, and a step of softmax."""
    return 2 * dim + 2 * value_dim + 48


@dataclass(frozen=True)
class ScaledDotProductAttention(Brick):
    """`softmax(q @ k.T * scale + mask) @ v`. Kernels go tile by tile, and never hold all the scores.

    `q` is (..., heads, queries, dim), `k` is (..., kv_heads, keys, dim) and `v` is (..., kv_heads, keys,
    any), or all are matrices. Neighbouring heads share a KV head. `mask` broadcasts to the scores, and is
    floats to add, or bools that are true for a key that may be seen. With `is_causal`, query i sees the
    keys up to i. A query that sees no key gives zeros. `scale` defaults to 1 / √dim.
    """

    is_causal: bool = False
    scale: float | None = None

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None = None) -> Spec:
        require_floats(q=q, k=k, v=v)
        require(q.ndim == k.ndim == v.ndim >= 2, "q, k and v must have the same number of axes, at least 2")
        require(q.shape[-1] == k.shape[-1] > 0, "q and k must have one last axis, which is not empty")
        require(k.shape[:-1] == v.shape[:-1], "k and v must differ in their last axis only")
        require(q.shape[:-3] == k.shape[:-3], "q and k must have the same batch")
        if q.ndim > 2:
            require(k.shape[-3] and q.shape[-3] % k.shape[-3] == 0, "heads must be a multiple of kv_heads")
        require_finite(scale=self.scale_for(q.shape[-1]))
        if mask is not None:
            scores = (*q.shape[:-1], k.shape[-2])
            require(
                mask.dtype.is_float or mask.dtype == bool_, f"mask must hold floats or bools, but is {mask}"
            )
            require(broadcast(mask.shape, scores) == scores, f"mask must broadcast to {scores}")
        return Spec((*q.shape[:-1], v.shape[-1]))

    def scale_for(self, dim: int) -> float:
        return 1 / math.sqrt(dim) if self.scale is None else self.scale

    def reference(self, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
        if q.ndim > 2 and q.shape[-3] != k.shape[-3]:
            k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], -3) for x in (k, v))
        queries, keys = q.shape[-2], k.shape[-2]
        output = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
        for first in range(0, queries, _QUERIES_AT_ONCE):
            block = np.s_[..., first : first + _QUERIES_AT_ONCE, :]
            scores = q[block] @ k.swapaxes(-1, -2) * self.scale_for(q.shape[-1])
            if mask is not None:
                part = np.broadcast_to(mask, (*q.shape[:-1], keys))[block]
                scores = np.where(part, scores, -np.inf) if mask.dtype == bool else scores + part
            if self.is_causal:
                scores = np.where(np.tri(scores.shape[-2], keys, first, bool), scores, -np.inf)
            largest = scores.max(-1, keepdims=True, initial=-np.inf)
            weights = np.exp(scores - np.where(largest == -np.inf, 0, largest))
            output[block] = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1)
        return output

    def reduction_length(self, *inputs: Spec) -> int:
        return sum(inputs[1].shape[-2:])

    def term_size(self, *inputs: Array) -> Array:
        """A score's rounding grows with its size, and moves weight from one value to another."""
        q, k, v, *_ = (np.square(x, dtype=np.float64) for x in inputs)
        score = np.sqrt(q.sum(-1, keepdims=True) * k.sum() / max(k.size, 1)) * abs(
            self.scale_for(q.shape[-1])
        )
        if len(inputs) > 3 and inputs[3].dtype != bool:
            score = score + self._offsets(inputs[3], q.shape[-2], k.shape[-2]) / 16
        return np.asarray(np.maximum(score, 1) * np.sqrt(v.sum() / max(v.size, 1)))

    def _offsets(self, mask: Array, queries: int, keys: int) -> Array:
        """The size of what the mask adds to the keys that count. Float32 loses a score beside -1e9."""
        if self.is_causal:
            mask = np.where(np.tri(queries, keys, 0, bool), mask, -np.inf)
        largest = np.atleast_1d(mask).max(-1, keepdims=True, initial=-np.inf).astype(np.float64)
        return np.where(np.isfinite(largest), np.abs(largest), 0)

    def cost(self, *inputs: Spec) -> Cost:
        q, k, v, *_ = inputs
        queries, keys = q.shape[-2], k.shape[-2]
        reached = min(queries, keys) if self.is_causal else keys
        hidden = reached * (reached - 1) // 2 if self.is_causal else 0
        scores = math.prod(q.shape[:-2]) * (queries * reached - hidden)
        unread = (k.nbytes + v.nbytes) * (keys - reached) // max(keys, 1)
        return Cost(scores * score_effort(q.shape[-1], v.shape[-1]), super().cost(*inputs).bytes - unread)


@dataclass(frozen=True)
class MultiHeadAttention(Brick):
    """`ScaledDotProductAttention` with the heads side by side in each row, as projections give and take them.

    `q` is (batch, queries, heads × dim), `k` is (batch, keys, heads × dim) and `v` is (batch, keys, heads ×
    any). `mask` broadcasts to (batch, heads, queries, keys). The output is (batch, queries, heads × any).
    """

    heads: int
    scale: float | None = None

    @property
    def by_head(self) -> ScaledDotProductAttention:
        return ScaledDotProductAttention(scale=self.scale)

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None = None) -> Spec:
        heads = self.heads
        require(isinstance(heads, int | np.integer) and heads > 0, f"heads must be a count, not {heads!r}")
        require(q.ndim == k.ndim == v.ndim == 3, "q, k and v must be (batch, tokens, heads × dim)")
        require(not any(x.shape[2] % heads for x in (q, k, v)), f"the rows do not divide into {heads} heads")
        self.by_head.infer(*self._specs(q, k, v), mask)
        return Spec((*q.shape[:2], v.shape[2]))

    def reference(self, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
        mixed = self.by_head.reference(self._split(q), self._split(k), self._split(v), mask)
        return mixed.transpose(0, 2, 1, 3).reshape(*q.shape[:2], v.shape[2])

    def expand(self, q: Symbol, k: Symbol, v: Symbol, *mask: Symbol) -> Any:
        if 0 in (q.shape[1], *v.shape[1:]):  # Zeros or nothing. Empty ragged rows cannot be reshaped.
            return q @ k.transpose(0, 2, 1) @ v
        mixed = self.by_head(self._split(q), self._split(k), self._split(v), *mask)
        return mixed.transpose(0, 2, 1, 3).reshape(_batch(q), q.shape[1], v.shape[2])

    def reduction_length(self, *inputs: Spec) -> int:
        return self.by_head.reduction_length(*self._specs(*inputs[:3]))

    def term_size(self, *inputs: Array) -> Array:
        sizes = self.by_head.term_size(*map(self._split, inputs[:3]), *inputs[3:])
        return np.repeat(sizes[..., 0].swapaxes(1, 2), inputs[2].shape[2] // self.heads, 2)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(self.by_head.cost(*self._specs(*inputs[:3])).operations, super().cost(*inputs).bytes)

    def _split(self, x: Any) -> Any:
        return x.reshape(_batch(x), x.shape[1], self.heads, x.shape[2] // self.heads).transpose(0, 2, 1, 3)

    def _specs(self, q: Spec, k: Spec, v: Spec) -> tuple[Spec, Spec, Spec]:
        def split(x: Spec) -> Spec:
            return Spec((x.shape[0], self.heads, x.shape[1], x.shape[2] // self.heads), moved(x.dtype))

        return split(q), split(k), split(v)


def _batch(x: Array | Symbol) -> int:
    return -1 if isinstance(x, Symbol) and x.spec.ragged else x.shape[0]
