"""What ONNX Runtime's optimiser makes of activations, normalisations and products.

Each is written in the steps that it replaced, which hwrt's own fusion joins again.
"""

from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import clip, swish
from hwrt.onnx.operators.normalization import group_norm, inverse_root_mean_square, layer_norm, rms_norm
from hwrt.onnx.operators.products import gemm, turned
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import OPERATORS, Flag, Refused, Type, operator
from hwrt.onnx.operators.windows import AutoPad, conv
from hwrt.onnx.values import (
    Indices,
    Ints,
    Value,
    add,
    along,
    apply,
    as_matrix,
    axis_of,
    cast,
    equal,
    full,
    matmul,
    multiply,
    reshape,
    sliced,
    transpose,
)

Activation = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "ParametricSoftplus",
    "Relu",
    "ScaledTanh",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)


def _plus(x: Value, *others: Value | None) -> Value:
    for other in others:
        x = x if other is None else add(x, other)
    return x


@operator("com.microsoft.Gelu")
@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return apply(bricks.Gelu(), _plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return apply(bricks.Gelu("tanh"), _plus(x, bias))


@operator("com.microsoft.GemmFastGelu")
def product_with_fast_gelu(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return fast_gelu(matmul(x, weight), bias)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    x, half = add(x, bias), x.shape[-1] // 2
    return multiply(sliced(x, x.ndim - 1, slice(half)), bias_gelu(sliced(x, x.ndim - 1, slice(half, None))))


@operator("com.microsoft.BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return _plus(x, bias, skip)


@operator("com.microsoft.GatedAdd")
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Refused = None) -> Value:
    return add(x, multiply(y, gate))


@operator("com.microsoft.BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: Flag, axis: int = 1) -> Value:
    """Neighbouring rows share a row of the bias if `is_inner_broadcast`. Otherwise its rows take turns."""
    rows, width = as_matrix(x, axis_of(axis, x.ndim)).shape
    own = bias.size // max(width, 1)
    require(own and rows % own == 0, "the bias does not broadcast to the rows")
    shapes = ((own, rows // own), (own, 1)) if is_inner_broadcast else ((rows // own, own), (1, own))
    scores = add(reshape(x, (*shapes[0], width)), reshape(bias, (*shapes[1], width)))
    return reshape(apply(bricks.Softmax(), scores), x.shape)


@operator("com.microsoft.TransposeMatMul")
@operator("com.microsoft.FusedMatMul")
def fused_matrix_product(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Value:
    def arranged(x: Value, moves_batch: int, turns: int) -> Value:
        x = transpose(x, (*range(1, x.ndim - 1), 0, x.ndim - 1)) if moves_batch else x
        return turned(x) if turns and x.ndim > 1 else x

    result = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else multiply(result, alpha)


def _activated(x: Value, activation: Activation, **attributes: float | None) -> Value:
    if not activation:
        return x
    function = OPERATORS[activation]
    given = {name: value for name, value in attributes.items() if value is not None}
    result: Value = function.function(x, **{name: given[name] for name in given.keys() & function.attributes})
    return result


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        result, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    result = conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    result = _plus(result, residual)
    if activation == "Clip":
        return clip(result, *(np.array(limit, np.float32) for limit in activation_params))
    return _activated(result, activation, **dict(zip(("alpha", "beta"), activation_params, strict=False)))


@operator("com.microsoft.NhwcConv")
def channels_last_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    x, weight = _channels_first(x), _channels_first(weight)
    return _channels_last(
        conv(
            x,
            weight,
            bias,
            auto_pad=auto_pad,
            dilations=dilations,
            group=group,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )
    )


def _channels_first(x: Value) -> Value:
    return transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _channels_last(x: Value) -> Value:
    return transpose(x, (0, *range(2, x.ndim), 1))


@operator("SimplifiedLayerNormalization", outputs=2)
def simplified_layer_norm(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Type = _FLOAT32,
    outputs: int,
) -> tuple[Value, ...]:
    result = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return (
        (result,) if outputs == 1 else (result, cast(inverse_root_mean_square(x, axis, epsilon), stash_type))
    )


@operator("com.microsoft.SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Value, ...]:
    summed = _plus(x, bias, skip)
    results = layer_norm(summed, scale, shift, epsilon=epsilon, outputs=outputs)
    return results if outputs == 1 else (*results, summed)


@operator("com.microsoft.SkipSimplifiedLayerNormalization", outputs=4)
def skip_simplified_layer_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12, outputs: int
) -> tuple[Value, ...]:
    summed = _plus(x, bias, skip)
    result, *factor = simplified_layer_norm(summed, scale, epsilon=epsilon, outputs=outputs)
    return (result, full(factor[0].shape, 0, factor[0]), *factor, summed) if factor else (result,)


@operator("com.microsoft.EmbedLayerNormalization", outputs=3)
def embed_layer_norm(
    ids: Indices,
    segments: Indices | None,
    words: Value,
    places: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Indices | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> tuple[Value, ...]:
    """Return the normalised embeddings, each row's count of unmasked tokens, and the embeddings' sum."""
    batch, tokens = ids.shape
    require(positions is not None or tokens <= places.shape[0], f"it has only {places.shape[0]} positions")
    placed = (
        sliced(places, 0, slice(tokens))
        if positions is None
        else apply(bricks.Embedding(), positions, places)
    )
    summed = add(apply(bricks.Embedding(), ids, words), placed)
    if segments is not None and segment_table is not None:
        summed = add(summed, apply(bricks.Embedding(), segments, segment_table))
    lengths = full((batch,), 0, np.zeros((), _INT32)) if mask is None else total(equal(mask, 1), (1,), False)
    return apply(bricks.LayerNorm(epsilon), summed, scale, shift), cast(lengths, _INT32), summed


@operator("com.microsoft.GroupNorm")
def fused_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    activation: Flag,
    groups: int,
    channels_last: Flag = 1,
    epsilon: float = 1e-5,
) -> Value:
    x = _channels_first(x) if channels_last else x
    result = group_norm(x, scale, shift, num_groups=groups, epsilon=epsilon, opset=21)
    result = apply(bricks.Silu(), result) if activation else result
    return _channels_last(result) if channels_last else result


@operator("com.microsoft.SkipGroupNorm", outputs=2)
def skip_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: Flag,
    groups: int,
    channels_last: Flag = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    if skip.ndim == 2:
        ones = (1,) * (x.ndim - 2)
        skip = reshape(skip, (skip.shape[0], *ones, skip.shape[1]) if channels_last else (*skip.shape, *ones))
    summed = _plus(x, skip, bias if bias is None or channels_last else along(bias, 1, x.ndim))
    return fused_group_norm(
        summed,
        scale,
        shift,
        activation=activation,
        groups=groups,
        channels_last=channels_last,
        epsilon=epsilon,
    ), summed
