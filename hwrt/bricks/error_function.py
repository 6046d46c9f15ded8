"""erf and erfc for arrays, which NumPy lacks. They are polynomials fitted to the standard library's."""

import functools
import math
from collections.abc import Callable

import numpy as np

from hwrt.values.dtypes import Array

_UNDERFLOW = 26.0  # erfc is below 1e-295 from here on


def erf(x: Array) -> Array:
    near = x * _evaluate(_near_zero, np.minimum(x * x, 1))
    return np.where(np.abs(x) < 1, near, np.copysign(1 - erfc(np.abs(x)), x))


def erfc(x: Array) -> Array:
    size = np.minimum(np.abs(x), _UNDERFLOW)
    u = size / (size + 3) * (1 + 3 / _UNDERFLOW)
    tail = np.exp(-x * x) * _evaluate(_scaled_tail, u) / (size + 1)
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def _near_zero(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_tail(u: float) -> float:
    x = 3 * u / (1 + 3 / _UNDERFLOW - u)
    return math.erfc(x) * math.exp(x * x) * (x + 1)


def _evaluate(function: Callable[[float], float], u: Array) -> Array:
    """Evaluate a smooth function on [0, 1], to the precision of `u`."""
    highest, *rest = _coefficients(function, 22 if u.dtype == np.float64 else 10)
    centred, total = 2 * u - 1, np.full_like(u, highest)
    for coefficient in rest:
        total *= centred
        total += coefficient
    return total


@functools.cache
def _coefficients(function: Callable[[float], float], degree: int) -> list[float]:
    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(np.vectorize(lambda t: function((t + 1) / 2)), degree)
    return [float(each) for each in reversed(chebyshev.cheb2poly(series))]
