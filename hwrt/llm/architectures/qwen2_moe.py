"""Qwen2 with experts, beside a shared expert that has a gate."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from hwrt.bricks import TopKRouter
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.mixture import Mixture, count_of_experts
from hwrt.llm.architectures.qwen2 import Qwen2
from hwrt.llm.architectures.shapes import gated_shapes, linear_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.tensor import as_one_row
from hwrt.llm.gguf.settings import GgufSettings


class QwenMixture(Mixture):
    """The experts of the Qwen families, which are in every layer or only in some."""

    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: frozenset[int] | None = None

    @property
    def experts(self) -> int:
        step = self.decoder_sparse_step
        candidates = range(step - 1, self.num_hidden_layers, step)
        return self.num_experts and self.num_experts * any(map(self.has_experts, candidates))

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    @property
    def router(self) -> TopKRouter:
        return TopKRouter(self.num_experts_per_tok, self.norm_topk_prob)

    def has_experts(self, index: int) -> bool:
        is_due = (index + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and is_due and index not in (self.mlp_only_layers or ())


class WithGatedSharedExpert(QwenMixture):
    """Qwen's experts, and one more that every token goes through."""

    shared_expert_intermediate_size: PositiveInt

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        file.get("expert_shared_feed_forward_length")  # Older files lack it.
        size = {"shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp.weight")}
        return super().gguf_config(file) | size

    def arrange_gguf(self, tensors: Arrangement) -> None:
        super().arrange_gguf(tensors)
        tensors.change("mlp.shared_expert_gate", as_one_row)

    def shared_expert_shapes(self) -> Shapes:
        shared = gated_shapes("mlp.shared_expert", self.hidden_size, self.shared_expert_intermediate_size)
        return shared | linear_shapes("mlp.shared_expert_gate", 1, self.hidden_size)


class Qwen2Moe(WithGatedSharedExpert, Qwen2):
    """The Qwen2 decoder with experts."""

    only: ClassVar[Only] = Qwen2.only_as("Qwen2MoeForCausalLM")
    gguf_name: ClassVar[str | None] = "qwen2moe"

    num_key_value_heads: PositiveInt | None = 16
    intermediate_size: PositiveInt = 5632
    moe_intermediate_size: PositiveInt = 1408
    shared_expert_intermediate_size: PositiveInt = 5632
    num_experts: NonNegativeInt = count_of_experts(60)
    num_experts_per_tok: PositiveInt = 4
    qkv_bias: bool = True

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        return super().gguf_config(file) | {"qkv_bias": file.has("attn_q.bias", "attn_qkv.bias")}

    @property
    def has_qkv_bias(self) -> bool:
        return self.qkv_bias

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0 and index < (self.max_window_layers or 0)
