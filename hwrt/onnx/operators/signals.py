"""Fourier transforms, their windows, and the mel scale."""

import math
from typing import Any

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators import chirp_transform
from hwrt.onnx.operators.registry import Flag, Type, operator
from hwrt.onnx.values import (
    Known,
    Value,
    add,
    along,
    apply,
    axis_of,
    cast,
    counting,
    matmul,
    multiply,
    one_int,
    precision_of,
    reshape,
    sliced,
    table,
    take,
    transpose,
)

_FLOAT = np.dtype(np.float32)


@operator("DFT")
def dft(
    x: Value,
    dft_length: Known | None = None,
    axis: Known | None = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
    opset: int,
) -> Value:
    at = axis_of((1 if opset < 20 else -2) if axis is None else one_int(axis), x.ndim)
    require(at < x.ndim - 1, "the last axis holds the real and imaginary parts, so it cannot be transformed")
    brick = bricks.Fft(None if dft_length is None else one_int(dft_length), bool(inverse), bool(onesided))
    order = list(range(x.ndim))
    order[at], order[-2] = order[-2], order[at]
    return transpose(apply(brick, transpose(x, order)), order)


@operator("STFT")
def stft(
    signal: Value,
    frame_step: Known,
    window: Value | None = None,
    frame_length: Known | None = None,
    *,
    onesided: Flag = 1,
) -> Value:
    """PyTorch's old exporter leaves out the last axis of a real signal, and ONNX Runtime allows that."""
    require(signal.ndim in (2, 3), "the signal must be (batch, samples, 1) or (batch, samples, 2)")
    require(window is None or window.ndim == 1, "the window must be a vector")
    (batch, samples, parts), step = (*signal.shape, 1)[:3], one_int(frame_step)
    length = samples if window is None else window.shape[0]
    if frame_length is not None:
        require(window is None or one_int(frame_length) == length, "the window must be as long as a frame")
        length = one_int(frame_length)
    require(
        step > 0 and 0 < length <= samples, f"frames of {length} by steps of {step} do not fit the signal"
    )
    frames = (samples - length) // step + 1
    # Frames are taken in the longest runs of samples that they all start and end with.
    run = math.gcd(step, length) if type(step) is type(length) is int else 1
    hop, runs = step // run, length // run
    used = (frames - 1) * hop + runs
    signal = reshape(sliced(signal, 1, slice(used * run)), (batch, used, run * parts))
    picks = add(along(table(np.arange, (frames,), np.int64, 0, frames * hop, hop), 0, 2), counting(runs))
    framed = reshape(take(signal, picks, 1), (batch, frames, length, parts))
    framed = framed if window is None else multiply(framed, along(window, 0, 2))
    if parts == 1 and precision_of(framed) == _FLOAT and chirp_transform.suits(length):
        bins = length // 2 + 1 if onesided else length
        rows = reshape(framed, (batch, frames, length))
        return reshape(matmul(rows, chirp_transform.matrix(int(length), int(bins))), (batch, frames, bins, 2))
    return apply(bricks.Fft(onesided=bool(onesided)), framed)


@operator("HannWindow")
def hann_window(size: Known, *, output_datatype: Type = _FLOAT, periodic: Flag = 1) -> Value:
    return _window(size, output_datatype, periodic, 0.5, -0.5)


@operator("HammingWindow")
def hamming_window(
    size: Known,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: Type = _FLOAT,
    periodic: Flag = 1,
    opset: int,
) -> Value:
    return _window(size, output_datatype, periodic, *((alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)))


@operator("BlackmanWindow")
def blackman_window(size: Known, *, output_datatype: Type = _FLOAT, periodic: Flag = 1) -> Value:
    return _window(size, output_datatype, periodic, 0.42, -0.5, 0.08)


def _window(size: Array, dtype: np.dtype[Any], periodic: int, *weights: float) -> Value:
    count = one_int(size)
    require(count >= 0, f"a window cannot have {count} values")
    return _table_as(dtype, _cosines, (count,), count, count - 1 + periodic, weights)


def _table_as(dtype: np.dtype[Any], function: Any, shape: tuple[int, ...], *arguments: Any) -> Value:
    return cast(table(function, shape, dtype if dtype == np.float64 else _FLOAT, *arguments), dtype)


def _cosines(count: int, period: int, weights: tuple[float, ...]) -> Array:
    """Return the weighted sum of a cosine's harmonics. A symmetric window of one value is 1, as in NumPy."""
    angles = 2 * np.pi * np.arange(count) / period if period else np.full(count, np.pi)
    return np.asarray(sum(weight * np.cos(harmonic * angles) for harmonic, weight in enumerate(weights)))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Known,
    dft_length: Known,
    sample_rate: Known,
    lower_edge_hertz: Known,
    upper_edge_hertz: Known,
    *,
    output_datatype: Type = _FLOAT,
) -> Value:
    bands, length, rate = map(one_int, (num_mel_bins, dft_length, sample_rate))
    low, high = float(lower_edge_hertz.item()), float(upper_edge_hertz.item())
    require(
        bands >= 0 and length > 0 and rate > 0, "the count of bins, the length and the rate must be positive"
    )
    require(
        0 <= low <= high and (length + 1) * high // rate <= length // 2 + 1,
        f"the band from {low:g} to {high:g} Hz does not lie between 0 and half the sample rate",
    )
    return _table_as(
        output_datatype, _mel_triangles, (length // 2 + 1, bands), bands, length, rate, low, high
    )


def _mel_triangles(bands: int, length: int, rate: int, low: float, high: float) -> Array:
    """Each band is a triangle whose three corners are whole bins, at even steps of the mel scale."""
    if not bands:
        return np.zeros((length // 2 + 1, 0))
    mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
    corners, bins = (length + 1) * 700 * np.expm1(mels) // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, np.maximum(peak - left, 1), np.maximum(right - peak, 1))
    return np.asarray(np.maximum(1 - np.abs(bins - peak) / slopes, 0))
