"""BERT. Several other encoders differ from it only in names and in details."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, cast

from pydantic import Field, NonNegativeFloat, PositiveInt

from hwrt.bricks import Embedding, RaggedAttention, Symbol, Tanh
from hwrt.bricks.layers import Weights
from hwrt.llm.architectures.encoders.base import EncoderArchitecture, Rows
from hwrt.llm.architectures.encoders.layers import (
    ACTIVATIONS,
    biased_linear,
    layer_norm,
    part_of,
    shapes_of,
    wanted_rows,
)
from hwrt.llm.architectures.encoders.stages import Activation, Dense, Head
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.gguf.settings import GgufSettings

POSITIONS = "embeddings.position_embeddings.weight"
TYPES = "embeddings.token_type_embeddings.weight"
EMBEDDING_NORM = "embeddings.LayerNorm"
GGUF_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": EMBEDDING_NORM,
}


def gguf_settings(file: GgufSettings) -> dict[str, Any]:
    """Return the settings that GGUF files of BERT and of its close relatives have besides their sizes."""
    shape = file.shape_of("token_types.weight") if file.has("token_types.weight") else (0, 0)
    types = {"type_vocab_size": shape[0] if shape[1:] else 1}
    return file.required({"attention.layer_norm_epsilon": "layer_norm_eps"}) | types


class Parts(NamedTuple):
    """The names that a checkpoint gives the parts of a layer. Each has a weight and a bias."""

    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    ffn_norm: str = "output.LayerNorm"


class Classifier(NamedTuple):
    """The two products that a `...ForSequenceClassification` applies to a text's first row."""

    first: str = "pooler.dense"
    activation: Any = Tanh()
    second: str = "classifier"

    def head(self, width: int, labels: int) -> Head:
        first, second = Dense(self.first, (width, width)), Dense(self.second, (labels, width))
        return Head(("cls",), (first, Activation(self.activation), second), labels)


class Bert(EncoderArchitecture):
    """The BERT encoder."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **EncoderArchitecture.only,
        **dict.fromkeys(("hidden_act", "activation"), tuple(ACTIVATIONS)),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
    }
    prefix: ClassVar[str] = "bert."
    layers: ClassVar[str] = "encoder.layer"
    gguf_name: ClassVar[str] = "bert"
    parts: ClassVar[Parts] = Parts()
    classifier: ClassVar[Classifier] = Classifier()

    vocab_size: PositiveInt = 30522
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: int = Field(2, ge=0)
    layer_norm_eps: NonNegativeFloat = 1e-12

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        return super().gguf_config(file) | gguf_settings(file)

    @property
    def gguf_names(self) -> Mapping[str, str]:
        parts = ("q", "k", "v", "output", "output_norm")
        in_layer = (*(f"attn_{part}" for part in parts), "ffn_up", "ffn_down", "layer_output_norm")
        return GGUF_EMBEDDINGS | dict(zip(in_layer, self.parts, strict=True))

    def arrange_gguf(self, tensors: Arrangement) -> None:
        tensors.split("attn_qkv", dict.fromkeys(self.parts[:3], self.hidden_size))
        tensors.rename_each(lambda name: name.replace("model.layers", self.layers))

    @property
    def types(self) -> int:
        return self.type_vocab_size

    def parts_of(self, index: int) -> Parts:
        return Parts(*(f"{self.layers}.{index}.{part}" for part in self.parts))

    def embedding_shapes(self, width: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield self.words, (self.vocab_size, width)
        yield POSITIONS, (self.max_position_embeddings, width)
        if self.types:
            yield TYPES, (self.types, width)

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, inner = self.hidden_size, self.intermediate_size
        yield from self.embedding_shapes(width)
        yield from shapes_of(EMBEDDING_NORM, (width,))
        shapes = [*[(width, width)] * 4, (width,), (inner, width), (width, inner), (width,)]
        for index in range(self.num_hidden_layers):
            for part, shape in zip(self.parts_of(index), shapes, strict=True):
                yield from shapes_of(part, shape)

    def sequence_head(self, labels: int) -> Head:
        return self.classifier.head(self.hidden_size, labels)

    def embed(self, w: Weights, rows: Rows) -> Any:
        x = Embedding()(rows.tokens, w.word_embeddings.weight, name="embedding")
        if self.types:
            x = x + Embedding()(rows.types, w.token_type_embeddings.weight, name="type_embedding")
        if "position_embeddings" in w:
            x = x + Embedding()(rows.positions, w.position_embeddings.weight, name="position_embedding")
        return x

    def shared_by_layers(self, w: Weights) -> tuple[Any, ...]:
        """Return what the attention of every layer takes for the distance between two tokens, if anything."""
        return ()

    def attend(self, w: Weights, index: int, *inputs: Any) -> Any:
        """`inputs` are the queries, keys, values and sequences, and then `shared_by_layers`."""
        return RaggedAttention(self.num_attention_heads)(*inputs, name=f"layer{index}_attention")

    def layer(self, x: Any, w: Weights, rows: Rows, index: int, shared: Any, wanted: Symbol | None) -> Any:
        own, eps = w.labelled(f"layer{index}"), self.layer_norm_eps
        query, key, value, output, attention_norm, up, down, ffn_norm = (
            part_of(own, name) for name in self.parts_of(index)
        )
        q, k, v = (
            biased_linear(x, query, "q_proj"),
            biased_linear(x, key, "k_proj"),
            biased_linear(x, value, "v_proj"),
        )
        h, x = wanted_rows(wanted, self.attend(w, index, q, k, v, rows.sequences, *shared), x)
        x = layer_norm(biased_linear(h, output, "o_proj", x), attention_norm, eps, "attn_norm")
        h = biased_linear(x, up, "ffn_up", activation=ACTIVATIONS[self.hidden_act])
        return layer_norm(biased_linear(h, down, "ffn_down", x), ffn_norm, eps, "ffn_norm")

    def forward(self, weights: Mapping[str, Any], rows: Rows, wanted: Symbol | None = None) -> Symbol:
        w, last = Weights.of(weights), self.num_hidden_layers - 1
        x = layer_norm(
            self.embed(w.embeddings, rows), w.embeddings.LayerNorm, self.layer_norm_eps, "embedding_norm"
        )
        shared = self.shared_by_layers(w)
        for index in range(self.num_hidden_layers):
            x = self.layer(x, w, rows, index, shared, wanted if index == last else None)
        return cast(Symbol, x)
