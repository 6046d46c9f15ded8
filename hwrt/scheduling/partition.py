"""Partition a graph between devices at the least cost, so that each device's part fits its memory.

Nodes run in order, so a partition is a path: one device for each node. The cheapest is found as a shortest
path, whose steps are a node's time on a device and the cost of changing device before it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from typing import NamedTuple

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.memory_plan import plan_memory
from hwrt.graph.segments import Supports, assign
from hwrt.hardware.limits import Limits
from hwrt.scheduling.costs import load_of
from hwrt.values.errors import OutOfMemoryError
from hwrt.values.spec import Spec

_LAST_RESORT_US = 1e9
SCRATCH_MARGIN = 2
"""Room is left for this many times a graph's scratch memory, as a program may have several plans."""


class PartitionTarget(NamedTuple):
    """A device that may take part of a graph."""

    id: str
    supports: Supports
    limits: Limits
    free: int | None = None
    footprint: Callable[[Spec], int] = lambda spec: spec.nbytes
    widened: bool = False
    is_last_resort: bool = False
    """Whether it gets only the nodes that no other device can take."""


class Partition(NamedTuple):
    """A device for each node, and the nodes that no device can run."""

    placed: list[tuple[str, Node]]
    refused: list[str]
    expected_us: float = math.inf
    homes: Mapping[Value, str] = {}
    """Where each constant is, or is to be put."""


def working_bytes(graph: Graph) -> int:
    """Return what a run needs beside its constants and inputs."""
    return plan_memory(graph).size + sum(value.spec.nbytes for value in graph.outputs)


def partition(
    graph: Graph, targets: Sequence[PartitionTarget], holders: Mapping[Value, str], favour_first: bool = False
) -> Partition:
    """Assign each node to a device.

    `holders` says where tensors are already. Ties go to the earlier of `targets`.
    """
    first_fit = assign(graph.nodes, {target.id: target.supports for target in targets})
    if first_fit.refused or len(targets) == 1 or not graph.nodes:
        return Partition(first_fit.placed, first_fit.refused)
    expanded = Graph(graph.inputs, tuple(node for _, node in first_fit.placed), graph.outputs)
    search = _Search(expanded, targets, dict(holders))
    path = search.fitting_path(holders, favour_first)
    # A constant that several nodes target now has a home, which draws the later ones to it.
    homes = search.homes(path)
    path = search.fitting_path(homes, favour_first)
    placed = [pair for parts, at in zip(search.parts, path, strict=True) for pair in parts[at]]
    return Partition(placed, [], search.total_us, search.homes(path))


