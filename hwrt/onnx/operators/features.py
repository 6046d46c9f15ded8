"""The operators of classical machine learning that prepare numeric features."""

import itertools
from typing import Literal

import numpy as np

from hwrt import Array
from hwrt.bricks import require
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import Indices, Ints, Known, Value, cast, dtype_of, less, reserve, reshape, take


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Value, indices: Indices) -> Value:
    """As in ONNX Runtime, a vector gives a matrix of one row."""
    rows = reshape(x, (1, x.size)) if x.ndim == 1 else x
    return take(rows, reshape(indices, (indices.size,)), -1)


@operator("ai.onnx.ml.Binarizer")
def binarize(x: Value, *, threshold: float = 0.0) -> Value:
    return cast(less(threshold, x), dtype_of(x))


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
