"""What follows an encoder's last layer, and turns a text's rows into a vector or into logits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from hwrt import bricks
from hwrt.bricks import Symbol
from hwrt.llm.architectures.base import Shapes
from hwrt.llm.architectures.encoders.layers import shapes_of

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Spans(NamedTuple):
    """Which rows of a pass each text pools."""

    places: Symbol
    """Each row's place in its text."""
    starts: Symbol
    ends: Symbol


def pool(mode: Mode, x: Symbol, spans: Spans) -> Any:
    places, starts, ends = spans
    if mode in ("cls", "lasttoken"):
        return bricks.Embedding()(starts if mode == "cls" else ends - 1, x, name="pooling")
    if mode == "weightedmean":
        weights, mean = _column(places + 1), bricks.RaggedPool()
        return mean(x * weights, starts, ends, name="pooling") / mean(weights, starts, ends)
    pooled = bricks.RaggedPool("max" if mode == "max" else "mean")(x, starts, ends, name="pooling")
    return pooled * bricks.Sqrt()(_column(ends - starts)) if mode == "mean_sqrt_len_tokens" else pooled


def _column(counts: Symbol) -> Any:
    return bricks.Cast("float32")(counts).reshape(-1, 1)


class Stage(ABC):
    """One step on the pooled vectors."""

    def weight_shapes(self) -> Shapes:
        return {}

    @abstractmethod
    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any: ...


@dataclass(frozen=True)
class Dense(Stage):
    """A linear layer on the pooled vectors."""

    part: str
    shape: tuple[int, int]
    """Outputs, then inputs."""
    has_bias: bool = True

    def weight_shapes(self) -> Shapes:
        return dict(shapes_of(self.part, self.shape, self.has_bias))

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        return bricks.Linear()(x, *(weights[name] for name in self.weight_shapes()), name="dense")


@dataclass(frozen=True)
class Activation(Stage):
    """An activation of the pooled vectors."""

    brick: bricks.Brick

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        return self.brick(x)


@dataclass(frozen=True)
class LayerNorm(Stage):
    """A layer norm of the pooled vectors."""

    part: str
    width: int
    eps: float = 1e-5
    has_bias: bool = True

    def weight_shapes(self) -> Shapes:
        return dict(shapes_of(self.part, (self.width,), self.has_bias))

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        return bricks.LayerNorm(self.eps)(
            x, *(weights[name] for name in self.weight_shapes()), name="pooled_norm"
        )


@dataclass(frozen=True)
class Difference(Stage):
    """The first of two logits less the second."""

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        return bricks.Sum(-1, keepdims=True)(x * np.array([1, -1], np.float32), name="difference")


@dataclass(frozen=True)
class Normalize(Stage):
    """Scales each vector to a length of one."""

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        length = bricks.Sqrt()(bricks.Sum(-1, keepdims=True)(bricks.Square()(x)))
        return bricks.Divide()(x, bricks.Clip(1e-12, None)(length), name="normalize")


@dataclass(frozen=True)
class Head:
    """Pools a text's rows and applies the stages.

    The modes' vectors stand side by side, and go through the stages. With no modes, each row does.
    """

    modes: tuple[Mode, ...]
    stages: tuple[Stage, ...]
    width: int
    """Of what the last stage gives."""
    pools_prompt: bool = True
    padding: int | None = None
    """A token that is not pooled at the end of a text."""

    @property
    def normalizes(self) -> bool:
        return self.stages[-1:] == (Normalize(),)

    def weight_shapes(self) -> Shapes:
        return {name: shape for stage in self.stages for name, shape in stage.weight_shapes().items()}
