"""Llama, as its versions 1 to 3, SmolLM2 and TinyLlama have it."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from hwrt.bricks import (
    Add,
    Embedding,
    GatedFeedForward,
    Linear,
    PagedAttention,
    QkvProjection,
    RmsNorm,
    Rope,
    RopeAngles,
    StoreKv,
    Symbol,
)
from hwrt.llm.architectures.base import EMBEDDING, FREQUENCIES, HEAD, Architecture, Batch


class Llama(Architecture):
    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "sliding_window": (),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "quantization_config": (),
    }

    intermediate_size: PositiveInt
    rms_norm_eps: NonNegativeFloat = 1e-6

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        yield EMBEDDING, (self.vocab_size, hidden)
        for index in range(self.num_hidden_layers):
            for part, shape in layer.items():
                yield f"model.layers.{index}.{part}.weight", shape
        yield "model.norm.weight", (hidden,)
        yield HEAD, (self.vocab_size, hidden)

    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, Any]], batch: Batch) -> Symbol:
        norm = RmsNorm(self.rms_norm_eps)
        angles = RopeAngles()(batch.positions, weights[FREQUENCIES], name="rope_angles")

        def layer(x: Symbol, index: int) -> Any:
            def w(*parts: str) -> list[Any]:
                return [weights[f"model.layers.{index}.{part}.weight"] for part in parts]

            step = f"layer{index}"
            paged = (*cache[index], batch.positions, batch.sequences, batch.page_table)
            h = norm(x, *w("input_layernorm"), name=f"{step}_attn_norm")
            q, k, v = QkvProjection()(
                h, *w("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), name=f"{step}_qkv"
            )
            q = Rope()(q, *angles, name=f"{step}_rope_q")
            k = Rope()(k, *angles, name=f"{step}_rope_k")
            StoreKv()(k, v, *paged, name=f"{step}_store_kv")
            h = PagedAttention()(q, *paged, name=f"{step}_attention")
            h = Linear()(h, *w("self_attn.o_proj"), name=f"{step}_o_proj")
            x = Add()(x, h, name=f"{step}_attn_residual")

            h = norm(x, *w("post_attention_layernorm"), name=f"{step}_ffn_norm")
            h = GatedFeedForward()(h, *w("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), name=f"{step}_ffn")
            return Add()(x, h, name=f"{step}_ffn_residual")

        x = Embedding()(batch.tokens, weights[EMBEDDING], name="embedding")
        for index in range(self.num_hidden_layers):
            x = layer(x, index)
        x = Embedding()(batch.wanted, x, name="wanted_rows")
        x = norm(x, weights["model.norm.weight"], name="final_norm")
        logits: Symbol = Linear()(x, weights[HEAD], name="logits")
        return logits
