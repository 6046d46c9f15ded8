"""GGUF files of random weights with the widths of real models, cut to a few layers, for timing only.

family_widths.json has the layout that llama.cpp's converter gives each. DeepSeek-V3 keeps 32 of its experts.
"""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import layouts
import numpy as np

import hwrt

LAYOUTS = json.loads(Path(__file__).with_name("family_widths.json").read_text())
KINDS = {"q8_0": ("q8_0", "q8_0"), "q4_k_m": ("q4_k", "q6_k")}
"""The dtype of most matrices, and of those that are kept finer."""
DISTINCT_ROWS = 251

_FINER = re.compile(r"output\.|blk\.\d*[13579]\.(attn_v|ffn_down)\.")
_IN_FLOAT32 = re.compile(r"gate_inp|conv1d|conv\.conv|bias")


def _type(kind: str, name: str, shape: Sequence[int]) -> gguf.GGMLQuantizationType:
    if len(shape) == 1 or _IN_FLOAT32.search(name):
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType[KINDS[kind][bool(_FINER.match(name))].upper()]


def _values(
    kind: str, embedding_scale: float, random: np.random.Generator, name: str, shape: Sequence[int]
) -> hwrt.Array:
    if _IN_FLOAT32.search(name):
        scale = 0.001 if name.endswith("bias") else 1 / math.sqrt(shape[-1])
        return random.standard_normal(shape, np.float32) * np.float32(scale)
    if len(shape) == 1:
        return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)
    rows = random.standard_normal((DISTINCT_ROWS, shape[-1]), np.float32) / math.sqrt(shape[-1])
    if name == "token_embd.weight":
        rows *= embedding_scale
    records = hwrt.convert(rows, _type(kind, name, shape).name.lower()).view(np.uint8)
    return records[random.integers(DISTINCT_ROWS, size=shape[:-1])]


def write_layout(path: Path, layout: Mapping[str, Any], kind: str, embedding_scale: float = 1) -> Path:
    """Write a file of any layout and size, in one of `KINDS`."""
    values = functools.partial(_values, kind, embedding_scale, np.random.default_rng(0))
    return layouts.stream(path, layout, functools.partial(_type, kind), values)


def write(name: str, folder: Path) -> Path:
    """Write the file of a name such as `qwen2-q8_0`."""
    family, kind = name.split("-")
    return write_layout(folder / f"{name}.gguf", LAYOUTS[family], kind)
