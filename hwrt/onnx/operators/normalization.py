"""Operators that rescale values by sums over their row or their channel."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import l1, l2, mean
from hwrt.onnx.operators.registry import Flag, Type, operator
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    along,
    apply,
    as_matrix,
    axes_of,
    axis_of,
    cast,
    counting,
    divide,
    dtype_of,
    equal,
    multiply,
    padded,
    reshape,
    sliced,
    subtract,
    typed_as,
    where,
    widened,
)

_FLOAT32 = np.dtype(np.float32)


def _by_row(name: str, function: Callable[[Value, int], Value]) -> None:
    @operator(name)
    def by_row(x: Value, *, axis: int | None = None, opset: int) -> Value:
        """Before opset 13 a row is all the axes from `axis` on."""
        axis = axis_of((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
        if axis == x.ndim - 1:
            return function(x, -1)
        return reshape(function(as_matrix(x, axis), -1), x.shape) if opset < 13 else function(x, axis)


def _hardmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    places = along(counting(x.shape[axis]), axis % x.ndim, x.ndim)
    return cast(equal(apply(bricks.Argmax(axis, True), x), places), dtype_of(x))


_by_row("Softmax", lambda x, axis: apply(bricks.Softmax(axis), x))
_by_row("LogSoftmax", lambda x, axis: apply(bricks.LogSoftmax(axis), x))
_by_row("Hardmax", _hardmax)


@operator("BatchNormalization", outputs=3)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
    opset: int,
    outputs: int,
) -> tuple[Value, ...]:
    """In training it uses the batch's own statistics, which is also how some models standardise weights.

    Before opset 14 it trains if it has more than one output.
    """
    require(training_mode or outputs == 1 or opset < 14, "it gives running statistics only in training")
    images = reshape(x, (x.size, 1)) if x.ndim == 1 else x
    running = []
    if training_mode or outputs > 1:
        axes, before = (0, *range(2, images.ndim)), (centre, variance)
        centre = mean(images, axes, False)
        variance = mean(apply(bricks.Square(), subtract(images, along(centre, 1, images.ndim))), axes, False)
        pairs = zip(before, (centre, variance), strict=True)
        running = [
            typed_as(add(multiply(old, momentum), multiply(new, 1 - momentum)), old) for old, new in pairs
        ]
    result = apply(bricks.BatchNorm(epsilon), images, centre, variance, scale, bias)
    return reshape(typed_as(result, x), x.shape), *running


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Type = _FLOAT32,
    outputs: int,
) -> tuple[Value, ...]:
    given, x = x, widened(x, stash_type)
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    row, affine = x.shape[axes[0] :], [scale] if bias is None else [scale, bias]
    if all(each.shape == row for each in affine):
        result = apply(bricks.LayerNorm(epsilon), x, *affine)
    else:
        result = multiply(apply(bricks.LayerNorm(epsilon, row), x), scale)
        result = result if bias is None else add(result, bias)
    if outputs == 1:
        return (typed_as(result, given),)
    centre = mean(x, axes, True)
    factor = inverse_root_mean_square(subtract(x, centre), axis, epsilon)
    return typed_as(result, given), cast(centre, stash_type), cast(factor, stash_type)


@operator("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Type = _FLOAT32
) -> Value:
    x = widened(x, stash_type)
    if scale.shape == x.shape[axis_of(axis, x.ndim) :] == x.shape[-1:]:
        return typed_as(apply(bricks.RmsNorm(epsilon), x, scale), scale)
    return typed_as(multiply(multiply(x, inverse_root_mean_square(x, axis, epsilon)), scale), scale)


def inverse_root_mean_square(x: Value, axis: int, epsilon: float) -> Value:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    return apply(bricks.Rsqrt(), add(mean(apply(bricks.Square(), x), axes, True), epsilon))


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _by_channel(apply(bricks.LayerNorm(epsilon, x.shape[2:]), x), scale, bias)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Type = _FLOAT32,
    opset: int,
) -> Value:
    """Before opset 21 the scale and the bias are by group."""
    require(num_groups > 0 and x.shape[1] % num_groups == 0, f"the channels are not {num_groups} groups")
    groups = reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    groups = typed_as(apply(bricks.LayerNorm(epsilon), widened(groups, stash_type)), x)
    if opset < 21 and scale.size == num_groups:
        return reshape(_by_channel(groups, scale, bias), x.shape)
    return _by_channel(reshape(groups, x.shape), scale, bias)


def _by_channel(x: Value, scale: Value, bias: Value) -> Value:
    require(scale.shape == bias.shape == x.shape[1:2], "it needs a scale and a bias for each channel")
    return add(multiply(x, along(scale, 1, x.ndim)), along(bias, 1, x.ndim))


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    centred = subtract(x, mean(x, chosen, True))
    deviation = apply(bricks.Sqrt(), mean(apply(bricks.Square(), centred), chosen, True))
    return divide(centred, add(deviation, epsilon))


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = (l1 if p == 1 else l2)(x, (axis_of(axis, x.ndim),), True)
    return divide(x, where(equal(norm, 0), 1.0, norm))


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(size > 0, "its size must be positive")
    squares = padded(apply(bricks.Square(), x), 1, (size - 1) // 2, size // 2)
    near = reduce(add, (sliced(squares, 1, slice(at, at + x.shape[1])) for at in range(size)))
    return divide(x, apply(bricks.Power(), add(multiply(near, alpha / size), bias), beta))
