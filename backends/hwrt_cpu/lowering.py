"""Which bricks have a kernel, and what each kernel needs beyond its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt.hardware import Lowering, LoweringTable, Reduction, Slide, View
from hwrt_cpu.chain import links
from hwrt_cpu.library import LANES, MAX_OPERANDS

_ELEMENTWISE = """
    Add Subtract Multiply Divide FloorDivide Remainder Power Maximum Minimum
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot
    BitwiseAnd BitwiseOr BitwiseXor Invert Where Negative Abs Sign Square Floor Ceil Round
    Reciprocal Sqrt Rsqrt Exp Log Tanh Erf Sin Cos Relu Sigmoid Silu Softplus Hardsigmoid Hardswish
"""
_GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")
_SLIDING = ("stride", "padding", "dilation", "groups")
_GATING = ("activation", "limit", "biases")


class KernelOptions(NamedTuple):
    """A brick's parameters, in the order that its kernel's comment gives."""

    integers: Sequence[int] = ()
    reals: Sequence[float] = ()


class Recipe(NamedTuple):
    """What a brick's kernel needs beyond its operands."""

    options: Callable[..., KernelOptions]
    """Called with the brick and the specs of its inputs."""
    weights: tuple[int, ...]
    """The inputs that are packed into panels, where they are constant."""
    packs: Callable[..., bool]
    """Whether this node's kernel reads its weights in panels."""


def _kernel(
    options: Callable[..., KernelOptions] = lambda brick, *inputs: KernelOptions(),
    weights: tuple[int, ...] = (),
    packs: Callable[..., bool] = lambda brick, *inputs: True,
    *,
    parameters: Sequence[str] | None = None,
    refusal: Callable[[Node], str | None] | None = None,
) -> Lowering[Recipe]:
    return Lowering(Recipe(options, weights, packs), parameters, refusal)


def _clip(brick: bricks.Clip, x: Spec) -> KernelOptions:
    if brick.result_dtype(x.dtype).is_float:
        return KernelOptions(reals=brick.limits)
    held, (low, high) = np.iinfo(x.dtype.storage), brick.limits
    return KernelOptions((int(max(low, held.min)), int(min(high, held.max))))


def _view(brick: View, x: Spec) -> KernelOptions:
    """Return a view's start and strides.

    A slice that counts from the end of ragged rows starts wherever those end.
    """
    start, strides = brick.strides(x)
    if x.ragged is None:
        return KernelOptions((start, 0, *strides))
    moves = brick.strides(x.with_rows(x.shape[0] + 1))[0] - start
    return KernelOptions((start - moves * x.shape[0], moves, *strides))


def _along(brick: Any, x: Spec, *others: Spec) -> KernelOptions:
    return KernelOptions([brick.axis % x.ndim])


def _along_or_flat(brick: Any, x: Spec, *others: Spec) -> KernelOptions:
    return KernelOptions(
        (0, x.ndim) if brick.axis is None else (brick.axis % x.ndim, brick.axis % x.ndim + 1)
    )


def _reduction(brick: Reduction, x: Spec) -> KernelOptions:
    axes = sum(1 << axis for axis in brick.axes(x.ndim))
    if isinstance(brick, bricks.Sum):
        return KernelOptions([axes])
    of_nothing = type(brick)().reference(np.zeros(0, np.float32 if x.dtype.is_float else x.dtype.storage))
    return (
        KernelOptions([axes], [float(of_nothing)])
        if x.dtype.is_float
        else KernelOptions([axes, int(of_nothing)])
    )


def _windows(slides: Sequence[Slide], *own: int) -> KernelOptions:
    axes = [(each.taps, each.stride, each.dilation, each.before, each.after) for each in slides]
    return KernelOptions((*axes[0], *axes[1], *own))


def _activation(brick: Any) -> KernelOptions:
    """Return an activation's number, as `native/kernels/epilogue.h` has it, and its parameters."""
    match brick:
        case None:
            return KernelOptions([0])
        case bricks.Relu():
            return KernelOptions([1], (0, np.inf))
        case bricks.Clip():
            return KernelOptions([1], brick.limits)
        case bricks.LeakyRelu():
            return KernelOptions([2], [brick.negative_slope])
        case bricks.Gelu():
            return KernelOptions([3 + (brick.approximate == "tanh")])
    rest = (bricks.Silu, bricks.Tanh, bricks.Sigmoid, bricks.Hardsigmoid, bricks.Hardswish)
    return KernelOptions([5 + rest.index(type(brick))])


def _fills_panels(brick: Any, x: Spec, weight: Spec, *added: Spec) -> bool:
    """Whether a convolution's filters leave few lanes empty, with no panel shared by two groups."""
    outputs = weight.shape[0] // brick.groups
    fits = outputs % LANES == 0 or (brick.groups == 1 and 3 * (-outputs % LANES) <= outputs)
    return bool(fits and weight.size and weight.dtype.block == 1)


