"""Llama, as its versions 1 to 3, SmolLM2 and TinyLlama have it."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from hwrt.bricks import Embedding, Linear, RmsNorm, RopeAngles, Symbol, TransformerLayer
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

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """In the order in which `TransformerLayer` takes them."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return {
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

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield EMBEDDING, (self.vocab_size, self.hidden_size)
        for index in range(self.num_hidden_layers):
            for part, shape in self.layer_shapes().items():
                yield f"model.layers.{index}.{part}.weight", shape
        yield "model.norm.weight", (self.hidden_size,)
        yield HEAD, (self.vocab_size, self.hidden_size)

    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, Any]], batch: Batch) -> Symbol:
        angles = RopeAngles()(batch.positions, weights[FREQUENCIES], name="rope_angles")
        x = Embedding()(batch.tokens, weights[EMBEDDING], name="embedding")
        for index in range(self.num_hidden_layers):
            layer = TransformerLayer(f"layer{index}", self.rms_norm_eps)
            own = [weights[f"model.layers.{index}.{part}.weight"] for part in self.layer_shapes()]
            x = layer(x, *own, *angles, *cache[index], batch.positions, batch.sequences, batch.page_table)
        x = Embedding()(batch.wanted, x, name="wanted_rows")
        x = RmsNorm(self.rms_norm_eps)(x, weights["model.norm.weight"], name="final_norm")
        logits: Symbol = Linear()(x, weights[HEAD], name="logits")
        return logits
