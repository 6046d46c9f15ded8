"""Launches for the bricks that make each value from one value of each input."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hwrt import Brick, bricks
from hwrt.hardware import broadcast_strides
from hwrt_opencl.steps import FAULT, Operand, Source, Step, groups_for, typed, walk

OPERATIONS = (
    *("Cast", "Where", "Add", "Subtract", "Multiply", "Divide", "FloorDivide", "Remainder", "Power"),
    *("Maximum", "Minimum", "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr", "LogicalNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert"),
    *("Negative", "Abs", "Sign", "Square", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Rsqrt"),
    *("Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Clip", "Relu", "LeakyRelu", "Sigmoid", "Silu"),
    *("Softplus", "Elu", "Gelu", "Hardsigmoid", "Hardswish"),
)
"""The bricks that the kernel `map` applies. It knows each by its place here."""

_MOVING = Source("moving")


def apply(brick: Brick, *operands: Operand) -> Iterator[Step]:
    *inputs, out = operands
    name = "LogicalNot" if type(brick) is bricks.Invert and out.dtype == "bool" else brick.name
    if type(brick) is bricks.Where:
        inputs = [*inputs[1:], inputs[0]]
    steps = (broadcast_strides(each.shape, len(out.shape)) for each in (out, *inputs))
    is_checked = bool(brick.undefined_result) and out.dtype.is_integer
    yield _map(name, walk(out.shape, *steps), out.size, out, inputs, _parameters(brick, out), is_checked)


def reshape(brick: Brick, x: Operand, out: Operand) -> Iterator[Step]:
    yield _map("Cast", walk([out.size], [1], [1]), out.size, out, [x])


def view(
    brick: bricks.Slice | bricks.Transpose | bricks.BroadcastTo, x: Operand, out: Operand
) -> Iterator[Step]:
    start, steps = brick.strides(x.spec)
    yield _map(
        "Cast", walk(out.shape, broadcast_strides(out.shape), steps, starts=(0, start)), out.size, out, [x]
    )


def concatenate(brick: bricks.Concatenate, *operands: Operand) -> Iterator[Step]:
    *inputs, out = operands
    steps, before = broadcast_strides(out.shape), 0
    for x in inputs:
        part = walk(x.shape, steps, broadcast_strides(x.shape), starts=[before * steps[brick.axis]])
        yield _map("Cast", part, x.size, out, [x])
        before += x.shape[brick.axis]


def take(brick: bricks.Take, x: Operand, indices: Operand, out: Operand) -> Iterator[Step]:
    size, *inner = (x.size,) if brick.axis is None else x.shape[brick.axis :]
    yield _take(x, indices, out, size, math.prod(inner), least=-size)


def embed(brick: Brick, indices: Operand, table: Operand, out: Operand) -> Iterator[Step]:
    yield _take(table, indices, out, table.shape[0], table.shape[1], least=0)


def quantize(brick: Brick, x: Operand, out: Operand) -> Iterator[Step]:
    blocks = out.size // out.dtype.block
    yield Step(_MOVING, "quantize", groups_for(blocks), (blocks, x, out))


def _take(x: Operand, indices: Operand, out: Operand, size: int, inner: int, least: int) -> Step:
    arguments = out.size, indices.size, size, inner, least, *typed(x), indices, *typed(out), FAULT
    return Step(_MOVING, "take", groups_for(out.size), arguments)


def _parameters(brick: Brick, out: Operand) -> tuple[Any, Any]:
    match brick:
        case bricks.Clip() if out.dtype.is_integer:
            held = np.iinfo(out.dtype.storage)
            return max(brick.limits[0], held.min), min(brick.limits[1], held.max)
        case bricks.Cast() if out.dtype.is_integer:
            return brick.limits[0], min(brick.limits[1], 2**63 - 1)  # As a float32, that is 2**63 again.
        case bricks.FloorDivide() if out.dtype.is_integer:
            return np.iinfo(out.dtype.storage).min, 0
        case bricks.Clip():
            return brick.limits
        case bricks.LeakyRelu():
            return brick.negative_slope, 0
        case bricks.Elu():
            return brick.alpha, 0
        case bricks.Gelu():
            return brick.approximate == "tanh", 0
    return 0, 0


def _map(
    name: str,
    way: bytes,
    count: int,
    out: Operand,
    inputs: list[Operand],
    parameters: tuple[Any, Any] = (0, 0),
    is_checked: bool = False,
) -> Step:
    """Launch the kernel `map`. A third input is a condition, whose dtype has no bearing on the arithmetic."""
    integers = not any(each.dtype.is_float for each in (out, *inputs[:2]))
    a, b, condition, *_ = *inputs, None, None
    arguments = (
        np.int32(OPERATIONS.index(name)),
        *map(int if integers else float, parameters),
        way,
        *(part for each in (out, a, b, condition) for part in typed(each)),
        *([FAULT] if is_checked else [None, np.int32(0)]),
    )
    return Step(Source.for_numbers("elementwise", integers), "map", groups_for(count), arguments)
