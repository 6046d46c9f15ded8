"""The run hook that has runs mark route records, and that counts their rows on the host."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hwrt import Run, RunHook, RunListener, Tensor
from hwrt.bricks import TopKRouter
from hwrt.graph import Graph, Node
from hwrt.hardware import RouteMarks
from hwrt.values.route_record import RecordLayout

Labels = tuple[Sequence[str], Sequence[int]]
"""The request and the position of each row."""

row_labels = ContextVar[Labels | None]("hwrt row labels", default=None)


class RowBatch(NamedTuple):
    """The rows that one run took through one routing node."""

    step: int
    rows: int
    labels: Labels | None


@dataclass(eq=False)
class Tally:
    """What the host knows of one window. The devices' records are checked against it."""

    rows: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The count of rows, by device and node."""
    batches: dict[tuple[str, str], list[RowBatch]] = field(default_factory=dict)
    """The same rows run by run, as far as the trace has room."""
    is_spoiled: bool = False
    """Whether a run went unrecorded, or failed after it had started."""


class _Targets(NamedTuple):
    """What a launch of one segment marks."""

    marks: RouteMarks | None
    nodes: Sequence[Node]
    is_complete: bool
    """Whether those are all of the segment's routing nodes."""


class RecordingHook(RunHook):
    """Holds the records of some work's routing nodes: one tensor on each device, all with one layout.

    Runs count as reading those tensors and a reader locks them, so no run is split between two windows.
    """

    def __init__(self, layout: RecordLayout, records: Mapping[str, Tensor]) -> None:
        self.layout, self.records, self.tensors = layout, records, frozenset(records.values())
        self.tally, self.steps = Tally(), 0
        self._targets = WeakKeyDictionary[Graph, _Targets]()

    def before_run(self, run: Run) -> None:
        run.listeners = (*run.listeners, _RecordedRun(self))

    def targets(self, device_id: str, graph: Graph) -> _Targets:
        if (known := self._targets.get(graph)) is not None:
            return known
        record, routers = self.records.get(device_id), self.layout.routers
        found = [node for node in graph.nodes if isinstance(node.brick, TopKRouter) and not node.part_of]
        nodes = [x for x in found if record and x.name in routers and routers[x.name][:2] == shape_of(x)]
        offsets = {node.name: self.layout.offsets[node.name] for node in nodes}
        marks = RouteMarks(record.memory, offsets) if record and nodes else None
        return self._targets.setdefault(graph, _Targets(marks, nodes, len(nodes) == len(found)))


def shape_of(node: Node) -> tuple[int, int]:
    """Return a routing node's count of experts, and its k."""
    return node.input_specs[0].shape[1], node.outputs[0].spec.shape[1]


class _RecordedRun(RunListener):
    def __init__(self, hook: RecordingHook) -> None:
        self._hook, self._labels = hook, row_labels.get() if hook.layout.capacity else None
        self._step: int | None = None
        self._launch: tuple[str, _Targets, Mapping[str, int]] | None = None

    def before_launch(self, run: Run, device_id: str, graph: Graph) -> RouteMarks | None:
        targets = self._hook.targets(device_id, graph)
        self._launch = device_id, targets, run.inputs.layout.rows
        return targets.marks

    def on_launch_started(self) -> None:
        if self._launch is None:  # It is a retry. If the first try marked anything, the tally will differ.
            return
        (device_id, targets, rows), self._launch = self._launch, None
        hook, tally = self._hook, self._hook.tally
        if self._step is None:
            self._step, hook.steps = hook.steps, hook.steps + 1
        if not targets.is_complete:
            tally.is_spoiled = True
        for node in targets.nodes:
            key, spec = (device_id, node.name), node.input_specs[0]
            count = rows[spec.ragged] if spec.ragged else spec.shape[0]
            if count and tally.rows[key] < hook.layout.capacity:
                tally.batches.setdefault(key, []).append(RowBatch(self._step, count, self._labels))
            tally.rows[key] += count

    def on_failure(self) -> None:
        """Spoil the window if the run had started.

        Some of the run's marks may be missing, or be made again by another attempt.
        """
        if self._step is not None:
            self._hook.tally.is_spoiled = True
