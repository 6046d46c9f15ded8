"""Bricks that go between floats and integers with a scale and a zero point: `x ≈ (q - zero) * scale`.

Their arithmetic is float32 even in the reference, since a rounding decides which integer results.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.arithmetic import Divide
from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.casts import Cast
from hwrt.bricks.functions import Clip, Round
from hwrt.bricks.indexing import Take
from hwrt.bricks.logic import Equal, Where
from hwrt.bricks.operands import axis_of, require_counts, require_floats
from hwrt.bricks.reductions import Max, Min
from hwrt.bricks.sizing import array_from_sizes
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType, float32, int8, int32, uint8
from hwrt.values.errors import require
from hwrt.values.spec import Spec

Limits = tuple[int, int]

BYTES = (int8, uint8)
_WIDEST = 1 << 16


class Quantized(Brick):
    """The base of the bricks that take or give quantised integers. Their floats are never float64."""

    sets_dtype, takes_float64 = True, False


def require_bytes(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        require(spec.dtype in BYTES, f"{name} must hold int8 or uint8, but is {spec}")


def require_single(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        require(spec.size == 1, f"{name} must be one value, but is {spec}")


def limits_of(dtype: DType, narrowed: Limits | None = None) -> Limits:
    """Return the lowest and the highest integer that a result may be."""
    held = (-_WIDEST, _WIDEST) if dtype is int32 else (-128, 127) if dtype is int8 else (0, 255)
    low, high = narrowed or held
    require(
        held[0] <= low <= high <= held[1] and (narrowed or dtype is not int32),
        f"limits must be a range within {held}, not {narrowed}",
    )
    return low, high


def saturate(steps: Array, zero: Array, limits: Limits) -> Array:
    """Round ties to even, add the zero point, and clamp. NaN gives the lower limit."""
    return np.asarray(np.fmin(np.fmax(np.rint(steps) + zero, limits[0]), limits[1])).astype(zero.dtype)


def saturate_symbols(steps: Symbol, zero: Symbol, limits: Limits) -> Any:
    """`saturate`, in bricks."""
    inside = Clip(*limits)(Round()(steps) + single(zero))
    return Cast(zero.dtype)(Where()(Equal()(inside, inside), inside, float(limits[0])))


def spec_of(x: Array | Symbol) -> Spec:
    return x.spec if isinstance(x, Symbol) else Spec.of(x)


def single(x: Symbol) -> Any:
    """Return a symbol as float32."""
    return x if x.dtype is float32 else Cast(float32)(x)


def repeated(x: Symbol, axis: int, count: int, size: int) -> Any:
    """Repeat each entry along `axis` `count` times, and keep the first `size`."""
    return Take(axis)(x, array_from_sizes(_blocks, Spec((size,), int32), size, count))


def _blocks(size: int, count: int) -> Array:
    return (np.arange(size) // count).astype(np.int32)


@dataclass(frozen=True)
class _Affine(Quantized):
    """The scale and the zero point have one shape, which says what each entry covers.

    One value covers the tensor. A vector has an entry for each index along `axis`. With a `block`, they have
    the tensor's shape, but an entry for each `block` indices along `axis`.
    """

    axis: int = 1
    block: int | None = None

    def _require_fit(self, x: Spec, scale: Spec, zero: Spec) -> None:
        require_floats(scale=scale)
        require_counts(block=self.block)
        require(zero.dtype in (*BYTES, int32), f"zero must hold int8, uint8 or int32, but is {zero}")
        require(scale.size == zero.size, f"scale is {scale}, but zero is {zero}")
        if scale.size != 1:
            axis = axis_of(self.axis, x.ndim)
            shape = (
                (*x.shape[:axis], -(-x.shape[axis] // self.block), *x.shape[axis + 1 :])
                if self.block
                else (x.shape[axis],)
            )
            require(scale.shape == zero.shape == shape, f"scale and zero must be one value each, or {shape}")

    def _spread(self, x: Any, parameter: Any) -> Any:
        """Return a scale or a zero point, as an array or a symbol that broadcasts against `x`."""
        if spec_of(parameter).size == 1:
            return parameter.reshape(())
        axis = self.axis % x.ndim
        if not self.block:
            return parameter.reshape((-1, *[1] * (x.ndim - axis - 1)))
        if isinstance(parameter, Symbol):
            return repeated(parameter, axis, self.block, x.spec.shape[axis])
        return np.take(parameter, _blocks(x.shape[axis], self.block), axis)

    def _has_ragged_blocks(self, x: Symbol) -> bool:
        return bool(self.block and x.spec.ragged and self.axis % x.ndim == 0)

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(4 * inputs[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class QuantizeLinear(_Affine):
    """`round(x / scale) + zero`, clamped, in the dtype of `zero`. Ties go to even, and NaN to the lowest.

    `limits` narrows the range, as for integers of 4 bits in an int8, or of 16 in an int32.
    """

    limits: Limits | None = None

    def infer(self, x: Spec, scale: Spec, zero: Spec) -> Spec:
        require_floats(x=x)
        self._require_fit(x, scale, zero)
        limits_of(zero.dtype, self.limits)
        return Spec(x.shape, zero.dtype)

    def reference(self, x: Array, scale: Array, zero: Array) -> Array:
        steps = x.astype(np.float32) / self._spread(x, scale.astype(np.float32))
        return saturate(steps, self._spread(x, zero), limits_of(DType.of(zero.dtype), self.limits))

    def expand(self, x: Symbol, scale: Symbol, zero: Symbol) -> Any:
        if self._has_ragged_blocks(x):
            return NotImplemented
        steps = Divide()(x, self._spread(x, scale))
        return saturate_symbols(steps, self._spread(x, zero), limits_of(zero.dtype, self.limits))


@dataclass(frozen=True)
class DequantizeLinear(_Affine):
    """`(x - zero) * scale`, in float32."""

    def infer(self, x: Spec, scale: Spec, zero: Spec) -> Spec:
        self._require_fit(x, scale, zero)
        require(x.dtype is zero.dtype, f"x is {x}, but zero is {zero}")
        return Spec(x.shape)

    def reference(self, x: Array, scale: Array, zero: Array) -> Array:
        steps = x.astype(np.float32) - self._spread(x, zero.astype(np.float32))
        return np.asarray(steps * self._spread(x, scale.astype(np.float32)))

    def expand(self, x: Symbol, scale: Symbol, zero: Symbol) -> Any:
        if self._has_ragged_blocks(x):
            return NotImplemented
        return (single(x) - self._spread(x, single(zero))) * self._spread(x, scale)


@dataclass(frozen=True)
class DynamicQuantizeLinear(Quantized):
    """`x` as uint8, then the scale and the zero point that spread its range and 0 over the 256 steps.

    All zeros give a scale of 1. A NaN in `x` gives a scale of NaN, so that it shows in what follows.
    """

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        require_floats(x=x)
        return Spec(x.shape, uint8), Spec(()), Spec((), uint8)

    def reference(self, x: Array) -> tuple[Array, ...]:
        x = x.astype(np.float32)
        low, high = x.min(initial=0), x.max(initial=0)
        scale = np.asarray(1 if low == high else (high - low) / np.float32(255), np.float32)
        zero = saturate(-low / scale, np.zeros((), np.uint8), (0, 255))
        return saturate(x / scale, zero, (0, 255)), scale, zero

    def expand(self, x: Symbol) -> Any:
        values = x if x.spec.size else np.zeros((), np.float32)
        low, high = Clip(None, 0)(single(Min()(values))), Clip(0, None)(single(Max()(values)))
        scale = Where()(Equal()(low, high), 1.0, (high - low) / 255.0)
        zero = QuantizeLinear()(-low, scale, np.zeros((), np.uint8))
        return QuantizeLinear()(x, scale, zero), scale, zero

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(6 * inputs[0].size, super().cost(*inputs).bytes)


@dataclass(frozen=True)
class QuantizedAdd(Quantized):
    """Dequantise two tensors of one shape, add them, and quantise the sum, with no floats in memory.

    Each scale and zero point is one value. `limits` is that of `QuantizeLinear`.
    """

    limits: Limits | None = None

    def infer(
        self,
        a: Spec,
        a_scale: Spec,
        a_zero: Spec,
        b: Spec,
        b_scale: Spec,
        b_zero: Spec,
        scale: Spec,
        zero: Spec,
    ) -> Spec:
        require_bytes(a=a, b=b, zero=zero)
        require_single(a_scale=a_scale, b_scale=b_scale, scale=scale)
        require(a.shape == b.shape, f"a is {a}, but b is {b}")
        DequantizeLinear().infer(a, a_scale, a_zero)
        return QuantizeLinear(limits=self.limits).infer(
            DequantizeLinear().infer(b, b_scale, b_zero), scale, zero
        )

    def reference(self, *inputs: Array) -> Array:
        a, b = (DequantizeLinear().reference(*inputs[at : at + 3]) for at in (0, 3))
        return QuantizeLinear(limits=self.limits).reference(np.asarray(a + b), *inputs[6:])

    def expand(self, *inputs: Symbol) -> Any:
        a, b = (DequantizeLinear()(*inputs[at : at + 3]) for at in (0, 3))
        return QuantizeLinear(limits=self.limits)(a + b, *inputs[6:])

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(8 * inputs[0].size, super().cost(*inputs).bytes)