@dataclass
class _Search:
    graph: Graph
    targets: Sequence[PartitionTarget]
    holders: dict[Value, str]

    def __post_init__(self) -> None:
        graph, self.total_us = self.graph, 0.0
        tries = [
            [assign([node], {s.id: s.supports}, may_unroll=False) for s in self.targets]
            for node in graph.nodes
        ]
        self.parts = [[each.placed for each in row] for row in tries]
        self._run_us = [
            [
                math.inf
                if each.refused
                else sum(load_of(n, widened=s.widened).expected_us(s.limits) for _, n in each.placed)
                + _LAST_RESORT_US * s.is_last_resort
                for s, each in zip(self.targets, row, strict=True)
            ]
            for row in tries
        ]
        changes = (
            sum(value.spec.nbytes for value in node.outputs) - sum(value.spec.nbytes for value in expired)
            for node, expired in zip(graph.nodes, graph.expiring(), strict=True)
        )
        self._crossing = [0, *accumulate(changes)]
        """The bytes of the intermediate values that are live before each node."""

    def homes(self, path: Sequence[int]) -> dict[Value, str]:
        """Choose a device for each constant.

        A constant without one lives where it is written, or else where it is first used.
        """
        steps = list(zip(self.graph.nodes, (self.targets[at].id for at in path), strict=True))
        used = {value: id for node, id in reversed(steps) for value in node.inputs if value.is_constant}
        return used | {value: id for node, id in steps for value in node.written} | self.holders

    def fitting_path(self, homes: Mapping[Value, str], favour_first: bool) -> list[int]:
        """Find the cheapest path that fits.

        Devices that are alike would each try for the same first nodes, so then they are filled in turn.
        """
        try:
            return self._fit(homes, favour_first, in_turn=False)
        except OutOfMemoryError:
            return self._fit(homes, favour_first, in_turn=True)

    def _fit(self, homes: Mapping[Value, str], favour_first: bool, in_turn: bool) -> list[int]:
        costs = [
            [
                run_us + self._moving_us(node, target, homes)
                for target, run_us in zip(self.targets, row, strict=True)
            ]
            for node, row in zip(self.graph.nodes, self._run_us, strict=True)
        ]
        has_overflowed = False
        while True:
            path = self._shortest(self._favouring(costs, has_overflowed) if favour_first else costs)
            full = [
                (at, first)
                for at in range(len(self.targets))
                if (first := self._overflow(path, at)) is not None
            ]
            if not full:
                return path
            (at, first), has_overflowed = full[0], True
            target, taken = (
                self.targets[at],
                {
                    v
                    for n, on in zip(self.graph.nodes[:first], path, strict=False)
                    if on == at
                    for v in n.inputs
                },
            )
            for position in (n for n in range(first) if in_turn and path[n] == at):
                costs[position] = [cost if on == at else math.inf for on, cost in enumerate(costs[position])]
            for position, node in enumerate(self.graph.nodes[first:], first):
                if position == first or any(self._lacks(target, v) and v not in taken for v in node.inputs):
                    costs[position][at] = math.inf
                    if min(costs[position]) == math.inf:
                        raise self._too_large(node)

    def _lacks(self, target: PartitionTarget, value: Value) -> bool:
        return value.is_constant and self.holders.get(value) != target.id

    def _overflow(self, path: Sequence[int], at: int) -> int | None:
        """Return the first node of the path that does not fit on a device, with the nodes before it."""
        target, taken, constants, scratch = self.targets[at], set[Value](), 0, 0
        earlier = 0  # Each segment holds scratch memory of its own.
        for position, node in enumerate(self.graph.nodes):
            if path[position] != at:
                earlier, scratch = earlier + scratch, 0
            elif target.free is not None:
                new = {value for value in node.inputs if self._lacks(target, value)} - taken
                taken |= new
                constants += sum(target.footprint(value.spec) for value in new)
                scratch = max(scratch, self._crossing[position] + sum(v.spec.nbytes for v in node.outputs))
                if constants + (earlier + scratch) * (SCRATCH_MARGIN if taken else 1) > target.free:
                    return position
        return None

    def _too_large(self, node: Node) -> OutOfMemoryError:
        size = sum(value.spec.nbytes for value in self.graph.constants if value not in self.holders)
        free = ", ".join(
            f"{target.id} has {target.free:,}" for target in self.targets if target.free is not None
        )
        return OutOfMemoryError(
            f"this work needs {size:,} bytes for constants and {working_bytes(self.graph):,} to work in, but "
            f"{free} free. Use smaller inputs or weights. No device that can run {node} has room for it"
        )

    def _moving_us(self, node: Node, target: PartitionTarget, homes: Mapping[Value, str]) -> float:
        away = [value for value in node.inputs if homes.get(value, target.id) != target.id]
        if not self.graph.written.isdisjoint(away):  # It would be copied again after each write.
            return math.inf if any(value not in self.holders for value in away) else _LAST_RESORT_US
        return sum(target.limits.hop_us + 2 * target.limits.copy_us(value.spec.nbytes) for value in away)

    def _favouring(self, costs: list[list[float]], is_short: bool) -> list[list[float]]:
        """Return the costs, with the nodes that the first device can run closed to the others.

        If memory `is_short`, those are only its longest stretch. The nodes without weights beyond that
        would otherwise go back and forth.
        """
        able = groupby(range(len(costs)), lambda n: costs[n][0] < _LAST_RESORT_US)
        stretches = [list(run) for is_able, run in able if is_able]
        longest = max(stretches, key=lambda run: sum(self._run_us[n][0] for n in run), default=[])
        kept = set(longest if is_short else chain(*stretches))
        return [[row[0], *[math.inf] * (len(row) - 1)] if n in kept else row for n, row in enumerate(costs)]

    def _shortest(self, costs: Sequence[Sequence[float]]) -> list[int]:
        limits, choices = [target.limits for target in self.targets], range(len(self.targets))
        entering = [each.hop_us + each.launch_us for each in limits]
        totals, trail = list(entering), []
        for row, size in zip(costs, self._crossing, strict=False):
            copying = [0 if each.borrows else each.copy_us(size) for each in limits]
            leave, cheapest = min((totals[at] + copying[at], at) for at in choices)
            steps = [min((totals[at], at), (leave + copying[at] + entering[at], cheapest)) for at in choices]
            totals = [total + cost for (total, _), cost in zip(steps, row, strict=True)]
            trail.append([before for _, before in steps])
        self.total_us, at = min(zip(totals, choices, strict=True))
        path = []
        for befores in reversed(trail):
            path.append(at)
            at = befores[at]
        return path[::-1]
