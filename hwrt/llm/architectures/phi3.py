"""Phi-3, Phi-3.5 and Phi-4, whose files join the projections that read the same rows."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import (
    NonNegativeFloat,
    PositiveInt,
)

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.windows import Windowed
from hwrt.llm.checkpoints.arrangement import Arrangement


class Phi3(Windowed):
    """The Phi-3 decoder."""

    only: ClassVar[Only] = {**Windowed.only_as("Phi3ForCausalLM"), "lm_head_bias": (False,)}
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "longrope")
    has_partial_rotary: ClassVar[bool] = True
    gguf_pairs_neighbours: ClassVar[bool] = False
    gguf_tensors: ClassVar[Mapping[str, str]] = {**Windowed.gguf_tensors, "ffn_up": "mlp.gate_up_proj"}

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: NonNegativeFloat = 1e-5

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Its early configs call LongRoPE "su" or "yarn"."""
        config = {"original_max_position_embeddings": 4096} | config
        for key in ("rope_scaling", "rope_parameters"):
            table = config.get(key)
            if isinstance(table, dict) and (table.get("rope_type") or table.get("type")) in ("su", "yarn"):
                config[key] = table | {"rope_type": "longrope"}
        return config

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        self.arrange_gguf(tensors)

    def arrange_gguf(self, tensors: Arrangement) -> None:
        self.split_qkv(tensors)
        tensors.halve("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj")

    def slides(self, index: int) -> bool:
        return True
