"""Launches for routing, and for what stands around the experts' products in `projections.py`."""

import math

from hwrt import Spec, bricks
from hwrt.graph import Node, Value
from hwrt_cuda.steps import WARP, KernelLaunch, Lowerings, Target

EXPERT_PRODUCTS: set[type[bricks.Brick]] = {bricks.ExpertGatedLinear, bricks.ExpertLinear}
BAND_ROWS = 64

_MOST = 2**30


def refusal(node: Node) -> str | None:
    """Refuse sizes that the kernels cannot count.

    The kernels hold the numbers of routes and experts in 32 bits.
    """
    first, *rest = node.input_specs
    counts = (rest[0].size, rest[-1].shape[0]) if rest else first.shape[1:]
    return "it takes at most 2³⁰ routes and experts" if max(counts) > _MOST else None


class Groups:
    """A graph's tables of routes by expert. The two products of a layer share one."""

    def __init__(self) -> None:
        self._tables: dict[tuple[Value, int, str | None], Value] = {}

    def of(self, experts: Value, stack: Value) -> tuple[Value, list[KernelLaunch]]:
        """Return the `Band`s of `kernels/projection.cuh`, and the launch that makes them, unless one has."""
        count = stack.spec.shape[0]
        key = (experts, count, stack.spec.ragged)
        if key in self._tables:
            return self._tables[key], []
        bands = math.ceil(experts.spec.size / BAND_ROWS) + count + 1
        table = self._tables[key] = Value(Spec((bands, 2 + BAND_ROWS), "int32"))
        return table, [
            KernelLaunch("experts", "group_routes", count + 1, 256, [experts, stack, table], [table])
        ]


def _route(node: Node, target: Target) -> list[KernelLaunch]:
    launch = KernelLaunch.of(
        node, "routing", "route", target.blocks_for(node.input_specs[0].shape[0], 256 // WARP)
    )
    return [launch._replace(options=[bool(vars(node.brick)["normalize"])], marks=True)]


LOWERINGS: Lowerings = {bricks.TopKRouter: _route}
