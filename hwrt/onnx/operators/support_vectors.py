"""`SVMRegressor` and `SVMClassifier`. Without support vectors, each is a linear model."""

import itertools
from typing import Literal, TypeAlias

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.class_pairs import coupled_probabilities, pair_matrix
from hwrt.onnx.operators.linear_models import linear_scores
from hwrt.onnx.operators.reductions import largest, sum_square, total
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.operators.scores import (
    FLOAT32,
    Floats,
    Transform,
    best_label,
    either_label,
    feature_rows,
    predictions,
    two_classes,
)
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    apply,
    cast,
    concatenate,
    dtype_of,
    less,
    matmul,
    multiply,
    remembered,
    sliced,
    subtract,
    take,
    where,
)

Kernel: TypeAlias = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_LARGEST_FLOAT32_EXPONENT = 16.0
"""Distances come from a matrix product, whose terms cancel. If they are larger than this, it is float64."""
_LEAST_PROBABILITY = 1e-7


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: Flag = 0,
    post_transform: Transform = "NONE",
    support_vectors: Floats = (),
) -> Value:
    """As in ONNX Runtime, `post_transform` has no effect."""
    if n_supports:
        x = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params)
    score = linear_scores(x, coefficients, rho[:1], 1)
    return cast(where(less(0.0, score), np.array(1, np.float32), -1.0) if one_class else score, FLOAT32)


@operator("ai.onnx.ml.SVMClassifier", outputs=2)
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Value, Value]:
    """Each pair of classes has a margin. The label is the class that wins the most pairs."""
    count = len(classlabels_ints)
    if not any(vectors_per_class):
        scores = linear_scores(x, coefficients, rho[:1] * count, count)
        label = _linear_label(scores, classlabels_ints, min(coefficients) >= 0, bool(prob_a))
        return label, predictions(scores, post_transform)
    require(
        len(vectors_per_class) == count > 1 and min(vectors_per_class) >= 0,
        "it needs two classes or more, and a count of support vectors for each",
    )
    require(
        len(rho) == count * (count - 1) // 2 and len(prob_a) == len(prob_b) in (0, len(rho)),
        "rho, prob_a and prob_b need a value for each pair of classes",
    )
    similarities = _kernel(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    margins = add(_margins(similarities, coefficients, vectors_per_class), np.array(rho, np.float32))
    wins = pair_matrix(cast(less(0.0, margins), FLOAT32), count)
    label = best_label(total(wins, (2,), False), classlabels_ints)
    if prob_a:
        logits = subtract(multiply(margins, -np.array(prob_a, np.float32)), np.array(prob_b, np.float32))
        chances = apply(
            bricks.Clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), apply(bricks.Sigmoid(), logits)
        )
        return label, predictions(coupled_probabilities(pair_matrix(chances, count)), post_transform)
    if count == 2:
        return label, cast(two_classes(margins, post_transform, post_transform != "NONE"), FLOAT32)
    return label, predictions(margins, post_transform)


def _linear_label(scores: Value, labels: Ints, is_nonnegative: bool, has_probabilities: bool) -> Value:
    """As in ONNX Runtime, the second of two classes also wins if either score passes a threshold."""
    if len(labels) != 2 or has_probabilities:
        return best_label(scores, labels)
    highest = largest(scores, (1,), False)
    passes = apply(bricks.GreaterEqual(), highest, 0.5) if is_nonnegative else less(0.0, highest)
    is_higher = less(sliced(scores, 1, 0), sliced(scores, 1, 1))
    return either_label(apply(bricks.LogicalOr(), passes, is_higher), labels)


def _kernel(x: Value, vectors: Floats, count: int, kind: Kernel, parameters: Floats) -> Value:
    """Return the kernel of each row with each support vector."""
    x = feature_rows(x)
    require(
        count > 0 and len(vectors) == count * x.shape[1],
        f"its {count:,} support vectors do not have the features of the input",
    )
    require(len(parameters) == 3, "kernel_params must hold gamma, coef0 and the degree")
    gamma, offset, degree = parameters
    tables = remembered(_vectors, vectors=vectors, count=count, gamma=gamma if kind == "RBF" else None)
    if kind == "RBF":
        centred = subtract(x, tables["centre"])
        products = add(matmul(centred, tables["vectors"]), tables["squares"])
        distances = apply(bricks.Relu(), add(products, sum_square(centred, (1,), True)))
        return apply(bricks.Exp(), multiply(cast(distances, dtype_of(x)), -gamma))
    products = matmul(x, tables["vectors"])
    if kind == "LINEAR":
        return products
    scaled = add(multiply(products, gamma), offset)
    return apply(bricks.Tanh(), scaled) if kind == "SIGMOID" else apply(bricks.Power(), scaled, degree)


def _vectors(*, vectors: Floats, count: int, gamma: float | None) -> dict[str, Array]:
    """Return the vectors as columns. With a `gamma`, they are centred and scaled for squared distances."""
    columns = np.array(vectors, np.float32).reshape(count, -1).T.copy()
    if gamma is None:
        return {"vectors": columns}
    centre = columns.mean(1)
    centred = columns.astype(np.float64) - centre[:, None]
    squares = np.square(centred).sum(0)
    dtype = np.float64 if abs(gamma) * squares.max() > _LARGEST_FLOAT32_EXPONENT else np.float32
    tables = {"vectors": -2 * centred, "squares": squares, "centre": centre}
    return {name: each.astype(dtype) for name, each in tables.items()}


def _margins(similarities: Value, coefficients: Floats, counts: Ints) -> Value:
    """Return, for each pair of classes, the weighted sum over the support vectors of both."""
    others = len(counts) - 1
    require(
        len(coefficients) == others * sum(counts), "each support vector needs a weight for each other class"
    )
    weights = remembered(_weights, coefficients=coefficients, others=others)
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    sums = concatenate([matmul(sliced(similarities, 1, slice(a, b)), weights[a:b]) for a, b in spans], 1)
    first, second = np.triu_indices(len(counts), 1)
    return add(take(sums, first * others + second - 1, 1), take(sums, second * others + first, 1))


def _weights(*, coefficients: Floats, others: int) -> Array:
    return np.array(coefficients, np.float32).reshape(others, -1).T.copy()
