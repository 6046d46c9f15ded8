"""Which bricks have a kernel, and what each kernel needs beyond its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwrt import bricks
from hwrt.bricks.layout import View
from hwrt.bricks.reductions import Reduction
from hwrt.bricks.windows import Slide
from hwrt.graph import Node, Value
from hwrt.values.spec import Spec
from hwrt_cpu.chain import links
from hwrt_cpu.library import LANES, MAX_OPERANDS, MAX_RANK

_ELEMENTWISE = """
    Add Subtract Multiply Divide FloorDivide Remainder Power Maximum Minimum
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot
    BitwiseAnd BitwiseOr BitwiseXor Invert Where Negative Abs Sign Square Floor Ceil Round
    Reciprocal Sqrt Rsqrt Exp Log Tanh Erf Sin Cos Relu Sigmoid Silu Softplus Hardsigmoid Hardswish
"""


class Options(NamedTuple):
    """A brick's parameters, in the order that its kernel's comment gives."""

    integers: Sequence[int] = ()
    reals: Sequence[float] = ()


class Lowering(NamedTuple):
    options: Callable[..., Options] = lambda brick, *inputs: Options()
    """Called with the brick and the specs of its inputs."""
    weights: tuple[int, ...] = ()
    """The inputs that are packed into panels, where they are constant."""
    refusal: Callable[[Node], str | None] = lambda node: None
    packs: Callable[..., bool] = lambda brick, *inputs: True
    """Whether this node's kernel reads its weights in panels."""


def _clip(brick: bricks.Clip, x: Spec) -> Options:
    if brick.result_dtype(x.dtype).is_float:
        return Options(reals=brick.limits)
    held, (low, high) = np.iinfo(x.dtype.storage), brick.limits
    return Options((int(max(low, held.min)), int(min(high, held.max))))


def _view(brick: View, x: Spec) -> Options:
    """A slice that counts from the end of ragged rows starts wherever those end."""
    start, strides = brick.strides(x)
    if x.ragged is None:
        return Options((start, 0, *strides))
    moves = brick.strides(x.with_rows(x.shape[0] + 1))[0] - start
    return Options((start - moves * x.shape[0], moves, *strides))


def _along(brick: Any, x: Spec, *others: Spec) -> Options:
    return Options([brick.axis % x.ndim])


def _along_or_flat(brick: Any, x: Spec, *others: Spec) -> Options:
    return Options((0, x.ndim) if brick.axis is None else (brick.axis % x.ndim, brick.axis % x.ndim + 1))


def _reduction(brick: Reduction, x: Spec) -> Options:
    axes = sum(1 << axis for axis in brick.axes(x.ndim))
    if isinstance(brick, bricks.Sum):
        return Options([axes])
    of_nothing = type(brick)().reference(np.zeros(0, np.float32 if x.dtype.is_float else x.dtype.storage))
    return Options([axes], [float(of_nothing)]) if x.dtype.is_float else Options([axes, int(of_nothing)])


def _windows(slides: Sequence[Slide], *own: int) -> Options:
    axes = [(each.taps, each.stride, each.dilation, each.before, each.after) for each in slides]
    return Options((*axes[0], *axes[1], *own))


def _activation(brick: Any) -> Options:
    """As `native/kernels/epilogue.h` numbers it."""
    match brick:
        case None:
            return Options([0])
        case bricks.Relu():
            return Options([1], (0, np.inf))
        case bricks.Clip():
            return Options([1], brick.limits)
        case bricks.LeakyRelu():
            return Options([2], [brick.negative_slope])
        case bricks.Gelu():
            return Options([3 + (brick.approximate == "tanh")])
    rest = (bricks.Silu, bricks.Tanh, bricks.Sigmoid, bricks.Hardsigmoid, bricks.Hardswish)
    return Options([5 + rest.index(type(brick))])


def _fills_panels(brick: Any, x: Spec, weight: Spec, *added: Spec) -> bool:
    """Whether a convolution's filters leave few lanes empty, with no panel shared by two groups."""
    outputs = weight.shape[0] // brick.groups
    fits = outputs % LANES == 0 or (brick.groups == 1 and 3 * (-outputs % LANES) <= outputs)
    return bool(fits and weight.size and weight.dtype.block == 1)


def _convolution(brick: Any, x: Spec, weight: Spec, *added: Spec) -> Options:
    (activation,), reals = _activation(getattr(brick, "activation", None))
    slides = getattr(brick, "product", brick).slides(x, weight)
    return _windows(slides, brick.groups, _fills_panels(brick, x, weight), activation)._replace(reals=reals)


def _attention(brick: bricks.ScaledDotProductAttention, dim: int, *own: int) -> Options:
    integers = [bool(brick.is_causal), brick.softmax_number, *own]
    return Options(integers, [brick.scale_for(dim), brick.fill_limit])


