"""Launches for matrix products, and for the experts and their router."""

import math
from collections.abc import Iterator

import numpy as np

from hwrt import Brick, bricks
from hwrt.hardware import RouteCell, broadcast_strides
from hwrt_opencl.steps import FAULT, LANES, Operand, Source, Step, groups_for, typed, walk

_ROUTING = Source("routing")
_SQUARE, _TEAMS, _TILE_ROWS = 32, LANES // 8, 8


def matmul(brick: Brick, a: Operand, b: Operand, out: Operand) -> Iterator[Step]:
    *left, rows, depth = a.shape if len(a.shape) > 1 else (1, *a.shape)
    *right, _, columns = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    stack = np.broadcast_shapes(left, right)
    pairs = walk(
        stack,
        [step * rows * depth for step in broadcast_strides(left, len(stack))],
        [step * depth * columns for step in broadcast_strides(right, len(stack))],
    )
    groups = math.prod(stack) * groups_for(rows, _SQUARE) * groups_for(columns, _SQUARE)
    arguments = rows, columns, depth, pairs, *typed(a), *typed(b), *typed(out)
    yield Step(Source.for_numbers("matmul", not out.dtype.is_float), "matmul", groups, arguments)


def linear(brick: Brick, x: Operand, weight: Operand, out: Operand) -> Iterator[Step]:
    rows, (outputs, depth) = math.prod(x.shape[:-1]), weight.shape
    kernel, tiles = ("project_row", rows) if rows < 3 else ("project_rows", groups_for(rows, _TILE_ROWS))
    arguments = rows, outputs, depth, x, weight, out
    yield Step(_projections(weight), kernel, tiles * groups_for(outputs, _TEAMS), arguments)


def gate_experts(
    brick: Brick, x: Operand, experts: Operand, gate: Operand, up: Operand, out: Operand
) -> Iterator[Step]:
    groups = experts.size * groups_for(gate.shape[1], _TEAMS)
    arguments = *experts.shape, *gate.shape, x, experts, gate, up, out, FAULT
    yield Step(_projections(gate), "gate_experts", groups, arguments)


def mix_experts(
    brick: Brick, x: Operand, experts: Operand, gates: Operand, weight: Operand, out: Operand
) -> Iterator[Step]:
    groups = experts.shape[0] * groups_for(weight.shape[1], _TEAMS)
    arguments = *experts.shape, *weight.shape, x, experts, gates, weight, out, FAULT
    yield Step(_projections(weight), "mix_experts", groups, arguments)


def route(brick: bricks.TopKRouter, logits: Operand, experts: Operand, gates: Operand) -> Iterator[Step]:
    arguments = *logits.shape, int(brick.k), int(bool(brick.normalize)), logits, experts, gates
    yield Step(_ROUTING, "route", groups_for(logits.shape[0]), arguments)


def mark(cell: RouteCell, logits: Operand, experts: Operand, gates: Operand) -> Step:
    arguments = *logits.shape, experts.shape[1], experts, gates, cell.buffer.memory, cell.offset
    return Step(_ROUTING, "mark", 1, arguments)


def _projections(weight: Operand) -> Source:
    return Source("projections", f"-D WEIGHTS={weight.dtype.name.upper()}")
