"""Bricks over sequences of any lengths whose rows lie one after another, with no padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from hwrt.bricks.attention import MultiHeadAttention, score_effort
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import require_floats, require_in_range, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


def _runs(sequences: Array) -> list[slice]:
    changes = (np.flatnonzero(sequences[1:] != sequences[:-1]) + 1).tolist()
    return [slice(*bounds) for bounds in pairwise([0, *changes, len(sequences)]) if len(sequences)]


@dataclass(frozen=True)
class RaggedAttention(Brick):
    """Attention in both directions, in which each row sees the rows of its own sequence and no others.

    `q`, `k` and `v` are (rows, heads × dim). Neighbouring rows with one value in `sequences` are a sequence.
    `bias` is (heads, 2 × reach + 1), and the score of a key `d` rows after its query gains
    `bias[head, reach + d]`, with `d` clipped to ±reach. `scale` defaults to 1 / √dim.
    """

    heads: int
    scale: float | None = None

    @property
    def dense(self) -> MultiHeadAttention:
        """The brick for one sequence."""
        return MultiHeadAttention(self.heads, self.scale)

    def infer(self, q: Spec, k: Spec, v: Spec, sequences: Spec, bias: Spec | None = None) -> Spec:
        require_floats(q=q, k=k, v=v, bias=bias)
        require_integers(sequences=sequences)
        require(q.ndim == 2 and q.shape == k.shape == v.shape, "q, k and v must all be (rows, heads × dim)")
        require(sequences.shape == q.shape[:1], "sequences must have one value for each row")
        self.dense.infer(*[Spec((1, *q.shape))] * 3)
        require(
            bias is None or (bias.ndim == 2 and bias.shape[0] == self.heads and bias.shape[1] % 2),
            f"bias must be ({self.heads}, 2 × reach + 1)",
        )
        return Spec(q.shape)

    def scale_for(self, width: int) -> float:
        return 1 / math.sqrt(width // self.heads) if self.scale is None else self.scale

    def reference(self, q: Array, k: Array, v: Array, sequences: Array, bias: Array | None = None) -> Array:
        output = np.empty_like(q)
        for run in _runs(sequences):
            added = None
            if bias is not None:
                places, reach = np.arange(run.stop - run.start), bias.shape[1] // 2
                added = bias[:, np.clip(places - places[:, None], -reach, reach) + reach]
            output[run] = self.dense.reference(q[None, run], k[None, run], v[None, run], added)[0]
        return output

    def reduction_length(self, *inputs: Spec) -> int:
        rows, width = inputs[0].shape
        return rows + width // self.heads

    def term_size(self, *inputs: Array) -> Array:
        sizes: Array = self.dense.term_size(*(x[None] for x in inputs[:3]))[0]
        return sizes

    def cost(self, *inputs: Spec) -> Cost:
        """Return an upper bound. The lengths are data, so all rows count as one sequence."""
        return self._cost_of(inputs, inputs[0].shape[0] ** 2)

    def cost_given(self, specs: Sequence[Spec], values: Sequence[Array | None]) -> Cost:
        if (sequences := values[3]) is None:
            return self.cost(*specs)
        return self._cost_of(specs, sum((run.stop - run.start) ** 2 for run in _runs(sequences)))

    def _cost_of(self, specs: Sequence[Spec], pairs: int) -> Cost:
        dim = specs[0].shape[1] // self.heads
        return Cost(pairs * self.heads * score_effort(dim, dim), super().cost(*specs).bytes)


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
