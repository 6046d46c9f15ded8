"""What the families with experts share."""

from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from hwrt.bricks import TopKRouter
from hwrt.bricks.layers import Weights, experts, route
from hwrt.llm.architectures.base import Shapes
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.shapes import gated_shapes, linear_shapes
from hwrt.llm.checkpoints.expert_weights import EXPERTS, ROUTER
from hwrt.llm.gguf.settings import GgufSettings


def count_of_experts(default: int) -> Any:
    """Return the field `num_experts`, which configs spell in several ways."""
    return Field(
        default, validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )


class Mixture(Llama):
    """Llama, with a router and experts in place of the feed-forward layer."""

    num_experts: NonNegativeInt = count_of_experts(8)
    num_experts_per_tok: PositiveInt = 2

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        counts = file.required(
            {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
        )
        if file.has("ffn_down_exps.weight"):  # Older files have no setting for this size.
            counts["moe_intermediate_size"] = file.inputs_of("ffn_down_exps.weight")
        return super().gguf_config(file) | counts

    @property
    def experts(self) -> int:
        return self.num_experts

    @property
    def expert_size(self) -> int:
        """The inner width of one expert."""
        return self.intermediate_size

    @property
    def router(self) -> TopKRouter:
        return TopKRouter(self.num_experts_per_tok)

    def has_experts(self, index: int) -> bool:
        return self.num_experts > 0

    def expert_shapes(self, bias: bool = False) -> Shapes:
        one = gated_shapes(EXPERTS, self.hidden_size, self.expert_size, bias)
        stacks = {name: (self.num_experts, *shape) for name, shape in one.items()}
        return linear_shapes(ROUTER, self.num_experts, self.hidden_size, bias) | stacks

    def shared_expert_shapes(self) -> Shapes:
        return {}

    def feed_forward_shapes(self, index: int) -> Shapes:
        if not self.has_experts(index):
            return super().feed_forward_shapes(index)
        return self.expert_shapes() | self.shared_expert_shapes()

    def mix_experts(self, x: Any, w: Weights) -> Any:
        return experts(x, w, route(x, w, self.router), self.activation)

    def feed_forward(self, x: Any, w: Weights) -> Any:
        return self.mix_experts(x, w) if "router" in w else super().feed_forward(x, w)
