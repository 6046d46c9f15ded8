"""Cut a plan's nodes into legs, so that a run can show what it is asked to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import split
from hwrt.stations.sources import Source
from hwrt.stations.station import Station
from hwrt.values.dtypes import Array

_MOST_SHOWN_BYTES = 32 << 20
"""A leg ends once it holds this much for an onlooker."""


@dataclass(frozen=True, eq=False)
class Sight:
    """What a run is to show."""

    subjects: Mapping[Node, bool] = field(default_factory=dict)
    """Nodes whose results are wanted, traced ones or their parts, and whether their inputs are too."""
    is_timed: bool = False


BLIND = Sight()


class Leg(NamedTuple):
    """Neighbouring nodes that are launched together."""

    station: Station
    graph: Graph
    opens: list[Node]
    """Subjects that begin here, and that use a tensor which the graph writes."""
    closes: list[Node]
    """Subjects that end here."""
    spent: list[Value]
    """What no later leg, subject or caller needs."""
    origins: Array
    """For each node, the position of the traced node that it belongs to."""
    references: Source | None
    """The users' own references that it calls, if its device can go on beside a slow one."""


def spans_of(placed: Sequence[tuple[str, Node]]) -> dict[Node, range]:
    """The positions of each placed node, and of the parts of each traced one, in the order of their ends."""
    spans: dict[Node, range] = {}
    for position, (_, node) in enumerate(placed):
        whole = spans.pop(node.origin, range(position, 0))
        spans[node] = range(position, position + 1)
        spans[node.origin] = range(whole.start, position + 1)
    return spans


def legs_of(
    graph: Graph, placed: Sequence[tuple[str, Node]], stations: Mapping[str, Station], sight: Sight
) -> list[Leg]:
    spans, nodes = spans_of(placed), [node for _, node in placed]
    shown = {
        node: (*node.outputs, *(node.inputs if sight.subjects[node] or node.written else ()))
        for node in spans
        if node in sight.subjects
    }
    stateful = {node for node, values in shown.items() if not graph.written.isdisjoint(values)}
    borders = {at for node in stateful for at in (spans[node].start, spans[node].stop)}
    sizes = (sum(value.spec.nbytes for value in node.outputs) for node in shown)
    laps = [total // _MOST_SHOWN_BYTES for total in accumulate(sizes)]
    borders |= {
        spans[node].stop for node, lap, before in zip(shown, laps, [0, *laps], strict=False) if lap > before
    }
    if sight.is_timed:  # A device that cannot time its nodes gets them one at a time.
        borders |= {spans[node.origin].start for id, node in placed if not stations[id].times_nodes}

    kept = {value for values in shown.values() for value in values}
    segments = split(graph, placed, {nodes[at] for at in borders if at < len(nodes)}, kept)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    legs = [
        Leg(
            stations[id],
            part,
            [],
            [],
            [],
            np.array([positions[node.origin] for node in part.nodes], np.intp),
            stations[id].references_in(part.nodes) if stations[id].is_reentrant else None,
        )
        for id, part in segments
    ]
    leg_at = [leg for leg in legs for _ in leg.graph.nodes]
    for node in shown:
        leg_at[spans[node].start].opens.extend([node] * (node in stateful))
        leg_at[spans[node].stop - 1].closes.append(node)
    last_use = {
        value: leg
        for leg in legs
        for value in (*leg.graph.inputs, *leg.graph.outputs, *(v for node in leg.closes for v in shown[node]))
    }
    lasting = set(graph.outputs)
    for value, leg in last_use.items():
        if not (value.is_constant or value in lasting):
            leg.spent.append(value)
    return legs
