"""From the results of classifiers for each pair of classes to a probability for each class."""

import numpy as np

from hwrt import bricks
from hwrt.onnx.operators.reductions import largest, sum_square, total
from hwrt.onnx.values import (
    Value,
    add,
    apply,
    concatenate,
    divide,
    full,
    less,
    multiply,
    reserve,
    reshape,
    sliced,
    subtract,
    take,
    transpose,
    where,
)

_ROUNDS = 8
"""A trace cannot stop early, so the rounds are fixed. Random inputs of 2 to 26 classes needed up to five."""
_TOLERANCE = 0.005


def pair_matrix(chances: Value, count: int) -> Value:
    """Return, for each row, the chance of class i against class j at [i, j], with zeros on the diagonal.

    `chances` has a column for each pair with i < j.
    """
    reserve(count * count)
    first, second = np.triu_indices(count, 1)
    places = np.full((count, count), 2 * len(first))
    places[first, second] = np.arange(len(first))
    places[second, first] = np.arange(len(first)) + len(first)
    zeros = full((chances.shape[0], 1), 0, chances)
    return take(concatenate([chances, subtract(1.0, chances), zeros], 1), places, 1)


def coupled_probabilities(chances: Value) -> Value:
    """Return the probabilities that fit a `pair_matrix` best, by the second method of Wu, Lin and Weng.

    It minimises pᵀQp a class at a time. Each row stops at the tolerance of LIBSVM and ONNX Runtime,
    since the exact minimum differs from their result in the third digit.
    """
    rows, count, _ = chances.shape
    identity = np.eye(count, dtype=np.float32)
    diagonal = sum_square(chances, (1,), False)
    q = subtract(
        multiply(reshape(diagonal, (rows, count, 1)), identity),
        multiply(chances, transpose(chances, (0, 2, 1))),
    )
    classes = [(sliced(q, 1, at), sliced(diagonal, 1, slice(at, at + 1))) for at in range(count)]
    p = full((rows, count), 1 / count, chances)
    for _ in range(_ROUNDS):
        before, gradient = p, total(multiply(q, reshape(p, (rows, 1, count))), (2,), False)
        error = largest(apply(bricks.Abs(), _residuals(p, gradient)), (1,), True)
        for at, (column, curvature) in enumerate(classes):
            step = divide(sliced(_residuals(p, gradient), 1, slice(at, at + 1)), curvature)
            scale = add(step, 1.0)
            p = divide(add(p, multiply(step, identity[at])), scale)
            gradient = divide(add(gradient, multiply(step, column)), scale)
        p = where(less(error, _TOLERANCE / count), before, p)
    return p


def _residuals(p: Value, gradient: Value) -> Value:
    """Return pᵀQp - Qp, which is zero at the minimum."""
    return subtract(total(multiply(p, gradient), (1,), True), gradient)
