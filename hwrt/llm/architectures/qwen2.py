"""Qwen2 and Qwen2.5: Llama, with biases for the queries, keys and values."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.windows import Windowed
from hwrt.llm.gguf.settings import GgufSettings


class Qwen(Windowed):
    """What the Qwen families share. Their `sliding_window` counts only with `use_sliding_window`."""

    gguf_pairs_neighbours: ClassVar[bool] = False

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int | None = 28

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        file.require_among("attention.sliding_window", (0,))
        return super().gguf_config(file)

    def slides_by_default(self, index: int) -> bool:
        return index >= (self.max_window_layers or 0)

    def window_of(self, index: int) -> int | None:
        return super().window_of(index) if self.use_sliding_window else None


class Qwen2(Qwen):
    """The Qwen2 decoder."""

    only: ClassVar[Only] = Qwen.only_as("Qwen2ForCausalLM")

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Some configs give an attention_bias. It means the three that Qwen2 always has."""
        return config | {"attention_bias": False}

    @property
    def has_qkv_bias(self) -> bool:
        return True
