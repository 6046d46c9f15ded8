"""Products and convolutions of 8-bit integers. Their sums are exact, and then scaled or quantised again."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from hwrt.bricks.activations import Relu
from hwrt.bricks.budget import Cost
from hwrt.bricks.casts import Cast
from hwrt.bricks.functions import Clip, Unary
from hwrt.bricks.fused import ACTIVATIONS, activated, carried_size
from hwrt.bricks.layout import BroadcastTo, Concatenate, Reshape, Transpose
from hwrt.bricks.operands import require_counts, require_floats
from hwrt.bricks.products import MatMul
from hwrt.bricks.quantization import (
    BYTES,
    Quantized,
    limits_of,
    require_bytes,
    require_single,
    saturate,
    saturate_symbols,
    single,
)
from hwrt.bricks.symbol import Symbol
from hwrt.bricks.windows import MAX_STEP, Slide
from hwrt.values.dtypes import Array, DType, int32
from hwrt.values.errors import require
from hwrt.values.spec import Spec

EXACT_TERMS = 256
"""How many products of two 9-bit integers float32 sums without rounding."""
MAX_WINDOW_AXES = 3


@dataclass(frozen=True)
class QuantizedProduct(Quantized):
    """Sums of `(x - x_zero) * (weight - weight_zero)`, which are exact in int32.

    The inputs are `x`, `weight`, `x_zero` and `weight_zero`, and with these alone the sums are the result.
    With `scale` and `bias` after them it is `activation(sums * scale + bias)` in float32, where an int32 bias
    is added before the scale. A last input is either a float residual, which is added before the activation,
    or the int8 or uint8 zero point with which the result is rounded and clamped to that dtype.

    `x_zero` is one value. `weight_zero`, `scale` and `bias` are one value, or one for each output channel.
    """

    activation: Unary | None = field(default=None, kw_only=True)

    def channel_axis(self, ndim: int) -> int:
        """Return the axis of the output's channels."""
        raise NotImplementedError

    def _shape(self, x: Spec, weight: Spec) -> tuple[int, ...]:
        raise NotImplementedError

    def _sums(self, x: Array, weight: Array) -> Array:
        """Return the int32 sums of float32 operands from which the zero points have been taken."""
        raise NotImplementedError

    def _partial_sums(self, x: Symbol, weight: Symbol) -> Iterator[Symbol]:
        """Like `_sums` for float32 symbols, in parts of at most `EXACT_TERMS` terms."""
        raise NotImplementedError

    def _weight_axes_after_outputs(self, ndim: int) -> int:
        raise NotImplementedError

    def _arranged(self, sums: Symbol, shape: tuple[int, ...]) -> Any:
        """Return the total of the partial sums in the output's shape."""
        return sums

    def infer(
        self,
        x: Spec,
        weight: Spec,
        x_zero: Spec,
        weight_zero: Spec,
        scale: Spec | None = None,
        bias: Spec | None = None,
        last: Spec | None = None,
    ) -> Spec:
        require_bytes(x=x, weight=weight)
        require_single(x_zero=x_zero)
        require(
            (x_zero.dtype, weight_zero.dtype) == (x.dtype, weight.dtype),
            "a zero point must have the dtype of its tensor",
        )
        shape = self._shape(x, weight)
        channels = shape[self.channel_axis(len(shape))]
        for name, spec in (("weight_zero", weight_zero), ("scale", scale), ("bias", bias)):
            require(
                spec is None or spec.size == 1 or spec.shape == (channels,),
                f"{name} must be one value, or one for each of {channels} output channels, but is {spec}",
            )
        if scale is None or bias is None:
            require(scale is None and self.activation is None, "a scale or an activation needs a bias too")
            return Spec(shape, int32)
        require_floats(scale=scale, bias=None if bias.dtype is int32 else bias)
        if last is not None and last.dtype in BYTES:
            require_single(zero=last)
            require(
                self.activation is None or type(self.activation) in (Relu, Clip),
                "a result that is quantised again may have only Relu or Clip as its activation",
            )
            return Spec(shape, last.dtype)
        require_floats(residual=last)
        require(last is None or last.shape == shape, f"residual must be {shape}")
        if self.activation is None:
            return Spec(shape)
        require(type(self.activation) in ACTIVATIONS, f"{self.activation!r} is no activation that it takes")
        return self.activation.infer(Spec(shape))

    def _by_channel(self, parameter: Any, axes_after: int) -> Any:
        return parameter.reshape(() if parameter.size == 1 else (parameter.size, *[1] * axes_after))

    def _terms(self, *inputs: Array) -> list[Array]:
        """Return what is added up before the activation."""
        x, weight, x_zero, weight_zero, *rest = inputs
        centre = self._by_channel(weight_zero, self._weight_axes_after_outputs(weight.ndim))
        pairs = (x, x_zero.reshape(())), (weight, centre)
        sums = self._sums(*(np.subtract(*pair, dtype=np.float32) for pair in pairs))
        if not rest:
            return [sums]
        after = sums.ndim - 1 - self.channel_axis(sums.ndim)
        scale, bias = (self._by_channel(each, after) for each in rest[:2])
        is_whole, floats = bias.dtype == np.int32, np.float32 if _requantizes(inputs) else scale.dtype
        scaled = (sums + bias if is_whole else sums).astype(floats) * scale.astype(floats)
        return [
            scaled,
            *([] if is_whole else [bias.astype(floats)]),
            *([] if _requantizes(inputs) else rest[2:]),
        ]

    def reference(self, *inputs: Array) -> Array:
        result: Array = reduce(operator.add, self._terms(*inputs))
        result = activated(self.activation, result)
        if not _requantizes(inputs):
            return result
        return saturate(result, inputs[6].reshape(()), limits_of(DType.of(inputs[6].dtype)))

    def expand(self, x: Symbol, weight: Symbol, x_zero: Symbol, weight_zero: Symbol, *rest: Symbol) -> Any:
        shape = self._shape(x.spec, weight.spec)
        centre = self._by_channel(single(weight_zero), self._weight_axes_after_outputs(weight.ndim))
        parts = self._partial_sums(single(x) - single(x_zero).reshape(()), single(weight) - centre)
        sums = self._arranged(reduce(operator.add, map(Cast(int32), parts)), shape)
        if not rest:
            return sums
        scale, bias = (self._by_channel(x, len(shape) - 1 - self.channel_axis(len(shape))) for x in rest[:2])
        result = single(sums + bias) * scale if bias.dtype is int32 else single(sums) * scale + bias
        zero = rest[2] if rest[2:] and rest[2].dtype in BYTES else None
        result = result + rest[2] if rest[2:] and zero is None else result
        result = result if self.activation is None else self.activation(result)
        return result if zero is None else saturate_symbols(result, zero.reshape(()), limits_of(zero.dtype))

    def term_size(self, *inputs: Array) -> Array | None:
        if len(inputs) < 6:
            return None
        scaled, *added = self._terms(*inputs)
        return carried_size(self.activation, np.abs(scaled.astype(np.float64)), *added)

    def cost(self, *inputs: Spec) -> Cost:
        weight = inputs[1]
        depth = math.prod(weight.shape[weight.ndim - self._weight_axes_after_outputs(weight.ndim) :])
        return Cost(2 * depth * self.infer(*inputs).size, super().cost(*inputs).bytes)


