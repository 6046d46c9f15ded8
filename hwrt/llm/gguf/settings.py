"""The settings of a GGUF file, as an architecture reads them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import hwrt
from hwrt import ModelError
from hwrt.llm.gguf.header import Header
from hwrt.llm.gguf.tensors import FileTensor

_LONGEST_LIST = 1000

_UNLESS_READ: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "classifier_free_guidance": (False,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "final_logit_softcapping": (0,),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
}
"""Settings that would change the result, each with the values that an architecture may pass over."""


class GgufSettings:
    """A file's settings, by their keys without the architecture's name, and the list of its tensors.

    A setting that is given for each layer is a list, unless all its values are the same.
    """

    def __init__(self, header: Header, tensors: Mapping[str, FileTensor], has_values: bool = True) -> None:
        """Without `has_values` only the headers are at hand, as before a download."""
        self.path, self.architecture = header.path, header.need("general.architecture", str)
        self._prefix, self._tensors, self._has_values = f"{self.architecture}.", tensors, has_values
        self._own = {
            key.removeprefix(self._prefix): _plain(value)
            for key, value in header.settings.items()
            if key.startswith(self._prefix)
        }
        self._read: set[str] = set()
        self._keys_by_name: dict[str, str] = {}

    def get(self, key: str, default: Any = None) -> Any:
        """Return a setting. The caller thereby takes it on itself to obey it."""
        self._read.add(key)
        return self._own.get(key, default)

    def by_layer(self, key: str) -> list[Any] | None:
        """Return a setting's value for each layer, if the file has it."""
        if (value := self.get(key)) is None or isinstance(value, list):
            return value
        return [value] * min(self.count("block_count"), _LONGEST_LIST)

    def count(self, key: str, default: int | None = None) -> int:
        """Return a setting that must be a whole number, and that must be there unless it has a `default`."""
        if (value := self.get(key, default)) is None:
            raise self._lacks(key)
        if type(value) is not int or value < 0:
            raise self.unimplemented(key)
        return value

    def number(self, key: str, default: float) -> float:
        if type(value := self.get(key, default)) not in (int, float):
            raise ModelError(f"{self.path}: {self._prefix}{key} is {value!r:.60}, which is no number")
        return float(value)

    def required(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Return some settings, each under the name that `names` gives its key."""
        if missing := [key for key in names if key not in self._own]:
            raise self._lacks(missing[0])
        return self.optional(names)

    def optional(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Like `required`, but it leaves out those that the file lacks."""
        self._keys_by_name |= {name: self._prefix + key for key, name in names.items()}
        return {name: self.get(key) for key, name in names.items() if key in self._own}

    def require_among(self, key: str, implemented: tuple[Any, ...]) -> None:
        if key in self._own and self.get(key) not in implemented:
            raise self.unimplemented(key)

    def unimplemented(self, key: str) -> ModelError:
        value = f"{self._own.get(key)!r:.60}"
        return ModelError(f"{self.path}: {self._prefix}{key} is {value}, which hwrt does not implement")

    def refuse_unread(self) -> None:
        """Refuse a setting that would change the result, and that the architecture has not read."""
        one_base = {"rope.freq_base_swa": (self._own.get("rope.freq_base"),)}
        for key, implemented in (_UNLESS_READ | one_base).items():
            if key not in self._read:
                self.require_among(key, implemented)

    def has(self, *ends: str) -> bool:
        """Whether the file has a tensor with one of these names, in any layer or outside them."""
        return any(f".{name}".endswith(f".{end}") for name in self._tensors for end in ends)

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise ModelError(f"{self.path} lacks the tensor {name}")
        return self._tensors[name].shape

    def inputs_of(self, end: str) -> int:
        """Return how long the rows are in the tensors that have this name within their layers."""
        name = next((name for name in self._tensors if name.endswith(f".{end}")), f"blk.0.{end}")
        return self.shape_of(name)[-1]

    def factors(self, name: str, count: int) -> tuple[float, ...] | None:
        """Return the values of a vector of factors, if the file has it. Before a download they are ones."""
        if (stored := self._tensors.get(name)) is None:
            return None
        stored.require_shape((count,), stored.shape == (count,))
        if not self._has_values:
            return (1.0,) * count
        values = tuple(hwrt.convert(stored.read(range(count)), "float32").tolist())
        if not all(0 < value < np.inf for value in values):
            raise ModelError(f"{self.path}: the factors in {name} must be above 0, not {values!r:.60}")
        return values

    def in_file_terms(self, error: ModelError) -> ModelError:
        """Return the same error, with the names that `required` and `optional` gave replaced by the keys."""
        return in_file_terms(error, self.path, self._keys_by_name)

    def _lacks(self, key: str) -> ModelError:
        return ModelError(f"{self.path} lacks the setting {self._prefix}{key}")


def in_file_terms(error: ModelError, path: Path, keys: Mapping[str, str]) -> ModelError:
    """Return the same error, with transformers' names replaced by the file's `keys`."""
    cause = str(error).removeprefix(f"{path}: ").removeprefix("rope_parameters.")
    cause = re.sub(r"\w+", lambda word: keys.get(word[0], word[0]), cause)
    return ModelError(f"{path}: {cause:.300}")


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value[0].item() if value.size and (value == value[0]).all() else value[:_LONGEST_LIST].tolist()
