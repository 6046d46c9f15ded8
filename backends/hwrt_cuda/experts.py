"""Launches for routing, and for what stands around the experts' products in `projections.py`."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import WARP, KernelLaunch, Lowerings, Target

BAND_ROWS = 64

_MOST = 2**30


def count_refusal(*counts: int) -> str | None:
    """Refuse counts of routes or experts that the kernels, which hold them in 32 bits, cannot."""
    return "it takes at most 2³⁰ routes and experts" if max(counts) > _MOST else None


def router_refusal(node: Node) -> str | None:
    return count_refusal(node.input_specs[0].shape[1])


def grouping(experts: Value, stack: Value) -> KernelLaunch:
    """Return the launch that makes the `Band`s of `kernels/projection.cuh`. A layer's products share it."""
    count = stack.spec.shape[0]
    table = Value(Spec((math.ceil(experts.spec.size / BAND_ROWS) + count + 1, 2 + BAND_ROWS), "int32"))
    launch = KernelLaunch("experts", "group_routes", count + 1, 256, [experts, stack, table], [table])
    return launch._replace(depends_on=(experts, count, stack.spec.ragged))


def choosing_all(experts: Value, target: Target) -> KernelLaunch:
    """Return the launch that fills `experts` with routes from each row to every expert."""
    blocks = target.blocks_for(experts.spec.size)
    return KernelLaunch(
        "experts", "choose_all", blocks, 256, [experts], [experts], depends_on=(experts.spec,)
    )


def _route(node: Node, target: Target) -> list[KernelLaunch]:
    logits, *scores = node.inputs
    launch = KernelLaunch(
        "routing",
        "route_by_scores" if scores else "route",
        target.blocks_for(logits.spec.shape[0], 256 // WARP),
        256,
        [logits, scores[0] if scores else None, *node.outputs],
        node.outputs,
    )
    return [launch._replace(options=[bool(vars(node.brick)["normalize"])], marks=True)]


def _top_groups(node: Node, target: Target) -> list[KernelLaunch]:
    assert isinstance(node.brick, bricks.TopGroups)
    rows, groups = node.input_specs[0].shape[0], int(node.brick.groups)
    makes = [*node.outputs, Value(Spec((rows, groups), "float64"))]
    launch = KernelLaunch(
        "routing", "top_groups", target.blocks_for(rows, 1), 256, [*node.inputs, *makes], makes
    )
    return [launch._replace(options=[groups, int(node.brick.keep)])]


LOWERINGS: Lowerings = {bricks.TopGroups: _top_groups, bricks.TopKRouter: _route}