def _convolution(brick: Any, x: Spec, weight: Spec, *added: Spec) -> KernelOptions:
    (activation,), reals = _activation(getattr(brick, "activation", None))
    slides = getattr(brick, "product", brick).slides(x, weight)
    with np.errstate(over="ignore"):
        slope = int(np.float32(getattr(brick, "input_slope", 1)).view(np.uint32))
    own = brick.groups, _fills_panels(brick, x, weight), activation, slope
    return _windows(slides, *own)._replace(reals=reals)


def _packs_filters(brick: Any, x: Spec, weight: Spec, *added: Spec) -> bool:
    """A tensor of three axes would be packed as a stack of matrices, and not with a row for each filter."""
    return weight.ndim == 4 and _fills_panels(brick, x, weight)


def _affine(brick: Any, x: Spec, scale: Spec, zero: Spec) -> KernelOptions:
    limits = _limits(brick, zero) if isinstance(brick, bricks.QuantizeLinear) else ()
    return KernelOptions([brick.axis % max(x.ndim, 1), min(brick.block or 0, 1 << 60), *limits])


def _limits(brick: Any, zero: Spec) -> Sequence[int]:
    held = np.iinfo(zero.dtype.storage)
    return brick.limits or (held.min, held.max)


def _integer_convolution(brick: bricks.QuantizedConv, x: Spec, weight: Spec, *others: Spec) -> KernelOptions:
    (activation,), reals = _activation(brick.activation)
    axes = zip(weight.shape[1 - x.ndim : -1], brick.stride, brick.dilation, brick.padding, strict=True)
    slides = [each for *steps, padding in axes for each in (*steps, *padding)]
    return KernelOptions([activation, brick.groups, *map(bool, brick.channels_last), *slides], reals)


def _has_whole_panels(brick: bricks.QuantizedConv, x: Spec, weight: Spec, *others: Spec) -> bool:
    return brick.groups == 1 or weight.shape[0] // brick.groups % LANES == 0


