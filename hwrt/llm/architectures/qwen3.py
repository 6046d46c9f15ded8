"""Qwen3: Llama, with each head of the queries and the keys normalised."""

from typing import ClassVar

from pydantic import PositiveInt

from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.qwen2 import Qwen
from hwrt.llm.architectures.shapes import norm_shapes


class Qwen3(Qwen):
    """The Qwen3 decoder."""

    only: ClassVar[Only] = Qwen.only_as("Qwen3ForCausalLM")

    head_dim: PositiveInt | None = 128

    def attention_shapes(self, index: int) -> Shapes:
        norms = norm_shapes(self.head_size, "self_attn.q_norm", "self_attn.k_norm")
        return super().attention_shapes(index) | norms
