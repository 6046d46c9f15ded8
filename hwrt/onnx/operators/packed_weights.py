"""Operators on weights that are packed in a few bits each, with a scale for each block."""

from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.products import turned
from hwrt.onnx.operators.quantization import FLOAT32, dequantize, on_device
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.tensors import limits_of
from hwrt.onnx.values import (
    Value,
    add,
    apply,
    axis_of,
    cast,
    dtype_of,
    full,
    is_float,
    less,
    matmul,
    multiply,
    padded,
    remembered,
    reshape,
    sliced,
    subtract,
    take,
    where,
)

Bits = Literal[2, 4, 8]

_NO_BIAS = np.zeros((), np.float32)
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_CODEBOOKS = (
    np.concatenate([_FP4, -_FP4]),
    # NF4: the quantiles of the normal distribution that QLoRA's paper lists.
    np.array(
        [
            *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
            *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
        ]
    ),
)
_PAIRS = [np.stack([np.repeat(x, 16), np.tile(x, 16)], 1).astype(np.float32) for x in _CODEBOOKS]
"""For each codebook, the two values of each byte. The high four bits come first."""


def _unpacked(packed: Value, bits: int, count: int) -> Value:
    """Return the first `count` integers of each row of bytes, whose lowest bits come first."""
    if bits < 8:
        places = (1 << np.arange(0, 8, bits)).astype(np.uint8)
        fields = apply(bricks.FloorDivide(), reshape(packed, (*packed.shape, 1)), places)
        fields = apply(bricks.BitwiseAnd(), fields, (1 << bits) - 1)
        packed = reshape(fields, (*packed.shape[:-1], packed.shape[-1] * len(places)))
    require(packed.shape[-1] >= count, "a packed tensor is too short")
    return sliced(packed, packed.ndim - 1, slice(count))


def _zero_points(packed: Value, bits: int, outputs: int, blocks: int) -> Value:
    """Return packed zero points as float16, which holds them exactly, or as one value if all are equal."""
    rows = reshape(packed, (outputs, -(-blocks * bits // 8)))
    if not isinstance(rows, np.ndarray):
        return cast(_unpacked(rows, bits, blocks), FLOAT32)
    fields = rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    zeros = fields.reshape(outputs, -1)[:, :blocks].astype(np.float16)
    return zeros[0, 0, ...].copy() if zeros.min() == zeros.max() else zeros


@operator("com.microsoft.MatMulNBits")
def packed_product(
    x: Value,
    weight: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """Only at an `accuracy_level` of 4 may `x` be rounded, to int8."""
    require(block_size >= 16 and block_size.bit_count() == 1, "block_size must be a power of two from 16")
    require(x.shape[-1:] == (K,), f"the rows of its first input must have {K} values")
    bias = np.broadcast_to(_NO_BIAS, (N,)) if bias is None else bias
    if not weight.size:
        return add(full((*x.shape[:-1], N), 0, x), bias)
    blocks = -(-K // block_size)
    weight, scales = reshape(weight, (N, blocks * block_size * bits // 8)), reshape(scales, (N, blocks))
    if zeros is None:
        zeros = np.array(1 << bits - 1, np.float32)
    else:
        zeros = (
            reshape(zeros, (N, blocks))
            if is_float(zeros)
            else remembered(_zero_points, zeros, bits, N, blocks)
        )
    assert zeros is not None
    if groups is None or (
        isinstance(groups, np.ndarray) and np.array_equal(groups, np.arange(groups.size) // block_size)
    ):
        return apply(
            bricks.PackedLinear(bits, block_size, accuracy_level == 4), x, weight, scales, zeros, bias
        )
    # Each input names its block, so the weights are made floats for the length of this step.
    groups = sliced(groups, 0, slice(K))
    steps = cast(_unpacked(on_device(bricks.Reshape(weight.shape), weight), bits, K), FLOAT32)
    centres = zeros if zeros.size == 1 else on_device(bricks.Take(1), zeros, groups)
    floats = multiply(subtract(steps, centres), on_device(bricks.Take(1), scales, groups))
    return add(matmul(x, turned(floats)), bias)


@operator("com.microsoft.MatMulBnb4")
def codebook_product(
    x: Value,
    weight: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Flag,
    training_mode: Flag = 0,
    transB: Flag = 1,
) -> Value:
    """The weights are made floats for the length of this step."""
    require(block_size > 0 and scales.size == -(-N * K // block_size), "it needs a scale for each block")
    values = reshape(on_device(bricks.Take(0), _PAIRS[quant_type], weight), (2 * weight.size,))
    values = padded(values, 0, 0, scales.size * block_size - values.size)
    floats = multiply(reshape(values, (scales.size, block_size)), reshape(scales, (scales.size, 1)))
    floats = reshape(sliced(reshape(floats, (floats.size,)), 0, slice(N * K)), (N, K))
    return matmul(x, turned(floats) if transB else floats)


@operator("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are read become floats. An index out of range gives zeros."""
    axis, blocked = axis_of(gather_axis, table.ndim), axis_of(quantize_axis, table.ndim)
    require(block_size > 0 and scales.ndim == table.ndim, "it needs a block size, and a scale for each block")
    size, is_packed = table.shape[axis], dtype_of(table) == np.uint8 and not limits_of(dtype_of(table))
    require(not is_packed or bits == 8 or axis not in (blocked, table.ndim - 1), "it gathers within bytes")
    is_inside = apply(bricks.LogicalAnd(), less(indices, size), less(-size - 1, indices))
    indices = apply(bricks.Remainder(), indices, size)
    entries = apply(bricks.FloorDivide(), indices, block_size) if axis == blocked else indices
    values, factors = take(table, indices, axis), take(scales, entries, axis)
    if zeros is None:
        centres = full(factors.shape, 1 << bits - 1 if is_packed else 0, values)
    else:
        centres = take(zeros, entries, axis)
    if is_packed and bits < 8:
        values = _unpacked(values, bits, values.shape[-1] * 8 // bits)
        centres = centres if zeros is None else _unpacked(centres, bits, factors.shape[-1])
    if axis == blocked:
        result = multiply(subtract(cast(values, FLOAT32), cast(centres, FLOAT32)), factors)
    else:
        moved = blocked + (indices.ndim - 1) * (blocked > axis)
        result = dequantize(values, factors, centres, axis=moved, block_size=block_size)
    return where(reshape(is_inside, (*indices.shape, *[1] * (table.ndim - axis - 1))), result, 0.0)
