"""Products that add a bias and a residual, and apply an activation, before their sums leave the cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hwrt.bricks.activations import Gelu, Hardsigmoid, Hardswish, LeakyRelu, Relu, Sigmoid, Silu
from hwrt.bricks.base import Brick, Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Clip, Tanh, Unary
from hwrt.bricks.operands import require_finite, require_floats
from hwrt.bricks.projections import Linear
from hwrt.bricks.symbol import Symbol
from hwrt.bricks.windows import Conv1d, Conv2d, Pair, Sliding
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float32
from hwrt.values.errors import require
from hwrt.values.spec import Spec

ACTIVATIONS = (Relu, Gelu, Silu, Tanh, Sigmoid, Clip, Hardswish, Hardsigmoid, LeakyRelu)
"""What a fused product may end with, by exact type."""

_VALUES_AT_ONCE = 1 << 15  # so that the many passes of an activation's reference stay in the cache
_MOST_CONTRAST = 32


class _Fused(Brick):
    activation: Unary | None

    @property
    def product(self) -> Brick:
        """The brick that gives the sums, with their bias."""
        raise NotImplementedError

    def infer(self, x: Spec, weight: Spec, bias: Spec, residual: Spec | None = None) -> Spec:
        sums: Spec = self.product.infer(x, weight, bias)
        require_floats(residual=residual)
        require(residual is None or residual.shape == sums.shape, f"residual must be {sums.shape}")
        if self.activation is None:
            return sums
        require(
            type(self.activation) in ACTIVATIONS,
            f"activation must be None or one of {', '.join(f'{each.__name__}()' for each in ACTIVATIONS)}, "
            f"not {self.activation!r}",
        )
        return self.activation.infer(sums)

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol, residual: Symbol | None = None) -> Any:
        sums = self.product(x, weight, bias)
        sums = sums if residual is None else sums + residual
        return sums if self.activation is None else self.activation(sums)

    def reduction_length(self, *inputs: Spec) -> int:
        return self.product.reduction_length(*inputs[:3])

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        return self.product.tolerance(*inputs[:3], precision=precision)

    def cost(self, *inputs: Spec) -> Cost:
        effort = len(inputs[2:]) + (self.activation.effort if self.activation else 0)
        operations = self.product.cost(*inputs[:3]).operations + effort * self.infer(*inputs).size
        return Cost(operations, super().cost(*inputs).bytes)

    def _finish(self, sums: Array, residual: Array | None) -> Array:
        """Add the residual and apply the activation. This may change `sums`."""
        return activated(self.activation, sums if residual is None else sums + residual)


def activated(activation: Unary | None, sums: Array) -> Array:
    """Apply an activation's reference. This may change `sums`."""
    if activation is None:
        return sums
    flat = sums.reshape(-1)
    for first in range(0, flat.size, _VALUES_AT_ONCE):
        part = flat[first : first + _VALUES_AT_ONCE]
        part[:] = activation.reference(part)
    return flat.reshape(sums.shape)


def carried_size(activation: Unary | None, size: Array, *added: Array) -> Array:
    """Return the size of a product's terms, as the activation passes their rounding on and adds its own."""
    size = sum(map(np.abs, added), size)
    if activation is None:
        return size
    slope = max(1, abs(activation.negative_slope)) if type(activation) is LeakyRelu else 1
    return np.asarray(slope * size + activation.term_size(size))


@dataclass(frozen=True)
class FusedLinear(_Fused):
    """`activation(x @ weight.T + bias + residual)`. The residual is optional, and has the output's shape."""

    activation: Unary | None = None

    may_round_activations = True

    @property
    def product(self) -> Linear:
        return Linear()

    def reference(self, x: Array, weight: Array, bias: Array, residual: Array | None = None) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # NumPy would multiply a stack one by one.
        return self._finish((rows @ weight.T + bias).reshape(*x.shape[:-1], len(weight)), residual)

    def term_size(self, *inputs: Array) -> Array:
        return carried_size(self.activation, self.product.term_size(*inputs[:2]), *inputs[2:])

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        residual = [widen(each, np.float64) for each in inputs[3:]]
        for given, index in self.product.portions(inputs[:3]):
            yield Portion((*given, *(each[index] for each in residual)), index)


