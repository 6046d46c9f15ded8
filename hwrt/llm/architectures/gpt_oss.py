"""gpt-oss, which has attention sinks, biases throughout, and experts in MXFP4."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from hwrt.bricks.layers import Weights, experts, route
from hwrt.llm.architectures.base import Only, Shapes
from hwrt.llm.architectures.mixture import Mixture, count_of_experts
from hwrt.llm.architectures.windows import Windowed
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.expert_weights import EXPERTS
from hwrt.llm.checkpoints.mxfp4 import decode_mxfp4
from hwrt.llm.checkpoints.tensor import transposed
from hwrt.llm.gguf.settings import GgufSettings

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_STACKS = (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj")


class GptOss(Mixture, Windowed):
    """The gpt-oss decoder."""

    only: ClassVar[Only] = {
        **Windowed.only_as("GptOssForCausalLM", obeying=("quantization_config", "hidden_act")),
        "swiglu_alpha": (1.702,),
    }
    default_theta: ClassVar[float] = 150_000
    gguf_name: ClassVar[str | None] = "gpt-oss"
    gguf_pairs_neighbours: ClassVar[bool] = False
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        **Windowed.gguf_tensors,
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    }

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: NonNegativeFloat = 1e-5
    attention_bias: bool = True
    sliding_window: NonNegativeInt | None = 128
    num_experts: PositiveInt = count_of_experts(128)
    num_experts_per_tok: PositiveInt = 4
    swiglu_limit: PositiveFloat = 7

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        quantization = config.get("quantization_config")
        if quantization and not (
            isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
        ):
            raise ValueError(f"quantization_config is {quantization!r}, and hwrt implements only mxfp4")
        return config | {"rope_parameters": _YARN} if config.get("rope_parameters") is None else config

    @classmethod
    def gguf_config(cls, file: GgufSettings) -> dict[str, Any]:
        """Older files of the published models do not say that their YaRN is not truncated."""
        config = super().gguf_config(file) | file.optional(
            {"expert_feed_forward_length": "intermediate_size"}
        )
        untruncated = {"truncate": False} | config["rope_parameters"]
        if all(untruncated[key] == value for key, value in _YARN.items()):
            config["rope_parameters"] = untruncated
        return config

    def arrange_safetensors(self, tensors: Arrangement) -> None:
        """Unless they are MXFP4, the stacks are (experts, inputs, outputs). Gates and ups alternate."""
        for stack in _STACKS:
            tensors.change(stack, transposed)
            tensors.rename({stack: f"{stack}.weight", f"{stack}_bias": f"{stack}.bias"})
        decode_mxfp4(tensors)
        halves = {f"{EXPERTS}.gate_proj": 1, f"{EXPERTS}.up_proj": 1}
        tensors.split(_STACKS[0], halves, repeats=self.intermediate_size, axis=1)

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def attention_shapes(self, index: int) -> Shapes:
        return super().attention_shapes(index) | {"self_attn.sinks": (self.num_attention_heads,)}

    def feed_forward_shapes(self, index: int) -> Shapes:
        return self.expert_shapes(bias=True)

    def mix_experts(self, x: Any, w: Weights) -> Any:
        return experts(x, w, route(x, w, self.router), "swiglu_oai", self.swiglu_limit)
