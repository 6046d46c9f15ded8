"""Gemma 3: Gemma 2 with normalised heads, more windows, and another rope in the layers that have one."""

from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.gemma2 import Gemma2
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.architectures.shapes import norm_shapes
from hwrt.llm.gguf.settings import GgufSettings


class Gemma3(Gemma2):
    """The text model of Gemma 3."""

    only: ClassVar[Only] = Gemma2.only_as("Gemma3ForCausalLM")
    default_theta: ClassVar[float] = 1e6
    gguf_name: ClassVar[str | None] = "gemma3"
    layers_at_27b: ClassVar[int] = 62

    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    sliding_window_pattern: NonNegativeInt = 6
    """Each layer whose number from 1 is a multiple of this has full attention."""
    local_rope: RopeSettings
    """The rope of the layers with a window."""
    final_logit_softcapping: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _check_local_rope(self) -> Self:
        if self.local_rope.rope_type == "longrope" or self.local_rope.partial_rotary_factor != 1:
            raise ValueError(
                "sliding_attention has longrope or a partial_rotary_factor, which hwrt does not implement"
            )
        self.local_rope.require_fit(self.head_size)
        return self

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Separate the two ropes. As in transformers, attention has no soft cap whatever the config says."""
        config = super().standard_config(config) | {"attn_logit_softcapping": None}
        if isinstance(tables := config.get("rope_parameters") or {}, RopeSettings):
            return config
        if not (isinstance(tables, dict) and tables.keys() <= {"full_attention", "sliding_attention"}):
            raise ValueError(
                "rope_parameters must have a table for full_attention and one for sliding_attention"
            )
        full, scaling = tables.get("full_attention") or {}, config.get("rope_scaling") or {}
        local = {
            "rope_parameters": tables.get("sliding_attention"),
            "rope_theta": config.get("rope_local_base_freq") or 10_000,
            "max_position_embeddings": config.get("max_position_embeddings", 131072),
        }
        if isinstance(full, dict) and isinstance(scaling, dict):
            config |= {"rope_scaling": None, "rope_parameters": full | scaling}
        return config | {"local_rope": cls.gather_rope(local)}

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        config = super().gguf_config(file)
        if not file.get("attention.sliding_window"):
            config |= {"layer_types": None, "sliding_window_pattern": 1}
        size = config["rope_parameters"]["rotary_size"]
        return config | {
            "local_rope": {"rope_theta": file.number("rope.freq_base_swa", 10_000), "rotary_size": size}
        }

    def slides_by_default(self, index: int) -> bool:
        return not self.sliding_window_pattern or (index + 1) % self.sliding_window_pattern != 0

    def rope_of(self, index: int) -> RopeSettings | None:
        return self.local_rope if self.slides(index) else self.rope_parameters

    def attention_shapes(self, index: int) -> Shapes:
        norms = norm_shapes(self.head_size, "self_attn.q_norm", "self_attn.k_norm")
        return super().attention_shapes(index) | norms
