"""Products and convolutions, with the bias, batch norm, residual and activation that follow them."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from hwrt.bricks import (
    Add,
    BatchNorm,
    Conv1d,
    Conv2d,
    Divide,
    Dot,
    FusedConv1d,
    FusedConv2d,
    FusedLinear,
    LeakyRelu,
    Linear,
    MatMul,
    Multiply,
    Reshape,
    Subtract,
    Transpose,
)
from hwrt.bricks.functions import Unary
from hwrt.bricks.fused import ACTIVATIONS
from hwrt.graph.fusion.orders import axes_of
from hwrt.graph.fusion.rewriting import Draft, Operand, Replacement, Rules, either_way, host_array
from hwrt.graph.graph import Node, Value
from hwrt.values.dtypes import Array, float32, float64
from hwrt.values.sizes import surely_equal
from hwrt.values.spec import Spec

_Plain = Linear | Conv1d | Conv2d
_FUSED: dict[type[_Plain], Any] = {Linear: FusedLinear, Conv1d: FusedConv1d, Conv2d: FusedConv2d}
_AXES_AFTER_CHANNELS = {Linear: 0, Conv1d: 1, Conv2d: 2}


@dataclass(frozen=True)
class _Product:
    """Sums that have had no activation yet."""

    draft: Draft
    brick: _Plain
    output: Spec
    x: Value
    weight: Operand
    bias: Operand | None = None
    residual: Value | None = None

    @property
    def channel_axis(self) -> int:
        return self.output.ndim - 1 - _AXES_AFTER_CHANNELS[type(self.brick)]

    @property
    def channels(self) -> int:
        return self.output.shape[self.channel_axis]

    def call(self) -> Replacement:
        return self.fused() if self.residual else Replacement(self.brick, self.x, self.weight, self.bias)

    def fused(self, activation: Unary | None = None, **parameters: float) -> Replacement:
        brick = _FUSED[type(self.brick)](**vars(self.brick), **parameters, activation=activation)
        bias = self.draft.folds.filled((self.channels,), 0) if self.bias is None else self.bias
        return Replacement(brick, self.x, self.weight, bias, self.residual)

    def by_channel(self, value: Value) -> Array | None:
        """Return one number for each channel, if `value` is a constant that varies along no other axis."""
        array, spec = host_array(value), value.spec
        sizes = enumerate(spec.shape, self.output.ndim - spec.ndim)
        if (
            array is None
            or spec.dtype.block > 1
            or any(n != 1 and at != self.channel_axis for at, n in sizes)
        ):
            return None
        return np.resize(array.astype(np.float64), self.channels)

    def folded(self, factors: Array | None, shifts: Array | float) -> Replacement | None:
        """Fold `sums * factors + shifts` into new weights and a new bias, which are float32."""
        folds, weight = self.draft.folds, self.weight
        old_bias = np.zeros(self.channels) if self.bias is None else host_array(self.bias)
        if old_bias is None or old_bias.dtype.kind != "f" or self.output.dtype is float64:
            return None
        if factors is not None:
            old = host_array(weight)
            scaled = folds.scaled(old, factors) if old is not None and old.dtype == np.float32 else None
            if scaled is None or self.residual:
                return None
            weight, old_bias = scaled, old_bias * factors
        bias = folds.vector(old_bias + shifts)
        return None if bias is None else replace(self, weight=weight, bias=bias).call()


def _product(draft: Draft, value: Value) -> _Product | None:
    node = draft.sole_maker(value, *_FUSED, *_FUSED.values())
    if node is None or getattr(node.brick, "activation", None) or getattr(node.brick, "input_slope", 1) != 1:
        return None
    return _of(draft, node)


def _of(draft: Draft, node: Node) -> _Product:
    brick = getattr(node.brick, "product", node.brick)
    return _Product(draft, cast(_Plain, brick), node.outputs[0].spec, *node.inputs)


def _linear(draft: Draft, node: Node) -> Replacement | None:
    """Match a product with a constant as a `Linear`.

    A device keeps a Linear's constant weight packed. Against narrower weights it would round `x`.
    """
    x, matrix = node.inputs
    if matrix.spec.ndim != 2 or x.spec.dtype not in (float32, float64) or matrix.spec.dtype != x.spec.dtype:
        return None
    if (array := host_array(matrix)) is not None:
        return Replacement(Linear(), x, array.T)
    view = draft.sole_maker(matrix, Transpose)
    is_turned = view and axes_of(view) == [1, 0] and view.inputs[0].spec.dtype == x.spec.dtype
    return Replacement(Linear(), x, view.inputs[0]) if view and is_turned else None


def _unflattened(draft: Draft, node: Node) -> Replacement | None:
    """Match a `Linear` of rows that were flattened to a matrix for it, as GPT-2's are."""
    product, shape = _product(draft, node.inputs[0]), node.outputs[0].spec.shape
    if not product or type(product.brick) is not Linear or product.residual:
        return None
    view = draft.sole_maker(product.x, Reshape)
    wanted = (*shape[:-1], product.x.spec.shape[-1])
    if not (view and surely_equal(view.inputs[0].spec.shape, wanted)):
        return None
    return replace(product, x=view.inputs[0]).call()


