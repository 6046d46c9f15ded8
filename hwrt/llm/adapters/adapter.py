"""What an adapter changes in a model, by the names that the weights have in transformers."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hwrt import Array, ModelError, Spec
from hwrt.llm.adapters.config import ADAPTER_CONFIG, ends_with_any, read_config
from hwrt.llm.adapters.files import ADAPTER_WEIGHTS, AdapterTensor, list_adapter
from hwrt.llm.checkpoints.tensor import Derived, StoredTensor

_PEFT_PREFIX = "base_model.model."
_OF_LORA = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\.lora_"
    r"(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector(?=(\.weight)?$))(\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_ORIGINAL = re.compile(r"(\.token_adapter)?(\.base_layer)+(?=\.)|\.original_module(?=\.)")
_COPY = ".modules_to_save."
_ALL = slice(None)


@dataclass(frozen=True)
class ExpertDeltas(StoredTensor):
    """What is added to a stack, as (experts, outputs, inputs), however the model stores that."""

    a: AdapterTensor
    b: AdapterTensor
    scale: float

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, "float32")

    def read(self, rows: range) -> Array:
        """An expert has neighbouring rows of A, and every so many columns of B."""
        experts = self.shape[0]
        rank = self.a.shape[0] // experts
        lefts = (self.scale * self.b.part(_ALL, slice(row, None, experts)) for row in rows)
        rights = (self.a.read(range(row * rank, (row + 1) * rank)) for row in rows)
        return np.stack(list(map(np.matmul, lefts, rights)))


class Adapter:
    """A LoRA adapter in a folder, with none of its values read.

    Each of its dicts has tensors of the shape of the weights that they change.
    """

    def __init__(self, folder: Path) -> None:
        if not (folder / ADAPTER_CONFIG).exists():
            raise ModelError(f"{folder} has no {ADAPTER_CONFIG}, which PEFT saves with each adapter")
        self.folder, self.config = folder, read_config(folder)
        self.replaced: dict[str, StoredTensor] = {}
        """New values of weights, which also hold for a weight that is tied to one."""
        self.copies: dict[str, StoredTensor] = {}
        """New values of `modules_to_save`, which a tied weight does not share."""
        self.deltas: dict[str, StoredTensor] = {}
        """What is added."""
        self.magnitudes: dict[str, StoredTensor] = {}
        """For DoRA, the length that the weights of each output get, repeated for each input."""
        self.outputs: dict[str, StoredTensor] = {}
        """For DoRA, the number of the output that each value belongs to."""
        self.tokens: dict[str, StoredTensor] = {}
        """New rows of an embedding. Unlike the others it has only those, in the order of `tokens_of`."""

        factors = defaultdict[tuple[str, int], dict[str, AdapterTensor]](dict)
        for key, tensor in list_adapter(folder).items():
            name = key.removeprefix(_PEFT_PREFIX)
            if found := _OF_LORA.fullmatch(name):
                factors[found["module"], found["wrappers"].count(".")][found["part"]] = tensor
            else:
                self._add_whole(name, tensor)
        for (module, depth), parts in factors.items():
            self._add_factors(module, depth, parts)
        if not self.deltas:
            raise ModelError(f"{folder / ADAPTER_WEIGHTS} has no LoRA weights")

    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.folder / ADAPTER_WEIGHTS]

    def _add_whole(self, name: str, tensor: AdapterTensor) -> None:
        if name.endswith(_TOKENS):
            rows = self.config.tokens_of(module := name.removesuffix(_TOKENS))
            fits = len(tensor.shape) == 2 and tensor.shape[0] == len(rows)
            tensor.require_shape(f"one with the {len(rows)} rows of trainable_token_indices", fits)
            self.tokens[f"{module}.weight"] = tensor
        elif ".lora_" in name:
            raise self._unused(tensor)
        elif _ORIGINAL.search(name):
            self.replaced[_ORIGINAL.sub("", name)] = tensor
        elif _COPY in name or ends_with_any(name.rpartition(".")[0], self.config.modules_to_save):
            self.copies[name.replace(_COPY, ".")] = tensor
        else:
            self.replaced[name] = tensor

    def _add_factors(self, module: str, depth: int, parts: dict[str, AdapterTensor]) -> None:
        """`depth` counts the wrappers around it. A module has one for each parameter that is a target."""
        config, any_part = self.config, next(iter(parts.values()))
        parameters = config.parameters_of(module)
        if depth >= max(1, len(parameters)):
            raise self._unused(any_part)
        if not parameters and (setting := config.excludes(module)):
            raise ModelError(
                f"{any_part.path} has {any_part.name}, which {setting} in {ADAPTER_CONFIG} leaves out"
            )
        name = parameters[-1 - depth] if parameters else f"{module}.weight"
        rank, scale = config.rank_and_scale(name if parameters else module)

        def take(part: str, axes: int) -> AdapterTensor:
            if part not in parts:
                raise ModelError(f"{any_part.path} has {any_part.name}, but no lora_{part} to go with it")
            parts[part].require_shape(f"one of {axes} axes", len(parts[part].shape) == axes)
            return parts.pop(part)

        is_embedding = "embedding_A" in parts
        a, b = (take(f"embedding_{x}" if is_embedding else f"{x}.weight", 2) for x in "AB")
        (ranks, inputs), outputs = a.shape, b.shape[0]
        is_stack = bool(parameters) and not name.endswith(".weight")
        experts = ranks // rank if is_stack else 1
        a.require_shape(f"one for the rank {rank} that {ADAPTER_CONFIG} gives it", ranks == experts * rank)
        b.require_shape(f"({outputs}, {ranks})", b.shape[1] == ranks)
        shape = (inputs, outputs) if is_embedding else (experts, outputs, inputs)[not is_stack :]
        if is_stack:
            self.deltas[name] = ExpertDeltas(b.name, b.path, shape, a, b, scale)
        else:
            product = _embedding_rows if is_embedding else _linear_rows
            self.deltas[name] = _in_float32(b, shape, partial(product, a, b, scale))

        def one_for_each_output(part: str) -> AdapterTensor:
            (vector := take(part, 1)).require_shape(f"({outputs},)", vector.shape == (outputs,))
            return vector

        def spread(values: Callable[[], Array], rows: range) -> Array:
            along = values() if is_embedding else values()[rows.start : rows.stop, None]
            return np.broadcast_to(along, (len(rows), shape[1]))

        if config.lora_bias:
            bias = one_for_each_output("B.bias")
            self.deltas[f"{module}.bias"] = _in_float32(
                bias, bias.shape, lambda rows: scale * bias.read(rows)
            )
        if config.use_dora and not is_stack:
            lengths, numbers = one_for_each_output("magnitude_vector"), partial(np.arange, outputs, dtype="f")
            self.magnitudes[name] = _in_float32(lengths, shape, partial(spread, lengths.part))
            self.outputs[name] = _in_float32(lengths, shape, partial(spread, numbers))
        if parts:
            raise self._unused(next(iter(parts.values())))

    @staticmethod
    def _unused(tensor: StoredTensor) -> ModelError:
        return ModelError(f"{tensor.path} has {tensor.name}, which its {ADAPTER_CONFIG} does not account for")


def _in_float32(source: StoredTensor, shape: tuple[int, ...], compute: Callable[[range], Array]) -> Derived:
    return Derived.of(source, shape, compute, "float32")


def _linear_rows(a: AdapterTensor, b: AdapterTensor, scale: float, rows: range) -> Array:
    delta: Array = (scale * b.read(rows)) @ a.part()
    return delta


def _embedding_rows(a: AdapterTensor, b: AdapterTensor, scale: float, rows: range) -> Array:
    delta: Array = a.part(_ALL, slice(rows.start, rows.stop)).T @ (scale * b.part()).T
    return delta
