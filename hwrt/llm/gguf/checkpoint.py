"""A model in one GGUF file, or in several parts."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from hwrt import ModelError
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.checkpoints.stored import Checkpoint, StoredTensor, unused_tensor
from hwrt.llm.gguf.header import Header, damaged, read_header
from hwrt.llm.gguf.settings import (
    ROPE_DIVISORS,
    family_of,
    read_architecture,
    read_generation,
    with_rope_scaling,
)
from hwrt.llm.gguf.shards import part_names
from hwrt.llm.gguf.tensors import FileTensor, Halved, our_name, tensors_of, their_name, with_factors
from hwrt.llm.gguf.vocabulary import read_vocabulary
from hwrt.llm.text.tokenizer import Tokenizer


class GgufFile(Checkpoint):
    """A decoder's files in GGUF."""

    described_by = "header"

    def __init__(self, path: Path) -> None:
        """`path` is any of the parts. The first has the settings and the tokenizer."""
        self._paths = [path.with_name(name) for name in part_names(path.name)]
        self.path = self._paths[0]
        self._header = read_header(self.path)
        self._check_part(self._header, 0)
        self._family = family_of(self._header)
        self._tensors = with_factors(self._gather())
        unscaled = read_architecture(self._header, self._family, self._tensors)
        self.architecture = with_rope_scaling(unscaled, self._header, self._tensors.get(ROPE_DIVISORS))
        self.generation = read_generation(self._header, unscaled.vocab_size)

    def files(self) -> list[Path]:
        return self._paths

    def list_tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in self._unfused().items():
            stored: StoredTensor = tensor
            if self._family.pairs_neighbours and name.endswith((".attn_q.weight", ".attn_k.weight")):
                stored = Halved(tensor.name, tensor.path, tensor.shape, tensor, self.architecture.head_size)
            if name != ROPE_DIVISORS:
                tensors[our_name(name) or name] = stored
        return tensors

    def spelling(self, name: str) -> str:
        return their_name(name)

    def read_vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        return read_vocabulary(self._header, self.architecture.vocab_size)

    def _gather(self) -> dict[str, FileTensor]:
        tensors: dict[str, FileTensor] = {}
        for index, path in enumerate(self._paths):
            header = read_header(path) if index else self._header
            self._check_part(header, index)
            for tensor in tensors_of(header):
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise damaged(path, f"{tensor.name} is stored twice")
        return tensors

    def _check_part(self, header: Header, index: int) -> None:
        number, count = (header.get("split.no", int) or 0) + 1, header.get("split.count", int) or 1
        if (number, count) != (index + 1, len(self._paths)):
            raise ModelError(
                f"{header.path} is part {number} of {count}, so its name must end in "
                f"-{number:05}-of-{count:05}.gguf, with any other parts beside it"
            )

    def _unfused(self) -> dict[str, FileTensor]:
        """Split fused projections. Some files keep a layer's queries, keys and values as one matrix."""
        model, tensors = self.architecture, dict(self._tensors)
        queries, keys = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
        bounds = (0, queries, queries + keys, queries + 2 * keys)
        for name, fused in self._tensors.items():
            if name.endswith(".attn_qkv.weight") and fused.shape[:-1] == bounds[-1:]:
                del tensors[name]
                for letter, (start, stop) in zip("qkv", pairwise(bounds), strict=True):
                    tensors[name.replace("qkv", letter)] = fused.part(range(start, stop))
        return tensors


def check_headers(headers: Iterable[Header]) -> Architecture:
    """Refuse a model for what the headers of its parts show, without reading any tensor's values."""
    first = next(others := iter(headers))
    family = family_of(first)
    tensors = {tensor.name: tensor for header in (first, *others) for tensor in tensors_of(header)}
    architecture = read_architecture(first, family, tensors)
    read_generation(first, architecture.vocab_size)
    read_vocabulary(first, architecture.vocab_size)
    for name in tensors:
        if not (our_name(name) or name.endswith((ROPE_DIVISORS, ".attn_qkv.weight", "scale"))):
            raise unused_tensor(first.path, name, GgufFile.described_by)
    return architecture
