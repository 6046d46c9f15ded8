"""Granite: Llama, with multipliers.

Granite scales what each layer adds to the residual stream by `residual_multiplier`. Only norms read
that stream, and a norm ignores scale but for its epsilon. So the stream is held divided by the
multiplier, with an epsilon to match, and the layers need no step for it.
"""

from typing import Any, ClassVar

from pydantic import PositiveFloat

from hwrt.bricks import Multiply, Symbol
from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.llama import Llama
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.gguf.settings import GgufSettings

_GGUF_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
}


class Granite(Llama):
    """The dense Granite decoder."""

    only: ClassVar[Only] = Llama.only_as("GraniteForCausalLM")

    embedding_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1
    has_rope: bool = True

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        """A multiplier of 0 stands for its default, and `rope.scaling.finetuned` turns rope on."""
        file.get(
            "expert_shared_feed_forward_length"
        )  # Dense Granite 4 repeats its feed_forward_length there.
        return {
            **super().gguf_config(file),
            "attention_multiplier": (cls.gguf_head_size(file) or 1) ** -0.5,
            **{name: value for name, value in file.optional(_GGUF_MULTIPLIERS).items() if value != 0},
            **file.required({"logit_scale": "logits_scaling"}),
            **file.optional({"rope.scaling.finetuned": "has_rope"}),
        }

    @property
    def eps(self) -> float:
        return self.rms_norm_eps / self.residual_multiplier / self.residual_multiplier

    def rope_of(self, index: int) -> RopeSettings | None:
        return self.rope_parameters if self.has_rope else None

    def attention_options(self) -> dict[str, Any]:
        return {"scale": self.attention_multiplier}

    def embed(self, tokens: Symbol, table: Any) -> Any:
        factor = self.embedding_multiplier / self.residual_multiplier
        return Multiply()(super().embed(tokens, table), factor, name="embedding_scale")

    def logits(self, x: Symbol, head: Any) -> Any:
        return super().logits(Multiply()(x, 1 / self.logits_scaling, name="logits_scale"), head)
