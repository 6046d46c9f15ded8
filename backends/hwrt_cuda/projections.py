"""Launches for rows against weights: dense, grouped and by experts."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hwrt import DType, Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.experts import BAND_ROWS, choosing_all, count_refusal, grouping
from hwrt_cuda.products import FEW_ROWS, lower_product
from hwrt_cuda.steps import SQUARE_SIDE, WARP, KernelLaunch, Lowerings, Target, threads_for

_ROW_WARPS = 4
_MOST_STREAMED_ROUTES = 255
_TILE_WEIGHTS = {"wide_tiles": 128, "narrow_tiles": 64}
_GATES = (None, "silu", "gelu", "gelu_tanh", "swiglu_oai")  # in the order of `kernels/projection.cuh`
_X, _OUT = 0, 7  # positions among its operands

# For each brick, how many of its inputs after `x` say where the rows go, and how many are then weights.
_LAYOUTS: dict[type[bricks.Brick], tuple[int, int]] = {
    bricks.ExpertGatedLinear: (1, 2),
    bricks.ExpertLinear: (2, 1),
    bricks.GatedLinear: (0, 2),
    bricks.GroupedLinear: (0, 1),
    bricks.Linear: (0, 1),
    bricks.QkvProjection: (0, 3),
}

UNPACKED = frozenset({"q5_0", "q4_k", "q5_k", "q6_k"})
"""The formats of `kernels/unpacking.cuh`."""
_WITH_MINIMA = frozenset({"q4_k", "q5_k"})


class _Operands(NamedTuple):
    """A node's inputs by their roles. A `GroupedLinear` counts as a product of experts."""

    brick: bricks.Brick
    x: Value
    weights: Sequence[Value]
    biases: Sequence[Value]
    experts: Value | None
    gates: Value | None
    norm: Value | None
    residual: Value | None

    @staticmethod
    def of(node: Node) -> "_Operands":
        brick, inputs, norm, residual = node.brick, node.inputs, None, None
        if type(brick) is bricks.FusedProjection:
            (inputs, norm, residual), brick = brick.split(inputs), brick.projection
        (x, *rest), (routing, count) = inputs, _LAYOUTS[type(brick)]
        experts, gates = (*rest[:routing], None, None)[:2]
        weights, biases = rest[routing : routing + count], rest[routing + count :]
        if type(brick) is bricks.GroupedLinear:
            experts = Value(Spec((x.spec.shape[0], weights[0].spec.shape[0]), "int32", x.spec.ragged))
        return _Operands(brick, x, weights, biases, experts, gates, norm, residual)


def refusal(node: Node, target: Target) -> str | None:
    """Refuse what only the fast kernels could do, where they cannot take the operands."""
    given = _Operands.of(node)
    if any(each and each.spec.dtype != "float32" for each in (given.norm, given.residual)):
        return "it takes in only a norm and a residual of float32"
    if any(bias.spec.dtype.block > 1 for bias in given.biases):
        return "it takes no bias in a block format"
    if given.experts is not None:
        count, _, depth = given.weights[0].spec.shape
        if depth % given.x.spec.dtype.block:
            return "a block of its rows would span two groups"
        if reason := count_refusal(given.experts.spec.size, count):
            return reason
    is_bare = type(node.brick) is bricks.Linear and not given.biases
    if is_bare or (given.experts and not given.norm) or _fast_family(given, target):
        return None
    return "its fused kernel does not take these operands"


def _fast_family(given: _Operands, target: Target) -> str | None:
    """Return the family of fused kernels that can take these operands, if one can."""
    x, weights, experts = given.x, given.weights, given.experts
    formats, depth = {weight.spec.dtype.name for weight in weights}, weights[0].spec.shape[-1]
    if x.spec.dtype != "float32" or not x.spec.size or depth % 32:
        return None
    # Block formats take the same activations, and files such as Q4_K_M mix them among Q, K and V.
    may_mix = type(given.brick) is bricks.QkvProjection and all(each.spec.dtype.block > 1 for each in weights)
    if len(formats) > 1 and not may_mix:
        return None
    rows = x.spec.size // depth
    few, bands = rows <= FEW_ROWS, math.ceil(rows / BAND_ROWS)
    if experts is not None:
        routes, count = experts.spec.size, weights[0].spec.shape[0]
        if not (routes and weights[0].spec.size):
            return None
        # With fewer routes than experts, grouping would save little reading. That does not hold for the many
        # slots of an expert cache, where the routes of a prompt go to a few of them.
        few = experts.spec.shape[0] <= FEW_ROWS or routes <= min(count, _MOST_STREAMED_ROUTES)
        bands = max(count, math.ceil(routes / BAND_ROWS))
    if few:
        return "project_rows"
    if not formats <= target.tile_formats:
        return None
    wide_blocks = bands * sum(weight.spec.shape[-2] for weight in weights) / _TILE_WEIGHTS["wide_tiles"]
    return "wide_tiles" if wide_blocks >= 2 * target.multiprocessors else "narrow_tiles"


