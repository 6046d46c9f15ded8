"""Granite 3 with experts.

Granite scales what each layer adds to the residual stream by `residual_multiplier`. Only norms read
that stream, and a norm ignores scale but for its epsilon. So the stream is held divided by the
multiplier, with an epsilon to match, and the layers need no step for it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from hwrt.bricks import Multiply, Symbol, TopKRouter, TransformerLayer
from hwrt.llm.architectures.base import Shapes
from hwrt.llm.architectures.llama import Llama


class GraniteMoe(Llama):
    """The Granite 3 decoder with experts."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Llama.only,
        "architectures": (["GraniteMoeForCausalLM"],),
        "shared_intermediate_size": (0,),
    }

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    embedding_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    @property
    def experts(self) -> int:
        return self.num_local_experts

    @property
    def eps(self) -> float:
        return self.rms_norm_eps / self.residual_multiplier / self.residual_multiplier

    def feed_forward_shapes(self, index: int) -> Shapes:
        return self.expert_shapes(self.intermediate_size)

    def layer(self, index: int) -> TransformerLayer:
        router = TopKRouter(self.num_experts_per_tok)
        return replace(super().layer(index), scale=self.attention_multiplier, router=router)

    def embed(self, tokens: Symbol, table: Any) -> Any:
        factor = self.embedding_multiplier / self.residual_multiplier
        return Multiply()(super().embed(tokens, table), factor, name="embedding_scale")

    def logits(self, x: Symbol, head: Any) -> Any:
        return super().logits(Multiply()(x, 1 / self.logits_scaling, name="logits_scale"), head)
