"""Qwen3 with experts, in every layer or only in some."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from hwrt.bricks import TopKRouter, TransformerLayer
from hwrt.llm.architectures.base import Shapes
from hwrt.llm.architectures.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    """The Qwen3 decoder with experts."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Qwen3.only,
        "architectures": (["Qwen3MoeForCausalLM"],),
    }

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt = 6144
    moe_intermediate_size: PositiveInt = 768
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: frozenset[int] | None = None

    @property
    def experts(self) -> int:
        step = self.decoder_sparse_step
        candidates = range(step - 1, self.num_hidden_layers, step)
        return self.num_experts and self.num_experts * any(map(self._is_sparse, candidates))

    def feed_forward_shapes(self, index: int) -> Shapes:
        if self._is_sparse(index):
            return self.expert_shapes(self.moe_intermediate_size)
        return super().feed_forward_shapes(index)

    def layer(self, index: int) -> TransformerLayer:
        router = TopKRouter(self.num_experts_per_tok, self.norm_topk_prob)
        return replace(super().layer(index), router=router if self._is_sparse(index) else None)

    def _is_sparse(self, index: int) -> bool:
        is_due = (index + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and is_due and index not in (self.mlp_only_layers or ())
