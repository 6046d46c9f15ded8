"""Operators that rescale values by sums over their row or their channel."""

import math
from functools import reduce
from typing import Literal

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import l1, l2, mean
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Value,
    add,
    along,
    apply,
    as_matrix,
    axis_of,
    divide,
    equal,
    multiply,
    padded,
    reshape,
    sliced,
    subtract,
    where,
)


def _softmax(name: str, brick: type[bricks.Softmax]) -> None:
    @operator(name)
    def softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
        """Before opset 13 a row is all the axes from `axis` on."""
        axis = axis_of((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
        if axis == x.ndim - 1:
            return apply(brick(), x)
        return reshape(apply(brick(), as_matrix(x, axis)), x.shape) if opset < 13 else apply(brick(axis), x)


_softmax("Softmax", bricks.Softmax)
_softmax("LogSoftmax", bricks.LogSoftmax)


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
    outputs: int,
) -> tuple[Value, ...]:
    """In training it uses the batch's own statistics, which is also how some models standardise weights."""
    images = reshape(x, (x.size, 1)) if x.ndim == 1 else x
    running = []
    if training_mode or outputs > 1:
        axes, before = (0, *range(2, images.ndim)), (centre, variance)
        centre = mean(images, axes, False)
        variance = mean(apply(bricks.Square(), subtract(images, along(centre, 1, images.ndim))), axes, False)
        pairs = zip(before, (centre, variance), strict=True)
        running = [add(multiply(old, momentum), multiply(new, 1 - momentum)) for old, new in pairs]
    return reshape(apply(bricks.BatchNorm(epsilon), images, centre, variance, scale, bias), x.shape), *running


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Value, ...]:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    row, affine = x.shape[axes[0] :], [scale] if bias is None else [scale, bias]
    if all(each.shape == row for each in affine):
        result = apply(bricks.LayerNorm(epsilon), x, *affine)
    else:
        result = multiply(apply(bricks.LayerNorm(epsilon, row), x), scale)
        result = result if bias is None else add(result, bias)
    if outputs == 1:
        return (result,)
    centre = mean(x, axes, True)
    variance = mean(apply(bricks.Square(), subtract(x, centre)), axes, True)
    return result, centre, apply(bricks.Rsqrt(), add(variance, epsilon))


@operator("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    if scale.shape == x.shape[axes[0] :] == x.shape[-1:]:
        return apply(bricks.RmsNorm(epsilon), x, scale)
    factor = apply(bricks.Rsqrt(), add(mean(apply(bricks.Square(), x), axes, True), epsilon))
    return multiply(multiply(x, factor), scale)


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
    stash_type: int = 1,
    opset: int,
) -> Value:
    """Before opset 21 the scale and the bias are by group."""
    require(num_groups > 0 and x.shape[1] % num_groups == 0, f"the channels are not {num_groups} groups")
    groups = reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    groups = apply(bricks.LayerNorm(epsilon), groups)
    if opset < 21 and scale.size == num_groups:
        return reshape(_by_channel(groups, scale, bias), x.shape)
    return _by_channel(reshape(groups, x.shape), scale, bias)


def _by_channel(x: Value, scale: Value, bias: Value) -> Value:
    require(scale.shape == bias.shape == x.shape[1:2], "it needs a scale and a bias for each channel")
    return add(multiply(x, along(scale, 1, x.ndim)), along(bias, 1, x.ndim))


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
