"""Give each node a device, and cut the graph where the device changes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

from hwrt.graph.expansion import expansions, pieces_of
from hwrt.graph.graph import Graph, Node, Value
from hwrt.values.errors import TraceError
from hwrt.values.pacing import give_way

Supports = Callable[[Node], str | None]
"""`None` if a device can run the node, else the reason why it cannot."""

MAX_EXPANSION_DEPTH = 32


class Subgraph(NamedTuple):
    """Neighbouring nodes that run on one device, as a graph of their own."""

    device_id: str
    graph: Graph


@dataclass
class Assignment:
    """Nodes with their devices, in order, and a line for each node that found none."""

    placed: list[tuple[str, Node]] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)


def assign(
    nodes: Sequence[Node], devices: Mapping[str, Supports], depth: int = 0, may_unroll: bool = True
) -> Assignment:
    """Give each node to the first of `devices` that can run it, as it is or expanded.

    A brick whose expansion `unrolls` a loop is expanded only if none of them has it, and if it `may_unroll`.
    """
    if depth > MAX_EXPANSION_DEPTH:
        raise TraceError(f"{nodes[0].brick.name} is nested in more than {MAX_EXPANSION_DEPTH} expansions")
    assignment = Assignment()
    for node in nodes:
        give_way()
        outcome = _assign_node(node, devices, depth, may_unroll)
        assignment.placed += outcome.placed
        assignment.refused += outcome.refused
    return assignment


def _assign_node(node: Node, devices: Mapping[str, Supports], depth: int, may_unroll: bool) -> Assignment:
    reasons = []
    stays_whole = node.brick.unrolls and (
        not may_unroll or any(has(node) is None for has in devices.values())
    )
    ways: list[tuple[Node, ...]] | None = [] if stays_whole else None
    for device_id, supports in devices.items():
        reason = supports(node)
        if reason is None:
            return Assignment([(device_id, node)])
        reasons.append(reason if len(devices) == 1 else f"{device_id}: {reason}")
        ways = list(expansions(node)) if ways is None else ways
        for parts in ways:
            outcome = assign(parts, {device_id: supports}, depth + 1, may_unroll)
            if not outcome.refused or (len(devices) == 1 and not node.pieces):
                return outcome
        if any(supports(piece) is None for piece in node.pieces):
            break  # Fusion must not take from a device the share that it could have run.
    if ways:
        return assign(pieces_of(node) or ways[0], devices, depth + 1, may_unroll)
    return Assignment(refused=[f"{node}: {'; '.join(reasons)}"])


def grouped(
    placed: Sequence[tuple[str, Node]], key_of: Callable[[str, Node], Hashable]
) -> list[tuple[str, Node]]:
    """Reorder the nodes so that those with one key are neighbours, as far as their operands allow.

    The parts of a traced node stay together. No node may write in place.
    """
    units = [list(parts) for _, parts in groupby(placed, lambda pair: pair[1].origin)]
    makers = {value: at for at, unit in enumerate(units) for _, node in unit for value in node.outputs}
    users, lacking = defaultdict[int, list[int]](list), []
    for at, unit in enumerate(units):
        needed = {makers.get(value, at) for _, node in unit for value in node.inputs} - {at}
        lacking.append(len(needed))
        for maker in needed:
            users[maker].append(at)
    keys, ready = [key_of(*unit[0]) for unit in units], defaultdict[Hashable, list[int]](list)
    for at in (at for at, count in enumerate(lacking) if not count):
        ready[keys[at]].append(at)
    ordered: list[tuple[str, Node]] = []
    while ready:
        key = min(ready, key=lambda each: ready[each][0])
        while ready[key]:
            ordered += units[at := heappop(ready[key])]
            for user in users[at]:
                lacking[user] -= 1
                if not lacking[user]:
                    heappush(ready[keys[user]], user)
        del ready[key]
    return ordered


def split(
    graph: Graph,
    placed: Sequence[tuple[str, Node]],
    cuts: Set[Node] = frozenset(),
    kept: Set[Value] = frozenset(),
) -> tuple[Subgraph, ...]:
    """Cut the placed nodes into segments, each with the values that cross its border.

    A segment also ends before each node in `cuts`, and has among its outputs what it makes of `kept`.
    """
    runs: list[tuple[str, list[Node]]] = []
    for device_id, node in placed:
        if not runs or runs[-1][0] != device_id or node in cuts:
            runs.append((device_id, []))
        runs[-1][1].append(node)
    needed_later, segments = {*graph.outputs, *kept}, []
    for device_id, nodes in reversed(runs):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        used = dict.fromkeys(value for node in nodes for value in node.inputs)
        inputs = tuple(value for value in used if value not in made and not value.is_constant)
        outputs = tuple(value for value in made if value in needed_later)
        segments.append(Subgraph(device_id, Graph(inputs, tuple(nodes), outputs)))
        needed_later.update(inputs)
    return tuple(reversed(segments))
