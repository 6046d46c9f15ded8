"""A GGUF file of random weights with the widths of Llama-3-8B, cut to a few layers, for timing only."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from make_gguf import add_shape, save

import hwrt
from hwrt.llm.architectures.llama import Llama

HIDDEN, INNER, HEADS, KV_HEADS, VOCABULARY, LAYERS = 4096, 14336, 32, 8, 128256, 3
MODEL = Llama.model_validate(
    {
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": 8192,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "rope_theta": 500_000.0,
    }
)
KINDS = {"q8_0": ("q8_0", "q8_0"), "q4_k_m": ("q4_k", "q6_k")}
"""The dtype of most matrices, and of those that are kept finer."""
DISTINCT_ROWS = 251


def matrices() -> Iterator[tuple[str, tuple[int, int], bool]]:
    """Each one's name and shape, and whether it is kept finer."""
    yield "token_embd", (VOCABULARY, HIDDEN), False
    yield "output", (VOCABULARY, HIDDEN), True
    for layer in range(LAYERS):
        keys, is_fine = HIDDEN // HEADS * KV_HEADS, layer % 2 == 1
        yield f"blk.{layer}.attn_q", (HIDDEN, HIDDEN), False
        yield f"blk.{layer}.attn_k", (keys, HIDDEN), False
        yield f"blk.{layer}.attn_v", (keys, HIDDEN), is_fine
        yield f"blk.{layer}.attn_output", (HIDDEN, HIDDEN), False
        yield f"blk.{layer}.ffn_gate", (INNER, HIDDEN), False
        yield f"blk.{layer}.ffn_up", (INNER, HIDDEN), False
        yield f"blk.{layer}.ffn_down", (HIDDEN, INNER), is_fine


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    """The bytes, one merge, and words that no text gives."""
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "ab"]
    tokens += [f"w{index}" for index in range(len(tokens), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def write(out: Path, kind: str) -> None:
    writer, random = gguf.GGUFWriter(out, "llama"), np.random.default_rng(0)
    add_shape(writer, MODEL)
    add_tokenizer(writer)
    norms = [f"blk.{layer}.{part}_norm" for layer in range(LAYERS) for part in ("attn", "ffn")]
    for name in ("output_norm", *norms):
        writer.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
    for name, (rows, columns), is_fine in matrices():
        dtype = KINDS[kind][is_fine]
        values = random.standard_normal((DISTINCT_ROWS, columns), np.float32) / math.sqrt(columns)
        records = hwrt.convert(values, dtype).view(np.uint8)[random.integers(DISTINCT_ROWS, size=rows)]
        writer.add_tensor(f"{name}.weight", records, raw_dtype=gguf.GGMLQuantizationType[dtype.upper()])
    save(writer)


def provide(name: str, folder: Path) -> Path:
    """The file of a name such as `wide-q8_0`, which is written if `folder` lacks it."""
    path = folder / f"{name}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_suffix(".partial"), name.split("-")[1])
        partial.replace(path)
    return path
