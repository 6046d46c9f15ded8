"""Losses, and the steps of optimisers."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.indexing import gather_elements
from hwrt.onnx.operators.reductions import mean, total
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import (
    Indices,
    Value,
    add,
    apply,
    cast,
    divide,
    equal,
    less,
    multiply,
    precision_of,
    reshape,
    subtract,
    take,
    typed_as,
    where,
)

Reduction = Literal["none", "sum", "mean"]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    target: Indices,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Value:
    require(x.ndim > 1 and target.shape == (x.shape[0], *x.shape[2:]), "it needs a target for each row")
    target = cast(target, np.dtype(np.int64))
    is_ignored = None if ignore_index is None else equal(target, ignore_index)
    target = target if is_ignored is None else where(is_ignored, 0, target)
    picked = gather_elements(x, reshape(target, (x.shape[0], 1, *x.shape[2:])), axis=1)
    losses = apply(bricks.Negative(), reshape(picked, target.shape))
    weights = None if weight is None else take(weight, target, 0)
    losses = losses if weights is None else multiply(losses, weights)
    if is_ignored is not None:
        losses = where(is_ignored, 0.0, losses)
        weights = where(is_ignored, 0.0, np.ones((), precision_of(x)) if weights is None else weights)
    every = tuple(range(target.ndim))
    if reduction == "mean" and weights is not None:
        return divide(total(losses, every, False), total(weights, every, False))
    return losses if reduction == "none" else (mean if reduction == "mean" else total)(losses, every, False)


@operator("SoftmaxCrossEntropyLoss", outputs=2)
def cross_entropy(
    scores: Value,
    labels: Indices,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Value, Value]:
    logs = apply(bricks.LogSoftmax(1), scores)
    return negative_log_likelihood(logs, labels, weight, ignore_index=ignore_index, reduction=reduction), logs


def _by_tensor(inputs: Sequence[Value], kinds: int, decay: float) -> Iterator[tuple[Value, ...]]:
    """Yield each tensor with its regularised gradient and its state. The inputs come kind by kind."""
    count = len(inputs) // kinds
    require(count and len(inputs) % kinds == 0, f"it needs {kinds} inputs for each tensor")
    for at in range(count):
        x, gradient, *state = inputs[at::count]
        yield x, add(multiply(x, decay), gradient), *state


def _by_kind(results: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    return tuple(typed_as(each[kind], each[-1]) for kind in range(len(results[0])) for each in results)


@operator("ai.onnx.preview.training.Momentum", outputs=None)
def momentum(
    rate: Value,
    count: Value,
    *inputs: Value,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> tuple[Value, ...]:
    results = []
    for x, gradient, velocity in _by_tensor(inputs, 3, norm_coefficient):
        velocity = add(multiply(velocity, alpha), where(less(0, count), multiply(gradient, beta), gradient))
        step = velocity if mode == "standard" else add(gradient, multiply(velocity, alpha))
        results.append((subtract(x, multiply(rate, step)), velocity))
    return _by_kind(results)


@operator("ai.onnx.preview.training.Adagrad", outputs=None)
def adagrad(
    rate: Value,
    count: Value,
    *inputs: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Value, ...]:
    rate, results = divide(rate, add(multiply(cast(count, precision_of(rate)), decay_factor), 1.0)), []
    for x, gradient, squares in _by_tensor(inputs, 3, norm_coefficient):
        squares = add(squares, multiply(gradient, gradient))
        step = divide(gradient, add(apply(bricks.Sqrt(), squares), epsilon))
        results.append((subtract(x, multiply(rate, step)), squares))
    return _by_kind(results)


@operator("ai.onnx.preview.training.Adam", outputs=None)
def adam(
    rate: Value,
    count: Value,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Value, ...]:
    count, results = cast(count, precision_of(rate)), []
    first, second = (subtract(1.0, apply(bricks.Power(), each, count)) for each in (alpha, beta))
    rate = where(less(0.0, count), multiply(rate, divide(apply(bricks.Sqrt(), second), first)), rate)
    for x, gradient, velocity, squares in _by_tensor(inputs, 4, norm_coefficient):
        velocity = add(multiply(velocity, alpha), multiply(gradient, 1 - alpha))
        squares = add(multiply(squares, beta), multiply(multiply(gradient, gradient), 1 - beta))
        x = subtract(x, multiply(rate, divide(velocity, add(apply(bricks.Sqrt(), squares), epsilon))))
        results.append((multiply(x, 1 - norm_coefficient_post), velocity, squares))
    return _by_kind(results)
