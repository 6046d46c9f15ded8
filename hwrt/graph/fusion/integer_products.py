"""Products of integers, with the scale, bias, residual, activation and rounding that follow them."""

from dataclasses import replace
from typing import cast

import numpy as np

from hwrt.bricks import (
    Add,
    Brick,
    Cast,
    Clip,
    Multiply,
    PackedLinear,
    QuantizedConv,
    QuantizedLinear,
    QuantizeLinear,
    Relu,
    Reshape,
)
from hwrt.bricks.functions import Unary
from hwrt.bricks.fused import ACTIVATIONS
from hwrt.bricks.quantized_products import QuantizedProduct
from hwrt.graph.fusion.rewriting import Draft, Operand, Replacement, Rules, either_way, host_array, scalar
from hwrt.graph.graph import Node, Value
from hwrt.values.dtypes import float32, int32
from hwrt.values.sizes import surely_equal

_INTEGER_PRODUCTS = (QuantizedLinear, QuantizedConv)
_SCALE, _BIAS = 4, 5
_BIAS_POSITIONS: dict[type[Brick], int] = {**dict.fromkeys(_INTEGER_PRODUCTS, _BIAS), PackedLinear: 4}


def whole_bias(draft: Draft, bias: Operand, scale: Operand) -> Operand:
    """Return a float bias as int32 steps of `scale`, if it was dequantised from such, and else as it is."""
    values, steps = host_array(bias), host_array(scale)
    if values is None or steps is None or values.dtype != np.float32 or values.ndim != 1:
        return bias
    if steps.size not in (1, values.size):
        return bias
    exact = values.astype(np.float64) / steps.reshape(-1)
    whole = np.rint(exact)
    fits = (np.abs(whole) < 2**30).all() and np.allclose(exact, whole, 4 * float32.epsilon, 0)
    return draft.folds.shared(whole.astype(np.int32)) if fits else bias


def _by_channel(product: Node, value: Value) -> Operand | None:
    """Return a value as a vector, if it varies along no axis of the product but that of its channels."""
    brick, ndim, spec = product.brick, product.outputs[0].spec.ndim, value.spec
    axis = brick.channel_axis(ndim) if isinstance(brick, QuantizedProduct) else ndim - 1
    sizes = enumerate(spec.shape, ndim - spec.ndim)
    if spec.ragged or not all(at == axis or surely_equal(size, 1) for at, size in sizes):
        return None
    if spec.ndim < 2:
        return value
    array = host_array(value)
    return Replacement(Reshape((spec.size,)), value) if array is None else array.reshape(-1)


def _sums(draft: Draft, value: Value) -> tuple[Node, Operand] | None:
    """Return the product whose bare sums `value` is, with the integer bias that was added to them."""
    if (product := draft.sole_maker(value, *_INTEGER_PRODUCTS)) and value.spec.dtype is int32:
        return product, draft.folds.shared(np.int32(0))
    total = draft.sole_maker(value, Add)
    for sums, added in either_way(total) if total else ():
        product = draft.sole_maker(sums, *_INTEGER_PRODUCTS)
        if product and sums.spec.dtype is added.spec.dtype is int32:
            bias = _by_channel(product, added)
            return None if bias is None else (product, bias)
    return None


def _scale(draft: Draft, node: Node) -> Replacement | None:
    for floats, factor in either_way(node):
        if (conversion := draft.sole_maker(floats, Cast)) and (found := _sums(draft, conversion.inputs[0])):
            product, bias = found
            if (scale := _by_channel(product, factor)) is not None:
                return Replacement(product.brick, *product.inputs, scale, bias)
    return None


def _scaled(draft: Draft, value: Value) -> Node | None:
    """Return the product that gives these floats, if it has had no activation yet."""
    node = draft.sole_maker(value, *_BIAS_POSITIONS)
    is_open = node and value.spec.dtype is float32 and cast(PackedLinear, node.brick).activation is None
    return node if is_open else None


def _added(draft: Draft, node: Node) -> Replacement | None:
    """Match a bias, or else a residual."""
    for sums, added in either_way(node):
        product = _scaled(draft, sums)
        if not product or len(product.inputs) > (at := _BIAS_POSITIONS[type(product.brick)]) + 1:
            continue
        old, bias = host_array(product.inputs[at]), _by_channel(product, added)
        if bias is not None and added.spec.dtype.is_float and old is not None and not old.any():
            bias = whole_bias(draft, bias, product.inputs[_SCALE]) if at == _BIAS else bias
            return Replacement(product.brick, *product.inputs[:at], bias)
        if added.spec.dtype is float32 and surely_equal(added.spec.shape, sums.spec.shape):
            return Replacement(product.brick, *product.inputs, added)
    return None


def _activation(draft: Draft, node: Node) -> Replacement | None:
    if not (product := _scaled(draft, node.inputs[0])):
        return None
    brick = replace(cast(PackedLinear, product.brick), activation=cast(Unary, node.brick))
    return Replacement(brick, *product.inputs)


def _rounding(draft: Draft, node: Node) -> Replacement | None:
    """Match a product whose result is quantised again. Its constants become steps of that result."""
    floats, step, zero = node.inputs[0], scalar(node.inputs[1]), node.inputs[2]
    product = draft.sole_maker(floats, *_INTEGER_PRODUCTS)
    if not product or len(product.inputs) != _BIAS + 1 or cast(QuantizeLinear, node.brick).limits:
        return None
    brick, (scale, bias) = cast(QuantizedProduct, product.brick), map(host_array, product.inputs[_SCALE:])
    if step is None or not 1e-30 < step < 1e30 or scale is None or bias is None:
        return None
    if type(brick.activation) is Clip:
        limits = (float(np.float32(each) / np.float32(step)) for each in brick.activation.limits)
        brick = replace(brick, activation=Clip(*limits))
    elif brick.activation not in (None, Relu()):
        return None
    scale, bias = (
        each if each.dtype == np.int32 else draft.folds.shared(each.astype(np.float32) / np.float32(step))
        for each in (scale, bias)
    )
    return Replacement(brick, *product.inputs[:_SCALE], scale, bias, zero)


RULES: Rules = {
    Multiply: (_scale,),
    Add: (_added,),
    **dict.fromkeys(ACTIVATIONS, (_activation,)),
    QuantizeLinear: (_rounding,),
}