def _bias(draft: Draft, node: Node) -> Replacement | None:
    for sums, added in either_way(node):
        if product := _product(draft, sums):
            is_vector = isinstance(product.brick, Linear) and surely_equal(
                added.spec.shape, [product.channels]
            )
            if product.bias is None and is_vector:
                return replace(product, bias=added).call()
            if (shifts := product.by_channel(added)) is not None:
                return product.folded(None, shifts)
    return None


def _residual(draft: Draft, node: Node) -> Replacement | None:
    for sums, added in either_way(node):
        if (product := _product(draft, sums)) and not product.residual and added.spec == sums.spec:
            return replace(product, residual=added).call()
    return None


def _by_constant(draft: Draft, node: Node) -> Replacement | None:
    """Match a step of a batch norm that was written out after a convolution."""
    kind = type(node.brick)
    for sums, other in either_way(node)[: 2 if kind is Multiply else 1]:
        product = _product(draft, sums)
        if product and type(product.brick) is not Linear and (by := product.by_channel(other)) is not None:
            if kind is Subtract:
                return product.folded(None, -by)
            return product.folded(by if kind is Multiply else 1 / by, 0)
    return None


def _batch_norm(draft: Draft, node: Node) -> Replacement | None:
    product, arrays = _product(draft, node.inputs[0]), list(map(host_array, node.inputs[1:]))
    known = [each.astype(np.float64) for each in arrays if each is not None and each.dtype.kind == "f"]
    if not product or product.channel_axis != 1 or len(known) < len(arrays):
        return None
    mean, variance, weight, bias = known
    factors = weight / np.sqrt(variance + cast(BatchNorm, node.brick).eps)
    return product.folded(factors, bias - mean * factors)


def _activation(draft: Draft, node: Node) -> Replacement | None:
    product = _product(draft, node.inputs[0])
    return product.fused(cast(Unary, node.brick)) if product else None


def _bare_convolution(draft: Draft, node: Node) -> Replacement | None:
    """Propose the fused brick for a convolution with nothing after it.

    The fused brick's kernel may transform a constant filter once, for all runs.
    """
    return _of(draft, node).fused() if node.inputs[1].is_constant else None


def _signal_convolution(draft: Draft, node: Node) -> Replacement | None:
    """Take in a `LeakyRelu` before a `Conv1d`, and give its filters the shape that a device packs."""
    product, slope = _of(draft, node), getattr(node.brick, "input_slope", 1.0)
    if rectifier := slope == 1 and draft.sole_maker(product.x, LeakyRelu):
        product = replace(product, x=rectifier.inputs[0])
        slope = cast(LeakyRelu, rectifier.brick).negative_slope
    filters = host_array(product.weight)
    if filters is not None and filters.ndim == 3 and node.inputs[1].spec.dtype.block == 1:
        product = replace(product, weight=filters[:, :, None])
    elif not rectifier:
        return None
    return product.fused(getattr(node.brick, "activation", None), input_slope=slope)


RULES: Rules = {
    **dict.fromkeys((MatMul, Dot), (_linear,)),
    Reshape: (_unflattened,),
    Add: (_bias, _residual),
    **dict.fromkeys((Multiply, Divide, Subtract), (_by_constant,)),
    BatchNorm: (_batch_norm,),
    **dict.fromkeys(ACTIVATIONS, (_activation,)),
}
CONVOLUTIONS: Rules = {
    Conv2d: (_bare_convolution,),
    **dict.fromkeys((Conv1d, FusedConv1d), (_signal_convolution,)),
}
