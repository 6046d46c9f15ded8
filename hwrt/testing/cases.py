"""For each brick of the catalogue, a way to draw its parameters and inputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwrt import Array, Brick, DType, InvalidInputError, Spec, bricks
from hwrt.bricks.arithmetic import Binary, Partial
from hwrt.bricks.chain import LINKS, MAX_INPUTS, MAX_STEPS
from hwrt.bricks.fused import ACTIVATIONS
from hwrt.bricks.fused_projection import PROJECTIONS
from hwrt.testing import array_cases, quantized_cases, transformer_cases
from hwrt.testing.generators import BLOCK_FORMATS, BLOCKS, FLOATS, INTEGERS, PLAIN, Draw, Drawn


class Case(NamedTuple):
    """A brick with its inputs."""

    brick: Brick
    inputs: list[Array]

    def __str__(self) -> str:
        return f"{self.brick!r} on {', '.join(str(Spec.of(each)) for each in self.inputs)}"


def case(name: str, number: int, seed: int = 0) -> Case:
    """Draw a numbered case of a brick. It is the same on every machine."""
    return Case(*CASES[name](Draw(name, number, seed)))


def _elementwise(make: Callable[[Draw], Brick], count: int, draw: Draw) -> Drawn:
    def takes(dtypes: list[str]) -> bool:
        try:
            return bool(brick.output_specs(*(Spec((), dtype) for dtype in dtypes)))
        except InvalidInputError:
            return False

    brick, first = make(draw), draw.one(PLAIN)
    dtypes = [first, *(draw.one([first, draw.one(PLAIN)]) for _ in range(count - 1))]
    if count == 3:
        dtypes = [draw.one(["bool", "bool", first]), *dtypes[1:]]
    if not takes(dtypes):
        bits = [draw.one([*INTEGERS, "bool"]) for _ in dtypes]
        dtypes = bits if takes(bits) else ["int32"] * count
    shapes = draw.broadcasting(count) if count > 1 else [draw.shape()]
    return brick, _defined(brick, list(map(draw.stressful, shapes, dtypes)))


def _defined(brick: Brick, inputs: list[Array]) -> list[Array]:
    """Return the inputs, with 1 in the last one wherever the brick would have no integer result."""
    *_, last = inputs
    (output,) = brick.output_specs(*map(Spec.of, inputs))
    if isinstance(brick, Partial) and output.dtype.is_integer:
        worst = inputs[0].astype(output.dtype.storage).min(initial=1)
        last[brick.is_undefined(worst, last.astype(output.dtype.storage))] = 1
    elif isinstance(brick, bricks.Cast) and output.dtype.is_integer and DType.of(last.dtype).is_float:
        last[brick.is_undefined(last.astype(np.float32))] = 1
    return inputs


def _moved(draw: Draw, least: int = 0) -> Array:
    dtype, shape = draw.one([*PLAIN, *[draw.one(BLOCK_FORMATS)] * 3]), draw.shape(least)
    block = DType.of(dtype).block
    return draw.stressful(
        (*[min(size, 300) for size in shape[:-1][-1:]], 2 * block) if block > 1 else shape, dtype
    )


def _axis(draw: Draw, ndim: int) -> int:
    return draw.one(range(-ndim, ndim))


def _reshape(draw: Draw) -> Drawn:
    x = _moved(draw)
    shape = Spec.of(x).shape
    return bricks.Reshape(draw.one([(-1,), shape[::-1], (1, math.prod(shape[:1]), math.prod(shape[1:]))])), [
        x
    ]


def _transpose(draw: Draw) -> Drawn:
    x = _moved(draw)
    return bricks.Transpose(draw.one([None, *[draw.random.permutation(x.ndim).tolist()] * 2])), [x]


def _broadcast_to(draw: Draw) -> Drawn:
    shapes = draw.broadcasting(2)
    return bricks.BroadcastTo((2, *np.broadcast_shapes(*shapes))), [
        draw.stressful(shapes[0], draw.one(PLAIN))
    ]


def _slice(draw: Draw) -> Drawn:
    x, key = _moved(draw), list[Any]()
    for size in Spec.of(x).shape[: draw.one([1, 8, 8])]:
        start, stop = draw.random.integers(-size - 2, size + 3, 2).tolist()
        parts = [slice(None), slice(start, None), slice(1, -1), slice(start, stop), slice(None, None, -1)]
        key += draw.one([[], [], [None]])
        key.append(
            draw.one(
                [*parts, slice(start % 3, None, 2), slice(stop, None, -3), *[start % size] * 2]
                if size
                else parts
            )
        )
    return bricks.Slice(tuple(part for at, part in enumerate(key) if part is not None or at < 4)), [x]


def _concatenate(draw: Draw) -> Drawn:
    shape, dtype = draw.shape() or (1,), draw.one(PLAIN)
    axis, count = (
        _axis(draw, len(shape)),
        draw.one([1, 2, 2, 3, 7, 19] if math.prod(shape) < 9000 else [2, 3]),
    )
    mixed, arrays = draw.one([False, False, True]), []
    for _ in range(count):
        sizes = list(shape)
        sizes[axis] = draw.one([shape[axis], draw.size(most=5)])
        arrays.append(draw.stressful(sizes, draw.one(PLAIN) if mixed else dtype))
    return bricks.Concatenate(axis), arrays


def _take(draw: Draw) -> Drawn:
    x = _moved(draw, least=1)
    spec, dtype = Spec.of(x), draw.one(INTEGERS)
    axis = draw.one([None, *[_axis(draw, x.ndim)] * 3]) if x.ndim else None
    size, held = spec.size if axis is None else spec.shape[axis], np.iinfo(dtype)
    shape = draw.one([(), (2, 3), (draw.size(most=300 if spec.size // size < 500 else 3),)])
    indices = draw.random.integers(max(-size, held.min), min(size, held.max), shape)
    return bricks.Take(axis), [x, np.asarray(indices).astype(dtype)]


def _reduction(kind: Callable[..., Brick], draw: Draw) -> Drawn:
    sums = kind in (bricks.Sum, bricks.Mean)
    shape, dtype = draw.shape(least=0 if sums else 1), draw.one(PLAIN)
    axes: list[Any] = [None, *[_axis(draw, len(shape))] * 3] if shape else [None]
    if kind not in (bricks.Argmax, bricks.Argmin):
        axes += [tuple(axis for axis in range(len(shape)) if draw.random.random() < 0.5)] * 2
    if sums and (kind is bricks.Mean or dtype in FLOATS):
        x = draw.array(shape, dtype, scale := draw.one([1e-3, 1, 3000, 1e5]), draw.one([0, 5 * scale]))
    else:
        x = draw.stressful(shape, dtype)
    return kind(draw.one(axes), draw.one([False, True])), [x]


def _softmax(kind: Callable[[int], Brick], draw: Draw) -> Drawn:
    shape = (*draw.leading(), draw.wide or draw.size())
    return kind(-1 if draw.wide else _axis(draw, len(shape))), [
        draw.array(shape, draw.one(FLOATS), draw.one([1, 10, 3000, 1e5]))
    ]


def _layer_norm(draw: Draw) -> Drawn:
    row, scale = (
        draw.one([*[(draw.size(),)] * 3, (3, draw.size(most=33)), (4099,)]),
        draw.one([1e-3, 1, 3000, 1e5]),
    )
    leading = draw.leading() if math.prod(row) < 4000 else (3,)
    x = draw.array((*leading, *row), draw.one(FLOATS), scale, draw.one([0, 0, 100 * scale]))
    affine = [draw.array(row, draw.one(FLOATS)) for _ in range(draw.one([0, 1, 2, 2]))]
    return bricks.LayerNorm(draw.one([1e-5, 1e-2]), None if affine else row), [x, *affine]


def _product(brick: Brick, draw: Draw) -> Drawn:
    stack = draw.random.integers(0, 4, draw.one([0, 0, 0, 1, 2])).tolist()
    left, right = ([draw.one([size, size, 1]) for size in stack[draw.one([0, 0, 1]) :]] for _ in range(2))
    depth, most = draw.size(), 65 if stack else 300
    a = draw.one([*[(*left, draw.size(most=most), depth)] * 3, (depth,)])
    b = draw.one([*[(*right, depth, draw.size(most=most))] * 3, (depth,)])
    a, b = draw.one([*[(a, b)] * 9, ((70_001,), (70_001,)), ((), b) if type(brick) is bricks.Dot else (a, b)])
    dtypes, scale = draw.one([FLOATS, FLOATS, FLOATS, PLAIN, INTEGERS]), draw.one([1, 1, 1e-3, 3000])
    return brick, [draw.array(shape, draw.one(dtypes), scale) for shape in (a, b)]


def _images(draw: Draw, channels: int, spans: list[int]) -> Array:
    batch = draw.one([(), (0,), (1,), (1,), (2,), (3,)])
    sizes = [span + draw.size(most=most) for span, most in zip(spans, (9, 65), strict=True)]
    return draw.array(
        (*batch, channels, *draw.one([sizes, sizes, spans])), draw.one(FLOATS), draw.one([1, 1e5])
    )


def _pair(draw: Draw, *options: int) -> tuple[int, int]:
    first = draw.one(options)
    return first, draw.one([first, draw.one(options)])


def _conv2d(draw: Draw) -> Drawn:
    taps, stride, dilation = _pair(draw, 1, 1, 2, 3, 3, 5), _pair(draw, 1, 1, 2, 3), _pair(draw, 1, 1, 1, 2)
    padding: Any = draw.one([0, _pair(draw, 0, 1, 3), 1, "same" if stride == (1, 1) else "valid"])
    plain = (1, draw.size(1, 33), draw.size(most=65))
    groups, inputs, outputs = draw.one([plain, plain, (2, 3, 5), (draw.size(1, 17), 1, 1), (3, 1, 2)])
    x = _images(
        draw, groups * inputs, [step * (size - 1) + 1 for step, size in zip(dilation, taps, strict=True)]
    )
    weight = draw.array((groups * outputs, inputs, *taps), draw.one(FLOATS), draw.one([0.1, 30]))
    bias = draw.one([[], [draw.array((groups * outputs,), draw.one(FLOATS))]])
    extra: Any = draw.one([0, 0, 0, _pair(draw, 0, 1, 2)])
    return bricks.Conv2d(stride, padding, dilation, groups, extra), [x, weight, *bias]


def _any_conv2d(draw: Draw) -> Drawn:
    """Draw a convolution.

    Half are as networks have them: 3 × 3 or 1 × 1, with the channels that fast kernels ask for.
    """
    if draw.one([False, True]):
        return _conv2d(draw)
    taps, stride = draw.one([(3, 1), (3, 1), (3, 1), (3, 1), (1, 1), (3, 2)])
    groups, inputs, outputs = draw.one([(1, 16, 16), (1, 35, 70), (2, 17, 32), (1, 65, 29), (19, 1, 1)])
    size = draw.one([(7, 7), (14, 9), (11, 18), (26, 27), (6, 150)])
    x = draw.array((draw.one([1, 1, 2]), groups * inputs, *size), draw.one(FLOATS), draw.one([1, 1e5]))
    weight = draw.array((groups * outputs, inputs, taps, taps), draw.one(FLOATS), draw.one([0.1, 30]))
    return bricks.Conv2d(stride, draw.one([taps // 2, taps // 2, (2, 0)]), 1, groups), [x, weight]


def _fused(product: Callable[[Draw], Drawn], draw: Draw) -> Drawn:
    name = draw.one([None, *(each.__name__ for each in ACTIVATIONS)])
    activation = name and _WITH_PARAMETERS.get(name, lambda draw: getattr(bricks, name)())(draw)
    plain, (x, weight, *_) = product(draw)
    shape = plain.infer(Spec.of(x), Spec.of(weight)).shape
    added = [draw.array(each, draw.one(FLOATS)) for each in [weight.shape[:1], *draw.one([[], [shape]])]]
    return getattr(bricks, f"Fused{plain.name}")(**vars(plain), activation=activation), [x, weight, *added]


def _conv1d(draw: Draw) -> Drawn:
    taps, stride, dilation = draw.one([1, 2, 3, 3, 7]), draw.one([1, 1, 1, 2, 5]), draw.one([1, 1, 3, 12])
    span = dilation * (taps - 1) + 1
    padding: Any = draw.one([0, span // 2, _pair(draw, 0, 1, 6), "same" if stride == 1 else "valid"])
    plain = (1, draw.size(1, 65), draw.one([1, 16, 22, 29, 32, draw.size(most=65)]))
    groups, inputs, outputs = draw.one(
        [plain, plain, plain, (2, 3, 5), (2, 40, 16), (draw.size(1, 17), 1, 1)]
    )
    length = span + draw.one([0, draw.size(most=33), 63, 1100])
    batch = draw.one([(), (1,), (draw.size(most=3),)])
    x = draw.array((*batch, groups * inputs, length), draw.one(FLOATS), draw.one([1, 1e5]))
    shape = (groups * outputs, inputs, *draw.one([(), (1,)]), taps)
    weight = draw.array(shape, draw.one(["float32", *FLOATS]), draw.one([0.1, 30]))
    bias = draw.one([[], [draw.array((groups * outputs,), draw.one(FLOATS))]])
    return bricks.Conv1d(stride, padding, dilation, groups), [x, weight, *bias]


def _fused_conv1d(draw: Draw) -> Drawn:
    brick, inputs = _fused(_conv1d, draw)
    return brick.with_attribute("input_slope", draw.one([1.0, 0.1, -2.0])), inputs


def _fused_projection(draw: Draw) -> Drawn:
    brick, inputs = transformer_cases.CASES[draw.one(PROJECTIONS).__name__](draw)
    specs = list(map(Spec.of, inputs))
    out, *others = brick.output_specs(*specs)
    eps, adds_residual = draw.one([1e-5, 1e-2, None]), not others and draw.one([True, True, False])
    shapes = [specs[0].shape[-1:]] * (eps is not None) + [out.shape] * adds_residual
    added = [draw.array(shape, draw.one(["float32", "float32", *FLOATS])) for shape in shapes]
    return bricks.FusedProjection(brick, eps, adds_residual), [*inputs, *added]


def _chain(draw: Draw) -> Drawn:
    """Draw a chain. Each step takes the one before, and the inputs that are left or any earlier result."""
    count, length = draw.one([1, 2, 2, 3, MAX_INPUTS]), draw.one([1, 2, 3, 3, 5, MAX_STEPS])
    binary = [kind for kind in LINKS if issubclass(kind, Binary)]
    unused, steps = list(range(1, count)), list[tuple[Any, ...]]()
    for at in range(max(length, len(unused))):
        kind = draw.one(binary if len(unused) >= length - at else LINKS)
        operands = [count + at - 1 if at else 0]
        if kind in binary:
            other = unused.pop() if unused else int(draw.random.integers(count + at))
            operands.insert(draw.one([0, 1]), other)
        make = _WITH_PARAMETERS.get(kind.__name__)
        steps.append((make(draw) if make else kind(), *operands))
    values = draw.one([draw.array, draw.array, draw.stressful])
    dtypes = [draw.one(FLOATS), *(draw.one(PLAIN) for _ in range(count - 1))]
    return bricks.ElementwiseChain(steps), list(map(values, draw.broadcasting(count), dtypes))


def _batch_norm(draw: Draw) -> Drawn:
    channels, scale = draw.size(most=65), draw.one([1e-3, 1, 3000, 1e5])
    rest = draw.one([(), (draw.size(),), (draw.size(most=9), draw.size(most=33)), (2, 3, 5)])
    x = draw.array((draw.size(most=4), channels, *rest), draw.one(FLOATS), scale)
    mean, spread, weight, bias = (draw.array((channels,), draw.one(FLOATS)) for _ in range(4))
    return bricks.BatchNorm(draw.one([1e-5, 1e-2])), [x, mean, np.abs(spread), weight, bias]


def _pool(is_max: bool, draw: Draw) -> Drawn:
    taps, dilation = _pair(draw, 1, 2, 2, 3, 3, 7), _pair(draw, 1, 1, 2) if is_max else (1, 1)
    padding = tuple(draw.one([0, 0, size // 2, size - 1, size]) for size in taps)
    shared = taps, draw.one([None, _pair(draw, 1, 2, 3)]), padding
    x = _images(
        draw, draw.size(1, 9), [step * (size - 1) + 1 for step, size in zip(dilation, taps, strict=True)]
    )
    ceil_mode = draw.one([False, False, True])
    if is_max:
        return bricks.MaxPool2d(*shared, dilation, ceil_mode), [draw.stressful(x.shape, x.dtype.name)]
    return bricks.AvgPool2d(*shared, ceil_mode, draw.one([False, True])), [x]


def _quantize(draw: Draw) -> Drawn:
    shape, dtype = (*draw.leading(), draw.one(BLOCKS)), draw.one(FLOATS)
    return bricks.Quantize(), [draw.one([draw.array(shape, dtype), draw.stressful(shape, dtype)])]


def _roi_align(draw: Draw) -> Drawn:
    """Some boxes reach past the image, some are inside out, and some are much larger than it."""
    count, scale = draw.one([1, 5, 9, 0]), draw.one([1.0, 0.25, 0.3])
    shape = (2, draw.size(most=33), draw.size(1, 17), draw.size(1, 17))
    corners = draw.random.uniform(-3, 12, (count, 2))
    reach = draw.random.uniform(-1, 9, (count, 2)) * draw.one([1, 1, 20])
    boxes = np.hstack([corners - reach, corners + reach]) / scale
    options: Any = draw.one([0, 0, 1, 2]), draw.one([True, False]), draw.one(("mean", "mean", "max"))
    return bricks.RoiAlign(draw.one([(1, 1), (2, 3), (4, 2)]), scale, *options), [
        draw.array(shape, draw.one(FLOATS), draw.one([1, 1e5])),
        boxes.astype(np.float32),
        draw.random.integers(0, 2, count).astype(draw.one(INTEGERS)),
    ]


def _noise(kind: Callable[..., Brick], draw: Draw) -> Drawn:
    return kind(draw.shape()), [draw.stressful((2,), "int64")]


def _without_parameters(names: str, count: int) -> dict[str, Callable[[Draw], Drawn]]:
    return {
        name: partial(_elementwise, partial(lambda kind, draw: kind(), getattr(bricks, name)), count)
        for name in names.split()
    }


_WITH_PARAMETERS: dict[str, Callable[[Draw], Brick]] = {
    "Cast": lambda draw: bricks.Cast(draw.one(PLAIN[2:5] + PLAIN[-6:])),
    "Clip": lambda draw: bricks.Clip(*draw.one([(-1, 2), (0, 6), (None, 0.3), (1, None), (None, None)])),
    "Elu": lambda draw: bricks.Elu(draw.one([1.0, 0.3])),
    "Gelu": lambda draw: bricks.Gelu(draw.one(("none", "tanh"))),
    "LeakyRelu": lambda draw: bricks.LeakyRelu(draw.one([0.01, -2.0])),
}

CASES: dict[str, Callable[[Draw], Drawn]] = {
    **_without_parameters("Add Subtract Multiply Divide FloorDivide Remainder Power Maximum Minimum", 2),
    **_without_parameters("Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr", 2),
    **_without_parameters("BitwiseAnd BitwiseOr BitwiseXor", 2),
    **_without_parameters("Where", 3),
    **_without_parameters("LogicalNot Invert Negative Abs Sign Square Floor Ceil Round Reciprocal", 1),
    **_without_parameters("Sqrt Rsqrt Exp Log Tanh Erf Sin Cos", 1),
    **_without_parameters("Relu Sigmoid Silu Softplus Hardsigmoid Hardswish", 1),
    **{name: partial(_elementwise, make, 1) for name, make in _WITH_PARAMETERS.items()},
    "Quantize": _quantize,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "BroadcastTo": _broadcast_to,
    "Slice": _slice,
    "Concatenate": _concatenate,
    "Take": _take,
    **{
        kind.__name__: partial(_reduction, kind)
        for kind in (bricks.Sum, bricks.Mean, bricks.Max, bricks.Min, bricks.Argmax, bricks.Argmin)
    },
    "Softmax": partial(_softmax, bricks.Softmax),
    "LogSoftmax": partial(_softmax, bricks.LogSoftmax),
    "RoiAlign": _roi_align,
    "RandomNormal": partial(_noise, bricks.RandomNormal),
    "RandomUniform": partial(_noise, bricks.RandomUniform),
    "LayerNorm": _layer_norm,
    "MatMul": partial(_product, bricks.MatMul()),
    "Dot": partial(_product, bricks.Dot()),
    "Conv1d": _conv1d,
    "FusedConv1d": _fused_conv1d,
    "Conv2d": _conv2d,
    "FusedConv2d": partial(_fused, _any_conv2d),
    "FusedLinear": partial(_fused, transformer_cases.CASES["Linear"]),
    "FusedProjection": _fused_projection,
    "ElementwiseChain": _chain,
    "BatchNorm": _batch_norm,
    "MaxPool2d": partial(_pool, True),
    "AvgPool2d": partial(_pool, False),
    **array_cases.CASES,
    **quantized_cases.CASES,
    **transformer_cases.CASES,
}
