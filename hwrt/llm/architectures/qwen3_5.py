"""Qwen3.5, in which most layers have Gated DeltaNet in place of attention."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from hwrt.bricks import GatedDeltaRule
from hwrt.bricks.layers import (
    Rotation,
    Weights,
    gated_delta_net,
)
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.inputs import KvCache, RecurrentState
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.mixture import count_of_experts
from hwrt.llm.architectures.qwen2_moe import WithGatedSharedExpert
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.architectures.shapes import linear_shapes, norm_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.tensor import taps_first
from hwrt.llm.gguf.settings import GgufSettings

_GGUF_SIZES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm", "model.norm")
"""Those whose weights safetensors files hold less one."""


class Qwen35(Llama):
    """The text model of Qwen3.5."""

    only: ClassVar[Only] = {
        **Llama.only_as("Qwen3_5ForCausalLM"),
        "hidden_act": ("silu", "swish"),
        "attn_output_gate": (True,),
    }
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    has_partial_rotary: ClassVar[bool] = True
    gguf_name: ClassVar[str | None] = "qwen35"
    gguf_pairs_neighbours: ClassVar[bool] = False
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_tensors,
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv_gate": "linear_attn.in_proj_qkvz",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta_alpha": "linear_attn.in_proj_ba",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": "linear_attn.decay_rate",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_head_sharing: Literal["neighbours", "tiled"] = "neighbours"
    nextn_predict_layers: NonNegativeInt = 0
    """The layers of a GGUF file that follow the model's own, and predict further tokens."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"partial_rotary_factor": 0.25} | config

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        config = super().gguf_config(file) | file.required(_GGUF_SIZES)
        layers = file.count("block_count") - file.count("nextn_predict_layers", 0)
        if (recurrent := file.by_layer("attention.recurrent_layers")) is not None:
            config["layer_types"] = [cls.known_layer_types[bool(each)] for each in recurrent[:layers]]
        value_size = file.count("ssm.inner_size") // (file.count("ssm.time_step_rank") or 1)
        return config | {
            "num_hidden_layers": layers,
            "linear_value_head_dim": value_size,
            "linear_head_sharing": "tiled",
        }

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        tensors.ignore("mtp", "model.visual")
        tensors.rename({"model.language_model": "model"})
        super().arrange_safetensors(tensors)
        tensors.rename(
            {"linear_attn.conv1d": "linear_attn.conv", "linear_attn.A_log": "linear_attn.decay_rate"}
        )
        tensors.change_values(["linear_attn.decay_rate"], lambda logarithm: -np.exp(logarithm))
        tensors.change_values(_NORMS, lambda weight: weight + 1)
        self._arrange_both(tensors)

    def arrange_gguf(self, tensors: Arrangement) -> None:
        layers, size = self.num_hidden_layers, self.head_size
        tensors.ignore_layers(range(layers, layers + self.nextn_predict_layers))
        tensors.rename({"self_attn.qkv_proj": "linear_attn.in_proj_qkv"}, self.is_linear)
        sizes = {"linear_attn.in_proj_qkv": self._channels, "linear_attn.in_proj_z": self._value_width}
        tensors.split("linear_attn.in_proj_qkvz", sizes)
        tensors.halve("linear_attn.in_proj_ba", "linear_attn.in_proj_b", "linear_attn.in_proj_a")
        queries, keys = 2 * self.num_attention_heads * size, self.kv_heads * size
        sizes = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        tensors.split("self_attn.qkv_proj", sizes)
        super().arrange_gguf(tensors)
        self._arrange_both(tensors)

    def _arrange_both(self, tensors: Arrangement) -> None:
        """In both formats, each head of the queries is followed by its gate."""
        sizes = dict.fromkeys(("self_attn.q_proj", "self_attn.gate_proj"), self.head_size)
        tensors.split("self_attn.q_proj", sizes, repeats=self.num_attention_heads)
        tensors.change("linear_attn.conv", taps_first)

    @property
    def _value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def _channels(self) -> int:
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self._value_width

    def is_linear(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index : index + 1] == ("linear_attention",)
        return (index + 1) % self.full_attention_interval != 0

    def rope_of(self, index: int) -> RopeSettings | None:
        return None if self.is_linear(index) else self.rope_parameters

    def cache_of(self, index: int) -> KvCache | RecurrentState:
        if not self.is_linear(index):
            return super().cache_of(index)
        matrices = (self.linear_num_value_heads, self.linear_key_head_dim, self.linear_value_head_dim)
        return RecurrentState(((self.linear_conv_kernel_dim - 1, self._channels), matrices))

    def attention_shapes(self, index: int) -> Shapes:
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        if not self.is_linear(index):
            queries = self.num_attention_heads * self.head_size
            return {
                **super().attention_shapes(index),
                **linear_shapes("self_attn.gate_proj", queries, hidden, self.attention_bias),
                **norm_shapes(self.head_size, "self_attn.q_norm", "self_attn.k_norm"),
            }
        return {
            "linear_attn.in_proj_qkv.weight": (self._channels, hidden),
            "linear_attn.in_proj_z.weight": (self._value_width, hidden),
            "linear_attn.in_proj_b.weight": (heads, hidden),
            "linear_attn.in_proj_a.weight": (heads, hidden),
            "linear_attn.conv.weight": (self.linear_conv_kernel_dim, self._channels),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.decay_rate": (heads,),
            "linear_attn.norm.weight": (self.linear_value_head_dim,),
            "linear_attn.out_proj.weight": (hidden, self._value_width),
        }

    def attend(self, x: Any, w: Weights, cache: Any, rope: Rotation | None, index: int) -> Any:
        if self.is_linear(index):
            return gated_delta_net(
                x, w.linear_attn, cache, GatedDeltaRule(self.linear_head_sharing), self.eps
            )
        return super().attend(x, w, cache, rope, index)


class Qwen35Moe(WithGatedSharedExpert, Qwen35):
    """The text model of Qwen3.5 with experts, which are in every layer."""

    only: ClassVar[Only] = Qwen35.only_as("Qwen3_5MoeForCausalLM")
    gguf_name: ClassVar[str | None] = "qwen35moe"

    num_key_value_heads: PositiveInt | None = 2
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: PositiveInt = count_of_experts(256)
    num_experts_per_tok: PositiveInt = 8

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        fixed = {
            "intermediate_size": 1,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        }
        return super().standard_config(config) | fixed
