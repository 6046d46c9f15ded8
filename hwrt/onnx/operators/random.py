"""Operators that draw random numbers.

Each takes the run's `key`, and a `stream` that tells it from the model's other random nodes. A `seed`
attribute stands in for the stream and for the key's own seed.
"""

import math

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.registry import Key, Type, operator
from hwrt.onnx.values import (
    Ints,
    Like,
    Value,
    add,
    apply,
    broadcast_to,
    cast,
    divide,
    dtype_of,
    is_float,
    less,
    multiply,
    reshape,
    subtract,
    where,
)

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_SPREAD = 0x5851F42D4C957F2D
"""An odd factor, whose multiples lie far apart modulo 2⁶⁴."""


def _pair(first: int, second: int) -> Value:
    return np.array([first % 2**64, second % 2**64], np.uint64).view(np.int64)


def key_of_round(key: Value, count: Value) -> Value:
    """Return the key for the nodes in the body of a `Loop`, after `count` rounds."""
    mixed = add(multiply(key, _pair(1, _SPREAD)), multiply(reshape(count, ()), _pair(0, _SPREAD**3)))
    return add(mixed, _pair(0, _SPREAD**5))


def _draw(brick: bricks.Brick, key: Value | None, seed: float | None, stream: int) -> Value:
    assert key is not None
    if seed is None:
        return apply(brick, add(key, _pair(stream * _SPREAD, 0)))
    own = int(np.float64(seed).view(np.uint64))
    return apply(brick, add(multiply(key, _pair(0, 1)), _pair(own, _SPREAD**7)))


def _scaled(x: Value, scale: float, shift: float, dtype: Type) -> Value:
    require(is_float(np.empty(0, dtype)), f"it draws floats, and not {dtype}")
    x = cast(x, dtype) if dtype == np.float64 else x
    x = x if scale == 1 else multiply(x, scale)
    return x if shift == 0 else add(x, shift)


@operator("RandomNormal")
def normal(
    key: Key = None,
    *,
    shape: Ints,
    dtype: Type = _FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    stream: int = 0,
) -> Value:
    return _scaled(_draw(bricks.RandomNormal(shape), key, seed, stream), scale, mean, dtype)


@operator("RandomNormalLike")
def normal_like(
    x: Like,
    key: Key = None,
    *,
    dtype: Type | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    stream: int = 0,
) -> Value:
    dtype = dtype_of(x) if dtype is None else dtype
    return normal(key, shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed, stream=stream)


@operator("RandomUniform")
def uniform(
    key: Key = None,
    *,
    shape: Ints,
    dtype: Type = _FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    stream: int = 0,
) -> Value:
    x = _scaled(_draw(bricks.RandomUniform(shape), key, seed, stream), high - low, low, dtype)
    if not low < high or (low, high, dtype) == (0, 1, _FLOAT32):
        return x
    below = np.nextafter(np.array(high, dtype), np.array(-math.inf, dtype))  # Rounding may reach `high`.
    return apply(bricks.Clip(None, float(below)), x)


@operator("RandomUniformLike")
def uniform_like(
    x: Like,
    key: Key = None,
    *,
    dtype: Type | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    stream: int = 0,
) -> Value:
    dtype = dtype_of(x) if dtype is None else dtype
    return uniform(key, shape=x.shape, dtype=dtype, low=low, high=high, seed=seed, stream=stream)


@operator("Bernoulli")
def bernoulli(
    chance: Value, key: Key = None, *, dtype: Type | None = None, seed: float | None = None, stream: int = 0
) -> Value:
    drawn = _draw(bricks.RandomUniform(chance.shape), key, seed, stream)
    return cast(less(drawn, chance), dtype_of(chance) if dtype is None else dtype)


@operator("Multinomial")
def multinomial(
    logits: Value,
    key: Key = None,
    *,
    dtype: Type = _INT32,
    sample_size: int = 1,
    seed: float | None = None,
    stream: int = 0,
) -> Value:
    """Each sample is the class whose logit is largest once Gumbel noise has been added."""
    require(logits.ndim == 2, "it takes a matrix of (batch, classes)")
    batch, classes = logits.shape
    drawn = _draw(bricks.RandomUniform((batch, sample_size, classes)), key, seed, stream)
    waits = apply(bricks.Negative(), apply(bricks.Log(), apply(bricks.Clip(2.0**-25, None), drawn)))
    scores = subtract(
        reshape(apply(bricks.LogSoftmax(), logits), (batch, 1, classes)), apply(bricks.Log(), waits)
    )
    return cast(apply(bricks.Argmax(2), scores), dtype)


@operator("Dropout", outputs=2)
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    key: Key = None,
    *,
    seed: int | None = None,
    stream: int = 0,
    opset: int,
) -> tuple[Value, Value]:
    """It has a key only if it may drop something. Before opset 10 the mask has the type of `x`."""
    if key is None or training_mode is None:
        return x, broadcast_to(np.array(1, bool if opset >= 10 else dtype_of(x)), x.shape)
    share = where(reshape(training_mode, ()), 0.5 if ratio is None else reshape(ratio, ()), 0.0)
    share = cast(share, _FLOAT32)
    kept = apply(bricks.GreaterEqual(), _draw(bricks.RandomUniform(x.shape), key, seed, stream), share)
    return multiply(divide(x, subtract(1.0, share)), cast(kept, _FLOAT32)), kept
