"""Qwen3: Llama, with each head of the queries and the keys normalised."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveInt

from hwrt.bricks import TransformerLayer
from hwrt.llm.architectures.base import Shapes
from hwrt.llm.architectures.llama import Llama


class Qwen3(Llama):
    """The Qwen3 decoder."""

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        # Its configs give a sliding_window that counts only with use_sliding_window.
        **{key: values for key, values in Llama.only.items() if key != "sliding_window"},
        "architectures": (["Qwen3ForCausalLM"],),
        "use_sliding_window": (False,),
    }

    num_key_value_heads: PositiveInt | None = 32
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 32768

    def projection_shapes(self) -> Shapes:
        head = (self.head_size,)
        return super().projection_shapes() | {"self_attn.q_norm": head, "self_attn.k_norm": head}

    def layer(self, index: int) -> TransformerLayer:
        return replace(super().layer(index), norms_heads=True)
