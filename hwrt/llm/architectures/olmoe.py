"""OLMoE: Llama with experts, and with whole rows of the queries and the keys normalised."""

from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from hwrt.bricks import TopKRouter
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.mixture import Mixture, count_of_experts
from hwrt.llm.architectures.shapes import norm_shapes


class Olmoe(Mixture):
    """The OLMoE decoder."""

    only: ClassVar[Only] = Mixture.only_as("OlmoeForCausalLM")
    gguf_pairs_neighbours: ClassVar[bool] = False

    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: NonNegativeFloat = 1e-5
    num_experts: PositiveInt = count_of_experts(64)
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    clip_qkv: PositiveFloat | None = None

    @property
    def router(self) -> TopKRouter:
        return TopKRouter(self.num_experts_per_tok, self.norm_topk_prob)

    def attention_options(self) -> dict[str, Any]:
        return super().attention_options() | {"clip": self.clip_qkv}

    def attention_shapes(self, index: int) -> Shapes:
        return {
            **super().attention_shapes(index),
            **norm_shapes(self.num_attention_heads * self.head_size, "self_attn.q_norm"),
            **norm_shapes(self.kv_heads * self.head_size, "self_attn.k_norm"),
        }