def _packed_linear(brick: bricks.PackedLinear, x: Spec, *others: Spec) -> KernelOptions:
    (activation,), reals = _activation(brick.activation)
    block = brick.block if brick.block < x.shape[-1] else (x.shape[-1] // (2 * LANES) + 1) * 2 * LANES
    return KernelOptions([activation, brick.bits, block, bool(brick.rounds)], reals)


def _odd_blocks(node: Node) -> str | None:
    block, depth = cast(bricks.PackedLinear, node.brick).block, node.input_specs[0].shape[-1]
    return f"it needs a block that is divisible by {LANES}" if block < depth and block % LANES else None


def _attention(brick: bricks.ScaledDotProductAttention, dim: int, *own: int) -> KernelOptions:
    integers = [bool(brick.is_causal), brick.softmax_number, *own]
    return KernelOptions(integers, [brick.scale_for(dim), brick.fill_limit])


def _heads(brick: bricks.MultiHeadAttention, q: Spec, *others: Spec) -> KernelOptions:
    return _attention(brick.by_head, q.shape[2] // brick.heads, brick.heads)


def _gating(brick: Any, *inputs: Spec) -> KernelOptions:
    return KernelOptions([_GATE_ACTIVATIONS.index(brick.activation)], [brick.limit])


def _window(brick: bricks.PagedAttention | bricks.RaggedAttention) -> int:
    """Return the window, or 0 for none. A longer one than this hides nothing, and could overflow an int64."""
    return min(brick.window or 0, 1 << 60)


def _paged_attention(brick: bricks.PagedAttention, q: Spec, keys: Spec, *others: Spec) -> KernelOptions:
    # A cap beyond these bounds acts as the bound does, and float32 would not hold its inverse.
    softcap = min(max(brick.softcap, 1e-30), 1e30) if brick.softcap else 0
    return KernelOptions([_window(brick)], [brick.scale_for(keys.shape[2]), softcap])


def _ragged_attention(brick: bricks.RaggedAttention, q: Spec, *others: Spec) -> KernelOptions:
    return KernelOptions([brick.heads, bool(brick.is_causal), _window(brick)], [brick.scale_for(q.shape[1])])


def _delta_rule(brick: bricks.GatedDeltaRule, *inputs: Spec) -> KernelOptions:
    return KernelOptions([brick.key_heads(inputs[0], inputs[3]), brick.sharing == "tiled"])


def _recurrent_layer(own_flag: str | None, weights: tuple[int, ...] = (1, 2)) -> Lowering[Recipe]:
    def options(brick: Any, *inputs: Spec) -> KernelOptions:
        flags = brick.direction == "reverse", brick.batch_first, own_flag and getattr(brick, own_flag)
        return KernelOptions([*map(bool, flags), *brick.activation_codes()], [brick.clip or 0])

    parameters = ("direction", "batch_first", "activations", "clip", *filter(None, [own_flag]))
    return _kernel(options, weights, parameters=parameters)


def _cumulative(brick: bricks.CumSum | bricks.CumProd, x: Spec) -> KernelOptions:
    return KernelOptions([brick.axis % x.ndim, bool(brick.exclusive), bool(brick.reverse)])


def _scatter(brick: bricks.Scatter, x: Spec, *others: Spec) -> KernelOptions:
    return KernelOptions(
        [brick.axis % x.ndim, (None, "add", "multiply", "max", "min").index(brick.reduction)]
    )


def _fourier(brick: bricks.Fft, x: Spec) -> KernelOptions:
    return KernelOptions([bool(brick.inverse), bool(brick.onesided), brick.length or 0])


def _odd_pages(node: Node) -> str | None:
    return f"it needs a page size divisible by {LANES}" if node.input_specs[1].shape[3] % LANES else None


# Each kernel has its brick's name.
LOWERINGS = LoweringTable[Recipe](
    {
        **{getattr(bricks, name): _kernel() for name in _ELEMENTWISE.split()},
        bricks.Clip: _kernel(_clip),
        bricks.Elu: _kernel(lambda brick, x: KernelOptions(reals=[brick.alpha])),
        bricks.Gelu: _kernel(lambda brick, x: KernelOptions([brick.approximate == "tanh"])),
        bricks.LeakyRelu: _kernel(lambda brick, x: KernelOptions(reals=[brick.negative_slope])),
        bricks.ElementwiseChain: _kernel(lambda brick, *inputs: KernelOptions(links(brick))),
        bricks.Cast: _kernel(
            lambda brick, x: KernelOptions(reals=brick.limits if brick.dtype.is_integer else ())
        ),
        bricks.Quantize: _kernel(),
        **dict.fromkeys((bricks.Reshape, bricks.Transpose, bricks.BroadcastTo, bricks.Slice), _kernel(_view)),
        bricks.Concatenate: _kernel(_along),
        bricks.Embedding: _kernel(),
        bricks.TakeAlongAxis: _kernel(_along, parameters=("axis",)),
        bricks.Scatter: _kernel(_scatter, parameters=("axis", "reduction")),
        bricks.TopK: _kernel(
            lambda brick, x: KernelOptions([brick.axis % x.ndim, bool(brick.largest)]),
            parameters=("k", "axis", "largest"),
        ),
        **dict.fromkeys(
            (bricks.CumSum, bricks.CumProd), _kernel(_cumulative, parameters=("axis", "exclusive", "reverse"))
        ),
        bricks.Fft: _kernel(_fourier, parameters=("length", "inverse", "onesided")),
        bricks.RoiAlign: _kernel(
            lambda brick, *inputs: KernelOptions(
                [brick.sampling_ratio, bool(brick.aligned), brick.mode == "max"], [brick.spatial_scale]
            ),
            parameters=("output_size", "spatial_scale", "sampling_ratio", "aligned", "mode"),
        ),
        bricks.LinearAttention: _kernel(
            lambda brick, *inputs: KernelOptions([bool(brick.keeps_states)], [brick.scale]),
            parameters=("scale", "keeps_states"),
        ),
        bricks.Lstm: _recurrent_layer("input_forget"),
        bricks.QuantizedLstm: _recurrent_layer("input_forget", (1,)),
        bricks.Gru: _recurrent_layer("linear_before_reset"),
        bricks.Rnn: _recurrent_layer(None),
        **dict.fromkeys((bricks.Take, bricks.Argmax, bricks.Argmin), _kernel(_along_or_flat)),
        **dict.fromkeys((bricks.Sum, bricks.Mean, bricks.Max, bricks.Min), _kernel(_reduction)),
        **dict.fromkeys((bricks.Softmax, bricks.LogSoftmax), _kernel(_along)),
        **dict.fromkeys(
            (bricks.RmsNorm, bricks.BatchNorm), _kernel(lambda brick, *_: KernelOptions(reals=[brick.eps]))
        ),
        bricks.LayerNorm: _kernel(
            lambda brick, *inputs: KernelOptions([len(brick.row_shape(*inputs))], [brick.eps])
        ),
        **dict.fromkeys((bricks.RandomNormal, bricks.RandomUniform), _kernel(parameters=("shape",))),
        bricks.MatMul: _kernel(),
        bricks.Linear: _kernel(weights=(1,)),
        bricks.FusedLinear: _kernel(lambda brick, *inputs: _activation(brick.activation), weights=(1,)),
        bricks.GatedLinear: _kernel(_gating, (1, 2), parameters=_GATING),
        bricks.QkvProjection: _kernel(weights=(1, 2, 3), parameters=("biases",)),
        bricks.GroupedLinear: _kernel(weights=(1,)),
        bricks.TopKRouter: _kernel(
            lambda brick, *inputs: KernelOptions([0, bool(brick.normalize)]),
            parameters=("k", "normalize", "scores"),
        ),
        bricks.TopGroups: _kernel(
            lambda brick, logits: KernelOptions([brick.groups, brick.keep]), parameters=("groups", "keep")
        ),
        bricks.ExpertGatedLinear: _kernel(_gating, (2, 3), parameters=_GATING),
        bricks.ExpertLinear: _kernel(weights=(3,), parameters=("biases",)),
        bricks.Conv2d: _kernel(_convolution, (1,), _packs_filters, parameters=(*_SLIDING, "extra_padding")),
        bricks.FusedConv2d: _kernel(
            _convolution, (1,), _packs_filters, parameters=(*_SLIDING, "activation", "extra_padding")
        ),
        bricks.Conv1d: _kernel(_convolution, (1,), _packs_filters, parameters=_SLIDING),
        bricks.FusedConv1d: _kernel(
            _convolution, (1,), _packs_filters, parameters=(*_SLIDING, "activation", "input_slope")
        ),
        bricks.QuantizeLinear: _kernel(_affine, parameters=("axis", "block", "limits")),
        bricks.DequantizeLinear: _kernel(_affine, parameters=("axis", "block")),
        bricks.DynamicQuantizeLinear: _kernel(),
        bricks.QuantizedAdd: _kernel(
            lambda brick, *inputs: KernelOptions(_limits(brick, inputs[-1])), parameters=("limits",)
        ),
        bricks.QuantizedLinear: _kernel(
            lambda brick, *inputs: _activation(brick.activation),
            (1,),
            lambda brick, x, weight, *others: weight.ndim == 2,
            parameters=("activation",),
        ),
        bricks.QuantizedConv: _kernel(
            _integer_convolution,
            (1,),
            _has_whole_panels,
            parameters=(*_SLIDING, "activation", "channels_last"),
        ),
        bricks.PackedLinear: _kernel(
            _packed_linear,
            (1, 2, 3),
            parameters=("bits", "block", "rounds", "activation"),
            refusal=_odd_blocks,
        ),
        bricks.MaxPool2d: _kernel(lambda brick, x: _windows(brick.slides(x))),
        bricks.AvgPool2d: _kernel(lambda brick, x: _windows(brick.slides(x), bool(brick.count_include_pad))),
        bricks.RaggedAttention: _kernel(
            _ragged_attention, parameters=("heads", "scale", "is_causal", "window", "kv_heads")
        ),
        bricks.DisentangledAttention: _kernel(
            lambda brick, q, *others: KernelOptions([brick.heads], [brick.scale_for(q.shape[1])]),
            parameters=("heads", "scale"),
        ),
        bricks.RaggedPool: _kernel(lambda brick, *inputs: KernelOptions([brick.mode == "max"])),
        bricks.Rope: _kernel(
            lambda brick, x, cos, sin: KernelOptions(
                [brick.pairs == "neighbours", brick.head_dim_for(cos.shape[1])]
            ),
            parameters=("pairs", "head_dim"),
        ),
        bricks.RopeAngles: _kernel(),
        bricks.StoreKv: _kernel(parameters=("value_dim",)),
        bricks.PagedAttention: _kernel(
            _paged_attention,
            parameters=("scale", "window", "softcap", "sinks", "value_dim"),
            refusal=_odd_pages,
        ),
        bricks.CausalConv1d: _kernel(
            lambda brick, *inputs: KernelOptions([brick.activation == "silu"]), parameters=("activation",)
        ),
        bricks.GatedDeltaRule: _kernel(_delta_rule, parameters=("sharing",)),
        bricks.MultiHeadAttention: _kernel(_heads, parameters=("heads", "scale", "fill", "softmax")),
        bricks.ScaledDotProductAttention: _kernel(
            lambda brick, q, *others: _attention(brick, q.shape[-1]),
            parameters=("is_causal", "scale", "fill", "softmax"),
        ),
    }
)


def weights_of(node: Node) -> list[Value]:
    """Return the constants that its kernel wants in panels."""
    lowering = LOWERINGS[type(node.brick)].lower
    constants = [node.inputs[at] for at in lowering.weights if node.inputs[at].is_constant]
    constants = [value for value in constants if value.spec.ndim > 1]
    return constants if constants and lowering.packs(node.brick, *node.input_specs) else []


def refusal(node: Node) -> str | None:
    if type(node.brick) in LOWERINGS and len(node.inputs) + len(node.outputs) > MAX_OPERANDS:
        return f"it takes at most {MAX_OPERANDS} inputs and outputs"
    return LOWERINGS.refusal(node)