def _project(node: Node, target: Target) -> list[KernelLaunch]:
    given = _Operands.of(node)
    brick, x, weights, biases, experts, gates, norm, residual = given
    family, outputs = _fast_family(given, target), node.outputs
    if family is None and experts is None:
        return lower_product(node, target)
    gate = _GATES.index(getattr(brick, "activation", None))
    gated, parameters = bool(gate), [getattr(node.brick, "eps", None) or 0, getattr(brick, "limit", 0)]
    routes_a_row = experts.spec.shape[1] if experts is not None and gated else 1

    before, views, scales = [], {}, None
    if experts is not None and type(brick) is bricks.GroupedLinear:
        before.append(choosing_all(experts, target))
        _, width, depth = weights[0].spec.shape
        views = {_X: _by_route(experts, depth, x.spec.dtype), _OUT: _by_route(experts, width)}
    if family in _TILE_WEIGHTS or (family and weights[0].spec.dtype.block > 1):
        formats = [weight.spec.dtype for weight in weights]
        before.append(_rounding(x, views.pop(_X, x.spec), norm, parameters[0], formats))
        (x, scales), norm = before[-1].makes, None

    after, table, rows = [], None, math.prod(views.get(_OUT, outputs[0].spec).shape[:-1])
    if experts is not None and family != "project_rows":
        before.append(grouping(experts, weights[0]))
        (table,) = before[-1].makes
        rows = table.spec.shape[0] * BAND_ROWS
        if gates is not None:
            (out,) = outputs
            outputs = (Value(_by_route(experts, out.spec.shape[1], ragged=out.spec.ragged)),)
            blocks = target.blocks_for(out.spec.size)
            after.append(
                KernelLaunch("experts", "mix_routes", blocks, 256, [*outputs, gates, residual, out], [out])
            )
            gates = residual = None

    def product(weights: Sequence[Value], biases: Sequence[Value], outputs: Sequence[Value]) -> KernelLaunch:
        def strips(columns: int) -> int:
            return sum(math.ceil(weight.spec.shape[-2] / columns) for weight in weights[: len(outputs)])

        name, bands = weights[0].spec.dtype.name, math.ceil(rows / BAND_ROWS)
        kernel, threads = f"{family}_{name}", 4 * WARP
        if family == "project_rows":
            source = family
            blocks = rows * math.ceil(strips(2 - gated) / (_ROW_WARPS if gates is None else 1))
        elif family is not None:
            source = "unpacking_tiles" if name in UNPACKED else family
            blocks = bands * strips(_TILE_WEIGHTS[family] >> gated)
        else:
            source, kernel, threads, blocks = "experts", "expert_squares", 256, bands * strips(SQUARE_SIDE)
        by_weight = *_three(weights), *_three(outputs), *_three(biases)
        operands = [x, scales, norm, residual, *by_weight, experts, gates, table]
        options = gate, rows, routes_a_row
        return KernelLaunch(
            source, kernel, max(blocks, 1), threads, operands, outputs, parameters, options, views=views
        )

    parts = [(weights, biases, outputs)] if gated else _by_format(weights, biases, outputs)
    return [*before, *(product(*part) for part in parts), *after]


def _by_route(experts: Value, width: int, dtype: DType | str = "float32", ragged: str | None = None) -> Spec:
    """Return the spec of a row of `width` values for each route."""
    return Spec((*experts.spec.shape, width), dtype, ragged or experts.spec.ragged)


def _by_format(weights: Sequence[Value], *others: Sequence[Value]) -> Iterable[list[list[Value]]]:
    """For each format, yield its weights and what goes with them in each of the other lists."""
    for dtype in dict.fromkeys(weight.spec.dtype for weight in weights):
        yield [
            [value for value, weight in zip(values, weights, strict=False) if weight.spec.dtype is dtype]
            for values in (weights, *others)
        ]


def _rounding(x: Value, spec: Spec, norm: Value | None, eps: float, formats: Sequence[DType]) -> KernelLaunch:
    """Launch the kernel that rounds `x`, seen as `spec`, with the scales and sums that these formats need."""
    rows, in_blocks = spec.size // spec.shape[-1], formats[0].block > 1
    rounded = Value(Spec(spec.shape, "int8" if in_blocks else formats[0], spec.ragged))
    with_sums = any(dtype.name in _WITH_MINIMA for dtype in formats)
    scales = Value(Spec((1 + with_sums, spec.size // 32 if in_blocks else rows)))
    operands = [x, scales, norm, None, None, None, None, rounded]
    threads = threads_for(spec.shape[-1] // 4)
    return KernelLaunch(
        "rounding", "round_rows", rows, threads, operands, (rounded, scales), [eps], views={_X: spec}
    )


def _three(values: Sequence[Value]) -> list[Value | None]:
    return [*values, *[None] * (3 - len(values))]


LOWERINGS: Lowerings = dict.fromkeys((*_LAYOUTS, bricks.FusedProjection), _project)
