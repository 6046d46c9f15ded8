"""A model in one GGUF file, or in several parts."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from hwrt import ModelError, Plugin
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.files import damaged
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.checkpoints.tensor import StoredTensor
from hwrt.llm.gguf.family import family_of, read_architecture, require_whole_model
from hwrt.llm.gguf.generation import read_generation
from hwrt.llm.gguf.header import Header, read_header
from hwrt.llm.gguf.names import our_name, their_name
from hwrt.llm.gguf.rope import ROPE_TENSORS
from hwrt.llm.gguf.settings import GgufSettings
from hwrt.llm.gguf.shards import part_names
from hwrt.llm.gguf.tensors import FileTensor, tensors_of, with_factors
from hwrt.llm.gguf.vocabulary import read_vocabulary
from hwrt.llm.text.tokenizer import Tokenizer


class GgufFile(Checkpoint):
    """A decoder's files in GGUF."""

    described_by = "header"

    def __init__(
        self, headers: Sequence[Header], plugins: Iterable[Plugin] = (), has_values: bool = True
    ) -> None:
        """`headers` are those of all its parts. The first has the settings and the tokenizer.

        Without `has_values` the files are not at hand, and it can only be checked.
        """
        self._headers, self.path = headers, headers[0].path
        require_whole_model(headers[0])
        self._tensors = with_factors(tensors_in(headers), has_values)
        file = GgufSettings(headers[0], self._tensors, has_values)
        self.architecture = read_architecture(file, family_of(file, plugins))
        self.generation = read_generation(headers[0], self.architecture.vocab_size)

    def files(self) -> list[Path]:
        return [header.path for header in self._headers]

    def list_tensors(self) -> dict[str, StoredTensor]:
        tensors = Arrangement(self.path, self._tensors, self._tensors.__getitem__)
        tensors.ignore(*ROPE_TENSORS)
        tensors.rename_each(partial(our_name, self.architecture.gguf_tensors))
        self.architecture.arrange_gguf(tensors)
        return tensors.tensors()

    def spelling(self, name: str) -> str:
        return their_name(self.architecture.gguf_tensors, name)

    def read_vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        return read_vocabulary(self._headers[0], self.architecture.vocab_size)


def read_headers(path: Path) -> list[Header]:
    """Read the header of each part of a model. `path` is any of the parts."""
    paths, headers = [path.with_name(name) for name in part_names(path.name)], []
    for index, part in enumerate(paths):
        headers.append(header := read_header(part))
        number, count = (header.get("split.no", int) or 0) + 1, header.get("split.count", int) or 1
        if (number, count) != (index + 1, len(paths)):
            raise ModelError(
                f"{header.path} is part {number} of {count}, so its name must end in "
                f"-{number:05}-of-{count:05}.gguf, with any other parts beside it"
            )
    return headers


def tensors_in(headers: Iterable[Header]) -> dict[str, FileTensor]:
    tensors: dict[str, FileTensor] = {}
    for header in headers:
        for tensor in tensors_of(header):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(header.path, f"{tensor.name} is stored twice")
    return tensors
