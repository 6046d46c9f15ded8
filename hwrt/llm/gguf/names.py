"""What the architectures call the tensors of a GGUF file."""

import re
from collections.abc import Mapping

import numpy as np

from hwrt.llm.checkpoints.expert_weights import EXPERTS, ROUTER
from hwrt.llm.checkpoints.tensor import StoredTensor, taken

_GATED = ("gate", "up", "down")

USUAL_NAMES: Mapping[str, str] = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": ROUTER,
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _GATED},
    **{f"ffn_{part}_exps": f"{EXPERTS}.{part}_proj" for part in (*_GATED, "gate_up")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _GATED},
}
"""Names within a layer or outside the layers. Any ".weight" or ".bias" after one stays."""


def our_name(names: Mapping[str, str], name: str) -> str:
    return _translated(name, "blk", "model.layers", names)


def their_name(names: Mapping[str, str], name: str) -> str:
    return _translated(name, "model.layers", "blk", {ours: theirs for theirs, ours in names.items()})


def _translated(name: str, layers: str, new_layers: str, names: Mapping[str, str]) -> str:
    found = re.fullmatch(rf"{re.escape(layers)}\.(\d+)\.(.+)", name)
    before, rest = (f"{new_layers}.{found[1]}.", found[2]) if found else ("", name)
    stem, _, kind = rest.rpartition(".")
    return before + (names.get(rest) or (f"{names[stem]}.{kind}" if stem in names else rest))


def with_halves_paired(tensor: StoredTensor, head_size: int, rotated: int) -> StoredTensor:
    """Reorder queries or keys that were stored for rope to pair neighbours, so that it pairs halves."""
    is_cut_in_blocks = len(tensor.shape) == 1 and tensor.spec.dtype.block > 1
    fits = not (tensor.shape[0] % head_size or is_cut_in_blocks)
    tensor.require_shape(f"one of whole heads of {head_size} rows", fits)
    head = np.r_[0:rotated:2, 1:rotated:2, rotated:head_size]
    return taken(tensor, (np.arange(0, tensor.shape[0], head_size)[:, None] + head).reshape(-1))
