"""Qwen3 with experts."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.mixture import count_of_experts
from hwrt.llm.architectures.qwen2_moe import QwenMixture
from hwrt.llm.architectures.qwen3 import Qwen3
from hwrt.llm.gguf.settings import GgufSettings


class Qwen3Moe(QwenMixture, Qwen3):
    """The Qwen3 decoder with experts."""

    only: ClassVar[Only] = Qwen3.only_as("Qwen3MoeForCausalLM")
    gguf_name: ClassVar[str | None] = "qwen3moe"

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt = 6144
    moe_intermediate_size: PositiveInt = 768
    num_experts: NonNegativeInt = count_of_experts(128)
    num_experts_per_tok: PositiveInt = 8

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"norm_topk_prob": True}

    def slides(self, index: int) -> bool:
        return True
