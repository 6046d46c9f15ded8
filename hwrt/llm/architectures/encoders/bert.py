"""BERT. The other encoders differ from it in names and in details."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, model_validator

from hwrt import Array
from hwrt.bricks import Embedding, FusedLinear, Gelu, LayerNorm, RaggedAttention, Relu, Silu, Symbol, Tanh
from hwrt.llm.architectures.base import ONLY_IN_ANY_CONFIG, custom_code_fault, require_implemented

WORDS = "embeddings.word_embeddings.weight"
POSITIONS = "embeddings.position_embeddings.weight"
TYPES = "embeddings.token_type_embeddings.weight"
EMBEDDING_NORM = "embeddings.LayerNorm"

_ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("gelu", "gelu_python"), Gelu()),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Gelu("tanh")),
    **dict.fromkeys(("silu", "swish"), Silu()),
    "relu": Relu(),
}


class Rows(NamedTuple):
    """The tokens of one pass, text after text."""

    tokens: Symbol
    positions: Symbol
    types: Symbol
    """Tells a pair's second text from its first."""
    sequences: Symbol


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


class Bert(BaseModel):
    """The BERT encoder. A config.json, with transformers' names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ONLY_IN_ANY_CONFIG,
        **dict.fromkeys(("hidden_act", "activation"), tuple(_ACTIVATIONS)),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "is_causal": (False,),
    }
    prefix: ClassVar[str] = "bert."
    """Stands before the encoder's tensors in a checkpoint that has a head too."""
    layers: ClassVar[str] = "encoder.layer"
    parts: ClassVar[Parts] = Parts()
    classifier: ClassVar[Classifier] = Classifier()

    vocab_size: PositiveInt = 30522
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: int = Field(2, ge=1)
    layer_norm_eps: NonNegativeFloat = 1e-12

    @model_validator(mode="before")
    @classmethod
    def _read_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        require_implemented(config, cls.only)
        if fault := custom_code_fault(config):
            raise ValueError(fault)
        return config

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def types(self) -> int:
        """How many types of token it has embeddings for."""
        return self.type_vocab_size

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings

    def positions(self, tokens: Array, places: Array) -> Array:
        """Return each row's line of the position embeddings.

        `places` count the rows of each text from zero.
        """
        return places

    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, inner = self.hidden_size, self.intermediate_size
        yield WORDS, (self.vocab_size, width)
        yield POSITIONS, (self.max_position_embeddings, width)
        if self.types:
            yield TYPES, (self.types, width)
        yield from with_bias(EMBEDDING_NORM, (width,))
        shapes = [*[(width, width)] * 4, (width,), (inner, width), (width, inner), (width,)]
        for index in range(self.num_hidden_layers):
            for part, shape in zip(self.parts, shapes, strict=True):
                yield from with_bias(f"{self.layers}.{index}.{part}", shape)

    def distance_bias(self, weights: Mapping[str, Any]) -> tuple[Symbol, ...]:
        """Return what attention adds for the distance between two tokens, if anything."""
        return ()

    def forward(self, weights: Mapping[str, Any], rows: Rows, wanted: Symbol | None = None) -> Symbol:
        """Return the last layer's rows, or only the `wanted` ones."""

        def of(part: str) -> tuple[Any, Any]:
            return weights[f"{part}.weight"], weights[f"{part}.bias"]

        norm, linear = LayerNorm(self.layer_norm_eps), FusedLinear()
        x = Embedding()(rows.tokens, weights[WORDS], name="embedding")
        if self.types:
            x = x + Embedding()(rows.types, weights[TYPES], name="type_embedding")
        x = x + Embedding()(rows.positions, weights[POSITIONS], name="position_embedding")
        x, bias = norm(x, *of(EMBEDDING_NORM), name="embedding_norm"), self.distance_bias(weights)

        for index in range(self.num_hidden_layers):
            step, own = f"layer{index}", Parts(*(f"{self.layers}.{index}.{part}" for part in self.parts))
            q = linear(x, *of(own.query), name=f"{step}_q_proj")
            k = linear(x, *of(own.key), name=f"{step}_k_proj")
            v = linear(x, *of(own.value), name=f"{step}_v_proj")
            attend = RaggedAttention(self.num_attention_heads)
            h = attend(q, k, v, rows.sequences, *bias, name=f"{step}_attention")
            if wanted is not None and index == self.num_hidden_layers - 1:  # No later step mixes rows.
                h, x = (Embedding()(wanted, each, name="wanted_rows") for each in (h, x))
            h = linear(h, *of(own.output), x, name=f"{step}_o_proj")
            x = norm(h, *of(own.attention_norm), name=f"{step}_attn_norm")
            h = FusedLinear(_ACTIVATIONS[self.hidden_act])(x, *of(own.up), name=f"{step}_ffn_up")
            h = linear(h, *of(own.down), x, name=f"{step}_ffn_down")
            x = norm(h, *of(own.ffn_norm), name=f"{step}_ffn_norm")
        last: Symbol = x
        return last


def with_bias(part: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield f"{part}.weight", shape
    yield f"{part}.bias", shape[:1]
