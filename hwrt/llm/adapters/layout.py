"""Bring an adapter's tensors to the names and shapes that a decoder has for its own."""

from functools import partial
from pathlib import Path

import numpy as np

from hwrt import Array
from hwrt.llm.adapters.adapter import ExpertDeltas
from hwrt.llm.adapters.merging import Tensors, stand_ins
from hwrt.llm.architectures.base import Architecture
from hwrt.llm.architectures.multimodal import keep_text_model
from hwrt.llm.architectures.qwen3_5 import Qwen35
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.tensor import StoredTensor, taken, transposed

_WITHOUT_A_HEAD = ("layers.", "embed_tokens.", "norm.")
"""How names start in an adapter that was trained on the model without its head."""


def arrange_for_decoder(architecture: Architecture, tensors: Tensors) -> Tensors:
    """Do to an adapter's tensors what the architecture does to those of safetensors files."""
    if not tensors:
        return {}
    path = next(iter(tensors.values())).path
    stacks = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, ExpertDeltas)}
    if stacks and _stores_experts_transposed(architecture, path):
        tensors = tensors | {name: transposed(tensor) for name, tensor in stacks.items()}
    arrangement = Arrangement(path, tensors, tensors.__getitem__)
    keep_text_model(arrangement)
    arrangement.rename_each(lambda name: f"model.{name}" if name.startswith(_WITHOUT_A_HEAD) else name)
    architecture.arrange_safetensors(arrangement)
    # In GGUF, Granite 4 without experts is a dense Granite, which does not know these names.
    arrangement.halve("shared_mlp.input_linear", "mlp.gate_proj", "mlp.up_proj")
    arrangement.rename({"shared_mlp.output_linear": "mlp.down_proj"})
    if isinstance(architecture, Qwen35) and architecture.linear_head_sharing == "tiled":
        _tile_heads(architecture, arrangement)
    return arrangement.tensors()


def _stores_experts_transposed(architecture: Architecture, path: Path) -> bool:
    """Whether an expert is (inputs, outputs) in transformers, as in gpt-oss. Its shape may not show it."""
    probe = stand_ins(path, {"model.layers.0.mlp.experts.down_proj": (1, 2, 4)})
    arrangement = Arrangement(path, probe, probe.__getitem__)
    architecture.arrange_safetensors(arrangement)
    return any(tensor.shape == (1, 4, 2) for tensor in arrangement.tensors().values())


def _tile_heads(model: Qwen35, tensors: Arrangement) -> None:
    """Reorder the value heads as llama.cpp's converter does: the first of each key head, then the second."""
    heads = np.arange(model.linear_num_value_heads).reshape(model.linear_num_key_heads, -1).T.reshape(-1)
    values = (heads[:, None] * model.linear_value_head_dim + np.arange(model.linear_value_head_dim)).reshape(
        -1
    )
    first_value = 2 * model.linear_num_key_heads * model.linear_key_head_dim
    channels = np.concatenate([np.arange(first_value), first_value + values])
    orders = dict.fromkeys(("in_proj_a", "in_proj_b", "dt_bias", "decay_rate"), (heads, 0))
    orders |= {
        "in_proj_qkv": (channels, 0),
        "conv": (channels, 1),
        "in_proj_z": (values, 0),
        "out_proj": (values, 1),
    }
    for part, (order, axis) in orders.items():
        tensors.change(f"linear_attn.{part}", partial(_reordered, order, axis))


def _reordered(order: Array, axis: int, tensor: StoredTensor) -> StoredTensor:
    tensor.require_shape(
        f"one with {len(order)} along axis {axis}", tensor.shape[axis : axis + 1] == order.shape
    )
    return taken(tensor, order, axis)
