"""Cases for the bricks of quantised integers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hwrt import Array, Spec, bricks, convert
from hwrt.testing import recurrent_cases
from hwrt.testing.generators import FLOATS, Draw, Drawn

_BYTES = ("uint8", "int8")
_CLAMPS = (None, None, bricks.Relu(), bricks.Clip(-20.5, 60))
_ACTIVATIONS = (*_CLAMPS, bricks.Gelu(), bricks.Silu(), bricks.LeakyRelu(0.2))


def _integers(draw: Draw, shape: Sequence[int], dtype: str) -> Array:
    if dtype == "int32":
        return np.asarray(draw.random.integers(-30_000, 30_000, shape), dtype)
    return draw.array(shape, dtype)


def _scales(draw: Draw, shape: Sequence[int], size: float, dtype: str = "float32") -> Array:
    return convert(np.asarray(draw.random.uniform(0.5, 2, shape) * size), dtype)


def _affine(draw: Draw, dtype: str) -> tuple[tuple[int, ...], dict[str, Any], list[Array]]:
    """Draw a tensor's shape, the parameters that say what a scale covers, and the scales and zero points."""
    shape, kind, block = draw.shape(), draw.one(["tensor", "axis", "blocks"]), draw.one([2, 16, 32, 50])
    axis = int(draw.random.integers(-len(shape), len(shape))) if shape else 0
    covered, options = list[int](), {}
    if shape and kind == "axis":
        covered, options = [shape[axis]], {"axis": axis}
    elif shape and kind == "blocks":
        covered, options = list(shape), {"axis": axis, "block": block}
        covered[axis] = -(-shape[axis] // block)
    # A power of two as the scale puts many values midway between two steps.
    scales = draw.one([_scales(draw, covered, 0.05, draw.one(FLOATS)), np.full(covered, 2, np.float32)])
    return shape, options, [scales, _integers(draw, covered, dtype)]


def _quantize(draw: Draw) -> Drawn:
    dtype = draw.one([*_BYTES, *_BYTES, "int32"])
    shape, options, parameters = _affine(draw, dtype)
    limits = {"int32": (-32768, 32767), "int8": draw.one([None, (-8, 7)]), "uint8": None}[dtype]
    x = draw.stressful(shape, draw.one(FLOATS))
    return bricks.QuantizeLinear(**options, limits=limits), [x, *parameters]


def _dequantize(draw: Draw) -> Drawn:
    dtype = draw.one([*_BYTES, *_BYTES, "int32"])
    shape, options, parameters = _affine(draw, dtype)
    return bricks.DequantizeLinear(**options), [_integers(draw, shape, dtype), *parameters]


def _quantize_dynamically(draw: Draw) -> Drawn:
    shape, dtype = draw.shape(), draw.one(FLOATS)
    ordinary = draw.array(shape, dtype, draw.one([1, 1, 1e-3, 0]), draw.one([0, 0, 9, -9]))
    return bricks.DynamicQuantizeLinear(), [draw.one([ordinary, ordinary, draw.stressful(shape, dtype)])]


def _add(draw: Draw) -> Drawn:
    shape, size, inputs = draw.shape(), draw.one([0.1, 1e5]), list[Array]()
    for dtype in (draw.one(_BYTES), draw.one(_BYTES)):
        inputs += [draw.array(shape, dtype), _scales(draw, (), size), draw.array((), dtype)]
    zero = draw.array((), draw.one(_BYTES))
    return bricks.QuantizedAdd(draw.one([None, (3, 100)])), [*inputs, _scales(draw, (), 3 * size), zero]


def _operand(draw: Draw, shape: Sequence[int], zeros: Sequence[int]) -> tuple[Array, Array]:
    """Draw integers and their zero points. A kernel may take a faster way where its sums are small."""
    dtype, kind = draw.one(_BYTES), draw.one(["bell", "bell", "narrow", "uniform", "limits", "constant"])
    held, zero = np.iinfo(dtype), draw.array(zeros, dtype)
    if kind == "uniform":
        return draw.array(shape, dtype), zero
    if kind in ("limits", "constant"):
        values = draw.random.choice([held.min, held.max], shape if kind == "limits" else ())
        return np.full(shape, values, dtype), zero
    centre = held.min + draw.one([128, 128, 64, 3])
    values = draw.random.standard_t(5, shape) * (25 if kind == "bell" else 6) + centre
    zero = np.asarray(centre + draw.one([0, 1]) * draw.random.integers(-3, 4, zeros), dtype)
    return draw.laid_out(np.asarray(np.clip(values, held.min, held.max), dtype)), zero


def _product(draw: Draw, make: Callable[..., Any], x: Sequence[int], weight: Sequence[int], at: int) -> Drawn:
    """`at` is the axis of the weight's outputs."""

    def by_channel() -> tuple[int, ...]:
        return draw.one([(), (weight[at],)])

    (a, a_zero), (b, b_zero) = _operand(draw, x, ()), _operand(draw, weight, by_channel())
    inputs, kind = [a, b, a_zero, b_zero], draw.one(["sums", "floats", "residual", "bytes", "bytes"])
    if kind == "sums":
        return make(), inputs
    shape = make().infer(*map(Spec.of, inputs)).shape
    bias = draw.one([_integers(draw, by_channel(), "int32"), draw.array(by_channel(), draw.one(FLOATS))])
    inputs += [_scales(draw, by_channel(), draw.one([1e-2, 1e-3] if kind == "bytes" else [1e-3, 1e3])), bias]
    if kind == "bytes":
        return make(activation=draw.one(_CLAMPS)), [*inputs, draw.array((), draw.one(_BYTES))]
    residual = [draw.array(shape, draw.one(FLOATS))] if kind == "residual" else []
    return make(activation=draw.one(_ACTIVATIONS)), [*inputs, *residual]


def _linear(draw: Draw) -> Drawn:
    depth, outputs = draw.one([draw.size(), draw.size(), draw.one([384, 1030, 2304])]), draw.size()
    stack = draw.one([(), (), (), (2, 3)])
    rows = (draw.size(most=65),) if stack else draw.leading()
    weight = (*stack, outputs if stack else min(draw.wide, 4099) or outputs, depth)
    return _product(draw, bricks.QuantizedLinear, (*stack, *rows, depth), weight, -2)


def _convolution(draw: Draw) -> Drawn:
    count, groups = draw.one([1, 2, 2, 2, 3]), draw.one([1, 1, 1, 2, 19, 80])
    channels, outputs = draw.one([(1, 1), (1, 2), (3, 17), (16, 32), (33, 5), (64, 48), (260, 16), (0, 3)])
    if groups > 2:
        channels, outputs = draw.one([(1, 1), (1, 1), (min(channels, 3), min(outputs, 2))])
    taps, stride, dilation = (
        draw.random.choice(x, count).tolist() for x in ([1, 1, 2, 3], [1, 1, 2], [1, 1, 2])
    )
    padding = tuple(map(tuple, draw.random.integers(0, draw.one([1, 3, 3]), (count, 2)).tolist()))
    sizes = draw.random.integers(5, (150, 16, 7)[count - 1], count).tolist()
    last = draw.one([False, True]), draw.one([False, True])
    make = partial(bricks.QuantizedConv, tuple(stride), padding, tuple(dilation), groups, last)
    x = (
        draw.one([1, 1, 2, 3, 0]),
        *((*sizes, channels * groups) if last[0] else (channels * groups, *sizes)),
    )
    return _product(draw, make, x, (outputs * groups, *[1] * (count == 1), *taps, channels), 0)


def _packed_linear(draw: Draw) -> Drawn:
    bits, block = draw.one([4, 4, 4, 8, 8, 2]), draw.one([16, 32, 32, 64, 128, 256, 24, 1024])
    depth, outputs = draw.one([draw.size(), 256, 384, 1056]), min(draw.wide, 4099) or draw.size()
    blocks = -(-depth // block)
    size = -(-draw.one([depth, blocks * block]) * bits // 8)
    weight = draw.array((outputs, size), draw.one(_BYTES) if bits == 8 else "uint8")
    zeros = draw.random.uniform(0, 1 << bits, draw.one([(), (outputs, blocks)])) - 128 * (
        weight.dtype == "i1"
    )
    zeros = convert(np.asarray(draw.one([np.floor(zeros), zeros])), draw.one(FLOATS))
    x = draw.array(
        (*draw.one([draw.leading(), (1,)]), depth), draw.one(FLOATS), draw.one([1e-3, 1, 100, 1e5])
    )
    added = [draw.array((outputs,)), *draw.one([[], [draw.array((*x.shape[:-1], outputs))]])]
    brick = bricks.PackedLinear(bits, block, draw.one([False, True]), draw.one(_ACTIVATIONS))
    return brick, [x, weight, _scales(draw, (outputs, blocks), 0.01, draw.one(FLOATS)), zeros, *added]


def _lstm(draw: Draw) -> Drawn:
    floats, (x, _, recurrence, *optional) = recurrent_cases.CASES["Lstm"](draw)
    ways, gates, hidden = recurrence.shape
    weight, zero = _operand(draw, (ways * gates, hidden), (ways * gates,))
    scale = _scales(draw, zero.shape, 1 / (256 * (hidden + 1) ** 0.5))
    given = draw.array((*x.shape[:2], ways * gates), draw.one(FLOATS))
    if vars(floats)["clip"]:
        given = draw.array(given.shape, "float32", draw.one([1, 1e5]))
    return bricks.QuantizedLstm(**vars(floats)), [given, weight, scale, zero, *optional[1:]]


CASES: dict[str, Callable[[Draw], Drawn]] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizedAdd": _add,
    "QuantizedLinear": _linear,
    "QuantizedConv": _convolution,
    "QuantizedLstm": _lstm,
    "PackedLinear": _packed_linear,
}
