"""LFM2, in which most layers have a short gated convolution in place of attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from hwrt.bricks.layers import Rotation, Weights, short_convolution
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.inputs import KvCache, RecurrentState
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.architectures.shapes import gated_shapes, linear_shapes, norm_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.tensor import taps_first
from hwrt.llm.gguf.settings import GgufSettings

_NAMES = {
    "model.embedding_norm": "model.norm",
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "self_attn.out_proj": "self_attn.o_proj",
    "self_attn.q_layernorm": "self_attn.q_norm",
    "self_attn.k_layernorm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}
_SPELLINGS = {
    "norm_eps": "rms_norm_eps",
    "tie_embedding": "tie_word_embeddings",
    "block_ff_dim": "intermediate_size",
}
_PROJECTIONS = ("conv.b_proj", "conv.c_proj", "conv.x_proj")


class Lfm2(Llama):
    """The LFM2 decoder."""

    only: ClassVar[Only] = {**Llama.only_as("Lfm2ForCausalLM", "LFM2ForCausalLM"), "hidden_act": ("silu",)}
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "conv")
    default_theta: ClassVar[float] = 1e6
    gguf_pairs_neighbours: ClassVar[bool] = False
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        **Llama.gguf_tensors,
        "token_embd_norm": "model.norm",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    }

    intermediate_size: PositiveInt = 12288
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128000
    rms_norm_eps: NonNegativeFloat = 1e-5
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: PositiveInt = 3
    full_attn_idxs: frozenset[int] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: PositiveInt = 256

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {ours: config[theirs] for theirs, ours in _SPELLINGS.items() if theirs in config}

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        """A layer with a convolution has no KV heads."""
        config = super().gguf_config(file) | file.required({"shortconv.l_cache": "conv_L_cache"})
        if counts := file.by_layer("attention.head_count_kv"):
            config["layer_types"] = ["full_attention" if count else "conv" for count in counts]
            config["num_key_value_heads"] = next(filter(None, counts), None)
        return config | {"block_auto_adjust_ff_dim": False, "conv_bias": file.has("shortconv.conv.bias")}

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        tensors.rename(_NAMES)
        self.arrange_gguf(tensors)

    def arrange_gguf(self, tensors: Arrangement) -> None:
        super().arrange_gguf(tensors)
        tensors.split("conv.in_proj", dict.fromkeys(_PROJECTIONS, self.hidden_size))
        tensors.change("conv.conv.weight", taps_first)

    def convolves(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "conv"
        return self.full_attn_idxs is not None and index not in self.full_attn_idxs

    def rope_of(self, index: int) -> RopeSettings | None:
        return None if self.convolves(index) else self.rope_parameters

    def cache_of(self, index: int) -> KvCache | RecurrentState:
        if self.convolves(index):
            return RecurrentState(((self.conv_L_cache - 1, self.hidden_size),))
        return super().cache_of(index)

    def attention_shapes(self, index: int) -> Shapes:
        hidden = self.hidden_size
        if not self.convolves(index):
            return super().attention_shapes(index) | norm_shapes(
                self.head_size, "self_attn.q_norm", "self_attn.k_norm"
            )
        shapes: Shapes = {"conv.conv.weight": (self.conv_L_cache, hidden)}
        for part in (*_PROJECTIONS, "conv.out_proj"):
            shapes |= linear_shapes(part, hidden, hidden, self.conv_bias)
        return shapes | ({"conv.conv.bias": (hidden,)} if self.conv_bias else {})

    def feed_forward_shapes(self, index: int) -> Shapes:
        inner = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if self.block_ffn_dim_multiplier is not None:
                inner = int(self.block_ffn_dim_multiplier * inner)
                inner += -inner % self.block_multiple_of
        return gated_shapes("mlp", self.hidden_size, inner)

    def attend(self, x: Any, w: Weights, cache: Any, rope: Rotation | None, index: int) -> Any:
        if self.convolves(index):
            return short_convolution(x, w.conv, cache)
        return super().attend(x, w, cache, rope, index)
