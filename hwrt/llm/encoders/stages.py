"""What follows an encoder's last layer, and turns a text's rows into one vector or one score."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hwrt import bricks
from hwrt.bricks import Symbol
from hwrt.llm.architectures.base import Shapes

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
        bias: Shapes = {f"{self.part}.bias": self.shape[:1]} if self.has_bias else {}
        return {f"{self.part}.weight": self.shape} | bias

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

    def weight_shapes(self) -> Shapes:
        return dict.fromkeys((f"{self.part}.weight", f"{self.part}.bias"), (self.width,))

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        return bricks.LayerNorm()(x, *(weights[name] for name in self.weight_shapes()), name="pooled_norm")


@dataclass(frozen=True)
class Normalize(Stage):
    """Scales each vector to a length of one."""

    def __call__(self, x: Any, weights: Mapping[str, Any]) -> Any:
        length = bricks.Sqrt()(bricks.Sum(-1, keepdims=True)(bricks.Square()(x)))
        return bricks.Divide()(x, bricks.Clip(1e-12, None)(length), name="normalize")


@dataclass(frozen=True)
class Head:
    """Pools a text's rows and applies the stages.

    The modes' vectors stand side by side, and go through the stages.
    """

    modes: tuple[Mode, ...]
    stages: tuple[Stage, ...]
    width: int
    """Of what the last stage gives."""
    pools_prompt: bool = True

    @property
    def normalizes(self) -> bool:
        return self.stages[-1:] == (Normalize(),)

    @property
    def gives_probabilities(self) -> bool:
        return self.stages[-1:] == (Activation(bricks.Sigmoid()),)

    def weight_shapes(self) -> Shapes:
        return {name: shape for stage in self.stages for name, shape in stage.weight_shapes().items()}
