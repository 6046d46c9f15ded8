"""What the families with sliding windows share."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.gguf.settings import GgufSettings


class Windowed(Llama):
    """Llama, with a sliding window in all layers or in those that `layer_types` or the family chooses."""

    only: ClassVar[Only] = Llama.only_as(obeying=("sliding_window",))
    known_layer_types: ClassVar[tuple[str, ...]] = (*Llama.known_layer_types, "sliding_attention")

    sliding_window: NonNegativeInt | None = None

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        config = super().gguf_config(file) | {"sliding_window": None}
        config |= file.optional({"attention.sliding_window": "sliding_window"})
        key = "attention.sliding_window_pattern"
        if isinstance(pattern := file.get(key), bool | list):
            slides = file.by_layer(key) or []
            config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        elif "sliding_window_pattern" in cls.model_fields:
            config |= file.optional({key: "sliding_window_pattern"})
        elif pattern is not None:
            raise file.unimplemented(key)
        return config

    def slides_by_default(self, index: int) -> bool:
        """Whether a layer has the window, if there are no `layer_types`."""
        return True

    def slides(self, index: int) -> bool:
        types = self.layer_types
        return types[index] == "sliding_attention" if types else self.slides_by_default(index)

    def window_of(self, index: int) -> int | None:
        limits = self.sliding_window and self.sliding_window < self.max_position_embeddings
        return self.sliding_window if limits and self.slides(index) else None
