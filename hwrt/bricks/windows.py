"""Bricks that slide a window over images or signals, whose own axes follow a batch and channels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np

from hwrt.bricks.base import Brick
from hwrt.bricks.budget import Cost
from hwrt.bricks.operands import as_sizes, require_floats
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array
from hwrt.values.errors import require
from hwrt.values.spec import Spec

Pair = int | Sequence[int]
"""One number for both axes, or (height, width)."""

MAX_STEP = 1 << 20
"""The largest kernel size, stride, padding or dilation."""


class Slide(NamedTuple):
    """How windows cross one axis. Tap t of window w reads `w * stride + t * dilation - before`."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def windows(self) -> int:
        room = self.before + self.length + self.after - self.dilation * (self.taps - 1) - 1
        count = (room + self.ceil_mode * (self.stride - 1)) // self.stride + 1
        # A window that rounding up adds must start before the padding at the end.
        adds_one = self.ceil_mode and count > 1 and (count - 1) * self.stride >= self.before + self.length
        return count - adds_one

    def inside(self, tap: int) -> tuple[slice, slice]:
        """Return the windows whose `tap` is inside the image, and the pixels that it then reads."""
        shift = tap * self.dilation - self.before
        first = max(0, -(shift // self.stride))
        count = max(0, min(self.windows, (self.length - 1 - shift) // self.stride + 1) - first)
        start = first * self.stride + shift
        return slice(first, first + count), slice(start, start + count * self.stride, self.stride)

    def counts(self, with_padding: bool) -> Array:
        """Return how many taps of each window are in the image, or else in the padded image."""
        low, high = (-self.before, self.length + self.after) if with_padding else (0, self.length)
        at = (
            np.arange(self.windows)[:, None] * self.stride
            + np.arange(self.taps) * self.dilation
            - self.before
        )
        return np.asarray(((at >= low) & (at < high)).sum(-1))


def _pair(name: str, value: Pair, least: int) -> tuple[int, ...]:
    sizes = as_sizes(name, value)
    require(
        len(sizes) in (1, 2) and all(least <= size <= MAX_STEP for size in sizes),
        f"{name} must be one or two integers from {least} to {MAX_STEP:,}, not {value!r}",
    )
    return (sizes * 2)[:2]


def _image_shape(x: Spec, channels: int, slides: Sequence[Slide]) -> Spec:
    require(
        all(each.length and each.windows > 0 for each in slides), "the window is larger than the padded image"
    )
    return Spec((*x.shape[:-3], channels, *(each.windows for each in slides)))


def _require_images(x: Spec) -> None:
    require_floats(x=x)
    require(x.ndim in (3, 4), "x must be (batch, channels, height, width), or that without the batch")


def _taps(slides: Sequence[Slide]) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
    """Yield each tap of the window, with the outputs that it adds to and the pixels that it reads."""
    for tap in product(*(range(each.taps) for each in slides)):
        outputs, pixels = zip(*map(Slide.inside, slides, tap), strict=True)
        yield tap, outputs, pixels


def _convolved(x: Array, weight: Array, bias: Array | None, slides: Sequence[Slide], groups: int) -> Array:
    batch, size, depth = x.shape[:-3], [each.windows for each in slides], math.prod(weight.shape[1:])
    filters = weight.reshape(groups, len(weight) // groups, depth)
    result = np.empty((*batch, len(weight), *size), x.dtype)
    patches = np.zeros((x.shape[-3], *(each.taps for each in slides), *size), x.dtype)
    for image in np.ndindex(batch):
        for tap, outputs, pixels in _taps(slides):
            place: Any = (slice(None), *tap, *outputs)
            patches[place] = x[*image, :, *pixels]
        columns = patches.reshape(groups, depth, math.prod(size))
        result[image] = (filters @ columns).reshape(len(weight), *size)
    return result if bias is None else result + bias[:, None, None]


class Sliding(Brick):
    """The base of the bricks that slide a window over an image or a signal."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list):  # which could not be hashed
                object.__setattr__(self, name, tuple(value))


class _Convolution(Sliding):
    groups: int

    def reduction_length(self, *inputs: Spec) -> int:
        return math.prod(inputs[1].shape[1:])

    def term_size(self, *inputs: Array) -> Array:
        return np.asarray(np.sqrt(self.reference(*map(np.square, inputs))))

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(
            2 * self.infer(*inputs).size * self.reduction_length(*inputs), super().cost(*inputs).bytes
        )

    def _require_channels(self, channels: int, weight: Spec, bias: Spec | None) -> None:
        outputs, groups = weight.shape[0], self.groups
        require(
            isinstance(groups, int | np.integer) and groups > 0, f"groups must be a count, not {groups!r}"
        )
        require(outputs % groups == 0, f"{outputs} outputs do not divide into {groups} groups")
        require(channels == weight.shape[1] * groups, f"x must have {weight.shape[1] * groups} channels")
        require(bias is None or bias.shape == (outputs,), "bias must have one value for each output channel")


@dataclass(frozen=True)
class Conv2d(_Convolution):
    """`torch.nn.functional.conv2d`: `weight` is (outputs, channels / groups, height, width).

    `extra_padding` is added to the padding below and on the right, and may be negative.
    """

    stride: Pair = 1
    padding: Pair | Literal["same", "valid"] = 0
    dilation: Pair = 1
    groups: int = 1
    extra_padding: Pair = 0

    def slides(self, x: Spec, weight: Spec) -> tuple[Slide, ...]:
        strides, dilations = _pair("stride", self.stride, 1), _pair("dilation", self.dilation, 1)
        if self.padding == "same":
            require(strides == (1, 1), 'padding="same" needs a stride of 1')
            totals = [
                dilation * (taps - 1) for dilation, taps in zip(dilations, weight.shape[2:], strict=True)
            ]
        else:
            padding = 0 if self.padding == "valid" else self.padding
            totals = [2 * size for size in _pair("padding", padding, 0)]
        extras = _pair("extra_padding", self.extra_padding, -MAX_STEP)
        slides = tuple(
            Slide(size, taps, stride, dilation, total // 2, total - total // 2 + extra)
            for size, taps, stride, dilation, total, extra in zip(
                x.shape[-2:], weight.shape[2:], strides, dilations, totals, extras, strict=True
            )
        )
        require(all(each.after >= 0 for each in slides), "extra_padding takes off more padding than there is")
        return slides

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        _require_images(x)
        require_floats(weight=weight, bias=bias)
        require(
            weight.ndim == 4 and all(weight.shape[2:]), "weight must be (outputs, channels / groups, h, w)"
        )
        self._require_channels(x.shape[-3], weight, bias)
        return _image_shape(x, weight.shape[0], self.slides(x, weight))

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return _convolved(x, weight, bias, self.slides(Spec.of(x), Spec.of(weight)), self.groups)

    def expand(self, x: Symbol, weight: Symbol, *bias: Symbol) -> Any:
        """Make uneven padding even, and drop the windows that this adds."""
        if self.extra_padding == 0:
            return NotImplemented
        slides = self.slides(x.spec, weight.spec)
        added = [-(-max(each.after - each.before, 0) // each.stride) for each in slides]
        padding = [each.before + count * each.stride for each, count in zip(slides, added, strict=True)]
        image = Conv2d(self.stride, padding, self.dilation, self.groups)(x, weight, *bias)
        rows, columns = (slice(at, at + each.windows) for each, at in zip(slides, added, strict=True))
        return image[..., rows, columns]


@dataclass(frozen=True)
class Conv1d(_Convolution):
    """`torch.nn.functional.conv1d` of (batch, channels, length), or of that without the batch.

    `weight` is (outputs, channels / groups, taps). It may also have a height of 1 before the taps, as
    `Conv2d` takes it, and a device then needs no copy in that shape. `padding` may be (before, after).
    """

    stride: int = 1
    padding: Pair | Literal["same", "valid"] = 0
    dilation: int = 1
    groups: int = 1

    def slides(self, x: Spec, weight: Spec) -> tuple[Slide, ...]:
        """Return how windows cross the signal as an image of one row."""
        for name, step in (("stride", self.stride), ("dilation", self.dilation)):
            require(
                isinstance(step, int | np.integer) and 1 <= step <= MAX_STEP,
                f"{name} must be an integer from 1 to {MAX_STEP:,}, not {step!r}",
            )
        taps = weight.shape[-1]
        if self.padding == "same":
            require(self.stride == 1, 'padding="same" needs a stride of 1')
            total = self.dilation * (taps - 1)
            before, after = total // 2, total - total // 2
        else:
            before, after = _pair("padding", 0 if self.padding == "valid" else self.padding, 0)
        return Slide(1, 1, 1, 1, 0, 0), Slide(x.shape[-1], taps, self.stride, self.dilation, before, after)

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> Spec:
        require_floats(x=x, weight=weight, bias=bias)
        require(x.ndim in (2, 3), "x must be (batch, channels, length), or that without the batch")
        require(
            weight.ndim > 2 and weight.shape[2:-1] in ((), (1,)) and weight.shape[-1],
            "weight must be (outputs, channels / groups, taps)",
        )
        self._require_channels(x.shape[-2], weight, bias)
        _, slide = self.slides(x, weight)
        require(slide.length > 0 and slide.windows > 0, "the window is larger than the padded signal")
        return Spec((*x.shape[:-2], weight.shape[0], slide.windows))

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        slides = self.slides(Spec.of(x), Spec.of(weight))
        return _convolved(x[..., None, :], weight, bias, slides, self.groups)[..., 0, :]

    def expand(self, x: Symbol, weight: Symbol, *bias: Symbol) -> Any:
        """Convolve an image of one row."""
        _, slide = self.slides(x.spec, weight.spec)
        extra = 0 if slide.after == slide.before else (0, slide.after - slide.before)
        brick = Conv2d((1, slide.stride), (0, slide.before), (1, slide.dilation), self.groups, extra)
        filters = weight if weight.ndim == 4 else weight.reshape(*weight.shape[:2], 1, slide.taps)
        image = brick(x.reshape(*x.shape[:-1], 1, slide.length), filters, *bias)
        return image.reshape(*image.shape[:-2], slide.windows)


@dataclass(frozen=True)
class _Pool(Sliding):
    kernel_size: Pair
    stride: Pair | None = None
    padding: Pair = 0

    def slides(self, x: Spec) -> tuple[Slide, ...]:
        taps, padding = _pair("kernel_size", self.kernel_size, 1), _pair("padding", self.padding, 0)
        fits = all(amount <= count for amount, count in zip(padding, taps, strict=True))
        require(fits, f"padding {padding} is more than the kernel size {taps}")
        strides = taps if self.stride is None else _pair("stride", self.stride, 1)
        dilations = _pair("dilation", getattr(self, "dilation", 1), 1)
        ceil_mode = bool(getattr(self, "ceil_mode", False))
        return tuple(map(Slide, x.shape[-2:], taps, strides, dilations, padding, padding, [ceil_mode] * 2))

    def infer(self, x: Spec) -> Spec:
        _require_images(x)
        return _image_shape(x, x.shape[-3], self.slides(x))

    def reduction_length(self, *inputs: Spec) -> int:
        return math.prod(each.taps for each in self.slides(inputs[0]))

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(
            8 * self.infer(*inputs).size * self.reduction_length(*inputs), super().cost(*inputs).bytes
        )

    def _fold(self, x: Array, combine: np.ufunc, start: float) -> Array:
        result = np.full(self.infer(Spec.of(x)).shape, start, x.dtype)
        for _, outputs, pixels in _taps(self.slides(Spec.of(x))):
            combine(result[..., *outputs], x[..., *pixels], out=result[..., *outputs])
        return result


@dataclass(frozen=True)
class MaxPool2d(_Pool):
    """The largest value of each window, or NaN if it has one. A window of padding alone gives -inf."""

    dilation: Pair = 1
    ceil_mode: bool = False

    def reference(self, x: Array) -> Array:
        return self._fold(x, np.maximum, -np.inf)

    def term_size(self, *inputs: Array) -> Array:
        return np.zeros(())


@dataclass(frozen=True)
class AvgPool2d(_Pool):
    """The mean of each window. Unless `count_include_pad`, a window of padding alone gives NaN."""

    ceil_mode: bool = False
    count_include_pad: bool = True

    def reference(self, x: Array) -> Array:
        down, across = (each.counts(self.count_include_pad) for each in self.slides(Spec.of(x)))
        return np.asarray(self._fold(x, np.add, 0) / np.outer(down, across).astype(x.dtype))

    def term_size(self, *inputs: Array) -> Array:
        return self.reference(np.abs(inputs[0]))
