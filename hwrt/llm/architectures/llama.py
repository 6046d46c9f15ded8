"""Llama, as its versions 1 to 3, SmolLM2 and TinyLlama have it."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveInt

from hwrt.bricks import Embedding, Linear, RmsNorm, RopeAngles, Symbol, TransformerLayer
from hwrt.llm.architectures.base import (
    EMBEDDING,
    EXPERTS,
    FREQUENCIES,
    HEAD,
    ONLY_IN_ANY_CONFIG,
    ROUTER,
    Architecture,
    Shapes,
)
from hwrt.llm.architectures.inputs import Batch


class Llama(Architecture):
    """The Llama decoder. Subclass it for a model that differs in a few steps."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ONLY_IN_ANY_CONFIG,
        "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "is_encoder_decoder": (False,),
        "sliding_window": (),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "attention_chunk_size": (),
        "kv_sharing_modes": (),
        "num_kv_shared_layers": (0,),
    }

    intermediate_size: PositiveInt
    rms_norm_eps: NonNegativeFloat = 1e-6
    layer_types: tuple[Literal["full_attention", "attention"], ...] | None = None

    @property
    def eps(self) -> float:
        return self.rms_norm_eps

    def projection_shapes(self) -> Shapes:
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.hidden_size),
            "self_attn.k_proj": (keys, self.hidden_size),
            "self_attn.v_proj": (keys, self.hidden_size),
        }

    def feed_forward_shapes(self, index: int) -> Shapes:
        return self._gated_shapes("mlp", self.intermediate_size)

    def expert_shapes(self, inner: int) -> Shapes:
        stacks = {part: (self.experts, *shape) for part, shape in self._gated_shapes(EXPERTS, inner).items()}
        return {ROUTER: (self.experts, self.hidden_size)} | stacks

    def _gated_shapes(self, prefix: str, inner: int) -> Shapes:
        return {
            f"{prefix}.gate_proj": (inner, self.hidden_size),
            f"{prefix}.up_proj": (inner, self.hidden_size),
            f"{prefix}.down_proj": (self.hidden_size, inner),
        }

    def layer_shapes(self, index: int) -> Shapes:
        """Return the shapes of a layer's weights, in the order in which `TransformerLayer` takes them."""
        parts = {
            "input_layernorm": (self.hidden_size,),
            **self.projection_shapes(),
            "self_attn.o_proj": (self.hidden_size, self.num_attention_heads * self.head_size),
            "post_attention_layernorm": (self.hidden_size,),
            **self.feed_forward_shapes(index),
        }
        return {f"model.layers.{index}.{part}.weight": shape for part, shape in parts.items()}

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield EMBEDDING, (self.vocab_size, self.hidden_size)
        for index in range(self.num_hidden_layers):
            yield from self.layer_shapes(index).items()
        yield "model.norm.weight", (self.hidden_size,)
        yield HEAD, (self.vocab_size, self.hidden_size)

    def embed(self, tokens: Symbol, table: Any) -> Any:
        return Embedding()(tokens, table, name="embedding")

    def layer(self, index: int) -> TransformerLayer:
        return TransformerLayer(f"layer{index}", self.eps)

    def logits(self, x: Symbol, head: Any) -> Any:
        return Linear()(x, head, name="logits")

    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, ...]], batch: Batch) -> Symbol:
        angles = RopeAngles()(batch.positions, weights[FREQUENCIES], name="rope_angles")
        x = self.embed(batch.tokens, weights[EMBEDDING])
        for index in range(self.num_hidden_layers):
            layer, own = self.layer(index), [weights[name] for name in self.layer_shapes(index)]
            x = layer(x, *own, *angles, *cache[index], batch.positions, batch.sequences, batch.page_table)
        x = Embedding()(batch.wanted, x, name="wanted_rows")
        x = RmsNorm(self.eps)(x, weights["model.norm.weight"], name="final_norm")
        logits: Symbol = self.logits(x, weights[HEAD])
        return logits
