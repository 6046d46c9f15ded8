"""Attention over plain arrays."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import broadcast, moved, require_finite, require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, bool_
from hwrt.values.errors import require
from hwrt.values.spec import Spec

SoftmaxKind = Literal["safe", "plain", "nan_to_zero"]

_KINDS = get_args(SoftmaxKind)
_QUERIES_AT_ONCE = 128  # bounds the size of the reference's scores


def score_effort(dim: int, value_dim: int) -> int:
    """Return the operations that one query spends on one key: two products, and a step of softmax."""
    return 2 * dim + 2 * value_dim + 48


def sum_of_seen(weights: Array, v: Array, scores: Array) -> Array:
    """Return `weights @ v` without the keys whose score is -inf, since zero times their NaN would be NaN."""
    sums: Array = weights @ v
    if np.isfinite(sums).all():
        return sums

    def meets(keys: Array, values: Array) -> Array:
        return keys.astype(np.float32) @ values.astype(np.float32) > 0

    sums, seen = weights @ np.where(np.isfinite(v), v, 0), scores != -np.inf
    for infinity in (np.inf, -np.inf):
        sums[meets(seen, v == infinity)] += infinity
    sums[meets(seen, np.isnan(v)) | meets(seen & (weights == 0), np.isinf(v))] = np.nan
    return sums


@dataclass(frozen=True)
class ScaledDotProductAttention(Brick):
    """`softmax(q @ k.T * scale + mask) @ v`. Kernels go tile by tile, and never hold all the scores.

    `q` is (..., heads, queries, dim), `k` is (..., kv_heads, keys, dim) and `v` is (..., kv_heads, keys,
    any), or all are matrices. Neighbouring heads share a KV head. `mask` broadcasts to the scores, and is
    floats to add, or bools that are true for a key that may be seen. With `is_causal`, query i sees the
    keys up to i. `scale` defaults to 1 / √dim.

    A key that is hidden by false, by -inf or by `is_causal` has no effect, even if it or its value is NaN,
    and a query that sees no key gives zeros. That is the "safe" `softmax`. The other kinds give what the
    formula gives step by step: "plain" for a bare softmax, and "nan_to_zero" for one whose NaNs are replaced
    by zeros. An entry of a float mask that is `fill` or less replaces its score, as `Where` does.
    """

    is_causal: bool = False
    scale: float | None = None
    fill: float | None = None
    softmax: SoftmaxKind = "safe"

    @property
    def softmax_number(self) -> int:
        """The kind of softmax as kernels take it: 0 for "safe", 1 for "plain" and 2 for "nan_to_zero"."""
        return _KINDS.index(self.softmax)

    @property
    def fill_limit(self) -> float:
        """The largest entry of a float mask that replaces its score, or NaN if none does."""
        if self.fill is None:
            return -math.inf if self.softmax == "safe" else math.nan
        with np.errstate(over="ignore"):
            return float(np.float32(self.fill))

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None = None) -> Spec:
        require_floats(q=q, k=k, v=v)
        require(q.ndim == k.ndim == v.ndim >= 2, "q, k and v must have the same number of axes, at least 2")
        require(q.shape[-1] == k.shape[-1] > 0, "q and k must have one last axis, which is not empty")
        require(k.shape[:-1] == v.shape[:-1], "k and v must differ in their last axis only")
        require(q.shape[:-3] == k.shape[:-3], "q and k must have the same batch")
        if q.ndim > 2:
            require(k.shape[-3] and q.shape[-3] % k.shape[-3] == 0, "heads must be a multiple of kv_heads")
        require_finite(scale=self.scale_for(q.shape[-1]))
        require(self.softmax in _KINDS, f"softmax is {self.softmax!r}, not one of {_KINDS}")
        require(self.softmax == "safe" or not self.is_causal, "is_causal needs the safe softmax")
        require(
            self.fill is None or (isinstance(self.fill, Real) and self.fill < math.inf),
            f"fill must be None, a finite number or -inf, not {self.fill!r}",
        )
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
                by_query = mask.ndim > 1 and mask.shape[-2] > 1
                scores = self._masked(scores, mask[block] if by_query else mask)
            if self.is_causal:
                scores = np.where(np.tri(scores.shape[-2], keys, first, bool), scores, -np.inf)
            output[block] = self._mixed(scores, v)
        return output

    def _masked(self, scores: Array, mask: Array) -> Array:
        if mask.dtype == bool:
            return np.where(mask, scores, -np.inf)
        with np.errstate(over="ignore"):
            replaces = mask.astype(np.float32, copy=False) <= self.fill_limit
        return np.where(replaces, mask, scores + mask) if replaces.any() else scores + mask

    def _mixed(self, scores: Array, v: Array) -> Array:
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(largest == -np.inf, 0, largest))
        totals = weights.sum(-1, keepdims=True)
        if self.softmax == "nan_to_zero":
            np.copyto(weights, 0, where=np.isnan(totals))
            totals = np.fmax(totals, 1)
        elif self.softmax == "safe" or not scores.size:
            totals = np.maximum(totals, 1)
        return np.asarray(
            (sum_of_seen(weights, v, scores) if self.softmax == "safe" else weights @ v) / totals
        )

    def reduction_length(self, *inputs: Spec) -> int:
        return sum(inputs[1].shape[-2:])

    def term_size(self, *inputs: Array) -> Array:
        """Estimate the size of the summed terms.

        A score's rounding grows with its size, and moves weight from one value to another.
        """
        q, k, v = (np.square(np.where(np.isfinite(x), x, 0), dtype=np.float64) for x in inputs[:3])
        score = np.sqrt(q.sum(-1, keepdims=True) * k.sum() / max(k.size, 1)) * abs(
            self.scale_for(q.shape[-1])
        )
        if len(inputs) > 3 and inputs[3].dtype != bool:
            score = score + self._offsets(inputs[3], q.shape[-2], k.shape[-2]) / 16
        return np.asarray(np.maximum(score, 1) * np.sqrt(v.sum() / max(v.size, 1)))

    def _offsets(self, mask: Array, queries: int, keys: int) -> Array:
        """Return the size of what the mask adds to the keys that count. Float32 loses a score beside -1e9."""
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
    fill: float | None = None
    softmax: SoftmaxKind = "safe"

    @property
    def by_head(self) -> ScaledDotProductAttention:
        return ScaledDotProductAttention(scale=self.scale, fill=self.fill, softmax=self.softmax)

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
