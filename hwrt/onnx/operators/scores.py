"""What the models of `ai.onnx.ml` share: rows of features, transforms of scores, and labels."""

import math
from typing import Literal, TypeAlias

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    apply,
    cast,
    concatenate,
    divide,
    less,
    multiply,
    precision_of,
    reshape,
    subtract,
    take,
    where,
)

Floats: TypeAlias = tuple[float, ...]
Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147
"""The constant in Winitzki's approximation of the inverse error function."""


def feature_rows(x: Value) -> Value:
    """Return a matrix of floats. A vector is one row."""
    require(x.ndim in (1, 2), "it takes one row of features, or a matrix of (rows, features)")
    return cast(reshape(x, (1, x.size)) if x.ndim == 1 else x, precision_of(x))


def transformed(scores: Value, kind: Transform) -> Value:
    if kind == "SOFTMAX_ZERO":
        is_zero = apply(bricks.LessEqual(), apply(bricks.Abs(), scores), _NEARLY_ZERO)
        return where(is_zero, 0.0, apply(bricks.Softmax(), where(is_zero, -math.inf, scores)))
    if kind == "PROBIT":
        return _probit(scores)
    if kind == "NONE":
        return scores
    return apply(bricks.Softmax() if kind == "SOFTMAX" else bricks.Sigmoid(), scores)


def predictions(scores: Value, kind: Transform) -> Value:
    """Return a regressor's output. As in ONNX Runtime, only the probit is applied to a single target."""
    return cast(transformed(scores, kind) if scores.shape[1] > 1 or kind == "PROBIT" else scores, FLOAT32)


def two_classes(score: Value, kind: Transform, is_probability: bool) -> Value:
    """Return the scores of both classes, given a column that is the second's probability or its margin.

    As in ONNX Runtime, no softmax is applied to them, and the logistic function always takes a margin.
    """
    both = concatenate([subtract(float(is_probability and kind != "LOGISTIC"), score), score], 1)
    return transformed(both, kind) if kind in ("LOGISTIC", "PROBIT") else both


def best_label(scores: Value, labels: Ints) -> Value:
    """Return the label of each row's highest score. Of equal scores the first wins."""
    require(scores.shape[1] == len(labels), "it needs a label for each class")
    return take(np.array(labels, np.int64), apply(bricks.Argmax(1, False), scores), 0)


def either_label(is_second: Value, labels: Ints) -> Value:
    """Return one of two labels for each row of a column."""
    return take(np.array(labels, np.int64), cast(reshape(is_second, is_second.shape[:1]), INT64), 0)


def _probit(p: Value) -> Value:
    """Return the normal distribution's quantile, by the approximation that ONNX Runtime uses."""
    log = apply(bricks.Log(), multiply(multiply(p, 4.0), subtract(1.0, p)))
    middle = add(multiply(log, 0.5), 2 / (math.pi * _WINITZKI))
    root = apply(bricks.Sqrt(), subtract(multiply(middle, middle), divide(log, _WINITZKI)))
    size = apply(bricks.Sqrt(), multiply(apply(bricks.Abs(), subtract(root, middle)), 2.0))
    return where(less(p, 0.5), apply(bricks.Negative(), size), size)
