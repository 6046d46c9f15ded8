"""Mistral: Llama, with a sliding window in some of its versions."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.windows import Windowed


class Mistral(Windowed):
    """The Mistral decoder. In GGUF most are `llama`, and Mistral Small 3.1 is `mistral3`."""

    only: ClassVar[Only] = Windowed.only_as("MistralForCausalLM", "MinistralForCausalLM")
    gguf_name: ClassVar[str | None] = "mistral3"

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: NonNegativeInt | None = 4096
