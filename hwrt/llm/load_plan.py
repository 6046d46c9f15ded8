"""What is known of a model before any of its weights is read, for decoders and encoders alike."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hwrt import ExpertCache, ModelError, Spec, Tensor
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.checkpoints.stored import WeightFiles
from hwrt.llm.checkpoints.weights import Weight
from hwrt.llm.encoders.network import Encoder
from hwrt.llm.engine.decoder import Decoder
from hwrt.llm.experts.options import ExpertOptions
from hwrt.llm.fitting import Demand, Fit
from hwrt.llm.model import Model

_Devices = str | Sequence[str] | None


class ContextLimitError(ModelError):
    """The `context` that was asked for is longer than the model's positions allow."""


class Built(NamedTuple):
    model: Model
    core: Decoder | Encoder


Builder = Callable[[dict[str, Tensor], Fit, ExpertCache | None], Awaitable[Built]]


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`, merged with the config's entry for the model."""

    name: str
    weights: str | None
    device: _Devices
    context: int | None
    cache_tokens: int | None
    may_move: bool
    """Whether a brick may leave the model's devices, as when its kernel is quarantined."""
    experts: ExpertOptions


@dataclass(frozen=True)
class LoadPlan:
    """A model that has been found, with none of its weights read."""

    name: str
    kind: str
    checkpoint: WeightFiles
    weights: dict[str, Weight]
    stand_ins: dict[Weight, Spec]
    measure: Callable[[], Awaitable[Demand]]
    prepare: Callable[[], Builder]
    """Reads the tokenizer, which blocks, and gives what makes the model from its weights."""
    adapters: Sequence[str] = ()
    """As the caller named them."""


def require_context(name: str, context: int | None, architecture: Architecture | EncoderArchitecture) -> None:
    """Refuse a context that the model has no positions for. None stands for the model's own."""
    if context is None:
        return
    if isinstance(architecture, EncoderArchitecture):
        if not 0 < context <= (most := architecture.most_tokens):
            raise ContextLimitError(f"context is {context:,}, but {name} has positions for {most:,} tokens")
    elif context > (trained := architecture.max_position_embeddings):
        raise ContextLimitError(f"context is {context:,}, but {name} has max_position_embeddings {trained:,}")


def stand_ins_for(weights: dict[str, Weight]) -> dict[Weight, Spec]:
    """Return a spec for each weight.

    Each weight stands as an object of its own, by which the placement knows it.
    """
    return {weight: Spec(weight.spec.shape, weight.spec.dtype) for weight in weights.values()}
