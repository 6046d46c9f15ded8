"""What all decoder architectures share: their sizes, and how they are read from files."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator

from hwrt import Array
from hwrt.bricks import Symbol
from hwrt.llm.architectures.inputs import Batch, KvCache, RecurrentState
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.expert_weights import ROUTER, split_gates_from_ups, stack_experts
from hwrt.llm.gguf.names import USUAL_NAMES
from hwrt.llm.gguf.rope import read_rope
from hwrt.llm.gguf.settings import GgufSettings

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FREQUENCIES = "rope.frequencies"

Shapes: TypeAlias = dict[str, tuple[int, ...]]
Only: TypeAlias = Mapping[str, tuple[Any, ...]]

_GGUF_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_GGUF_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
}

ONLY_IN_ANY_CONFIG: Only = {
    "configuration_files": (),
    "per_layer_config": ({},),
    "quantization": (),
    "quantization_config": (),
}
"""Settings that change the result whatever the model type, each with the values that are implemented."""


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


def require_implemented(config: Mapping[str, Any], only: Only) -> None:
    for key, implemented in only.items():
        if config.get(key) is not None and config[key] not in implemented:
            raise ValueError(f"{key} is {config[key]!r}, which hwrt does not implement")


class Architecture(BaseModel):
    """The base of a decoder architecture: its sizes, its weights and its forward pass.

    Its fields are those of a config.json, with transformers' names and defaults. `gguf_config` gives the
    same from a GGUF file.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    only: ClassVar[Only] = {}
    """Settings that would change the result, each with the values that are implemented."""
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "dynamic", "llama3")
    """The kinds of scaling that it implements. These need no more than the frequencies."""
    default_theta: ClassVar[float] = 10_000
    gguf_name: ClassVar[str | None]
    """Its `general.architecture` in GGUF, or None if it has none. It is not inherited, and defaults to the
    model type that the class is registered for."""
    gguf_tensors: ClassVar[Mapping[str, str]] = USUAL_NAMES
    """What it calls the tensors of a GGUF file."""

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
        config = cls.standard_config(config)
        return config | {"rope_parameters": cls.gather_rope(config)}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        self.rope_parameters.require_fit(self.head_size)
        if 0 < self.experts < self.num_experts_per_tok:
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}, but there are {self.experts} experts"
            )
        return self

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Return a config.json with the family's own spellings turned into those of the fields."""
        return config

    @classmethod
    def gather_rope(cls, config: dict[str, Any]) -> Any:
        context = config.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return RopeSettings.gather(config, context, cls.default_theta, cls.rope_types)

    @classmethod
    def fits_gguf(cls, file: GgufSettings) -> bool:
        """Whether it is the one for this file, among the families that share a `gguf_name`."""
        return True

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        """Return the values of its fields for a GGUF file. A setting that has a field's name goes to it."""
        config = file.optional({name: name for name in cls.model_fields}) | file.required(_GGUF_REQUIRED)
        config |= {"num_key_value_heads": None, "head_dim": None} | file.optional(_GGUF_OPTIONAL)
        size = cls.gguf_head_size(file)
        return config | {
            "vocab_size": file.shape_of("token_embd.weight")[0],
            "tie_word_embeddings": not file.has("output.weight"),
            "rope_parameters": read_rope(file, size),
        }

    @classmethod
    def gguf_head_size(cls, file: GgufSettings) -> int:
        even_share = file.count("embedding_length") // (file.count("attention.head_count") or 1)
        file.require_among(
            "attention.value_length", (size := file.count("attention.key_length", even_share),)
        )
        return size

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

    def is_delicate(self, name: str) -> bool:
        """Whether a matrix stays float32, whatever format the others get.

        A router is small, and a rounded one would choose other experts. So are biases and convolutions.
        """
        return name.endswith((f".{ROUTER}.weight", ".shared_expert_gate.weight", ".bias", ".conv.weight"))

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        """Bring the tensors of safetensors files to the names and shapes of `weight_shapes`."""
        stack_experts(tensors)

    def arrange_gguf(self, tensors: Arrangement) -> None:
        """Do the same for a GGUF file, whose tensors have been renamed by `gguf_tensors`."""
        self.split_qkv(tensors)
        split_gates_from_ups(tensors)

    def split_qkv(self, tensors: Arrangement) -> None:
        """Split the projection of files that keep a layer's queries, keys and values as one."""
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        tensors.split("self_attn.qkv_proj", sizes)

    @abstractmethod
    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Return the name and shape of each tensor that it reads from the checkpoint."""

    @abstractmethod
    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, ...]], batch: Batch) -> Symbol:
        """Return the logits of the wanted rows. `cache` has the tensors of each layer's `cache_of`."""
