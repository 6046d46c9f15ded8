"""The discrete Fourier transform."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.indexing import Take
from hwrt.bricks.layout import BroadcastTo
from hwrt.bricks.logic import Where
from hwrt.bricks.operands import require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import require
from hwrt.values.sizes import Size
from hwrt.values.spec import Spec

_LONGEST_PRODUCT = 64
"""The expansion takes a transform up to this length as one matrix product."""


@dataclass(frozen=True)
class Fft(Brick):
    """The discrete Fourier transform of each signal, as in `np.fft`, in O(n log n) for any length.

    `x` is (..., samples, 2) with real and imaginary parts, or (..., samples, 1) if it is real. The signal is
    cut or padded with zeros to `length`. The result is (..., length, 2).

    With `onesided`, a spectrum is only its first `length // 2 + 1` bins, and a signal is real: the transform
    is `rfft`, and the inverse is `irfft`, whose result is (..., length, 1).
    """

    length: int | None = None
    inverse: bool = False
    onesided: bool = False

    def length_for(self, samples: int) -> int:
        if self.length is not None:
            return self.length
        return 2 * (samples - 1) if self.inverse and self.onesided else samples

    def infer(self, x: Spec) -> Spec:
        require_floats(x=x)
        require(x.ndim >= 2 and x.shape[-1] in (1, 2), "x must be (..., samples, 1) or (..., samples, 2)")
        length = self.length_for(x.shape[-2])
        require(
            isinstance(length, Integral | Size) and length > 0, f"the length must be above 0, not {length!r}"
        )
        if not self.onesided:
            return Spec((*x.shape[:-2], length, 2))
        require(self.inverse or x.shape[-1] == 1, "a one-sided transform needs a real signal")
        return Spec((*x.shape[:-2], length, 1) if self.inverse else (*x.shape[:-2], length // 2 + 1, 2))

    def reference(self, x: Array) -> Array:
        length = self.length_for(x.shape[-2])
        if not x.size:
            return np.zeros(self.infer(Spec.of(x)).shape, x.dtype)
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        if self.inverse and self.onesided:
            return np.fft.irfft(signal, length)[..., None]
        result = (np.fft.rfft if self.onesided else np.fft.ifft if self.inverse else np.fft.fft)(
            signal, length
        )
        return np.stack([result.real, result.imag], -1)

    def expand(self, x: Symbol) -> Any:
        [result], (*leading, samples, parts) = self.output_specs(x.spec), x.spec.shape
        if x.spec.ragged and not leading:
            return NotImplemented
        floats, rows = result.dtype.storage, x.shape[0] if leading else 1
        if not (result.size or x.spec.ragged):
            return BroadcastTo(result.shape)(np.zeros((), floats))
        if not (count := math.prod(leading[1:])) * samples:
            return x.sum((-2, -1), keepdims=True) + np.zeros(result.shape[-2:], floats)
        length, is_real = self.length_for(samples), self.inverse and self.onesided
        x = x.reshape(rows, count, samples, parts)[:, :, : length // 2 + 1 if is_real else length]
        x = _padded(_padded(x.astype(result.dtype), 3, 2), 2, length)
        if self.inverse:  # It is the transform with the two parts exchanged before and after.
            bins = np.arange(length)[:, None]
            shares = np.where(is_real, np.where((bins > 0) & (2 * bins < length), 2, [1, 0]), 1) / length
            x = _transform((x * shares.astype(floats))[..., ::-1])[..., ::-1]
        else:
            x = _transform(x)
        x = x[:, :, : result.shape[-2], : result.shape[-1]]
        return x.reshape(rows, *result.shape[1:]) if leading else x.reshape(result.shape)

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        """Rounding grows only with the logarithm of the length."""
        return 64 * precision.epsilon

    def term_size(self, *inputs: Array) -> Array:
        """Return the length of each signal as a vector, and a share of the largest sum that it could give."""
        (x,), length = inputs, self.length_for(inputs[0].shape[-2])
        size = (
            np.sqrt(np.square(x).sum((-2, -1), keepdims=True)) + np.abs(x).sum((-2, -1), keepdims=True) / 16
        )
        return np.asarray(size / length if self.inverse else size)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(128 * self.infer(*inputs).size, super().cost(*inputs).bytes)


def _padded(x: Symbol, axis: int, size: int) -> Any:
    if size == x.shape[axis]:
        return x
    at = np.arange(size)
    is_given = (at < x.shape[axis]).reshape(size, *[1] * (x.ndim - axis - 1))
    return Where()(is_given, Take(axis)(x, np.minimum(at, x.shape[axis] - 1)), 0.0)


def _roots(powers: Array, order: int) -> Array:
    return np.asarray(np.exp(-2j * np.pi * (powers % order) / order))


def _times(x: Symbol, factors: Array) -> Symbol:
    """Multiply by complex constants."""
    real, turned = factors.real[..., None], np.stack([-factors.imag, factors.imag], -1)
    return x * real.astype(x.dtype.storage) + x[..., ::-1] * turned.astype(x.dtype.storage)


def _transform(x: Symbol) -> Symbol:
    """Transform (rows, signals, length, 2) by Cooley and Tukey's method, or Bluestein's for a prime."""
    rows, count, length, _ = x.shape
    at = np.arange(length)
    if length <= _LONGEST_PRODUCT:
        roots = _roots(np.outer(at, at), length)
        matrix = np.kron(roots.real, np.eye(2)) + np.kron(roots.imag, [[0, 1], [-1, 0]])
        return (x.reshape(rows, count, 2 * length) @ matrix.astype(x.dtype.storage)).reshape(x.shape)
    outer = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    if outer == 1:
        size, chirp = 1 << (2 * length - 2).bit_length(), _roots(at * at, 2 * length)
        taps = np.zeros(size, complex)
        taps[at] = taps[-at] = chirp.conj()
        spectrum = _times(_transform(_padded(_times(x, chirp), 2, size)), np.fft.fft(taps) / size)
        return _times(_transform(spectrum[..., ::-1])[:, :, :length, ::-1], chirp)
    inner = length // outer

    def turned(x: Symbol, height: int, width: int) -> Symbol:
        columns = x.reshape(rows, count, height, width, 2).transpose(0, 1, 3, 2, 4)
        return columns.reshape(rows, count * width, height, 2)

    columns = _transform(turned(x, outer, inner)).reshape(rows, count, inner, outer, 2)
    twisted = _times(columns, _roots(np.outer(at[:inner], at[:outer]), length))
    return turned(_transform(turned(twisted, inner, outer)), outer, inner).reshape(x.shape)
