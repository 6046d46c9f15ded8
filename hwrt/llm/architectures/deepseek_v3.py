"""DeepSeek-V3 and R1, which have latent attention, grouped routing and shared experts."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hwrt.bricks import Sigmoid, Softmax, TopGroups, TopKRouter
from hwrt.bricks.layers import (
    Rotation,
    Weights,
    experts,
    latent_attention,
    linear,
    route_by_scores,
)
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.inputs import KvCache
from hwrt.llm.architectures.mixture import Mixture, count_of_experts
from hwrt.llm.architectures.rope import yarn_magnitude
from hwrt.llm.architectures.shapes import gated_shapes, linear_shapes, norm_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.expert_weights import ROUTER
from hwrt.llm.checkpoints.tensor import stacked, transposed
from hwrt.llm.gguf.settings import GgufSettings

_GGUF_REQUIRED = {
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_shared_count": "n_shared_experts",
}
_GGUF_OPTIONAL = {
    "attention.q_lora_rank": ("q_lora_rank", None),
    "leading_dense_block_count": ("first_k_dense_replace", 0),
    "expert_weights_scale": ("routed_scaling_factor", 1),
    "expert_weights_norm": ("norm_topk_prob", False),
    "expert_group_count": ("n_group", 1),
    "expert_group_used_count": ("topk_group", 1),
    "nextn_predict_layers": ("num_nextn_predict_layers", 0),
}
"""Each with its field, and the value for a file that lacks it."""
_SOFTMAX, _SIGMOID = 1, 2
"""The values of expert_gating_func."""


class DeepseekV3(Mixture):
    """The DeepSeek-V3 decoder."""

    only: ClassVar[Only] = {
        **Mixture.only_as("DeepseekV3ForCausalLM"),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    gguf_name: ClassVar[str | None] = "deepseek2"
    gguf_pairs_neighbours: ClassVar[bool] = False
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        **Mixture.gguf_tensors,
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "exp_probs_b.bias": f"{ROUTER}.choice_bias",
    }

    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    num_experts: PositiveInt = count_of_experts(256)
    num_experts_per_tok: PositiveInt = 8
    n_shared_experts: NonNegativeInt = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: PositiveFloat = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1
    """The layers that follow the model's own in its files, and predict further tokens."""
    # Only GGUF files set these.
    latent_norm_eps: NonNegativeFloat = 1e-6
    has_softmax_scores: bool = False
    has_choice_bias: bool = True

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, rest = divmod(self.num_experts, self.n_group)
        if rest or (self.n_group > 1 and size < 2):
            raise ValueError(
                f"n_group is {self.n_group}, which does not part {self.num_experts} experts into groups"
            )
        if not self.num_experts_per_tok <= self.topk_group * size <= self.num_experts:
            raise ValueError(
                f"topk_group is {self.topk_group}, which does not fit n_group and num_experts_per_tok"
            )
        return self

    @classmethod
    def gguf_head_size(cls, file: GgufSettings) -> int:
        return file.count("rope.dimension_count")

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        """Files from before the KV cache was compressed give the sizes of a head without "_mla"."""
        config = super().gguf_config(file) | file.required(_GGUF_REQUIRED)
        config.update(_GGUF_OPTIONAL.values())
        config |= file.optional({key: name for key, (name, _) in _GGUF_OPTIONAL.items()})
        file.require_among("expert_gating_func", (0, _SOFTMAX, _SIGMOID))
        keys, values = (
            file.count(f"attention.{n}_length_mla", 0) or file.count(f"attention.{n}_length")
            for n in ("key", "value")
        )
        if mscale := 10 * file.number("rope.scaling.yarn_log_multiplier", 0):
            config["rope_parameters"] |= {"mscale_all_dim": mscale, "magnitude": 1}
        return config | {
            "num_hidden_layers": file.count("block_count") - file.count("nextn_predict_layers", 0),
            "qk_nope_head_dim": keys - file.count("rope.dimension_count"),
            "v_head_dim": values,
            "latent_norm_eps": config["rms_norm_eps"],
            "has_softmax_scores": file.get("expert_gating_func") != _SIGMOID,
            "has_choice_bias": file.has("exp_probs_b.bias"),
        }

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        self._arrange_both(tensors)
        tensors.rename(
            {
                "mlp.gate.e_score_correction_bias": f"{ROUTER}.choice_bias",
                "mlp.shared_experts": "mlp.shared_expert",
            }
        )
        super().arrange_safetensors(tensors)

    def arrange_gguf(self, tensors: Arrangement) -> None:
        self._arrange_both(tensors)
        super().arrange_gguf(tensors)

    def _arrange_both(self, tensors: Arrangement) -> None:
        """Split each projection into the parts that `latent_attention` uses apart."""
        layers, heads = self.num_hidden_layers, self.num_attention_heads
        plain, rotated = self.qk_nope_head_dim, self.qk_rope_head_dim
        tensors.ignore_layers(range(layers, layers + self.num_nextn_predict_layers))
        tensors.rename({"self_attn.q_b_proj": "self_attn.q_proj"})
        tensors.split(
            "self_attn.q_proj", {"self_attn.q_proj": plain, "self_attn.q_rope_proj": rotated}, heads
        )
        tensors.split(
            "self_attn.kv_a_proj_with_mqa",
            {"self_attn.kv_a_proj": self.kv_lora_rank, "self_attn.k_rope_proj": rotated},
        )
        tensors.split("self_attn.kv_b_proj", {"keys": plain, "values": self.v_head_dim}, heads)
        tensors.change("keys", lambda matrix: transposed(stacked(matrix, heads)))
        tensors.change("values", lambda matrix: stacked(matrix, heads))
        tensors.rename({"keys": "self_attn.k_b_proj", "values": "self_attn.v_b_proj"})

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        """The part of a head that rope turns."""
        return self.qk_rope_head_dim

    @property
    def experts(self) -> int:
        return self.num_experts if self.first_k_dense_replace < self.num_hidden_layers else 0

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def cache_of(self, index: int) -> KvCache:
        return KvCache(1, self.kv_lora_rank + self.qk_rope_head_dim, self.kv_lora_rank)

    def attention_shapes(self, index: int) -> Shapes:
        hidden, heads, rank, bias = (
            self.hidden_size,
            self.num_attention_heads,
            self.kv_lora_rank,
            self.attention_bias,
        )
        shapes = {}
        if self.q_lora_rank:
            shapes = linear_shapes("self_attn.q_a_proj", self.q_lora_rank, hidden, bias)
            shapes |= norm_shapes(self.q_lora_rank, "self_attn.q_a_layernorm")
        return shapes | {
            **linear_shapes("self_attn.q_proj", heads * self.qk_nope_head_dim, self.q_lora_rank or hidden),
            **linear_shapes(
                "self_attn.q_rope_proj", heads * self.qk_rope_head_dim, self.q_lora_rank or hidden
            ),
            **linear_shapes("self_attn.kv_a_proj", rank, hidden, bias),
            **linear_shapes("self_attn.k_rope_proj", self.qk_rope_head_dim, hidden, bias),
            **norm_shapes(rank, "self_attn.kv_a_layernorm"),
            "self_attn.k_b_proj.weight": (heads, rank, self.qk_nope_head_dim),
            "self_attn.v_b_proj.weight": (heads, self.v_head_dim, rank),
            **linear_shapes("self_attn.o_proj", hidden, heads * self.v_head_dim, bias),
        }

    def expert_shapes(self, bias: bool = False) -> Shapes:
        choice = {f"{ROUTER}.choice_bias": (self.num_experts,)} if self.has_choice_bias else {}
        return super().expert_shapes(bias) | choice

    def shared_expert_shapes(self) -> Shapes:
        size = self.n_shared_experts * self.moe_intermediate_size
        return gated_shapes("mlp.shared_expert", self.hidden_size, size) if size else {}

    def attend(self, x: Any, w: Weights, cache: Any, rope: Rotation | None, index: int) -> Any:
        assert rope is not None
        settings, rope = (
            self.rope_parameters,
            rope._replace(pairs="neighbours" if self.rope_interleave else "halves"),
        )
        magnitude = (
            1 if settings.rope_type == "default" else yarn_magnitude(settings.factor, settings.mscale_all_dim)
        )
        scale = magnitude**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)
        return latent_attention(x, w.self_attn, cache, rope, scale=scale, eps=self.latent_norm_eps)

    def mix_experts(self, x: Any, w: Weights) -> Any:
        scoring = Softmax() if self.has_softmax_scores else Sigmoid()
        scores = scoring(linear(x, w.router, "router"), name=w.step("scores"))
        router = TopKRouter(self.num_experts_per_tok, bool(self.norm_topk_prob))
        groups = TopGroups(self.n_group, self.topk_group) if self.topk_group < self.n_group else None
        routes = route_by_scores(scores, w, router, groups, self.routed_scaling_factor)
        return experts(x, w, routes, self.activation)
