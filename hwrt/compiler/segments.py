"""Split a plan into per-device segments, with extra splits where a hook needs an intermediate value."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hwrt.devices.sources import Source
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.fusion import fuse_segment
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import split
from hwrt.hardware.types import Feature
from hwrt.values.dtypes import Array
from hwrt.values.sizes import as_examples

_MOST_EXPOSED_BYTES = 32 << 20
"""A segment ends once it keeps this many bytes of intermediate values for a hook."""


@dataclass(frozen=True, eq=False)
class Instrumentation:
    """What a run must expose beyond its outputs. An instrumented run uses separately linked segments."""

    nodes: Mapping[Node, bool] = field(default_factory=dict)
    """The nodes whose outputs are wanted, and for each whether its inputs are wanted too."""
    is_timed: bool = False
    """Whether each node's time is wanted."""


NO_INSTRUMENTATION = Instrumentation()


class Segment(NamedTuple):
    """Neighbouring nodes that are linked and launched together, on one device."""

    supervisor: DeviceSupervisor
    graph: Graph
    read_before: list[Node]
    """Exposed nodes that begin here and use a tensor that the graph writes. Their inputs are copied first."""
    exposed: list[Node]
    """Exposed nodes that end here."""
    expiring: list[Value]
    """The values that no later segment, hook or caller needs."""
    origins: Array
    """For each node, the index of the traced node that it belongs to."""
    references: Source | None
    """The users' own references that it calls, if its device can go on beside a slow one."""


def spans_of(placed: Sequence[tuple[str, Node]]) -> dict[Node, range]:
    """Return the indices of each placed node, and of the parts of each traced node, ordered by their ends."""
    spans: dict[Node, range] = {}
    for position, (_, node) in enumerate(placed):
        whole = spans.pop(node.origin, range(position, 0))
        spans[node] = range(position, position + 1)
        spans[node.origin] = range(whole.start, position + 1)
    return spans


def segments_of(
    graph: Graph,
    placed: Sequence[tuple[str, Node]],
    devices: Mapping[str, DeviceSupervisor],
    instrumentation: Instrumentation,
    may_fuse: bool,
    subgraphs: Sequence[Hashable] = (),
) -> list[Segment]:
    """`subgraphs` has a key for each node, if a device has claimed them in groups."""
    spans, nodes, wanted = spans_of(placed), [node for _, node in placed], instrumentation.nodes
    exposed = {
        node: (*node.outputs, *(node.inputs if wanted[node] or node.written else ()))
        for node in spans
        if node in wanted
    }
    stateful = {node for node, values in exposed.items() if not graph.written.isdisjoint(values)}
    borders = {at for node in stateful for at in (spans[node].start, spans[node].stop)}
    sizes = (sum(value.spec.nbytes for value in node.outputs) for node in exposed)
    batches = [total // _MOST_EXPOSED_BYTES for total in accumulate(sizes)]
    steps = zip(exposed, batches, [0, *batches], strict=False)
    borders |= {spans[node].stop for node, batch, before in steps if batch > before}
    borders |= {at for at in range(1, len(subgraphs)) if subgraphs[at] != subgraphs[at - 1]}
    if instrumentation.is_timed:  # A device that cannot time its nodes gets them one at a time.
        borders |= {spans[node.origin].start for id, node in placed if not devices[id].has(Feature.TIMED)}

    kept = {value for values in exposed.values() for value in values}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    segments, segment_at = [], []
    for id, part in split(graph, placed, {nodes[at] for at in borders if at < len(nodes)}, kept):
        device = devices[id]
        linked = _fused_for(device, part) if may_fuse and device.has(Feature.FUSES) else part
        origins = np.array([positions[node.origin] for node in linked.nodes], np.intp)
        can_detach = device.driver_device is not None and device.has(Feature.REENTRANT)
        references = device.references_in(part.nodes) if can_detach else None
        segments.append(Segment(device, linked, [], [], [], origins, references))
        segment_at += [segments[-1]] * len(part.nodes)
    for node in exposed:
        segment_at[spans[node].start].read_before.extend([node] * (node in stateful))
        segment_at[spans[node].stop - 1].exposed.append(node)
    last_use = {
        value: each
        for each in segments
        for value in (*each.graph.inputs, *each.graph.outputs, *(v for n in each.exposed for v in exposed[n]))
    }
    returned = set(graph.outputs)
    for value, segment in last_use.items():
        if not (value.is_constant or value in returned):
            segment.expiring.append(value)
    return segments


def _fused_for(device: DeviceSupervisor, part: Graph) -> Graph:
    """Fuse what the device has a kernel for, but no brick that a plugin has given it another kernel for."""
    extras = device.driver_device.extra_operations if device.driver_device else ()
    answers: dict[Hashable, bool] = {}

    def takes(node: Node) -> bool:
        """Ask once for all the layers of a model."""
        kind = node.brick, node.input_specs, *(value.is_constant for value in node.inputs)
        with as_examples():
            if (answer := answers.get(kind)) is None:
                answer = answers[kind] = device.supports(node) is None
        return answer

    return fuse_segment(part, lambda node: type(node.brick).__name__ in extras, takes)
