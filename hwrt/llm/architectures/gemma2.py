"""Gemma 2, which also normalises the results of attention and of the feed-forward layer."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hwrt.bricks import Multiply, Symbol, Tanh, scope
from hwrt.bricks.layers import (
    Rotation,
    Weights,
    residual,
    rms_norm,
)
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.llama import ACTIVATIONS
from hwrt.llm.architectures.shapes import norm_shapes
from hwrt.llm.architectures.windows import Windowed
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.gguf.settings import GgufSettings

_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class Gemma2(Windowed):
    """The Gemma 2 decoder."""

    only: ClassVar[Only] = {
        **Windowed.only_as(
            "Gemma2ForCausalLM", obeying=("hidden_act", "attn_logit_softcapping", "final_logit_softcapping")
        ),
        "hidden_activation": tuple(ACTIVATIONS),
        "use_bidirectional_attention": (False,),
    }
    gguf_pairs_neighbours: ClassVar[bool] = False
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        **Windowed.gguf_tensors,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    layers_at_27b: ClassVar[int] = 46
    """GGUF files lack query_pre_attn_scalar. It is the head's size, except with this many layers."""

    vocab_size: PositiveInt = 256000
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 8192
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: NonNegativeInt | None = 4096
    attn_logit_softcapping: NonNegativeFloat | None = 50
    final_logit_softcapping: NonNegativeFloat | None = 30

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"}

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        config, scalar = super().gguf_config(file), cls.gguf_head_size(file)
        if file.count("block_count") == cls.layers_at_27b:
            scalar = file.count("embedding_length") // (file.count("attention.head_count") or 1)
        return config | {
            "query_pre_attn_scalar": scalar,
            "sliding_window": file.get("attention.sliding_window", 4096),
        }

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        """These files hold each norm's weight less one."""
        norms = (*_NORMS, "self_attn.q_norm", "self_attn.k_norm", "model.norm")
        tensors.change_values(norms, lambda weight: weight + 1)

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def attention_options(self) -> dict[str, Any]:
        own = {"scale": self.query_pre_attn_scalar**-0.5, "softcap": self.attn_logit_softcapping or None}
        return super().attention_options() | own

    def layer_shapes(self, index: int) -> Shapes:
        return super().layer_shapes(index) | norm_shapes(self.hidden_size, *_NORMS)

    def embed(self, tokens: Symbol, table: Any) -> Any:
        return Multiply()(super().embed(tokens, table), math.sqrt(self.hidden_size), name="embedding_scale")

    def layer(self, x: Any, w: Weights, cache: Any, rope: Rotation | None, index: int) -> Any:
        h = self.attend(rms_norm(x, w.input_layernorm, self.eps, "attn_norm"), w, cache, rope, index)
        x = residual(
            x, rms_norm(h, w.post_attention_layernorm, self.eps, "attn_post_norm"), w, "attn_residual"
        )
        h = self.feed_forward(rms_norm(x, w.pre_feedforward_layernorm, self.eps, "ffn_norm"), w.mlp)
        return residual(
            x, rms_norm(h, w.post_feedforward_layernorm, self.eps, "ffn_post_norm"), w, "ffn_residual"
        )

    def logits(self, x: Symbol, head: Any) -> Any:
        logits, cap = super().logits(x, head), self.final_logit_softcapping
        with scope("logits_cap"):
            return Tanh()(logits / cap) * cap if cap else logits
