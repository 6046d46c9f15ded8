"""Rows of floats against integer weights of a few bits, with a scale and a zero point for each block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.arithmetic import FloorDivide
from hwrt.bricks.base import Portion
from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Unary
from hwrt.bricks.fused import FusedLinear, carried_size
from hwrt.bricks.logic import BitwiseAnd
from hwrt.bricks.operands import require_counts, require_floats
from hwrt.bricks.projections import Linear, projected_size
from hwrt.bricks.quantization import Quantized, repeated, require_bytes, single
from hwrt.bricks.symbol import Symbol
from hwrt.values.arrays import widen
from hwrt.values.dtypes import Array, DType, float32, q8_0, uint8
from hwrt.values.errors import require
from hwrt.values.spec import Spec

_PORTION_VALUES = 1 << 20


@dataclass(frozen=True)
class PackedLinear(Quantized):
    """`activation(x @ ((weight - zeros) * scales).T + bias + residual)`, where the residual is optional.

    `weight` is (outputs, bytes), and a byte holds 8 / `bits` integers, from its lowest bits up. A row may
    hold more than `x` has inputs. `scales` is (outputs, blocks), with an entry for each `block` inputs, and
    `zeros` is floats of that shape, or one. If it `rounds`, a kernel may round each block of `x` to int8.
    """

    bits: int = 4
    block: int = 32
    rounds: bool = False
    activation: Unary | None = None

    def infer(
        self, x: Spec, weight: Spec, scales: Spec, zeros: Spec, bias: Spec, residual: Spec | None = None
    ) -> Spec:
        require(self.bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {self.bits!r}")
        require_counts(block=self.block)
        require_bytes(weight=weight)
        require_floats(scales=scales, zeros=zeros)
        require(self.bits == 8 or weight.dtype is uint8, "weights of under 8 bits must be packed in uint8")
        require(x.ndim and weight.ndim == 2, "x must have rows, and weight must be (outputs, bytes)")
        outputs, depth = weight.shape[0], x.shape[-1]
        require(weight.shape[1] * 8 >= depth * self.bits, f"the rows of {weight} are too short for {x}")
        shape = (outputs, -(-depth // self.block))
        require(scales.shape == shape, f"scales must be {shape}, but are {scales}")
        require(zeros.size == 1 or zeros.shape == shape, f"zeros must be one value or {shape}, not {zeros}")
        require(scales.dtype.block == zeros.dtype.block == 1, "scales and zeros must not be in blocks")
        return FusedLinear(self.activation).infer(x, Spec((outputs, depth)), bias, residual)

    def _floats(self, x: Array, weight: Array, scales: Array, zeros: Array) -> Array:
        if self.bits < 8:
            fields = weight[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8) & (1 << self.bits) - 1
            weight = fields.reshape(len(weight), math.prod(fields.shape[1:]))
        blocks = np.arange(x.shape[-1]) // self.block
        centres = zeros.reshape(()) if zeros.size == 1 else zeros[:, blocks]
        return np.asarray((weight[:, : x.shape[-1]].astype(x.dtype) - centres) * scales[:, blocks])

    def reference(self, x: Array, weight: Array, scales: Array, zeros: Array, *added: Array) -> Array:
        return FusedLinear(self.activation).reference(x, self._floats(x, weight, scales, zeros), *added)

    def expand(self, x: Symbol, weight: Symbol, scales: Symbol, zeros: Symbol, *added: Symbol) -> Any:
        if x.spec.ragged and x.ndim == 1:
            return NotImplemented
        (outputs, size), depth = weight.shape, x.spec.shape[-1]
        if self.bits < 8:
            places = (1 << np.arange(0, 8, self.bits)).astype(np.uint8)
            fields = FloorDivide()(weight.reshape((outputs, size, 1)), places)
            weight = BitwiseAnd()(fields, np.uint8((1 << self.bits) - 1))
            weight = weight.reshape((outputs, size * len(places)))
        centres = zeros.reshape(()) if zeros.size == 1 else repeated(zeros, 1, self.block, depth)
        floats = (single(weight[:, :depth]) - centres) * repeated(scales, 1, self.block, depth)
        return FusedLinear(self.activation)(x, floats, *added)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[-1]

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        return super().tolerance(*inputs, precision=precision) + (8 * q8_0.epsilon if self.rounds else 0)

    def term_size(self, *inputs: Array) -> Array:
        return carried_size(
            self.activation, projected_size(inputs[0], self._floats(*inputs[:4]), self.block), *inputs[4:]
        )

    def portions(self, inputs: tuple[Array, ...]) -> Iterator[Portion]:
        x, weight, scales, zeros, *added = inputs
        rows = max(1, _PORTION_VALUES // max(Spec.of(x).shape[-1], 1))
        added = [widen(each, np.float32) for each in added]
        for first in range(0, len(weight), rows):
            span = slice(first, first + rows)
            given = (weight[span], scales[span], zeros if zeros.size == 1 else zeros[span])
            yield Portion((x, *given, *(each[..., span] for each in added)), (..., span))

    def cost(self, *inputs: Spec) -> Cost:
        x, weight = inputs[:2]
        return Cost(
            Linear().cost(x, Spec((weight.shape[0], x.shape[-1]))).operations, super().cost(*inputs).bytes
        )