def _heads(brick: bricks.MultiHeadAttention, q: Spec, *others: Spec) -> Options:
    return _attention(brick.by_head, q.shape[2] // brick.heads, brick.heads)


def _odd_pages(node: Node) -> str | None:
    return f"it needs a page size divisible by {LANES}" if node.input_specs[1].shape[3] % LANES else None


# By exact type: a subclass may have another reference. The kernel has the brick's name.
LOWERINGS: dict[type[bricks.Brick], Lowering] = {
    **{getattr(bricks, name): Lowering() for name in _ELEMENTWISE.split()},
    bricks.Clip: Lowering(_clip),
    bricks.Elu: Lowering(lambda brick, x: Options(reals=[brick.alpha])),
    bricks.Gelu: Lowering(lambda brick, x: Options([brick.approximate == "tanh"])),
    bricks.LeakyRelu: Lowering(lambda brick, x: Options(reals=[brick.negative_slope])),
    bricks.ElementwiseChain: Lowering(lambda brick, *inputs: Options(links(brick))),
    bricks.Cast: Lowering(lambda brick, x: Options(reals=brick.limits if brick.dtype.is_integer else ())),
    bricks.Quantize: Lowering(),
    **dict.fromkeys((bricks.Reshape, bricks.Transpose, bricks.BroadcastTo, bricks.Slice), Lowering(_view)),
    bricks.Concatenate: Lowering(_along),
    bricks.Embedding: Lowering(),
    **dict.fromkeys((bricks.Take, bricks.Argmax, bricks.Argmin), Lowering(_along_or_flat)),
    **dict.fromkeys((bricks.Sum, bricks.Mean, bricks.Max, bricks.Min), Lowering(_reduction)),
    **dict.fromkeys((bricks.Softmax, bricks.LogSoftmax), Lowering(_along)),
    **dict.fromkeys(
        (bricks.RmsNorm, bricks.BatchNorm), Lowering(lambda brick, *_: Options(reals=[brick.eps]))
    ),
    bricks.LayerNorm: Lowering(lambda brick, *inputs: Options([len(brick.row_shape(*inputs))], [brick.eps])),
    bricks.MatMul: Lowering(),
    bricks.Linear: Lowering(weights=(1,)),
    bricks.FusedLinear: Lowering(lambda brick, *inputs: _activation(brick.activation), weights=(1,)),
    bricks.GatedLinear: Lowering(weights=(1, 2)),
    bricks.QkvProjection: Lowering(weights=(1, 2, 3)),
    bricks.TopKRouter: Lowering(lambda brick, logits: Options([0, bool(brick.normalize)])),
    bricks.ExpertGatedLinear: Lowering(weights=(2, 3)),
    bricks.ExpertLinear: Lowering(weights=(3,)),
    **dict.fromkeys((bricks.Conv2d, bricks.FusedConv2d), Lowering(_convolution, (1,), packs=_fills_panels)),
    bricks.MaxPool2d: Lowering(lambda brick, x: _windows(brick.slides(x))),
    bricks.AvgPool2d: Lowering(lambda brick, x: _windows(brick.slides(x), bool(brick.count_include_pad))),
    bricks.RaggedAttention: Lowering(
        lambda brick, q, *others: Options([brick.heads], [brick.scale_for(q.shape[1])])
    ),
    bricks.RaggedPool: Lowering(lambda brick, *inputs: Options([brick.mode == "max"])),
    bricks.Rope: Lowering(lambda brick, *inputs: Options([brick.pairs == "neighbours"])),
    bricks.RopeAngles: Lowering(),
    bricks.StoreKv: Lowering(),
    bricks.PagedAttention: Lowering(
        lambda brick, q, keys, *cache: Options(reals=[brick.scale_for(keys.shape[2])]), refusal=_odd_pages
    ),
    bricks.MultiHeadAttention: Lowering(_heads),
    bricks.ScaledDotProductAttention: Lowering(lambda brick, q, *others: _attention(brick, q.shape[-1])),
}


def weights_of(node: Node) -> list[Value]:
    """The constants that its kernel wants in panels."""
    lowering = LOWERINGS[type(node.brick)]
    constants = [node.inputs[at] for at in lowering.weights if node.inputs[at].is_constant]
    return constants if constants and lowering.packs(node.brick, *node.input_specs) else []


def refusal(node: Node) -> str | None:
    lowering, operands = LOWERINGS.get(type(node.brick)), (*node.inputs, *node.outputs)
    if lowering is None:
        return "it has no kernel for this brick"
    if len(operands) > MAX_OPERANDS:
        return f"it takes at most {MAX_OPERANDS} inputs and outputs"
    if any(value.spec.ndim > MAX_RANK for value in operands):
        return f"it takes at most {MAX_RANK} axes"
    return lowering.refusal(node)
