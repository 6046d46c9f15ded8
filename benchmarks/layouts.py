"""The layout of a GGUF file as plain data: its settings, and the names and shapes of its tensors.

A file of any family can be written from its layout with any values, and needs no conversion.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Shapes = Mapping[str, Sequence[int]]
Values = Callable[[str, Sequence[int]], tuple[NDArray[Any], gguf.GGMLQuantizationType | None]]
"""Gives a tensor's array from its name and shape, and its type if the array holds the bytes of blocks."""

_NUMBER = re.compile(r"(?<=\.)(\d+)(?=\.)")


def collapsed(shapes: Shapes) -> dict[str, list[int]]:
    """Name tensors of one shape that differ only in their numbers once, as in "blk.{0,2}.attn_q.weight"."""
    groups = defaultdict[tuple[Any, ...], list[list[str]]](list)
    for name, shape in sorted(shapes.items()):
        pieces = _NUMBER.split(name)
        groups[tuple(pieces[::2]), tuple(shape)].append(pieces[1::2])
    patterns = {}
    for (texts, shape), numbers in groups.items():
        choices = ["{" + ",".join(dict.fromkeys(column)) + "}" for column in zip(*numbers, strict=True)]
        patterns["".join(itertools.chain(*zip(texts, [*choices, ""], strict=True)))] = list(shape)
    assert expanded(patterns).keys() == shapes.keys()
    return patterns


def expanded(patterns: Shapes) -> dict[str, Sequence[int]]:
    return {
        "".join(pieces): shape
        for pattern, shape in patterns.items()
        for pieces in itertools.product(*(piece.split(",") for piece in re.split("[{}]", pattern)))
    }


def read(path: Path) -> dict[str, Any]:
    """Return a file's layout, without its tokenizer and its description."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    settings = {
        key: field.contents() for key, field in reader.fields.items() if key.startswith(f"{architecture}.")
    }
    return {
        "settings": {"general.architecture": architecture} | settings,
        "shapes": collapsed({tensor.name: tensor.shape[::-1].tolist() for tensor in reader.tensors}),
    }


def write(path: Path, layout: Mapping[str, Any], values: Values) -> Path:
    """Write a file without a tokenizer. A setting that is None is left out."""
    writer = _writer(path, layout)
    for name, shape in expanded(layout["shapes"]).items():
        array, block_type = values(name, shape)
        writer.add_tensor(name, array, raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stream(
    path: Path,
    layout: Mapping[str, Any],
    type_of: Callable[[str, Sequence[int]], gguf.GGMLQuantizationType],
    values: Callable[[str, Sequence[int]], NDArray[Any]],
) -> Path:
    """Write such a file with one tensor in memory at a time. For that, their types must be known first."""
    writer, shapes = _writer(path, layout), expanded(layout["shapes"])
    for name, shape in shapes.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind := type_of(name, shape))
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        writer.write_tensor_data(values(name, shape))
    writer.close()
    return path


def _writer(path: Path, layout: Mapping[str, Any]) -> gguf.GGUFWriter:
    settings, shapes = dict(layout["settings"]), expanded(layout["shapes"])
    architecture = settings.pop("general.architecture")
    settings |= {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": shapes["token_embd.weight"][0]}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    return writer
