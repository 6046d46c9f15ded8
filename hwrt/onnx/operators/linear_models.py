"""`LinearRegressor` and `LinearClassifier`."""

import numpy as np

from hwrt import Array
from hwrt.bricks import require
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
from hwrt.onnx.values import Ints, Value, add, cast, less, matmul, remembered


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Value:
    return predictions(linear_scores(x, coefficients, intercepts, targets), post_transform)


@operator("ai.onnx.ml.LinearClassifier", outputs=2)
def linear_classifier(
    x: Value,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: Flag = 0,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` tells how the model was trained, and has no effect on its results."""
    count = len(intercepts) or len(coefficients) // max(x.shape[-1], 1)
    scores = linear_scores(x, coefficients, intercepts, count)
    if count > 1:
        return best_label(scores, classlabels_ints), predictions(scores, post_transform)
    is_positive = less(0.0, scores)
    if len(classlabels_ints) != 2:
        return either_label(is_positive, (0, 1)), predictions(scores, post_transform)
    both = two_classes(scores, post_transform, is_probability=True)
    return either_label(is_positive, classlabels_ints), cast(both, FLOAT32)


def linear_scores(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    """Return `count` scores for each row. The coefficients of each score follow those of the one before."""
    x = feature_rows(x)
    require(
        count > 0 and len(coefficients) == count * x.shape[1],
        f"its {len(coefficients):,} coefficients are not one for each feature and each of {count:,} scores",
    )
    require(len(intercepts) in (0, count), "it needs an intercept for each score, or none")
    scores = matmul(x, remembered(_weights, coefficients=coefficients, count=count))
    return add(scores, np.array(intercepts, np.float32)) if intercepts else scores


def _weights(*, coefficients: Floats, count: int) -> Array:
    return np.array(coefficients, np.float32).reshape(count, -1).T.copy()
