"""nomic-bert: BERT with rotary positions, a gated MLP and no biases in its products."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, cast

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from hwrt.bricks import Embedding, Symbol
from hwrt.bricks.layers import NoCache, Rotation, Weights, attention, gated_mlp, residual
from hwrt.llm.architectures.encoders.base import EncoderArchitecture, Rows
from hwrt.llm.architectures.encoders.bert import (
    EMBEDDING_NORM,
    GGUF_EMBEDDINGS,
    TYPES,
    Classifier,
    gguf_settings,
)
from hwrt.llm.architectures.encoders.layers import (
    ROPE_TYPES,
    layer_norm,
    rotations,
    shapes_of,
    wanted_rows,
)
from hwrt.llm.architectures.encoders.stages import Head
from hwrt.llm.architectures.llama import ACTIVATIONS
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.gguf.names import USUAL_NAMES
from hwrt.llm.gguf.rope import read_rope
from hwrt.llm.gguf.settings import GgufSettings

# Nomic's own code, which the published checkpoints were saved from, has other names than transformers.
_OLD_SETTINGS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_OLD_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu"}
_OLD_PARTS = {
    "emb_ln": EMBEDDING_NORM,
    "attn.Wqkv": "self_attn.qkv_proj",
    "attn.out_proj": "self_attn.o_proj",
    "mlp.fc11": "mlp.up_proj",
    "mlp.fc12": "mlp.gate_proj",
    "mlp.fc2": "mlp.down_proj",
    "norm1": "post_attention_layernorm",
    "norm2": "post_mlp_layernorm",
}


class NomicBert(EncoderArchitecture):
    """The nomic-bert encoder."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **EncoderArchitecture.only,
        "moe_every_n_layers": (0,),
        "hidden_act": tuple(ACTIVATIONS),
        "activation_function": tuple(_OLD_ACTIVATIONS),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "norm_mlp"), (False,)),
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), (False,)),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
        "rotary_emb_scale_base": (),
    }
    prefix: ClassVar[str] = "nomic_bert."
    layers: ClassVar[str] = "model.layers"
    gguf_name: ClassVar[str] = "nomic-bert"

    vocab_size: PositiveInt = 30528
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt = 3072
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    n_positions: PositiveInt | None = None
    """How far it may run past the length that it was trained on."""
    rotary_scaling_factor: float | None = None
    type_vocab_size: NonNegativeInt = 2
    layer_norm_eps: NonNegativeFloat = 1e-12
    rope_parameters: RopeSettings

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        old = {new: config[name] for name, new in _OLD_SETTINGS.items() if config.get(name) is not None}
        old["hidden_act"] = _OLD_ACTIVATIONS[config.get("activation_function") or "swiglu"]
        config = old | config
        rope = RopeSettings.gather(config, config.get("max_position_embeddings", 2048), 1000, ROPE_TYPES)
        if config.get("rotary_scaling_factor"):
            config["max_position_embeddings"] = config.get("max_trained_positions") or 2048
        return config | {"rope_parameters": rope}

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        config = super().gguf_config(file) | gguf_settings(file)
        rope = read_rope(file, file.count("embedding_length") // (file.count("attention.head_count") or 1))
        return config | {"rope_parameters": validated(RopeSettings, rope, file.path)}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.rope_parameters.partial_rotary_factor != 1:
            raise ValueError("hwrt does not implement a partial_rotary_factor for this model")
        self.rope_parameters.require_fit(self.head_size)
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def types(self) -> int:
        return self.type_vocab_size

    @property
    def most_tokens(self) -> int:
        """Dynamic scaling changes nothing within the trained length, so such a model is limited to that."""
        is_dynamic = self.rotary_scaling_factor or self.rope_parameters.rope_type == "dynamic"
        return max(self.max_position_embeddings, 0 if is_dynamic else self.n_positions or 0)

    @property
    def gguf_names(self) -> Mapping[str, str]:
        norms = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
        return (
            {name: ours for name, ours in USUAL_NAMES.items() if name != "ffn_norm"} | GGUF_EMBEDDINGS | norms
        )

    def our_name(self, stored: str) -> str:
        return super().our_name(stored.removeprefix("bert."))

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        tensors.rename(dict.fromkeys(("encoder.layers", "layers"), self.layers) | _OLD_PARTS)
        size = self.num_attention_heads * self.head_size
        tensors.split("self_attn.qkv_proj", {f"self_attn.{letter}_proj": size for letter in "qkv"})

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, inner, heads = (
            self.hidden_size,
            self.intermediate_size,
            self.num_attention_heads * self.head_size,
        )
        yield self.words, (self.vocab_size, width)
        if self.types:
            yield TYPES, (self.types, width)
        yield from shapes_of(EMBEDDING_NORM, (width,))
        parts: dict[str, tuple[int, ...]] = {
            **{f"self_attn.{letter}_proj": (heads, width) for letter in "qkv"},
            "self_attn.o_proj": (width, heads),
            **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width)),
            "mlp.down_proj": (width, inner),
            **dict.fromkeys(("post_attention_layernorm", "post_mlp_layernorm"), (width,)),
        }
        for index in range(self.num_hidden_layers):
            for part, shape in parts.items():
                yield from shapes_of(f"{self.layers}.{index}.{part}", shape, has_bias=len(shape) == 1)

    def sequence_head(self, labels: int) -> Head:
        return Classifier().head(self.hidden_size, labels)

    def layer(self, x: Any, w: Weights, rows: Rows, rope: Rotation, wanted: Symbol | None) -> Any:
        h = attention(x, w.self_attn, NoCache(rows.sequences, self.num_attention_heads, False), rope)
        [h] = wanted_rows(wanted, residual(x, h, w, "attn_residual"))
        x = layer_norm(h, w.post_attention_layernorm, self.layer_norm_eps, "attn_norm")
        h = residual(x, gated_mlp(x, w.mlp, ACTIVATIONS[self.hidden_act]), w, "ffn_residual")
        return layer_norm(h, w.post_mlp_layernorm, self.layer_norm_eps, "ffn_norm")

    def forward(self, weights: Mapping[str, Any], rows: Rows, wanted: Symbol | None = None) -> Symbol:
        w, last = Weights.of(weights), self.num_hidden_layers - 1
        [rope] = rotations(rows.batch, [self.rope_parameters], self.head_size).values()
        x = Embedding()(rows.tokens, weights[self.words], name="embedding")
        if self.types:
            x = x + Embedding()(rows.types, weights[TYPES], name="type_embedding")
        x = layer_norm(x, w.embeddings.LayerNorm, self.layer_norm_eps, "embedding_norm")
        for index in range(self.num_hidden_layers):
            own = w.model.layers[index].labelled(f"layer{index}")
            x = self.layer(x, own, rows, rope, wanted if index == last else None)
        return cast(Symbol, x)
