"""What runs do while their routes are recorded. `hwrt.routes` arms, reads and disarms."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hwrt.bricks.experts import TopKRouter
from hwrt.graph.graph import Graph, Node
from hwrt.hardware.records import RouteMarks
from hwrt.runtime.claims import NOTHING, Claim, Claims
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.route_record import RecordLayout

Labels = tuple[Sequence[str], Sequence[int]]
"""The request and the position of each row."""

row_labels = ContextVar[Labels | None]("hwrt row labels", default=None)


@dataclass(frozen=True, eq=False)
class Subject:
    """One program, and the brick or function that it was traced from."""

    work: Callable[..., object]

    @cached_property
    def likeness(self) -> Hashable:
        """Equal values are the same work. What can change, or holds arrays, is only like itself."""
        try:
            hash(self.work)
        except TypeError:
            return id(self.work)
        return self.work


class Passage(NamedTuple):
    """The rows that one run took through one routing node."""

    step: int
    rows: int
    labels: Labels | None


@dataclass(eq=False)
class Tally:
    """What the host knows of one window, against which the devices' records are checked."""

    rows: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By device and node."""
    passages: dict[tuple[str, str], list[Passage]] = field(default_factory=dict)
    """As far as the trace has room."""
    is_spoiled: bool = False
    """Whether a run went unrecorded, or failed after it had started."""


class _Aim(NamedTuple):
    marks: RouteMarks | None
    nodes: Sequence[Node]
    is_complete: bool


class Marking:
    """The records of one subject's routing nodes: one tensor on each device, with one layout.

    Runs share a claim on them, and a reader has it alone, so that no run is split between two windows.
    """

    def __init__(
        self, subject: Subject, is_whole_work: bool, layout: RecordLayout, records: Mapping[str, Tensor]
    ) -> None:
        self.subject, self.layout, self.records = subject, layout, records
        self.tally, self.steps = Tally(), 0
        self._is_whole_work = is_whole_work
        self._claims, self._tensors = Claims(), frozenset(records.values())
        self._aims = Lru[Graph, _Aim](64)

    def covers(self, subject: Subject) -> bool:
        """A program's marking covers that program. That of a brick or a function covers all made of it."""
        return subject is self.subject or (self._is_whole_work and subject.likeness == self.subject.likeness)

    def claim(self, alone: bool) -> Claim:
        return self._claims.claim(self._tensors, self._tensors if alone else NOTHING)

    def aim(self, device_id: str, graph: Graph) -> _Aim:
        if (known := self._aims.use(graph)) is not None:
            return known
        record, routers = self.records.get(device_id), self.layout.routers
        found = [node for node in graph.nodes if isinstance(node.brick, TopKRouter) and not node.part_of]
        nodes = [
            node
            for node in found
            if record and node.name in routers and routers[node.name][:2] == shape_of(node)
        ]
        offsets = {node.name: self.layout.offsets[node.name] for node in nodes}
        marks = RouteMarks(record.memory, offsets) if record and nodes else None
        return self._aims.keep(graph, _Aim(marks, nodes, len(nodes) == len(found)))


def shape_of(node: Node) -> tuple[int, int]:
    """A routing node's count of experts, and its k."""
    return node.input_specs[0].shape[1], node.outputs[0].spec.shape[1]


class MarkedRun:
    """One call under a marking. Making it takes its place among the readers of the records."""

    def __init__(self, marking: Marking) -> None:
        self.marking, self.claim = marking, marking.claim(alone=False)
        self._labels = row_labels.get() if marking.layout.capacity else None
        self._step: int | None = None

    def launching(
        self, device_id: str, graph: Graph, rows: Mapping[str, int], on_start: Callable[[], None]
    ) -> tuple[RouteMarks | None, Callable[[], None]]:
        """What a leg is to mark, and an `on_start` that also tallies its rows, on the device's thread."""
        marking, has_started = self.marking, False
        aim = marking.aim(device_id, graph)

        def start() -> None:
            nonlocal has_started
            on_start()
            if has_started:  # Memory was made for a second try. If the first marked, the tally will differ.
                return
            has_started, tally = True, marking.tally
            if self._step is None:
                self._step, marking.steps = marking.steps, marking.steps + 1
            if not aim.is_complete:
                tally.is_spoiled = True
            for node in aim.nodes:
                key, spec = (device_id, node.name), node.input_specs[0]
                count = rows[spec.ragged] if spec.ragged else spec.shape[0]
                if count and tally.rows[key] < marking.layout.capacity:
                    tally.passages.setdefault(key, []).append(Passage(self._step, count, self._labels))
                tally.rows[key] += count

        return aim.marks, start

    def note_failure(self) -> None:
        """Some of its marks may be missing, or be made again by another try."""
        if self._step is not None:
            self.marking.tally.is_spoiled = True


class Markings:
    """All that is armed in one runtime."""

    def __init__(self) -> None:
        self.armed: list[Marking] = []
        self.capturing: list[Subject] = []

    def covering(self, subject: Subject) -> Marking | None:
        return next((each for each in self.armed if each.covers(subject)), None) if self.armed else None

    def join(self, subject: Subject) -> MarkedRun | None:
        marking = self.covering(subject)
        return MarkedRun(marking) if marking else None
