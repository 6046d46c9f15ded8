"""What loading needs of a model's files, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from hwrt import ModelError
from hwrt.llm.architectures.base import EMBEDDING, HEAD, Architecture
from hwrt.llm.checkpoints.generation_config import GenerationConfig
from hwrt.llm.checkpoints.tensor import StoredTensor
from hwrt.llm.text.tokenizer import Tokenizer


def unused_tensor(path: Path, name: str, described_by: str) -> ModelError:
    return ModelError(f"{path} has {name}, which its {described_by} does not account for")


class WeightFiles(ABC):
    """A model's files, with none of the weights read. All of it blocks, so use it off the loop."""

    path: Path
    described_by: str
    """What gave the architecture, in the words of an error."""

    @abstractmethod
    def files(self) -> list[Path]:
        """Return all that the weights' values follow from.

        Their contents are the key of the packed weights.
        """

    @abstractmethod
    def list_tensors(self) -> dict[str, StoredTensor]:
        """Return the stored tensors, by the names that the architectures give them."""

    def check_index(self) -> None:
        """Refuse a model for what the index of its shards shows, before those are at hand."""

    def spelling(self, name: str) -> str:
        """Return what these files would call a tensor that the architecture names."""
        return name

    def missing_tensor(self, name: str) -> ModelError:
        return ModelError(
            f"{self.path} lacks the tensor {self.spelling(name)}, which its {self.described_by} calls for"
        )

    @abstractmethod
    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Return the name and shape of each tensor that the model reads."""

    @abstractmethod
    def is_delicate(self, name: str) -> bool:
        """Whether a matrix stays float32, whatever format the others get."""

    def tie(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return the same tensors, with one under each of the names that share it."""
        return stored


class Checkpoint(WeightFiles):
    """The files of a model that generates text."""

    architecture: Architecture
    generation: GenerationConfig

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        return self.architecture.weight_shapes()

    def is_delicate(self, name: str) -> bool:
        return self.architecture.is_delicate(name)

    def tie(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        shared = stored.get(EMBEDDING) or stored.get(HEAD)
        if not (self.architecture.tie_word_embeddings and shared):
            return stored
        # As in transformers, a head that is stored with values of its own is not tied after all.
        is_tied = HEAD not in stored or (shared.spec.size and shared.shape and shared.equals(stored[HEAD]))
        return stored | {EMBEDDING: shared, HEAD: shared if is_tied else stored[HEAD]}

    @abstractmethod
    def read_vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        """Return the tokenizer, if there is one, and every token that ends an answer."""
