"""Convolutions over any number of axes, from the bricks for one and two."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import (
    Ints,
    Value,
    along,
    apply,
    broadcast_to,
    concatenate,
    counting,
    full,
    padded,
    remembered,
    reserve,
    reshape,
    take,
    transpose,
    typed_as,
)

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Axis(NamedTuple):
    """How windows cross one axis."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def windows(self, ceil_mode: int = 0) -> int:
        room = self.before + self.length + self.after - self.span
        count = (room + ceil_mode * (self.stride - 1)) // self.stride + 1
        require(count > 0, "the window is larger than the padded input")
        # A window that rounding up adds must start before the padding at the end.
        return count - (ceil_mode and count > 1 and (count - 1) * self.stride >= self.before + self.length)

    def reads(self, ceil_mode: int = 0) -> Array:
        """For each tap of each window, its place on the padded axis."""
        reserve(self.taps * self.windows(ceil_mode))
        starts = counting(self.windows(ceil_mode)) * self.stride
        return np.asarray(np.add.outer(counting(self.taps) * self.dilation, starts))

    def sharing(self, padding: int, is_upper: bool) -> "Axis":
        """With this much `padding`, of which the end gets the odd one if `is_upper`."""
        before = padding // 2 if is_upper else padding - padding // 2
        return self._replace(before=before, after=padding - before)


