"""Bricks that change the dtype."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import as_floats, require_floats
from hwrt.values.dtypes import Array, DType, float64, q8_0
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Cast(Brick):
    """`x.astype(dtype)`.

    A float becomes an integer by dropping its fraction. NaN and a value beyond the integer's range are
    errors, but int8 and uint8 give their nearest limit for any value that int32 holds.
    """

    dtype: DType | DTypeLike

    sets_dtype = True
    undefined_result = (
        "a float is NaN or beyond the range of the integer dtype. Use Where or Clip before the cast"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", DType.of(self.dtype))

    @property
    def limits(self) -> tuple[float, float]:
        """Return the range that can be cast.

        For an integer dtype, the whole part of a float must be in [low, high). Both are exact floats.
        """
        storage = DType.of(self.dtype).storage
        held = np.iinfo(storage if storage.itemsize > 1 else np.int32)
        return float(held.min), float(held.max + 1)

    def infer(self, x: Spec) -> Spec:
        require(DType.of(self.dtype).block == 1, f"{self.dtype} is a block format; use Quantize")
        return Spec(x.shape, self.dtype)

    def reference(self, x: Array) -> Array:
        target = DType.of(self.dtype)
        if target.is_float and target is not float64:
            x = as_floats(x)
            return x.astype(target.storage).astype(x.dtype)
        if x.dtype.kind != "f" or not target.is_integer:
            return x.astype(target.storage)
        whole, held = np.trunc(x), np.iinfo(target.storage)
        require(not self.is_undefined(x).any(), self.undefined_result)
        return np.asarray(np.clip(whole, held.min, held.max) if held.bits == 8 else whole, target.storage)

    def is_undefined(self, x: Array) -> Array:
        """Return which floats have no value in an integer dtype."""
        whole, (low, high) = np.trunc(x), self.limits
        return np.asarray(~((whole >= low) & (whole < high)))

    def tolerance(self, *inputs: Spec, precision: DType | None = None) -> float:
        return 0.0

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(4 * inputs[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class Quantize(Brick):
    """Activations as Q8_0: blocks of 32 int8 values along the last axis, each with a float16 scale.

    A block with a value that the format cannot hold becomes NaN.
    """

    def infer(self, x: Spec) -> Spec:
        require_floats(x=x)
        return Spec(x.shape, q8_0)

    def reference(self, x: Array) -> Array:
        return np.where(_block_peaks(x) <= q8_0.largest, x, np.nan)

    def tolerance(self, *inputs: Spec, precision: DType | None = None) -> float:
        return 0.6 * q8_0.epsilon  # half a step, and the scale's rounding

    def term_size(self, *inputs: Array) -> Array:
        return _block_peaks(inputs[0]) + 1e-3  # below which the scale is a subnormal float16

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(16 * inputs[0].size, super().cost(*inputs).bytes)


def _block_peaks(x: Array) -> Array:
    peaks = np.abs(x).reshape(-1, q8_0.block).max(-1)
    return np.repeat(peaks, q8_0.block).reshape(x.shape)
