"""The Fourier transform of a short real frame as one matrix, with the rounding of Bluestein's algorithm.

Vocoders such as Kokoro's take the phase of each bin as `atan(imaginary / real)`, and add pi if the imaginary
part is above zero. An exact transform has zero there in its first and last bins, which gives the wrong half
turn, or 0 / 0. Those files work in ONNX Runtime because its float32 angles leave an error of about 1e-6 with
a steady sign. This matrix has the same error.
"""

from functools import cache

import numpy as np

from hwrt import Array

MAX_LENGTH = 32
"""The error grows with the length, and so does the work of a product."""


def suits(length: int) -> bool:
    """A power of two needs no chirp."""
    return length <= MAX_LENGTH and bool(length & (length - 1))


@cache
def matrix(length: int, bins: int) -> Array:
    """Return the matrix that turns a frame into the real and the imaginary part of each bin."""
    at, size = np.arange(length), 1 << (2 * length - 2).bit_length()
    floats = at.astype(np.float32)
    chirp = _turned(np.float32(-np.pi) * floats * floats / np.float32(length))
    roots = _turned(np.arange(size, dtype=np.float32) * np.float32(-2 * np.pi / size))
    impulses, kernel = np.zeros((length, size), complex), np.zeros(size, complex)
    impulses[at, at], kernel[at], kernel[-at] = chirp, chirp.conj(), chirp.conj()
    # Read backwards, a second forward transform is the inverse one.
    convolved = _radix_two(_radix_two(impulses, roots) * _radix_two(kernel, roots), roots)[:, -at[:bins]]
    return np.ascontiguousarray(convolved * chirp[:bins] / size, np.complex64).view(np.float32)


def _turned(angles: Array) -> Array:
    return np.asarray(np.exp(1j * angles.astype(np.float64)), np.complex64).astype(complex)


def _radix_two(x: Array, roots: Array) -> Array:
    if x.shape[-1] == 1:
        return x
    even, odd = (np.tile(_radix_two(x[..., start::2], roots[::2]), 2) for start in (0, 1))
    return np.asarray(even + roots * odd)
