"""Float work on dequantised integers, done on the integers instead. ONNX's QDQ form is written that way."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from hwrt.bricks import (
    Add,
    Conv1d,
    Conv2d,
    DequantizeLinear,
    Linear,
    MatMul,
    Multiply,
    PackedLinear,
    QuantizedAdd,
    QuantizedConv,
    QuantizedLinear,
    QuantizeLinear,
    Relu,
    Reshape,
    Slice,
    Take,
    Transpose,
)
from hwrt.bricks.base import Brick
from hwrt.bricks.quantization import BYTES, limits_of
from hwrt.graph.fusion.integer_products import whole_bias
from hwrt.graph.fusion.orders import axes_of
from hwrt.graph.fusion.rewriting import Draft, Operand, Replacement, Rules, host_array, scalar
from hwrt.graph.graph import Node, Value
from hwrt.values.dtypes import Array
from hwrt.values.sizes import surely_equal

_MOST_VIEWS = 6


class _Coded(NamedTuple):
    """Bytes that stand for `(values - zero) * scale`."""

    values: Operand
    scale: Value
    zero: Value
    axis: int | None = None
    """That along which the scales change, or `None` if there is one."""
    block: int | None = None


def _coded(draft: Draft, value: Value, views: int = _MOST_VIEWS) -> _Coded | None:
    """Return the integers behind a value that was dequantised, and then perhaps moved."""
    if node := draft.maker(value, DequantizeLinear):
        brick, (x, scale, zero) = cast(DequantizeLinear, node.brick), node.inputs
        if x.spec.dtype not in BYTES:
            return None
        if surely_equal(scale.spec.size, 1):
            return _Coded(x, scale, zero)
        return _Coded(x, scale, zero, brick.axis % x.spec.ndim, brick.block)
    node = draft.sole_maker(value, Reshape, Transpose, Slice) if views else None
    if not node or not (inner := _coded(draft, node.inputs[0], views - 1)):
        return None
    moved = inner._replace(values=_viewed(node.brick, inner.values))
    if inner.axis is None:
        return moved
    if type(node.brick) is Transpose and not inner.block:
        return moved._replace(axis=axes_of(node).index(inner.axis))
    kept = slice(inner.axis + 1)
    keeps_axis = surely_equal(value.spec.shape[kept], node.inputs[0].spec.shape[kept])
    return moved if type(node.brick) is Reshape and keeps_axis and not inner.block else None


def _viewed(view: Brick, x: Operand) -> Operand:
    """Apply a view. That of a constant shares its memory, so all traces share one copy on the device."""
    array = host_array(x)
    if array is not None and type(view) is Transpose:
        return array.transpose(view.axes)
    if array is not None and type(view) is Reshape and array.flags.c_contiguous:
        return array.reshape(view.shape)
    return Replacement(view, x)


def _turned(x: Operand, ndim: int) -> Operand:
    return _viewed(Transpose((*range(ndim - 2), ndim - 1, ndim - 2)), x)


def _integer_product(
    draft: Draft, brick: Brick, x: _Coded, weight: _Coded, bias: Value | None = None
) -> Replacement:
    first, second = host_array(x.scale), host_array(weight.scale)
    scale: Operand = Replacement(Multiply(), x.scale, weight.scale)
    if first is not None and second is not None:
        scale = draft.folds.shared(first.astype(np.float32).reshape(()) * second.astype(np.float32))
    added = draft.folds.shared(np.int32(0)) if bias is None else whole_bias(draft, bias, scale)
    return Replacement(brick, x.values, weight.values, x.zero, weight.zero, scale, added)


def _product(draft: Draft, node: Node) -> Replacement | None:
    x, matrix, *bias = node.inputs
    ndim, is_linear = matrix.spec.ndim, type(node.brick) is Linear
    if ndim < 2 or not (weight := _coded(draft, matrix)):
        return None
    rows = weight.values if is_linear else _turned(weight.values, ndim)
    is_by_output = weight.axis is None or (weight.axis == ndim - 1 - is_linear and not weight.block)
    if is_by_output and (given := _coded(draft, x)) and given.axis is None:
        return _integer_product(draft, QuantizedLinear(), given, weight._replace(values=rows), *bias)
    arrays = [host_array(each) for each in (rows, weight.scale, weight.zero)]
    if ndim > 2 or any(each is None for each in arrays):
        return None
    integers, scales, zeros = cast(list[Array], arrays)
    outputs, depth = integers.shape
    if not integers.size or not (is_by_output or (weight.block and weight.axis == int(is_linear))):
        return None
    if not is_by_output and not is_linear:
        scales, zeros = scales.T, zeros.T
    scales = np.broadcast_to(scales.reshape(-1, 1), (outputs, 1)) if is_by_output else scales
    bits, packed, zeros = _packed(draft, integers, zeros.reshape(-1, 1) if is_by_output else zeros)
    added = bias[0] if bias else draft.folds.filled((outputs,), 0)
    return Replacement(PackedLinear(bits, weight.block or depth), x, packed, scales, zeros, added)


def _packed(draft: Draft, integers: Array, zeros: Array) -> tuple[int, Array, Array]:
    """Return the bits that a weight needs, its bytes, and its zero points as floats."""
    low, high = int(integers.min()), int(integers.max())
    offset = 8 if low < 0 else 0
    bits = 4 if -offset <= low and high + offset < 16 else 8

    def nibbles() -> Array:
        fields = np.pad((integers + offset).view(np.uint8), [(0, 0), (0, integers.shape[1] % 2)])
        return np.ascontiguousarray(fields[:, ::2] | fields[:, 1::2] << 4)

    centres = zeros.astype(np.float16) + np.float16(offset if bits == 4 else 0)
    centres = draft.folds.shared(centres.flat[0] if centres.min() == centres.max() else centres)
    return bits, draft.folds.derived(integers, "nibbles", nibbles) if bits == 4 else integers, centres


def _convolution(draft: Draft, node: Node) -> Replacement | None:
    brick, (x, filters, *bias) = cast(Conv1d | Conv2d, node.brick), node.inputs
    count = 1 if type(brick) is Conv1d else 2
    weight = _coded(draft, filters)
    if not weight or weight.axis or weight.block or x.spec.ndim != count + 2:
        return None
    slides = brick.slides(x.spec, filters.spec)[-count:]
    if not (given := _coded(draft, x)) or given.axis is not None:
        return None
    values, (outputs, channels, *taps) = weight.values, filters.spec.shape
    values = _viewed(Reshape((outputs, channels, 1, *taps)), values) if len(taps) == 1 else values
    product = QuantizedConv(
        tuple(each.stride for each in slides),
        tuple((each.before, each.after) for each in slides),
        tuple(each.dilation for each in slides),
        brick.groups,
    )
    weight = weight._replace(values=_viewed(Transpose((0, 2, 3, 1)), values))
    return _integer_product(draft, product, given, weight, *bias)


def _lookup(draft: Draft, node: Node) -> Replacement | None:
    """Dequantise only the rows that are read of a table."""
    source, *indices = node.inputs
    if not (table := _coded(draft, source)) or host_array(table.values) is None:
        return None

    def looked_up(x: Operand) -> Replacement:
        return Replacement(node.brick, x, *indices)

    if table.axis is None:
        return Replacement(DequantizeLinear(), looked_up(table.values), table.scale, table.zero)
    if type(node.brick) is not Take or node.brick.axis not in (0, -2) or source.spec.ndim != 2:
        return None
    parameters: list[Any] = [table.scale, table.zero]
    if table.axis == 0 and not table.block:  # Each row is one block.
        columns = [_viewed(Reshape((each.spec.size, 1)), each) for each in parameters]
        brick = DequantizeLinear(-1, max(source.spec.shape[1], 1))
        return Replacement(brick, *map(looked_up, (table.values, *columns)))
    parameters = list(map(looked_up, parameters)) if table.block else parameters
    brick = DequantizeLinear(-1, table.block)
    return Replacement(brick, looked_up(table.values), *parameters) if table.axis else None


def _unchanged(draft: Draft, node: Node) -> Replacement | None:
    """Match integers that are only moved, and then quantised as they were."""
    x, scale, zero = node.inputs
    given, step = _coded(draft, x), scalar(scale)
    if not given or cast(QuantizeLinear, node.brick).limits or step is None or not 1e-30 < step < 1e30:
        return None
    if (scalar(given.scale), scalar(given.zero), given.zero.spec.dtype) != (
        step,
        scalar(zero),
        zero.spec.dtype,
    ):
        return None
    if scalar(zero) is None:
        return None
    is_view = isinstance(given.values, Replacement)
    return cast(Replacement, given.values) if is_view else Replacement(Reshape(x.spec.shape), given.values)


def _sum(draft: Draft, node: Node) -> Replacement | None:
    (x, scale, zero), brick = node.inputs, QuantizedAdd(cast(QuantizeLinear, node.brick).limits)
    if (rectifier := draft.sole_maker(x, Relu)) and (scalar(scale) or 0) > 0 and scalar(zero) is not None:
        low, high = limits_of(zero.spec.dtype, brick.limits)
        x, brick = rectifier.inputs[0], replace(brick, limits=(max(low, int(scalar(zero) or 0)), high))
    if not (total := draft.sole_maker(x, Add)) or not surely_equal(*(x.shape for x in total.input_specs)):
        return None
    a, b = (_coded(draft, each, 0) for each in total.inputs)
    return Replacement(brick, *a[:3], *b[:3], scale, zero) if a and b else None


RULES: Rules = {
    **dict.fromkeys((MatMul, Linear), (_product,)),
    **dict.fromkeys((Conv1d, Conv2d), (_convolution,)),
    **dict.fromkeys((Take, Slice), (_lookup,)),
    QuantizeLinear: (_unchanged, _sum),
}
