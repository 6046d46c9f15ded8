"""Launches for the matrix products."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hwrt import DType, Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.experts import BAND_ROWS, EXPERT_PRODUCTS, Groups
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target, threads_for
from hwrt_cuda.walks import Walk, broadcasting

PROJECTIONS: set[type[bricks.Brick]] = {
    bricks.Linear,
    bricks.GatedLinear,
    bricks.QkvProjection,
    *EXPERT_PRODUCTS,
}

# Up to this many rows, reading the weights takes longer than multiplying by them.
FEW_ROWS = 4
_ROW_WARPS = 4
_LEAST_DEPTH = 128  # Fewer terms than this for a thread are not worth a second launch.
_TILE_WEIGHTS = {"wide_tiles": 128, "narrow_tiles": 64}

UNPACKED = frozenset({"q5_0", "q4_k", "q5_k", "q6_k"})
"""The formats of `kernels/unpacking.cuh`."""
_WITH_MINIMA = frozenset({"q4_k", "q5_k"})


class Projection(NamedTuple):
    """A projection node, with the `RmsNorm` before it and the `Add` after it where those are fused in."""

    node: Node
    norm: Node | None = None
    residual: Node | None = None


def bias_refusal(node: Node) -> str | None:
    biased = type(node.brick) is bricks.Linear and len(node.inputs) > 2
    return "it adds a bias in a kernel of its own" if biased else None


class _Operands(NamedTuple):
    x: Value
    weights: Sequence[Value]
    experts: Value | None = None
    gates: Value | None = None

    @staticmethod
    def of(node: Node) -> "_Operands":
        x, *rest = node.inputs
        if type(node.brick) is bricks.ExpertLinear:
            return _Operands(x, rest[2:], *rest[:2])
        return _Operands(x, rest[1:], rest[0]) if type(node.brick) in EXPERT_PRODUCTS else _Operands(x, rest)


def fast_family(node: Node, target: Target) -> str | None:
    """Return the family of fused kernels that can take this node, if one can."""
    if type(node.brick) not in PROJECTIONS or bias_refusal(node):
        return None
    x, weights, experts, _ = _Operands.of(node)
    formats, depth = {weight.spec.dtype.name for weight in weights}, x.spec.shape[-1]
    if x.spec.dtype != "float32" or not x.spec.size or depth % 32:
        return None
    # Block formats take the same activations, and files such as Q4_K_M mix them among Q, K and V.
    may_mix = type(node.brick) is bricks.QkvProjection and all(each.spec.dtype.block > 1 for each in weights)
    if len(formats) > 1 and not may_mix:
        return None
    rows = x.spec.size // depth
    few, bands = rows <= FEW_ROWS, math.ceil(rows / BAND_ROWS)
    if experts is not None:
        routes, count = experts.spec.size, weights[0].spec.shape[0]
        if not (routes and weights[0].spec.size):
            return None
        # With fewer routes than experts, grouping would save little reading.
        few = experts.spec.shape[0] <= FEW_ROWS or routes <= count
        bands = max(count, math.ceil(routes / BAND_ROWS))
    if few:
        return "project_rows"
    if not formats <= target.tile_formats:
        return None
    wide_blocks = bands * sum(weight.spec.shape[-2] for weight in weights) / _TILE_WEIGHTS["wide_tiles"]
    return "wide_tiles" if wide_blocks >= 2 * target.multiprocessors else "narrow_tiles"


def lower_projection(fused: Projection, target: Target, groups: Groups) -> list[KernelLaunch]:
    """Return the launches of a projection that has a fast family, or of any product of experts."""
    node, norm, residual = fused
    x, weights, experts, gates = _Operands.of(node)
    family, dtype = fast_family(node, target), weights[0].spec.dtype
    gated = type(node.brick) in (bricks.GatedLinear, bricks.ExpertGatedLinear)
    routes_a_row = experts.spec.shape[1] if experts is not None and gated else 1

    before, scales, norm_weight, eps = [], None, None, 0.0
    if norm is not None:
        (x, norm_weight), eps = norm.inputs, vars(norm.brick)["eps"]
    if family in _TILE_WEIGHTS or (family and dtype.block > 1):
        before.append(_rounding(x, norm_weight, eps, [weight.spec.dtype for weight in weights]))
        (x, scales), norm_weight = before[0].makes, None

    outputs, addend = node.outputs, None
    if residual is not None:
        outputs, addend = residual.outputs, next(v for v in residual.inputs if v not in node.outputs)

    after, table, rows = [], None, math.prod(outputs[0].spec.shape[:-1])
    if experts is not None and family != "project_rows":
        table, grouping = groups.of(experts, weights[0])
        before, rows = before + grouping, table.spec.shape[0] * BAND_ROWS
        if gates is not None:
            (out,) = outputs
            outputs = (Value(Spec((*experts.spec.shape, out.spec.shape[1]), ragged=out.spec.ragged)),)
            blocks = target.blocks_for(out.spec.size)
            after.append(
                KernelLaunch("experts", "mix_routes", blocks, 256, [*outputs, gates, addend, out], [out])
            )
            gates = addend = None

    def product(weights: Sequence[Value], outputs: Sequence[Value]) -> KernelLaunch:
        def strips(columns: int) -> int:
            return sum(math.ceil(output.spec.shape[-1] / columns) for output in outputs)

        name, bands = weights[0].spec.dtype.name, math.ceil(rows / BAND_ROWS)
        kernel, threads = f"{family}_{name}", 4 * WARP
        if family == "project_rows":
            source, blocks = (
                family,
                rows * math.ceil(strips(2 - gated) / (_ROW_WARPS if gates is None else 1)),
            )
        elif family is not None:
            source = "unpacking_tiles" if name in UNPACKED else family
            blocks = bands * strips(_TILE_WEIGHTS[family] >> gated)
        else:
            source, kernel, threads, blocks = "experts", "expert_squares", 256, bands * strips(SQUARE_SIDE)
        operands = [x, scales, norm_weight, addend, *_three(weights), *_three(outputs), experts, gates, table]
        options = gated, rows, routes_a_row
        return KernelLaunch(source, kernel, max(blocks, 1), threads, operands, outputs, [eps], options)

    parts = [(weights, outputs)] if gated else _by_format(weights, outputs)
    return [*before, *(product(*part) for part in parts), *after]


def _by_format(
    weights: Sequence[Value], outputs: Sequence[Value]
) -> Iterable[tuple[list[Value], list[Value]]]:
    """Return the weights of each format, and their outputs."""
    parts: dict[DType, tuple[list[Value], list[Value]]] = {}
    for weight, output in zip(weights, outputs, strict=True):
        its_weights, its_outputs = parts.setdefault(weight.spec.dtype, ([], []))
        its_weights.append(weight)
        its_outputs.append(output)
    return parts.values()


def _rounding(x: Value, norm_weight: Value | None, eps: float, formats: Sequence[DType]) -> KernelLaunch:
    """Launch the kernel that rounds the activations, with the scales and sums that these formats need."""
    rows, in_blocks = x.spec.size // x.spec.shape[-1], formats[0].block > 1
    rounded = Value(Spec(x.spec.shape, "int8" if in_blocks else formats[0], x.spec.ragged))
    with_sums = any(dtype.name in _WITH_MINIMA for dtype in formats)
    scales = Value(Spec((1 + with_sums, x.spec.size // 32 if in_blocks else rows)))
    operands = [x, scales, norm_weight, None, None, None, None, rounded]
    threads = threads_for(x.spec.shape[-1] // 4)
    return KernelLaunch("rounding", "round_rows", rows, threads, operands, (rounded, scales), [eps])


def _three(values: Sequence[Value]) -> list[Value | None]:
    return [*values, *[None] * (3 - len(values))]


def _product(node: Node, target: Target) -> list[KernelLaunch]:
    """Launch a `MatMul`, or a `Linear` that no fused kernel takes."""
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
    launch = KernelLaunch.of(
        node, family, f"{family}_{kernel}", target.blocks_for(items * splits, a_block)
    )._replace(options=[transposed, splits], walk=Walk(broadcasting(np.broadcast_shapes(*stacks), *stacks)))
    return [launch] if splits == 1 else launch.merged_by("matmul_merge", Spec((splits, out.size)), target)


LOWERINGS: Lowerings = {bricks.Linear: _product, bricks.MatMul: _product}