def _requantizes(inputs: Sequence[Array]) -> bool:
    """If so, the reference too works in float32, since a rounding decides which integer results."""
    return len(inputs) == 7 and inputs[6].dtype.kind in "iu"


def _exact_spans(depth: int) -> Iterator[slice]:
    return (slice(first, first + EXACT_TERMS) for first in range(0, max(depth, 1), EXACT_TERMS))


def _exact_product(a: Array, b: Array) -> Array:
    """Return `a @ b` as int32. NumPy multiplies floats far faster than integers."""
    parts = ((a[..., span] @ b[..., span, :]).astype(np.int32) for span in _exact_spans(a.shape[-1]))
    return np.asarray(reduce(operator.iadd, parts))


@dataclass(frozen=True)
class QuantizedLinear(QuantizedProduct):
    """The rows of `x` against a `weight` of (outputs, inputs), as `QuantizedProduct` describes.

    A stack of weights, (..., outputs, inputs), meets an `x` of (..., rows, inputs) with the same first axes.
    """

    def channel_axis(self, ndim: int) -> int:
        return ndim - 1

    def _weight_axes_after_outputs(self, ndim: int) -> int:
        return 1

    def _shape(self, x: Spec, weight: Spec) -> tuple[int, ...]:
        require(
            weight.ndim >= 2 and weight.shape[-1:] == x.shape[-1:],
            f"weight must be (outputs, inputs) for rows of {x}, but is {weight}",
        )
        require(weight.ndim == 2 or weight.shape[:-2] == x.shape[:-2], "the stacks of x and weight differ")
        return (*x.shape[:-1], weight.shape[-2])

    def _sums(self, x: Array, weight: Array) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) if weight.ndim == 2 else x
        return _exact_product(rows, weight.swapaxes(-1, -2)).reshape(*x.shape[:-1], weight.shape[-2])

    def _partial_sums(self, x: Symbol, weight: Symbol) -> Iterator[Symbol]:
        turned = Transpose((*range(weight.ndim - 2), weight.ndim - 1, weight.ndim - 2))(weight)
        return (MatMul()(x[..., span], turned[..., span, :]) for span in _exact_spans(weight.shape[-1]))


