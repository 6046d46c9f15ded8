"""ModernBERT: rotary positions, norms before each block, a gated MLP, and a window in most layers."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from hwrt.bricks import Embedding, Symbol
from hwrt.bricks.layers import NoCache, Rotation, Weights, attention, gated_mlp, residual
from hwrt.llm.architectures.encoders.base import EncoderArchitecture, Rows
from hwrt.llm.architectures.encoders.layers import (
    HEAD_ACTIVATIONS,
    ROPE_TYPES,
    layer_norm,
    rotations,
    shapes_of,
    wanted_rows,
)
from hwrt.llm.architectures.encoders.stages import Activation, Dense, Head, LayerNorm, Stage
from hwrt.llm.architectures.llama import ACTIVATIONS
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.architectures.shapes import gated_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.files import validated
from hwrt.llm.gguf.rope import read_rope
from hwrt.llm.gguf.settings import GgufSettings

LayerType = Literal["full_attention", "sliding_attention"]


class ModernBert(EncoderArchitecture):
    """The ModernBERT encoder."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **EncoderArchitecture.only,
        "hidden_activation": tuple(ACTIVATIONS),
        "classifier_activation": tuple(HEAD_ACTIVATIONS),
    }
    prefix: ClassVar[str] = "model."
    words: ClassVar[str] = "embeddings.tok_embeddings.weight"
    layers: ClassVar[str] = "model.layers"
    gguf_name: ClassVar[str] = "modern-bert"

    vocab_size: PositiveInt = 50368
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 1152
    num_hidden_layers: PositiveInt = 22
    num_attention_heads: PositiveInt = 12
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 8192
    hidden_activation: str = "gelu"
    norm_eps: NonNegativeFloat = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: NonNegativeInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: tuple[LayerType, ...] | None = None
    rope_parameters: dict[LayerType, RopeSettings]
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        tables, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
        overall = config.get("global_rope_theta", 160_000)
        thetas = {"full_attention": overall, "sliding_attention": config.get("local_rope_theta", 10_000)}
        if not (isinstance(tables, dict) and isinstance(scaling, dict) and tables.keys() <= thetas.keys()):
            raise ValueError(
                f"rope_scaling must be an object, and rope_parameters one of {', '.join(thetas)}"
            )
        ropes = {}
        for kind, theta in thetas.items():
            table = stated | scaling if isinstance(stated := tables.get(kind) or {}, dict) else stated
            own = {"rope_parameters": table, "rope_theta": overall if theta is None else theta}
            ropes[kind] = RopeSettings.gather(
                own, config.get("max_position_embeddings", 8192), 10_000, ROPE_TYPES
            )
        if not isinstance(reach := config.get("sliding_window"), int | None):
            raise ValueError(f"sliding_window must be a whole number, not {reach!r:.60}")
        return config | {"rope_parameters": ropes} | ({"local_attention": 2 * reach} if reach else {})

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        config = super().gguf_config(file) | file.required({"attention.layer_norm_epsilon": "norm_eps"})
        config |= file.optional({"hidden_activation": "hidden_activation"})
        key, window = "attention.sliding_window_pattern", file.count("attention.sliding_window", 0)
        if isinstance(file.get(key), bool | list):
            slides = [window and each for each in file.by_layer(key) or ()]
            config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        else:
            config["global_attn_every_n_layers"] = file.count(key, 3) if window else 1
        full = read_rope(file, file.count("embedding_length") // (file.count("attention.head_count") or 1))
        local = {"rope_theta": file.number("rope.freq_base_swa", 10_000)}
        ropes = {"full_attention": full, "sliding_attention": local}
        biases = {"norm": "output_norm", "attention": "attn_output", "mlp": "ffn_down"}
        config |= {f"{name}_bias": file.has(f"{part}.bias") for name, part in biases.items()}
        settings = {kind: validated(RopeSettings, rope, file.path) for kind, rope in ropes.items()}
        return config | {"local_attention": window, "rope_parameters": settings}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must give each of num_attention_heads an even number of values")
        size = self.hidden_size // self.num_attention_heads
        if any(rope.partial_rotary_factor != 1 for rope in self.rope_parameters.values()):
            raise ValueError("hwrt does not implement a partial_rotary_factor for this model")
        if self.head_dim not in (None, size):
            raise ValueError("head_dim must be hidden_size / num_attention_heads")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        return self

    @property
    def spare_tensors(self) -> str:
        return rf"{super().spare_tensors}|(head|decoder)\..+"

    @property
    def gguf_names(self) -> Mapping[str, str]:
        outside = {"token_embd": "embeddings.tok_embeddings", "token_embd_norm": "embeddings.norm"}
        in_layer = {
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.Wo",
            "ffn_up": "mlp.Wi",
            "ffn_down": "mlp.Wo",
        }
        return outside | in_layer | {"output_norm": "final_norm", "ffn_norm": "mlp_norm"}

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        tensors.rename({"layers": self.layers, "attn.Wo": "attn.o_proj", "mlp.Wo": "mlp.down_proj"})
        tensors.split("attn.Wqkv", {f"attn.{letter}_proj": self.hidden_size for letter in "qkv"})
        tensors.halve("mlp.Wi", "mlp.gate_proj", "mlp.up_proj")

    def type_of(self, index: int) -> LayerType:
        if self.layer_types:
            return self.layer_types[index]
        return "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, inner = self.hidden_size, self.intermediate_size
        yield self.words, (self.vocab_size, width)
        yield from shapes_of("embeddings.norm", (width,), self.norm_bias)
        for index in range(self.num_hidden_layers):
            own = f"{self.layers}.{index}"
            for norm in ("attn_norm", "mlp_norm") if index else ("mlp_norm",):
                yield from shapes_of(f"{own}.{norm}", (width,), self.norm_bias)
            for letter in "qkvo":
                yield from shapes_of(f"{own}.attn.{letter}_proj", (width, width), self.attention_bias)
            yield from gated_shapes(f"{own}.mlp", width, inner, self.mlp_bias).items()
        yield from shapes_of("final_norm", (width,), self.norm_bias)

    def sequence_head(self, labels: int) -> Head:
        return Head((self.classifier_pooling,), self._classifier(labels), labels)

    def token_head(self, labels: int) -> Head:
        return Head((), self._classifier(labels), labels)

    def _classifier(self, labels: int) -> tuple[Stage, ...]:
        width = self.hidden_size
        return (
            Dense("head.dense", (width, width), self.classifier_bias),
            Activation(HEAD_ACTIVATIONS[self.classifier_activation]),
            LayerNorm("head.norm", width, self.norm_eps, self.norm_bias),
            Dense("classifier", (labels, width)),
        )

    def layer(self, x: Any, w: Weights, rows: Rows, rope: Rotation, index: int, wanted: Symbol | None) -> Any:
        window = self.local_attention // 2 + 1 if self.type_of(index) == "sliding_attention" else None
        h = layer_norm(x, w.attn_norm, self.norm_eps, "attn_norm") if index else x
        h = attention(
            h, w.attn, NoCache(rows.sequences, self.num_attention_heads, False), rope, window=window
        )
        [x] = wanted_rows(wanted, residual(x, h, w, "attn_residual"))
        h = layer_norm(x, w.mlp_norm, self.norm_eps, "ffn_norm")
        return residual(x, gated_mlp(h, w.mlp, ACTIVATIONS[self.hidden_activation]), w, "ffn_residual")

    def forward(self, weights: Mapping[str, Any], rows: Rows, wanted: Symbol | None = None) -> Symbol:
        w, last = Weights.of(weights), self.num_hidden_layers - 1
        ropes = [self.rope_parameters[self.type_of(index)] for index in range(self.num_hidden_layers)]
        angles = rotations(rows.batch, ropes, self.hidden_size // self.num_attention_heads)
        x = Embedding()(rows.tokens, weights[self.words], name="embedding")
        x = layer_norm(x, w.embeddings.norm, self.norm_eps, "embedding_norm")
        for index, rope in enumerate(ropes):
            own = w.model.layers[index].labelled(f"layer{index}")
            x = self.layer(x, own, rows, angles[rope], index, wanted if index == last else None)
        normed: Symbol = layer_norm(x, w.final_norm, self.norm_eps, "final_norm")
        return normed
