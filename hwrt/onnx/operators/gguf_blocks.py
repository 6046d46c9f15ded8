"""`DequantizePacked`, which reads GGUF's block formats. The host decodes a weight once, at load."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from hwrt import Array, DType
from hwrt.bricks import require
from hwrt.onnx.operators.registry import Type, operator
from hwrt.onnx.values import Ints, Known, Value

Format = Literal[
    "gguf:iq4_nl",
    "gguf:iq4_xs",
    "gguf:mxfp4",
    "gguf:q2_k",
    "gguf:q3_k",
    "gguf:q4_0",
    "gguf:q4_1",
    "gguf:q4_k",
    "gguf:q5_0",
    "gguf:q5_1",
    "gguf:q5_k",
    "gguf:q6_k",
    "gguf:q8_0",
    "gguf:q8_1",
    "gguf:q8_k",
]

_FLOAT32 = np.dtype(np.float32)
_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
_TWICE_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


@operator("DequantizePacked", on_host=1 << 12)
def dequantize_packed(x: Known, *, format: Format, shape: Ints, output_dtype: Type = _FLOAT32) -> Value:
    name = format.removeprefix("gguf:")
    values, size, decode = _DECODERS.get(name) or _decoder_of(DType.of(name))
    require(shape and min(shape) >= 0 and shape[-1] % values == 0, f"a row must be blocks of {values} values")
    needed = math.prod(shape) // values * size
    require(x.dtype == np.uint8 and x.shape == (needed,), f"it needs a vector of {needed:,} bytes")
    if not needed:
        return np.zeros(shape, output_dtype)
    return decode(np.ascontiguousarray(x).reshape(-1, size)).reshape(shape).astype(output_dtype, copy=False)


Decoder = tuple[int, int, Callable[[Array], Array]]
"""The values and the bytes of a block, and a function from rows of bytes to rows of values."""


def _decoder_of(dtype: DType) -> Decoder:
    decode = dtype.decode
    assert decode is not None
    return dtype.block, dtype.storage.itemsize, lambda blocks: decode(blocks.view(dtype.storage)[:, 0])


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Return the lowest fields of each `run` of bytes, then their next fields, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return np.asarray(fields.reshape(len(packed), -1), np.int8)


def _q4_1(blocks: Array) -> Array:
    return np.asarray(_half(blocks, 0) * _fields(blocks[:, 4:], 4, 16) + _half(blocks, 2))


def _q5_1(blocks: Array) -> Array:
    levels = _fields(blocks[:, 8:], 4, 16) + 16 * _fields(blocks[:, 4:8], 1, 1)
    return np.asarray(_half(blocks, 0) * levels + _half(blocks, 2))


def _mxfp4(blocks: Array) -> Array:
    return np.asarray(
        np.ldexp(_TWICE_FP4[_fields(blocks[:, 1:], 4, 16)], blocks[:, :1].astype(np.int32) - 128)
    )


def _iq4_xs(blocks: Array) -> Array:
    scales = _half(blocks, 0) * (_fields(blocks[:, 4:8], 4, 1) + 16 * _fields(blocks[:, 2:4], 2, 1) - 32)
    return np.asarray(scales.repeat(32, 1) * _IQ4_LEVELS[_fields(blocks[:, 8:], 4, 16)])


def _q2_k(blocks: Array) -> Array:
    scales, offsets = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
    return np.asarray(scales.repeat(16, 1) * _fields(blocks[:, 16:80], 2, 32) - offsets.repeat(16, 1))


def _q3_k(blocks: Array) -> Array:
    scales = _fields(blocks[:, 96:104], 4, 8) + 16 * _fields(blocks[:, 104:108], 2, 4) - 32
    levels = _fields(blocks[:, 32:96], 2, 32) + 4 * _fields(blocks[:, :32], 1, 32) - 4
    return np.asarray((_half(blocks, 108) * scales).repeat(16, 1) * levels)


_DECODERS: dict[str, Decoder] = {
    "iq4_nl": (32, 18, lambda blocks: _half(blocks, 0) * _IQ4_LEVELS[_fields(blocks[:, 2:], 4, 16)]),
    "iq4_xs": (256, 136, _iq4_xs),
    "mxfp4": (32, 17, _mxfp4),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_1": (32, 20, _q4_1),
    "q5_1": (32, 24, _q5_1),
    "q8_1": (32, 36, lambda blocks: _half(blocks, 0) * blocks[:, 4:].view(np.int8)),
    "q8_k": (256, 292, lambda blocks: blocks[:, :4].view("<f4") * blocks[:, 4:260].view(np.int8)),
}
"""The formats that are not among hwrt's dtypes."""