@dataclass(frozen=True)
class QuantizedConv(QuantizedProduct):
    """A convolution over one to three axes, as `QuantizedProduct` describes. It pads with `x_zero`.

    `x` is (batch, channels, ...), and `weight` is (outputs, ..., channels / groups), with its channels last.
    Over one axis, the weight is (outputs, 1, taps, channels / groups). `padding` has a pair for each axis:
    before it, and after it. `channels_last` says, for `x` and for the result, whether it is instead
    (batch, ..., channels).
    """

    stride: tuple[int, ...] = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    channels_last: tuple[bool, bool] = (False, False)

    def channel_axis(self, ndim: int) -> int:
        return ndim - 1 if self.channels_last[1] else 1

    def _input_axes(self) -> tuple[int, ...]:
        """Return the axes of `x` in the order (batch, channels, ...)."""
        last = len(self.stride) + 1
        return (0, last, *range(1, last)) if self.channels_last[0] else tuple(range(last + 1))

    def _output_axes(self) -> tuple[int, ...]:
        """Return the axes of (batch, channels, ...) in the order of the result."""
        last = len(self.stride) + 1
        return (0, *range(2, last + 1), 1) if self.channels_last[1] else tuple(range(last + 1))

    def _weight_axes_after_outputs(self, ndim: int) -> int:
        return ndim - 1

    def slides(self, x: Sequence[int], weight: Sequence[int]) -> list[Slide]:
        """Return how the windows cross each axis, given the shapes with the channels of `x` first."""
        axes = zip(x[2:], weight[1 - len(x) : -1], self.stride, self.dilation, self.padding, strict=True)
        return [Slide(size, taps, stride, dilation, *pair) for size, taps, stride, dilation, pair in axes]

    def _shape(self, x: Spec, weight: Spec) -> tuple[int, ...]:
        count = len(self.stride)
        require(
            0 < count <= MAX_WINDOW_AXES and count == len(self.padding) == len(self.dilation),
            f"stride, padding and dilation must each be for the same 1 to {MAX_WINDOW_AXES} axes",
        )
        require(x.ndim == count + 2, f"x must have {count + 2} axes")
        require(
            weight.ndim == max(x.ndim, 4) and (count > 1 or weight.shape[1] == 1),
            f"{weight} is no weight for windows of {count} axes",
        )
        require_counts(groups=self.groups)
        require(
            all(0 < step <= MAX_STEP for step in (*self.stride, *self.dilation, *weight.shape[1:-1]))
            and all(0 <= size <= MAX_STEP for pair in self.padding for size in pair),
            f"a kernel size, stride or dilation must be from 1 to {MAX_STEP:,}, and padding from 0",
        )
        outputs, channels = weight.shape[0], weight.shape[-1] * self.groups
        require(outputs % self.groups == 0, f"{outputs} outputs do not divide into {self.groups} groups")
        require(len(self.channels_last) == 2, "channels_last must be a pair: for x, and for the result")
        given = [x.shape[axis] for axis in self._input_axes()]
        require(given[1] == channels, f"x must have {channels} channels")
        slides = self.slides(given, weight.shape)
        require(all(each.windows > 0 for each in slides), "the window is larger than the padded input")
        shape = (x.shape[0], outputs, *(each.windows for each in slides))
        return tuple(shape[axis] for axis in self._output_axes())

    def _taps(self, x: Any, weight: Any, slides: Sequence[Slide]) -> Iterator[tuple[Any, Any]]:
        """Yield each tap's (groups, outputs, channels) and the (batch, groups, channels, pixels) it meets."""
        batch, outputs, channels = x.shape[0], weight.shape[0] // self.groups, weight.shape[-1]
        pixels = math.prod(each.windows for each in slides)
        for tap in itertools.product(*(range(each.taps) for each in slides)):
            starts = (at * each.dilation for at, each in zip(tap, slides, strict=True))
            window = (
                slice(start, start + (each.windows - 1) * each.stride + 1, each.stride)
                for start, each in zip(starts, slides, strict=True)
            )
            yield (
                weight[..., *tap, :].reshape((self.groups, outputs, channels)),
                x[:, :, *window].reshape((batch, self.groups, channels, pixels)),
            )

    def _sums(self, x: Array, weight: Array) -> Array:
        x = x.transpose(self._input_axes())
        slides = self.slides(x.shape, weight.shape)
        taps = self._taps(np.pad(x, [(0, 0), (0, 0), *self.padding]), weight, slides)
        sums: Array = reduce(operator.iadd, (_exact_product(np.ascontiguousarray(a), b) for a, b in taps))
        return sums.reshape(len(x), len(weight), *(each.windows for each in slides)).transpose(
            self._output_axes()
        )

    def expand(self, x: Symbol, *others: Symbol) -> Any:
        return NotImplemented if x.spec.ragged else super().expand(x, *others)

    def _arranged(self, sums: Symbol, shape: tuple[int, ...]) -> Any:
        if not self.channels_last[1]:
            return Reshape(shape)(sums)
        return Transpose(self._output_axes())(Reshape((shape[0], shape[-1], *shape[1:-1]))(sums))

    def _partial_sums(self, x: Symbol, weight: Symbol) -> Iterator[Symbol]:
        x = Transpose(self._input_axes())(x) if self.channels_last[0] else x
        slides = self.slides(x.shape, weight.shape)
        for axis, pair in enumerate(self.padding, 2):
            before, after = (
                [BroadcastTo((*x.shape[:axis], size, *x.shape[axis + 1 :]))(np.float32(0))] if size else []
                for size in pair
            )
            x = Concatenate(axis)(*before, x, *after) if any(pair) else x
        for filters, pixels in self._taps(x, weight, slides):
            for span in _exact_spans(weight.shape[-1]):
                yield MatMul()(filters[..., span], pixels[:, :, span])
