"""Random numbers that follow from a key, so that a program that draws them is still a pure function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import as_sizes
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Noise(Brick):
    """The base of the bricks that draw float32 values from NumPy's `Philox` generator (4 × 64, 10 rounds).

    The input is its key, as two int64 values. Each value follows from the key and its own flat index.
    """

    shape: Sequence[int]

    effort: ClassVar[int] = 40

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_sizes("shape", self.shape))

    def infer(self, key: Spec) -> Spec:
        require(key.shape == (2,) and key.dtype == "int64", f"key must be int64[2], but is {key}")
        return Spec(self.shape)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(self.effort * math.prod(self.shape), super().cost(*inputs).bytes)


@dataclass(frozen=True)
class RandomUniform(Noise):
    """Multiples of 2⁻²⁴ that are spread evenly over [0, 1)."""

    def reference(self, key: Array) -> Array:
        return _uniform(key, math.prod(self.shape)).reshape(self.shape)


@dataclass(frozen=True)
class RandomNormal(Noise):
    """Standard normal values. Box and Muller's transform makes each pair from two of `RandomUniform`."""

    effort: ClassVar[int] = 120

    def reference(self, key: Array) -> Array:
        count = math.prod(self.shape)
        first, second = _uniform(key, count + count % 2).reshape(-1, 2).T
        radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * np.pi * second
        return (
            np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()[:count].reshape(self.shape)
        )


def _uniform(key: Array, count: int) -> Array:
    generator = np.random.Generator(np.random.Philox(key=key.astype(np.uint64)))
    return generator.random(count, np.float32).astype(np.float64)