def window_axes(
    x: Value, taps: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> list[Axis]:
    count, ones = len(taps), (1,) * len(taps)
    require(count and x.ndim == count + 2, f"a window of {count} axes needs an input of {count + 2}")
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * count
    fields = (x.shape[2:], taps, strides or ones, dilations or ones, pads[:count], pads[count:])
    require(all(len(each) == count for each in fields), f"its attributes are not for {count} axes")
    require(
        min(*taps, *strides, *dilations, 1 + min(pads)) > 0, "a size, stride, dilation or pad is too small"
    )
    axes = list(map(Axis, *fields))
    if auto_pad in ("NOTSET", "VALID"):
        return axes
    totals = [max((-(-a.length // a.stride) - 1) * a.stride + a.span - a.length, 0) for a in axes]
    return [axis.sharing(each, auto_pad == "SAME_UPPER") for axis, each in zip(axes, totals, strict=True)]


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    require(kernel_shape in ((), weight.shape[2:]), f"the weight is not of the kernel's shape {kernel_shape}")
    return _convolve(
        x, weight, bias, window_axes(x, weight.shape[2:], strides, dilations, pads, auto_pad), group
    )


def _convolve(x: Value, weight: Value, bias: Value | None, axes: Sequence[Axis], groups: int) -> Value:
    batch, channels, *sizes = x.shape
    outputs, depth, *taps = weight.shape
    added = [] if bias is None else [bias]
    if len(axes) == 1:
        [axis] = axes
        brick = bricks.Conv1d(axis.stride, (axis.before, axis.after), axis.dilation, groups)
        return apply(brick, x, reshape(weight, (outputs, depth, 1, *taps)), *added)
    if len(axes) > 2:  # The first axis' windows join the batch, and its taps the channels.
        first, rest = axes[0], range(4, x.ndim + 1)
        x = transpose(take(padded(x, 2, first.before, first.after), first.reads(), 2), (0, 3, 1, 2, *rest))
        x = reshape(x, (batch * first.windows(), channels * first.taps, *sizes[1:]))
        result = _convolve(
            x, reshape(weight, (outputs, depth * first.taps, *taps[1:])), bias, axes[1:], groups
        )
        result = reshape(result, (batch, first.windows(), *result.shape[1:]))
        return transpose(result, (0, 2, 1, *range(3, result.ndim)))
    padding = tuple(min(axis.before, axis.after) for axis in axes)
    for at, (axis, even) in enumerate(zip(axes, padding, strict=True), 2):
        x = padded(x, at, axis.before - even, axis.after - even)
    _, _, strides, dilations, _, _ = zip(*axes, strict=True)
    return apply(bricks.Conv2d(strides, padding, dilations, groups), x, weight, *added)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Plain convolutions give each phase of the stride as a channel, and those are then interleaved."""
    require(kernel_shape in ((), weight.shape[2:]), f"the weight is not of the kernel's shape {kernel_shape}")
    axes = window_axes(
        x, weight.shape[2:], strides, dilations, pads if auto_pad == "NOTSET" else (), "NOTSET"
    )
    count, steps = len(axes), [axis.stride for axis in axes]
    result = _by_phase(x, weight, bias, axes, group)
    outer, sizes = result.shape[:2], result.shape[2 + count :]
    order = (0, 1, *(at for axis in range(2, 2 + count) for at in (axis + count, axis)))
    result = transpose(result, order)
    result = reshape(result, (*outer, *(size * step for size, step in zip(sizes, steps, strict=True))))
    for at, (axis, extra) in enumerate(zip(axes, output_padding or (0,) * count, strict=True)):
        whole = axis.stride * (axis.length - 1) + axis.span + extra
        size = whole - axis.before - axis.after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[at - count] if output_shape else axis.length * axis.stride
            axis = axis.sharing(max(whole - size, 0), auto_pad == "SAME_UPPER")
        result = _cropped(result, 2 + at, axis.before, size, bias)
    return result


def _cropped(x: Value, axis: int, first: int, size: int, bias: Value | None) -> Value:
    """Return `size` places from `first` on. Those beyond the end, which no tap reaches, hold the bias."""
    fill = 0 if bias is None else along(typed_as(bias, x), 1, x.ndim)
    return padded(x, axis, -first, first + size - x.shape[axis], fill)


class Phases(NamedTuple):
    """Neighbouring phases of a transposed convolution's stride that read the same inputs.

    Each such run has a convolution of its own. Filling in a missing tap with zero would spread a NaN.
    """

    phases: range
    lags: range
    """How far behind its output each input lies, from the furthest."""


def _runs_of_phases(axis: Axis) -> list[Phases]:
    places = counting(-(-axis.span // axis.stride) * axis.stride).reshape(-1, axis.stride).T
    is_tap = (places % axis.dilation == 0) & (places < axis.span)
    changes = np.flatnonzero((is_tap[1:] != is_tap[:-1]).any(1)) + 1
    runs, step = [], axis.dilation // math.gcd(axis.dilation, axis.stride)
    for first, end in itertools.pairwise([0, *changes.tolist(), axis.stride]):
        lags = np.flatnonzero(is_tap[first]).tolist()
        runs.append(Phases(range(first, end), range(lags[-1], lags[0] - 1, -step) if lags else range(0)))
    return runs


def _by_phase(x: Value, weight: Value, bias: Value | None, axes: Sequence[Axis], groups: int) -> Value:
    """Return a transposed convolution as (batch, outputs, each axis' phases…, each axis' places…)."""
    filters = remembered(_phase_filters, weight, groups, tuple(axis._replace(length=0) for axis in axes))
    require(bias is None or bias.shape == (weight.shape[1] * groups,), "it needs a bias for each channel")
    biases = {} if bias is None else remembered(_phase_biases, bias, tuple(filters))
    runs, reaches = list(map(_runs_of_phases, axes)), [(axis.span - 1) // axis.stride for axis in axes]
    sizes = [axis.length + reach for axis, reach in zip(axes, reaches, strict=True)]

    def part(chosen: tuple[Phases, ...]) -> Value:
        shape = (x.shape[0], weight.shape[1] * groups, *(len(run.phases) for run in chosen), *sizes)
        if chosen not in filters:
            return full(shape, 0 if bias is None else along(typed_as(bias, x), 1, len(shape)), x)
        plain = [
            Axis(axis.length, len(lags), 1, -lags.step, lags[0], reach - lags[-1])
            for axis, reach, (_, lags) in zip(axes, reaches, chosen, strict=True)
        ]
        return reshape(_convolve(x, filters[chosen], biases.get(chosen), plain, groups), shape)

    parts = list(map(part, itertools.product(*runs)))
    for at in reversed(range(len(axes))):
        count = len(runs[at])
        parts = [concatenate(parts[first : first + count], 2 + at) for first in range(0, len(parts), count)]
    return parts[0]


def _phase_filters(weight: Value, groups: int, axes: tuple[Axis, ...]) -> dict[tuple[Phases, ...], Value]:
    """For each choice of runs that have taps, the weight as (outputs × phases, inputs / groups, taps…)."""
    inputs, outputs, *taps = weight.shape
    require(groups > 0 and inputs % groups == 0, f"{inputs} channels do not divide into {groups} groups")
    weight = transpose(reshape(weight, (groups, inputs // groups, outputs, math.prod(taps))), (0, 2, 1, 3))
    weight, filters = reshape(weight, (groups * outputs, inputs // groups, *taps)), {}
    for chosen in itertools.product(*([run for run in _runs_of_phases(axis) if run.lags] for axis in axes)):
        part = weight
        for at, (axis, run) in reversed(list(enumerate(zip(axes, chosen, strict=True), 2))):
            part = take(
                part, np.add.outer(run.phases, np.multiply(run.lags, axis.stride)) // axis.dilation, at
            )
        part = transpose(part, (0, *range(2, part.ndim, 2), 1, *range(3, part.ndim, 2)))
        filters[chosen] = reshape(
            part, (math.prod(part.shape[: 1 + len(axes)]), *part.shape[1 + len(axes) :])
        )
    return filters


def _phase_biases(bias: Value, choices: tuple[tuple[Phases, ...], ...]) -> dict[tuple[Phases, ...], Value]:
    """For each choice of runs, the bias as (outputs × phases)."""
    counts = {chosen: math.prod(len(run.phases) for run in chosen) for chosen in choices}
    return {
        chosen: reshape(broadcast_to(along(bias, 0, 2), (bias.size, count)), (bias.size * count,))
        for chosen, count in counts.items()
    }
