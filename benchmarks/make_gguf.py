#!/usr/bin/env python3
"""Write a Hugging Face checkpoint of any architecture that hwrt has as a GGUF file that llama.cpp loads.

    make_gguf.py MODEL OUT.gguf [TYPE]

MODEL is a hub name or a folder. TYPE is f32, f16, bf16 or q8_0 (the default), or one that llama.cpp's own
quantizer writes, such as q4_0 or q4_k_m, which needs llama-cpp-python.
It knows the tokenizers of SmolLM2, Granite 3 and Qwen3 only.
"""

import ctypes
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

import hwrt
from hwrt.llm.architectures.rope import RopeSettings
from hwrt.llm.checkpoints.checkpoint import Folder
from hwrt.llm.hub import locate

# Each model_type's name in GGUF, and that of the way in which its tokenizer cuts words.
FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
    "qwen3": (gguf.MODEL_ARCH.QWEN3, "qwen2"),
    "qwen3_moe": (gguf.MODEL_ARCH.QWEN3MOE, "qwen2"),
}
STORED = ("F32", "F16", "BF16", "Q8_0")

# The files on which hwrt is compared with llama.cpp are named MODEL-TYPE.
MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
COMPARED = ("135m-q8_0", "360m-q8_0", "granite-q8_0", "360m-q4_0", "granite-q4_k_m")
FOLDER = Path(__file__).parents[1] / "build" / "gguf"


def pair_rotary_rows(weight: np.ndarray, head_size: int) -> np.ndarray:
    """GGUF rotates neighbouring rows of a head; the hub's layout rotates its two halves."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)


def tensors(checkpoint: Folder, family: gguf.MODEL_ARCH) -> Iterator[tuple[str, np.ndarray]]:
    model = checkpoint.architecture
    names = gguf.get_tensor_name_map(family, model.num_hidden_layers)
    pairs_neighbours = family in (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE_MOE)
    for key, stored in sorted(checkpoint.list_tensors().items(), key=lambda item: (item[1].name, item[0])):
        value = stored.read(range(stored.shape[0])).astype(np.float32)
        if pairs_neighbours and key.endswith(("q_proj.weight", "k_proj.weight")):
            value = pair_rotary_rows(value, model.head_size)
        name = names.get_name(key.replace("mlp.router", "mlp.gate"), try_suffixes=(".weight",))
        if name is None:
            raise SystemExit(f"GGUF has no name for the tensor {key}")
        yield name, value
    if (rope := model.rope_parameters).rope_type == "llama3":
        unscaled = RopeSettings(rope_theta=rope.rope_theta)
        yield "rope_freqs.weight", unscaled.frequencies(model.head_size) / rope.frequencies(model.head_size)


def add_shape(writer: gguf.GGUFWriter, model: Any) -> None:
    writer.add_block_count(model.num_hidden_layers)
    writer.add_context_length(model.max_position_embeddings)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(model.intermediate_size)
    writer.add_head_count(model.num_attention_heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_freq_base(model.rope_parameters.rope_theta)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_layer_norm_rms_eps(model.rms_norm_eps)
    writer.add_vocab_size(model.vocab_size)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(model.num_experts_per_tok)
    if writer.arch == "qwen3moe":
        writer.add_expert_feed_forward_length(model.moe_intermediate_size)
    if writer.arch == "granitemoe":
        writer.add_attention_scale(model.attention_multiplier)
        writer.add_embedding_scale(model.embedding_multiplier)
        writer.add_residual_scale(model.residual_multiplier)
        writer.add_logit_scale(model.logits_scaling)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre_tokenizer: str, size: int) -> None:
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    known = {id: (token, gguf.TokenType.NORMAL) for token, id in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        known[token["id"]] = token["content"], kind
    tokens, types = zip(
        *(known.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(size)), strict=True
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def draft(
    folder: Path,
    out: Path,
    encode: Callable[[str, np.ndarray], tuple[np.ndarray, GGMLQuantizationType]],
    part_tensors: int = 0,
) -> gguf.GGUFWriter:
    """The file, yet to be saved. `encode` gives each matrix its type, and `part_tensors` cuts it in parts."""
    checkpoint = Folder(folder)
    family, pre_tokenizer = FAMILIES[json.loads((folder / "config.json").read_bytes())["model_type"]]
    writer = gguf.GGUFWriter(out, gguf.MODEL_ARCH_NAMES[family], split_max_tensors=part_tensors)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, checkpoint.architecture)
    add_tokenizer(writer, folder, pre_tokenizer, checkpoint.architecture.vocab_size)
    for name, value in tensors(checkpoint, family):
        if value.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, value)
        else:
            data, dtype = encode(name, value)
            writer.add_tensor(name, data, raw_dtype=dtype)
    return writer


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def file_type(kind: str) -> gguf.LlamaFileType:
    return gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]


def convert(folder: Path, out: Path, kind: str) -> None:
    dtype = GGMLQuantizationType[kind]
    writer = draft(folder, out, lambda name, value: (gguf.quantize(value, dtype), dtype))
    writer.add_file_type(file_type(kind))
    save(writer)


def requantize(source: Path, out: Path, kind: str) -> None:
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = file_type(kind)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(params)):
        raise SystemExit(f"llama.cpp could not quantize {source} to {kind}")


def main(model: str, out: str, kind: str = "q8_0") -> None:
    folder, kind = locate(model, None, hwrt.Config.load(), progress=True), kind.upper()
    if kind in STORED:
        convert(folder, Path(out), kind)
        return
    with tempfile.TemporaryDirectory() as scratch:
        half = Path(scratch, "f16.gguf")
        convert(folder, half, "F16")
        requantize(half, Path(out), kind)


def provide(name: str, folder: Path) -> Path:
    """The file of that name, which a process of its own writes if `folder` lacks it."""
    path, (model, kind) = folder / f"{name}.gguf", name.split("-")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        subprocess.run([sys.executable, __file__, MODELS[model], partial, kind], check=True)
        partial.replace(path)
    return path


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