@dataclass(frozen=True)
class FusedConv1d(_Fused, Sliding):
    """`activation(Conv1d(LeakyRelu(input_slope)(x), weight, bias) + residual)`, as vocoders have it.

    The residual is optional, and has the output's shape. An `input_slope` of 1 leaves `x` as it is.
    """

    stride: int = 1
    padding: Pair | Literal["same", "valid"] = 0
    dilation: int = 1
    groups: int = 1
    activation: Unary | None = None
    input_slope: float = 1.0

    @property
    def product(self) -> Conv1d:
        return Conv1d(self.stride, self.padding, self.dilation, self.groups)

    def infer(self, x: Spec, weight: Spec, bias: Spec, residual: Spec | None = None) -> Spec:
        require_finite(input_slope=self.input_slope)
        return super().infer(x, weight, bias, residual)

    def reference(self, x: Array, weight: Array, bias: Array, residual: Array | None = None) -> Array:
        return self._finish(self.product.reference(self._rectified(x), weight, bias), residual)

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol, residual: Symbol | None = None) -> Any:
        x = x if self.input_slope == 1 else LeakyRelu(self.input_slope)(x)
        return super().expand(x, weight, bias, residual)

    def term_size(self, *inputs: Array) -> Array:
        x, weight, bias, *residual = inputs
        size = self.product.term_size(self._rectified(x), weight)
        return carried_size(self.activation, size, bias[:, None], *residual)

    def _rectified(self, x: Array) -> Array:
        return x if self.input_slope == 1 else LeakyRelu(self.input_slope).reference(x)


@dataclass(frozen=True)
class FusedConv2d(_Fused, Sliding):
    """`activation(Conv2d(x, weight, bias) + residual)`. The residual is optional, and has the output's shape.

    A kernel may use Winograd's transforms for 3 × 3 filters at a stride and a dilation of 1. Those share
    rounding among nearby outputs, so it may not use them where a pixel is over 32 times the largest in a
    nearby window.
    """

    stride: Pair = 1
    padding: Pair | Literal["same", "valid"] = 0
    dilation: Pair = 1
    groups: int = 1
    activation: Unary | None = None
    extra_padding: Pair = 0

    @property
    def product(self) -> Conv2d:
        return Conv2d(self.stride, self.padding, self.dilation, self.groups, self.extra_padding)

    def reference(self, x: Array, weight: Array, bias: Array, residual: Array | None = None) -> Array:
        return self._finish(self.product.reference(x, weight, bias), residual)

    def term_size(self, *inputs: Array) -> Array:
        x, weight, bias, *residual = inputs
        x, weight = np.square(x), np.square(weight)
        slides = self.product.slides(Spec.of(x), Spec.of(weight))
        if all((each.taps, each.stride, each.dilation) == (3, 1, 1) for each in slides):
            margins = [*[(0, 0)] * (x.ndim - 2), *((each.before, each.after) for each in slides)]
            squares = self._shared_squares(np.pad(np.where(np.isfinite(x), x, 0), margins), weight)
        else:
            squares = self.product.reference(x, weight)
        return carried_size(self.activation, np.sqrt(squares), bias[:, None, None], *residual)

    def _shared_squares(self, x: Array, weight: Array) -> Array:
        """Given squared inputs, sum the squared terms whose rounding may reach each output."""
        product = Conv2d(groups=self.groups)
        weight = np.broadcast_to(weight.max((2, 3), keepdims=True), weight.shape)
        by_group = x.reshape(*x.shape[:-3], self.groups, weight.shape[1], *x.shape[-2:])
        own = product.reference(by_group.max(-3, initial=0), weight.sum(1, keepdims=True))
        return np.asarray(np.minimum(product.reference(_spread(x), weight), 9 * _MOST_CONTRAST**2 * own))


def _spread(x: Array, reach: int = 3) -> Array:
    """Return the largest value within `reach` pixels, which is as far as a tile of 4 × 4 outputs mixes."""
    for _ in range(2):
        x = x.swapaxes(-1, -2)
        near = x.copy()
        for step in range(1, reach + 1):
            np.maximum(near[..., step:], x[..., :-step], out=near[..., step:])
            np.maximum(near[..., :-step], x[..., step:], out=near[..., :-step])
        x = near
    return x
