"""Mixtral: Mistral with experts."""

from typing import ClassVar

from pydantic import NonNegativeFloat, NonNegativeInt

from hwrt.llm.architectures.base import Only
from hwrt.llm.architectures.mistral import Mistral
from hwrt.llm.architectures.mixture import Mixture
from hwrt.llm.gguf.settings import GgufSettings


class Mixtral(Mixture, Mistral):
    """The Mixtral decoder."""

    only: ClassVar[Only] = Mistral.only_as("MixtralForCausalLM")
    default_theta: ClassVar[float] = 1e6
    gguf_name: ClassVar[str | None] = "llama"

    rms_norm_eps: NonNegativeFloat = 1e-5
    sliding_window: NonNegativeInt | None = None

    @classmethod
    def fits_gguf(cls, file: GgufSettings) -> bool:
        return file.has("ffn_gate_inp.weight")

    def slides(self, index: int) -> bool:
        return True
