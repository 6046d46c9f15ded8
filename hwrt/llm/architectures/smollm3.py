"""SmolLM3: Llama, without rope in some layers."""

from typing import Any, ClassVar, Self

from pydantic import PositiveInt, model_validator

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.architectures.windows import Windowed
from hwrt.llm.gguf.settings import GgufSettings


class SmolLm3(Windowed):
    """The SmolLM3 decoder."""

    only: ClassVar[Only] = Windowed.only_as("SmolLM3ForCausalLM")
    default_theta: ClassVar[float] = 2e6

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: tuple[bool, ...] | None = None
    """Despite its name, it is true for each layer that has rope."""
    no_rope_layer_interval: PositiveInt = 4

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(
                f"no_rope_layers has {len(self.no_rope_layers)} entries for {self.num_hidden_layers} layers"
            )
        return self

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        file.require_among("attention.sliding_window", (0,))
        return super().gguf_config(file) | {"no_rope_layers": file.by_layer("attention.rope_pattern")}

    def rope_of(self, index: int) -> RopeSettings | None:
        listed = self.no_rope_layers
        has_rope = listed[index] if listed else (index + 1) % self.no_rope_layer_interval
        return self.rope_parameters if has_rope else None

    def slides_by_default(self, index: int) -> bool:
        return self.use_sliding_window and self.rope_of(index) is None
