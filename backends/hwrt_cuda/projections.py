"""Launches for the matrix products."""

import math
from typing import NamedTuple

import numpy as np

from hwrt import bricks
from hwrt.graph import Node, Value
from hwrt.values.spec import Spec
from hwrt_cuda.steps import SQUARE_SIDE, WARP, Launch, Lowerings, Target, threads_for
from hwrt_cuda.walks import Walk, broadcasting

PROJECTIONS: set[type[bricks.Brick]] = {bricks.Linear, bricks.GatedLinear, bricks.QkvProjection}

# Up to this many rows, reading the weights takes longer than multiplying by them.
FEW_ROWS = 4
_ROW_WARPS, _TILE_ROWS = 4, 64
_LEAST_DEPTH = 128  # Fewer terms than this for a thread are not worth a second launch.
_TILE_WEIGHTS = {"wide_tiles": 128, "narrow_tiles": 64}


class Projection(NamedTuple):
    """A projection node, with the `RmsNorm` before it and the `Add` after it where those are fused in."""

    node: Node
    norm: Node | None = None
    residual: Node | None = None


def bias_refusal(node: Node) -> str | None:
    biased = type(node.brick) is bricks.Linear and len(node.inputs) > 2
    return "it adds a bias in a kernel of its own" if biased else None


def fast_family(node: Node, target: Target) -> str | None:
    """The family of fused kernels that can take this node, if one can."""
    if type(node.brick) not in PROJECTIONS or bias_refusal(node):
        return None
    x, *weights = node.input_specs
    formats = {weight.dtype.name for weight in weights}
    if x.dtype != "float32" or not x.size or x.shape[-1] % 32 or len(formats) > 1:
        return None
    if x.size <= FEW_ROWS * x.shape[-1]:
        return "project_rows"
    if not formats <= target.tile_formats:
        return None
    bands = math.ceil(x.size // x.shape[-1] / _TILE_ROWS)
    wide_blocks = bands * sum(weight.shape[0] for weight in weights) / _TILE_WEIGHTS["wide_tiles"]
    return "wide_tiles" if wide_blocks >= 2 * target.multiprocessors else "narrow_tiles"


def lower_projection(fused: Projection, target: Target) -> list[Launch]:
    node, norm, residual = fused
    x, *weights = node.inputs
    family, dtype = str(fast_family(node, target)), weights[0].spec.dtype
    rows, gated = x.spec.size // x.spec.shape[-1], type(node.brick) is bricks.GatedLinear

    launches, scales, norm_weight, eps = [], None, None, 0.0
    if norm is not None:
        (x, norm_weight), eps = norm.inputs, vars(norm.brick)["eps"]
    if family in _TILE_WEIGHTS or dtype.block > 1:
        rounded = Value(Spec(x.spec.shape, "int8" if dtype.block > 1 else dtype, x.spec.ragged))
        scales = Value(Spec([x.spec.size // 32 if dtype.block > 1 else rows]))
        operands = [x, scales, norm_weight, None, None, None, None, rounded]
        threads = threads_for(x.spec.shape[-1] // 4)
        launches.append(Launch("rounding", "round_rows", rows, threads, operands, (rounded, scales), [eps]))
        x, norm_weight = rounded, None

    outputs, addend = node.outputs, None
    if residual is not None:
        outputs, addend = (
            residual.outputs,
            next(value for value in residual.inputs if value not in node.outputs),
        )

    def strips(columns: int) -> int:
        return sum(
            math.ceil(output.spec.shape[-1] / (columns // 2 if gated else columns)) for output in outputs
        )

    if family == "project_rows":
        blocks = rows * math.ceil(strips(2) / _ROW_WARPS)
    else:
        blocks = math.ceil(rows / _TILE_ROWS) * strips(_TILE_WEIGHTS[family])
    operands = [x, scales, norm_weight, addend, *weights, *[None] * (3 - len(weights)), *outputs]
    return [
        *launches,
        Launch(
            family, f"{family}_{dtype}", max(blocks, 1), 4 * WARP, operands, outputs, [eps], (gated, rows)
        ),
    ]


def _product(node: Node, target: Target) -> list[Launch]:
    """`MatMul`, or a `Linear` that no fused kernel takes."""
    a, b = node.input_specs
    transposed, out = type(node.brick) is bricks.Linear, node.outputs[0].spec
    columns = max(1, b.shape[0] if transposed else b.shape[-1] if b.ndim > 1 else 1)
    rows = max(1, out.size // columns if b.ndim <= 2 else a.shape[-2] if a.ndim > 1 else 1)
    family = "matmul" if out.dtype.is_float else "integer_matmul"
    if (transposed or columns == 1) and min(rows, columns) <= FEW_ROWS:
        kernel, items, a_block, least_depth = "dots", out.size, 256 // WARP, WARP * _LEAST_DEPTH
    else:
        kernel, a_block, least_depth = "long_squares" if out.dtype == "int64" else "squares", 1, _LEAST_DEPTH
        items = out.size // rows // columns * math.ceil(rows / SQUARE_SIDE) * math.ceil(columns / SQUARE_SIDE)
    to_fill = 2 * target.multiprocessors * a_block // max(items, 1)
    splits = max(1, min(to_fill, a.shape[-1] // least_depth)) if out.dtype.is_float else 1

    stacks = a.shape[:-2], b.shape[:-2]
    launch = Launch.of(
        node, family, f"{family}_{kernel}", target.blocks_for(items * splits, a_block)
    )._replace(options=[transposed, splits], walk=Walk(broadcasting(np.broadcast_shapes(*stacks), *stacks)))
    return [launch] if splits == 1 else launch.merged_by("matmul_merge", Spec((splits, out.size)), target)


LOWERINGS: Lowerings = {bricks.Linear: _product, bricks.MatMul: _product}
