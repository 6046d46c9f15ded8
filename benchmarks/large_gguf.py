#!/usr/bin/env python3
"""Write a GGUF file of Qwen3-30B-A3B's whole shape in 4 bits, with random weights. It takes 17 GB.

large_gguf.py OUT
"""

import subprocess
import sys
from pathlib import Path

import random_gguf

NAME = "qwen3_30b.gguf"
LAYERS, HIDDEN, EXPERTS, EXPERT_WIDTH, VOCABULARY = 48, 2048, 128, 768, 151_936
HEADS, KV_HEADS, HEAD_SIZE = 32, 4, 128
EMBEDDING_SCALE = 2000
"""A token's embedding must outweigh what the layers add, or all tokens of a text choose the same experts."""

_SETTINGS = {
    "block_count": LAYERS,
    "context_length": 40_960,
    "embedding_length": HIDDEN,
    "feed_forward_length": 6144,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "expert_feed_forward_length": EXPERT_WIDTH,
}
_LAYER = {
    "attn_norm": [HIDDEN],
    "attn_q": [HEADS * HEAD_SIZE, HIDDEN],
    "attn_q_norm": [HEAD_SIZE],
    "attn_k": [KV_HEADS * HEAD_SIZE, HIDDEN],
    "attn_k_norm": [HEAD_SIZE],
    "attn_v": [KV_HEADS * HEAD_SIZE, HIDDEN],
    "attn_output": [HIDDEN, HEADS * HEAD_SIZE],
    "ffn_norm": [HIDDEN],
    "ffn_gate_inp": [EXPERTS, HIDDEN],
    "ffn_gate_exps": [EXPERTS, EXPERT_WIDTH, HIDDEN],
    "ffn_up_exps": [EXPERTS, EXPERT_WIDTH, HIDDEN],
    "ffn_down_exps": [EXPERTS, HIDDEN, EXPERT_WIDTH],
}
LAYOUT = {
    "settings": {"general.architecture": "qwen3moe"} | {f"qwen3moe.{k}": v for k, v in _SETTINGS.items()},
    "shapes": {
        "token_embd.weight": [VOCABULARY, HIDDEN],
        **{f"blk.{layer}.{name}.weight": shape for layer in range(LAYERS) for name, shape in _LAYER.items()},
        "output_norm.weight": [HIDDEN],
        "output.weight": [VOCABULARY, HIDDEN],
    },
}


def provide(folder: Path) -> Path:
    """The file, which a process of its own writes if `folder` lacks it."""
    if not (path := folder / NAME).exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, path], check=True)
    return path


def main(out: str) -> None:
    draft = Path(f"{out}.draft")
    try:
        random_gguf.write_layout(draft, LAYOUT, "q4_k_m", EMBEDDING_SCALE).rename(out)
    finally:
        draft.unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
