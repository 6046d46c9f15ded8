"""Llama, as its versions 1 to 3, SmolLM2 and TinyLlama have it. The other families derive from it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from hwrt import Array
from hwrt.bricks import Embedding, Linear, Symbol
from hwrt.bricks.gated import GateActivation
from hwrt.bricks.layers import (
    NoCache,
    PagedCache,
    RecurrentCache,
    Rotation,
    Weights,
    attention,
    gated_mlp,
    residual,
    rms_norm,
)
from hwrt.llm.architectures.base import EMBEDDING, HEAD, ONLY_IN_ANY_CONFIG, Architecture, Only, Shapes
from hwrt.llm.architectures.inputs import Batch, KvCache, RecurrentState
from hwrt.llm.architectures.rope import ROPE_TYPES, RopeSettings
from hwrt.llm.architectures.rotation import Rotations
from hwrt.llm.architectures.shapes import gated_shapes, linear_shapes, norm_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.gguf.names import with_halves_paired
from hwrt.llm.gguf.settings import GgufSettings

ACTIVATIONS: Mapping[str, GateActivation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
"""By their names in transformers."""


class Llama(Architecture):
    """The Llama decoder. Subclass it for a model that differs in a few steps."""

    only: ClassVar[Only] = {
        **ONLY_IN_ANY_CONFIG,
        "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
        "hidden_act": tuple(ACTIVATIONS),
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
    rope_types: ClassVar[tuple[str, ...]] = ROPE_TYPES
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "attention")
    has_partial_rotary: ClassVar[bool] = False
    """Whether transformers obeys partial_rotary_factor for it."""
    gguf_pairs_neighbours: ClassVar[bool] = True
    """Whether GGUF files have the rows of its queries and keys reordered, so that rope pairs neighbours."""

    intermediate_size: PositiveInt
    hidden_act: str = "silu"
    rms_norm_eps: NonNegativeFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[str, ...] | None = None

    @classmethod
    def only_as(cls, *classes: str, obeying: tuple[str, ...] = ()) -> Only:
        """Return `only` for a family that transformers saves from these classes, and that obeys more."""
        kept = {key: values for key, values in cls.only.items() if key not in obeying}
        return kept | {"architectures": tuple([name] for name in classes)}

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        types, rope = self.layer_types, self.rope_parameters
        if unknown := [each for each in types or () if each not in self.known_layer_types]:
            raise ValueError(f"layer_types has {unknown[0]!r}, which hwrt does not implement for this model")
        if types is not None and len(types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(types)} entries for {self.num_hidden_layers} layers")
        if rope.partial_rotary_factor != 1 and not self.has_partial_rotary:
            raise ValueError(
                f"partial_rotary_factor is {rope.partial_rotary_factor}, which transformers does not obey "
                "for this model"
            )
        if type(self).forward is not Llama.forward and (setting := self._setting_in_layers()):
            raise ValueError(f"{setting} needs Llama's own forward, which {type(self).__name__} replaces")
        if rope.rope_type == "yarn":  # People add YaRN to a config.json, and leave the context as it was.
            reach = int(min(rope.factor * rope.original_max_position_embeddings, 2**31 - 1))
            object.__setattr__(self, "max_position_embeddings", max(self.max_position_embeddings, reach))
        return self

    def _setting_in_layers(self) -> str | None:
        """Name a setting that a forward pass of plain `TransformerLayer`s would silently pass over."""
        rope = self.rope_parameters
        used = {
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            f"hidden_act {self.hidden_act!r}": ACTIVATIONS.get(self.hidden_act, "silu") != "silu",
            f"rope_type {rope.rope_type!r}": rope.scale != 1 or rope.short_context,
            "partial rotary": rope.rotated(self.head_size) < self.head_size,
        }
        return next((name for name, is_used in used.items() if is_used), None)

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        biases = {"attention_bias": file.has("attn_output.bias"), "mlp_bias": file.has("ffn_down.bias")}
        return super().gguf_config(file) | biases

    def arrange_gguf(self, tensors: Arrangement) -> None:
        super().arrange_gguf(tensors)
        if self.gguf_pairs_neighbours:
            size = self.rope_parameters.rotated(self.head_size)
            for part in ("self_attn.q_proj", "self_attn.k_proj"):
                tensors.change(part, partial(with_halves_paired, head_size=self.head_size, rotated=size))

    # What each layer is.

    @property
    def eps(self) -> float:
        return self.rms_norm_eps

    @property
    def activation(self) -> GateActivation:
        return ACTIVATIONS[self.hidden_act]

    @property
    def is_causal(self) -> bool:
        """Whether a row sees no later row. Only a pass without a cache can see them."""
        return True

    @property
    def short_context(self) -> int | None:
        return self.rope_parameters.short_context

    def window_of(self, index: int) -> int | None:
        return None

    def rope_of(self, index: int) -> RopeSettings | None:
        return self.rope_parameters

    def attention_options(self) -> dict[str, Any]:
        """Return the arguments of `attention` that are the same in all layers."""
        return {"eps": self.eps}

    def cache_of(self, index: int) -> KvCache | RecurrentState:
        return KvCache(self.kv_heads, self.head_size, self.head_size, self.window_of(index))

    # Its weights.

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    def attention_shapes(self, index: int) -> Shapes:
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return {
            **linear_shapes("self_attn.q_proj", queries, self.hidden_size, self.has_qkv_bias),
            **linear_shapes("self_attn.k_proj", keys, self.hidden_size, self.has_qkv_bias),
            **linear_shapes("self_attn.v_proj", keys, self.hidden_size, self.has_qkv_bias),
            **linear_shapes("self_attn.o_proj", self.hidden_size, queries, self.attention_bias),
        }

    def feed_forward_shapes(self, index: int) -> Shapes:
        return gated_shapes("mlp", self.hidden_size, self.intermediate_size, self.mlp_bias)

    def layer_shapes(self, index: int) -> Shapes:
        """Return the shapes of a layer's weights, by their names within it."""
        return {
            **norm_shapes(self.hidden_size, "input_layernorm"),
            **self.attention_shapes(index),
            **norm_shapes(self.hidden_size, "post_attention_layernorm"),
            **self.feed_forward_shapes(index),
        }

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield EMBEDDING, (self.vocab_size, self.hidden_size)
        for index in range(self.num_hidden_layers):
            for name, shape in self.layer_shapes(index).items():
                yield f"model.layers.{index}.{name}", shape
        yield "model.norm.weight", (self.hidden_size,)
        yield HEAD, (self.vocab_size, self.hidden_size)

    def computed_weights(self) -> dict[str, Array]:
        return self._rotations().frequencies()

    # Its forward pass.

    def embed(self, tokens: Symbol, table: Any) -> Any:
        return Embedding()(tokens, table, name="embedding")

    def attend(self, x: Any, w: Weights, cache: Any, rope: Rotation | None, index: int) -> Any:
        """Mix the tokens. `w` has the weights of the whole layer."""
        return attention(
            x, w.self_attn, cache, rope, window=self.window_of(index), **self.attention_options()
        )

    def feed_forward(self, x: Any, w: Weights) -> Any:
        return gated_mlp(x, w, self.activation)

    def layer(self, x: Any, w: Weights, cache: Any, rope: Rotation | None, index: int) -> Any:
        h = rms_norm(x, w.input_layernorm, self.eps, "attn_norm")
        x = residual(x, self.attend(h, w, cache, rope, index), w, "attn_residual")
        h = rms_norm(x, w.post_attention_layernorm, self.eps, "ffn_norm")
        return residual(x, self.feed_forward(h, w.mlp), w, "ffn_residual")

    def logits(self, x: Symbol, head: Any) -> Any:
        return Linear()(x, head, name="logits")

    def hidden_states(
        self, weights: Mapping[str, Any], cache: list[tuple[Any, ...]] | None, batch: Batch
    ) -> Any:
        """Return the last layer's result after the final norm, for the wanted rows.

        Without a `cache`, each sequence is whole in the pass, and all rows are wanted.
        """
        w, angles = Weights.of(weights).model, self._rotations().angles(weights, batch)
        x = self.embed(batch.tokens, weights[EMBEDDING])
        for index in range(self.num_hidden_layers):
            own, rope = w.layers[index].labelled(f"layer{index}"), angles.get(self.rope_of(index))
            x = self.layer(x, own, self._layer_cache(cache, batch, index), rope, index)
        if cache is not None:
            x = Embedding()(batch.wanted, x, name="wanted_rows")
        return rms_norm(x, w.norm, self.eps, "final_norm")

    def forward(self, weights: Mapping[str, Any], cache: list[tuple[Any, ...]], batch: Batch) -> Symbol:
        logits: Symbol = self.logits(self.hidden_states(weights, cache, batch), weights[HEAD])
        return logits

    def _rotations(self) -> Rotations:
        return Rotations(map(self.rope_of, range(self.num_hidden_layers)), self.head_size)

    def _layer_cache(
        self, cache: list[tuple[Any, ...]] | None, batch: Batch, index: int
    ) -> PagedCache | NoCache | RecurrentCache:
        if cache is None:
            return NoCache(batch.sequences, self.num_attention_heads, self.is_causal)
        if isinstance(kept := self.cache_of(index), RecurrentState):
            return RecurrentCache(cache[index], batch.positions, batch.slots)
        table = batch.window_table if kept.window and batch.window_table is not None else batch.page_table
        keys, values = cache[index]
        return PagedCache(keys, values, batch.positions, batch.sequences, table)
