"""What all encoder architectures share: their sizes, their heads, and the inputs of a forward pass."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

from hwrt import Array
from hwrt.bricks import Symbol
from hwrt.llm.architectures.base import ONLY_IN_ANY_CONFIG, custom_code_fault, require_implemented
from hwrt.llm.architectures.encoders.stages import Dense, Head
from hwrt.llm.architectures.inputs import Batch
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.gguf.settings import GgufSettings

_GGUF_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}


class Rows(NamedTuple):
    """The tokens of one pass, text after text."""

    tokens: Symbol
    positions: Symbol
    types: Symbol
    """Tells a pair's second text from its first."""
    sequences: Symbol
    own: tuple[Symbol, ...] = ()
    """What the architecture's `own_inputs` gave."""

    @property
    def batch(self) -> Batch:
        """The same rows for the layers that decoders have too. Without a cache, those read no other input."""
        return Batch(self.tokens, self.positions, self.sequences, self.sequences, self.sequences)


class Computed(NamedTuple):
    """A float32 weight that is computed from stored tensors once, while the model loads."""

    shape: tuple[int, ...]
    sources: Mapping[str, tuple[int, ...]]
    compute: Callable[..., Array]
    """Takes the sources in their order, in float64."""


class EncoderArchitecture(BaseModel):
    """The base of an encoder architecture: its sizes, its weights and its forward pass.

    A config.json, with transformers' names and defaults.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {**ONLY_IN_ANY_CONFIG, "is_causal": (False,)}
    """Settings that would change the result, each with the values that are implemented."""
    prefix: ClassVar[str]
    """Stands before the encoder's tensors in a checkpoint that has a head too."""
    words: ClassVar[str] = "embeddings.word_embeddings.weight"
    layers: ClassVar[str]
    """How the names of the layers' tensors start."""
    gguf_name: ClassVar[str]
    """Its `general.architecture` in GGUF, if it has one. It is not inherited."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt

    @model_validator(mode="before")
    @classmethod
    def _read_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        require_implemented(config, cls.only)
        if fault := custom_code_fault(config):
            raise ValueError(fault)
        return cls.standard_config(config)

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config, with the settings that have had several spellings under the fields' names."""
        return config

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        """Return the values of its fields for a GGUF file."""
        file.require_among("attention.head_count_kv", (file.count("attention.head_count"),))
        return file.required(_GGUF_SIZES) | {"vocab_size": file.shape_of("token_embd.weight")[0]}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if not getattr(self, "head_dim", None) and self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def types(self) -> int:
        """How many types of token it has embeddings for."""
        return 0

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings

    @property
    def spare_tensors(self) -> str:
        """A pattern for what a checkpoint may hold unused: heads for other tasks, and buffers."""
        return (
            r"(pooler|cls|lm_head|classifier|pre_classifier|vocab_(transform|layer_norm|projector))\..+"
            r"|embeddings\.(position_ids|token_type_ids)|.*rotary_emb\.inv_freq"
        )

    def our_name(self, stored: str) -> str:
        """Return the name under which the architecture reads a tensor of a checkpoint."""
        part, _, ending = stored.removeprefix(self.prefix).rpartition(".")
        return f"{part}.{_OLD_ENDINGS.get(ending, ending)}"

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        """Bring tensors that have been renamed by `our_name` to the names and shapes that it reads."""

    def arrange_gguf(self, tensors: Arrangement) -> None:
        """Do the same for a GGUF file, whose tensors have been renamed by `gguf_names`."""
        self.arrange_safetensors(tensors)

    @property
    def gguf_names(self) -> Mapping[str, str]:
        """What it calls the tensors of a GGUF file."""
        return {}

    def is_delicate(self, name: str) -> bool:
        """Whether a matrix stays float32. Only the words and the layers are worth narrowing."""
        return name != self.words and not name.startswith(self.layers)

    def positions(self, tokens: Array, places: Array) -> Array:
        """Return each row's position. `places` count the rows of each text from zero."""
        return places

    def own_inputs(self, places: Array, lengths: Array) -> list[Array]:
        """Return further inputs, with an integer for each row. `lengths` has that of each row's text."""
        return []

    def computed_weights(self) -> Iterator[tuple[str, Computed]]:
        """Return those of its weights that no checkpoint stores."""
        return iter(())

    @abstractmethod
    def weight_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Return the name and shape of each tensor that `forward` reads."""

    @abstractmethod
    def forward(self, weights: Mapping[str, Any], rows: Rows, wanted: Symbol | None = None) -> Symbol:
        """Return the last layer's rows, or only the `wanted` ones."""

    @abstractmethod
    def sequence_head(self, labels: int) -> Head:
        """Return the head of a `...ForSequenceClassification`."""

    def token_head(self, labels: int) -> Head:
        """Return the head of a `...ForTokenClassification`."""
        return Head((), (Dense("classifier", (labels, self.hidden_size)),), labels)
