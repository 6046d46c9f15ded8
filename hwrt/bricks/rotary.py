"""Rotary position embedding, in two steps so that all layers share one table of angles."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Cos, Sin
from hwrt.bricks.operands import require_counts, require_floats, require_integers
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class RopeAngles(Brick):
    """The cosine and the sine of each position times each frequency."""

    def infer(self, positions: Spec, frequencies: Spec) -> tuple[Spec, Spec]:
        require_integers(positions=positions)
        require_floats(frequencies=frequencies)
        require(positions.ndim == frequencies.ndim == 1, "positions and frequencies must be vectors")
        table = Spec((*positions.shape, *frequencies.shape))
        return table, table

    def reference(self, positions: Array, frequencies: Array) -> tuple[Array, Array]:
        angles = np.outer(positions.astype(np.float64), frequencies)
        return np.cos(angles), np.sin(angles)

    def cost(self, *inputs: Spec) -> Cost:
        """The angles are large, so they are in float64, at half the speed."""
        return Cost(2 * (Cos.effort + Sin.effort) * self.infer(*inputs)[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class Rope(Brick):
    """Rotate pairs of values in each head of `x`, which is (rows, heads * head_dim).

    `cos` and `sin` are (rows, pairs). Hugging Face checkpoints pair the two halves of what is rotated, and
    GGUF files pair neighbours. With a `head_dim` above 2 × pairs, the rest of each head is left as it is.
    """

    pairs: Literal["halves", "neighbours"] = "halves"
    head_dim: int | None = None

    def infer(self, x: Spec, cos: Spec, sin: Spec) -> Spec:
        require(self.pairs in ("halves", "neighbours"), f"pairs is {self.pairs!r}, not halves or neighbours")
        require_floats(x=x, cos=cos, sin=sin)
        require(x.ndim == cos.ndim == 2 and cos.shape == sin.shape, "x, cos and sin must be matrices")
        require(x.shape[0] == cos.shape[0], "x, cos and sin must have the same rows")
        require_counts(head_dim=self.head_dim)
        head_dim = self.head_dim_for(cos.shape[1])
        require(cos.shape[1] and x.shape[1] % head_dim == 0, "a row must hold whole heads")
        require(2 * cos.shape[1] <= head_dim, f"a head of {head_dim} values has no {cos.shape[1]} pairs")
        return Spec(x.shape)

    def head_dim_for(self, pairs: int) -> int:
        return self.head_dim or 2 * pairs

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        rows, half = cos.shape
        head, axis = ((2, half), 2) if self.pairs == "halves" else ((half, 2), 3)
        heads = x.reshape(rows, x.shape[1] // self.head_dim_for(half), self.head_dim_for(half)).copy()
        rotated = heads[..., : 2 * half]
        first, second = np.moveaxis(rotated.reshape(*heads.shape[:2], *head), axis, 0)
        cos, sin = cos[:, None], sin[:, None]
        pairs = np.stack([first * cos - second * sin, second * cos + first * sin], axis)
        rotated[...] = pairs.reshape(rotated.shape)
        return heads.reshape(x.shape)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(3 * inputs[0].size, super().cost(*inputs).bytes)
