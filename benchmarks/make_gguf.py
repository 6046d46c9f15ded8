#!/usr/bin/env python3
"""Write a Hugging Face llama or granitemoe checkpoint as a GGUF file that llama.cpp loads.

    make_gguf.py MODEL OUT.gguf [q8_0|f16|q4_0|q4_k_m]

MODEL is a hub name or a folder. Needs gguf, safetensors, ml_dtypes and huggingface_hub;
the 4-bit types also need llama-cpp-python, whose own quantizer writes them.
It knows the tokenizers of SmolLM2 and Granite 3 only.
"""

import ctypes
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

ARCHES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
}
STORED = {
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
}
REQUANTIZED = {"q4_0": gguf.LlamaFileType.MOSTLY_Q4_0, "q4_k_m": gguf.LlamaFileType.MOSTLY_Q4_K_M}


def pair_rotary_rows(weight: np.ndarray, heads: int) -> np.ndarray:
    """GGUF rotates neighbouring rows of a head; the hub's layout rotates its two halves."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)


def tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(ARCHES[config["model_type"]][0], config["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "np") as file:
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            value = file.get_tensor(key).astype(np.float32)
            if key.endswith("input_linear.weight"):
                gate, up = np.split(value, 2, axis=1)
                layer = key.split(".")[2]
                yield f"blk.{layer}.ffn_gate_exps.weight", gate
                yield f"blk.{layer}.ffn_up_exps.weight", up
                continue
            if key.endswith("q_proj.weight"):
                value = pair_rotary_rows(value, config["num_attention_heads"])
            if key.endswith("k_proj.weight"):
                value = pair_rotary_rows(value, config["num_key_value_heads"])
            name = names.get_name(key, try_suffixes=(".weight",))
            if name is None:
                raise SystemExit(f"GGUF has no name for the tensor {key}")
            yield name, value


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre_tokenizer: str) -> None:
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    vocabulary = spec["model"]["vocab"] | added
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)


def convert(folder: Path, out: Path, kind: str) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    dtype, file_type = STORED[kind]
    writer = gguf.GGUFWriter(out, config["model_type"])
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, config)
    add_tokenizer(writer, folder, ARCHES[config["model_type"]][1])
    for name, value in tensors(folder, config):
        if value.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, value)
        else:
            writer.add_tensor(name, gguf.quantize(value, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def requantize(source: Path, out: Path, kind: str) -> None:
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = REQUANTIZED[kind]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(params)):
        raise SystemExit(f"llama.cpp could not quantize {source} to {kind}")


def main(model: str, out: str, kind: str = "q8_0") -> None:
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    if kind in STORED:
        convert(folder, Path(out), kind)
        return
    with tempfile.TemporaryDirectory() as scratch:
        half = Path(scratch, "f16.gguf")
        convert(folder, half, "f16")
        requantize(half, Path(out), kind)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
