"""What all decoder architectures share: their sizes, and the inputs of a forward pass."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator

from hwrt import Array
from hwrt.bricks import Symbol
from hwrt.llm.architectures.inputs import Batch, KvCache, RecurrentState
from hwrt.llm.architectures.rope import RopeSettings

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FREQUENCIES = "rope.frequencies"
ROUTER = "mlp.router"
EXPERTS = "mlp.experts"

Shapes: TypeAlias = dict[str, tuple[int, ...]]

ONLY_IN_ANY_CONFIG: Mapping[str, tuple[Any, ...]] = {
    "configuration_files": (),
    "per_layer_config": ({},),
    "quantization_config": (),
}
"""Settings that transformers obeys whatever the model type, each with the values that are implemented."""


def custom_code_fault(config: Mapping[str, Any]) -> str | None:
    """Return the reason to refuse a model that was saved from a class of its own, which `auto_map` names.

    Many models that transformers' own class saved have an `auto_map` too, and transformers passes over it.
    """
    auto_map, saved_from = config.get("auto_map"), config.get("architectures")
    if not (isinstance(auto_map, dict) and isinstance(saved_from, list)):
        return None
    family = re.sub(r"[-_]", "", str(config.get("model_type")))
    for code in auto_map.values():
        name = str(code).rpartition(".")[2]
        if name in saved_from and not re.fullmatch(rf"{re.escape(family)}(model|for\w+)", name.lower()):
            return (
                f"auto_map names the model's own code, {code!r}, which hwrt does not run. "
                f"If that computes the same as transformers' {config.get('model_type')}, remove auto_map"
            )
    return None


def require_implemented(config: Mapping[str, Any], only: Mapping[str, tuple[Any, ...]]) -> None:
    for key, implemented in only.items():
        if config.get(key) is not None and config[key] not in implemented:
            raise ValueError(f"{key} is {config[key]!r}, which hwrt does not implement")


class Architecture(BaseModel):
    """The base of a decoder architecture: its sizes, its weights and its forward pass.

    A config.json, with transformers' names and defaults.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Settings that would change the result, each with the values that are implemented."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    rope_parameters: RopeSettings
    num_experts_per_tok: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _read_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        require_implemented(config, cls.only)
        context = config.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return config | {"rope_parameters": RopeSettings.gather(config, context)}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim is {self.head_size}, but rotary embedding needs pairs of values")
        if 0 < self.experts < self.num_experts_per_tok:
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}, but there are {self.experts} experts"
            )
        return self

    @property
    def experts(self) -> int:
        """How many a layer with a router chooses among. Zero for a dense model."""
        return 0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def short_context(self) -> int | None:
        """The length past which every token of a sequence is computed in another way, as with LongRoPE.

        A sequence that outgrows it is computed again from its start.
        """
        return None

    def cache_of(self, index: int) -> KvCache | RecurrentState:
        """Return what a layer keeps between passes."""
        return KvCache(self.kv_heads, self.head_size, self.head_size)

    def computed_weights(self) -> dict[str, Array]:
        """Return the constants that follow from the config."""
        return {FREQUENCIES: self.rope_parameters.frequencies(self.head_size)}

    @abstractmethod
    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Return the name and shape of each tensor that it reads from the checkpoint."""

    @abstractmethod
    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, ...]], batch: Batch) -> Symbol:
        """Return the logits of the wanted rows. `cache` has the tensors of each layer's `cache_of`."""
