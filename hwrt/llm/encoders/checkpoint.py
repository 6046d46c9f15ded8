"""What loading needs of an encoder's files, whatever their format."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hwrt.bricks import Brick
from hwrt.llm.architectures.encoders.base import EncoderArchitecture
from hwrt.llm.architectures.encoders.stages import Head
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.stored import WeightFiles
from hwrt.llm.checkpoints.tensor import StoredTensor
from hwrt.llm.encoders.texts import Reader
from hwrt.llm.text.tokenizer import Tokenizer

Kind = Literal["embedding", "reranking", "classification", "token_classification"]


@dataclass(frozen=True)
class Task:
    """What an encoder is for, and how the last layer's rows become its answer."""

    kind: Kind
    head: Head
    labels: tuple[str, ...] = ()
    """The name of each of the head's logits. An embedding model has none."""
    label_activation: Brick | None = None
    """Turns the logits into the scores of `classify`."""
    rank_activation: Brick | None = None
    """Turns a reranker's logit into its score."""


@dataclass(frozen=True)
class Prompts:
    """The texts that a model may put before its input, by their names."""

    texts: Mapping[str, str] = field(default_factory=dict)
    default: str | None = None


class EncoderCheckpoint(WeightFiles):
    """The files of a model that embeds, reranks or classifies."""

    architecture: EncoderArchitecture
    task: Task
    prompts = Prompts()
    truncate_dim: int | None = None
    default_weights: str | None = None
    """The format of its matrices unless the user names one. None keeps them as they are stored."""

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from self.architecture.weight_shapes()
        yield from self.task.head.weight_shapes().items()

    def is_delicate(self, name: str) -> bool:
        return self.architecture.is_delicate(name)

    def arranged(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return tensors of the transformer under the architecture's names, without the spare ones."""
        architecture, of_head = self.architecture, self.task.head.weight_shapes()
        spare = re.compile(architecture.spare_tensors)
        named = {architecture.our_name(name): tensor for name, tensor in stored.items()}
        kept = (name for name in named if name in of_head or not spare.fullmatch(name))
        tensors = Arrangement(self.path, kept, named.__getitem__)
        architecture.arrange_safetensors(tensors)
        return tensors.tensors()

    @abstractmethod
    def own_context(self) -> int:
        """Return the length at which the model's own library would cut a text."""

    @abstractmethod
    def read_vocabulary(self, name: str, context: int) -> tuple[Tokenizer, Reader]:
        """Return its tokenizer, and what turns a call's texts into tokens. Errors call the model `name`."""
