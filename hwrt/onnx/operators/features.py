"""The operators of classical machine learning that prepare numeric features."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from hwrt import Array
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import is_nan
from hwrt.onnx.operators.reductions import l1, l2, largest
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.operators.scores import FLOAT32, Floats, feature_rows
from hwrt.onnx.values import (
    Indices,
    Ints,
    Known,
    Value,
    as_matrix,
    cast,
    concatenate,
    divide,
    dtype_of,
    equal,
    is_float,
    less,
    multiply,
    padded,
    precision_of,
    reserve,
    reshape,
    subtract,
    take,
    where,
)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Value, indices: Indices) -> Value:
    """As in ONNX Runtime, a vector gives a matrix of one row."""
    rows = reshape(x, (1, x.size)) if x.ndim == 1 else x
    return take(rows, reshape(indices, (indices.size,)), -1)


@operator("ai.onnx.ml.Binarizer")
def binarize(x: Value, *, threshold: float = 0.0) -> Value:
    return cast(less(threshold, x), dtype_of(x))


@operator("ai.onnx.ml.Scaler")
def scale_features(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    shifted = subtract(cast(x, precision_of(x)), _for_each_feature(offset, x, FLOAT32))
    return cast(multiply(shifted, _for_each_feature(scale, x, FLOAT32)), FLOAT32)


@operator("ai.onnx.ml.Normalizer")
def normalize_rows(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    """As in ONNX Runtime, `MAX` is the largest signed value. A row whose norm is zero stays as it is."""
    rows = cast(feature_rows(x), FLOAT32)
    norms = {"MAX": largest, "L1": l1, "L2": l2}[norm](rows, (1,), True)
    return reshape(divide(rows, where(equal(norms, 0.0), 1.0, norms)), x.shape)


@operator("ai.onnx.ml.Imputer")
def impute(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if not is_float(x):
        return where(
            equal(x, replaced_value_int64), _for_each_feature(imputed_value_int64s, x, dtype_of(x)), x
        )
    is_missing = is_nan(x) if math.isnan(replaced_value_float) else equal(x, replaced_value_float)
    return where(is_missing, _for_each_feature(imputed_value_floats, x, precision_of(x)), x)


@operator("ai.onnx.ml.FeatureVectorizer")
def join_features(first: Value, *others: Value, inputdimensions: Ints) -> Value:
    """Each input is cut to its width, or filled up with zeros. A vector is one row."""
    require(
        len(inputdimensions) == 1 + len(others) and min(inputdimensions) >= 0,
        "it needs a width for each input",
    )
    matrices = (cast(as_matrix(x, int(x.ndim > 1)), FLOAT32) for x in (first, *others))
    pairs = zip(matrices, inputdimensions, strict=True)
    return concatenate([padded(x, 1, 0, width - x.shape[1]) for x, width in pairs], 1)


def _for_each_feature(values: Floats, x: Value, dtype: np.dtype[Any]) -> Array:
    """Return an attribute's values, shaped to broadcast along the last axis."""
    require(x.ndim > 0, "it takes no scalar")
    require(
        len(values) == 1 or len(values) == x.shape[-1],
        f"it has {len(values):,} values for this type, and needs one in all or one for each feature",
    )
    return np.array(values, dtype)


@operator("TfIdfVectorizer", on_host=1 << 6)
def count_ngrams(
    x: Known,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: tuple[float, ...] = (),
) -> Value:
    """The host counts, since it looks each n-gram up by its hash."""
    require(x.ndim in (1, 2) and x.dtype.kind == "i", "it needs one row of integers, or several")
    require(min(ngram_indexes, default=-1) >= 0, "it needs a column for each n-gram")
    numbers, width = _numbered(pool_int64s, ngram_counts), max(ngram_indexes) + 1
    require(len(ngram_indexes) > max(numbers.values(), default=0), "it needs a column for each n-gram")
    rows = np.atleast_2d(np.asarray(x)).tolist()
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    steps = range(1, min(max_skip_count + 1, max(x.shape[-1], 1)) + 1)
    reserve(len(rows) * width + 8 * x.size * sum(lengths) * len(steps))
    counts = np.zeros((len(rows), len(ngram_indexes)), np.float32)
    for row, own in zip(rows, counts, strict=True):
        for length, step in itertools.product(lengths, steps):
            grams = zip(*(row[at * step :] for at in range(length)), strict=False)
            if length > 1 or step == 1:
                np.add.at(own, np.array([numbers[gram] for gram in grams if gram in numbers], np.int64), 1)
    counts = np.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        counts *= np.array(weights, np.float32)
    result: Array = np.zeros((len(rows), width), np.float32)
    np.add.at(result.T, list(ngram_indexes), counts.T)
    return result.reshape(*x.shape[:-1], width)


def _numbered(pool: Ints, starts: Ints) -> dict[Ints, int]:
    """Number the n-grams in a pool that has those of each length from its own start on."""
    require(
        list(starts) == sorted(starts) and min(starts, default=0) >= 0, "the pool's parts are out of order"
    )
    parts = (pool[start:end] for start, end in itertools.pairwise([*starts, len(pool)]))
    grams = (part[at : at + n] for n, part in enumerate(parts, 1) for at in range(0, len(part), n))
    return {gram: number for number, gram in enumerate(grams)}
