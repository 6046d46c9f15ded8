"""Granite 3 with experts, and Granite 4 as far as all its layers have attention."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.granite import Granite
from hwrt.llm.architectures.mixture import Mixture
from hwrt.llm.architectures.shapes import gated_shapes
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.gguf.settings import GgufSettings


class GraniteMoe(Mixture, Granite):
    """The Granite decoder with experts, and perhaps a shared one."""

    only: ClassVar[Only] = Granite.only_as("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM")
    gguf_name: ClassVar[str | None] = "granitemoe"

    shared_intermediate_size: NonNegativeInt = 0

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        shared = file.optional({"expert_shared_feed_forward_length": "shared_intermediate_size"})
        return super().gguf_config(file) | shared

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        super().arrange_safetensors(tensors)
        shared = "mlp.shared_expert" if self.experts else "mlp"
        tensors.halve("shared_mlp.input_linear", f"{shared}.gate_proj", f"{shared}.up_proj")
        tensors.rename({"shared_mlp.output_linear": f"{shared}.down_proj"})

    def shared_expert_shapes(self) -> Shapes:
        size = self.shared_intermediate_size
        return gated_shapes("mlp.shared_expert", self.hidden_size, size) if size else {}


class Granite4(GraniteMoe):
    """The Granite 4 decoder without Mamba layers. If it has no experts, its shared one is all that it has."""

    only: ClassVar[Only] = Granite.only_as("GraniteMoeHybridForCausalLM")
    gguf_name: ClassVar[str | None] = None  # llama.cpp's converter writes it as granite or granitemoe.

    shared_intermediate_size: PositiveInt = 1024

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        own = {
            "layer_types": config.get("layer_types") or config.get("layers_block_type") or ["mamba"],
            "has_rope": config.get("position_embedding_type") == "rope",
        }
        if config.get("num_local_experts") == 0:
            own |= {
                "num_experts_per_tok": 1,
                "intermediate_size": config.get("shared_intermediate_size", 1024),
            }
        return config | own
