"""MXFP4 in safetensors files: blocks of 32 four-bit floats that share a power of two.

A weight `name` is stored as `name_blocks`, which is (..., blocks, 16) bytes with two neighbouring values in
each, the first in the low half, and as `name_scales`, which is each block's exponent plus 127.
"""

import numpy as np

from hwrt import Array, DType
from hwrt.llm.checkpoints.arrangement import Arrangement
from hwrt.llm.checkpoints.tensor import Derived, StoredTensor

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([_VALUES[np.arange(256) % 16], _VALUES[np.arange(256) // 16]], -1)
"""The two values of each byte."""


def decode_mxfp4(tensors: Arrangement) -> None:
    """Replace the blocks and scales of each weight by `name.weight`, which is held as Q8_0."""
    for name in tensors.stored_names():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            tensors.join(f"{stem}.weight", [name, f"{stem}_scales"], _decoded)


def _decoded(blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    scales.require_shape("that of bytes for each block", len(scales.shape) > 1 and scales.holds_bytes)
    blocks.require_shape(
        f"{(*scales.shape, 16)} bytes", blocks.shape == (*scales.shape, 16) and blocks.holds_bytes
    )
    shape = (*scales.shape[:-1], 32 * scales.shape[-1])

    def compute(rows: range) -> Array:
        values = _PAIRS[blocks.read(rows)].reshape(len(rows), *scales.shape[1:], 32)
        with np.errstate(over="ignore"):
            np.ldexp(values, scales.read(rows).astype(np.int32)[..., None] - 127, out=values)
        return values.reshape(len(rows), *shape[1:])

    return Derived(blocks.name, blocks.path, shape, DType.of("q8_0"), compute, "MXFP4")
