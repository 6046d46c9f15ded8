"""Cut a model into as few parts as its nodes' needs for values allow.

A body runs as host steps, part 0, more host steps, part 1, and so on. Each node goes to the earliest of
those that has its operands. What follows from shapes and constants alone belongs to no part: it is traced
again in each one that uses it, where it costs nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hwrt.onnx import scans
from hwrt.onnx.dependence import Dependence, reads_of
from hwrt.onnx.opaque_stage import OpaqueStage
from hwrt.onnx.ports import OpaquePort, Output, Port
from hwrt.onnx.stages import Alias, Branch, HostStep, Import, Loop, Part, Plan, Stage, Tracer
from hwrt.onnx.steps import OPAQUE_KIND, Body, Slot, Step, Values

_MOST_TRACED_BRANCHES = 3
"""A part is traced for each combination of the branches in it, so further ones run on their own."""
_MOST_SIZES_TOGETHER = 8
"""Sizes of 0 and 1 are fixed in a trace, so a part is traced for each combination of those. A detector may
have one size for each class. Beyond this many, independent steps are parts of their own, which the host
joins."""
_SHAPE_READERS = frozenset({"Shape", "Size"})
_SAME_TYPE = frozenset(
    {"Abs", "Add", "Ceil", "Concat", "Div", "Flatten", "Floor", "Identity", "Max", "Min", "Mod", "Mul", "Neg"}
    | {"Reshape", "Squeeze", "Sub", "Unsqueeze"}
)
_COMPARISONS = frozenset({"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or"})
_ARITHMETIC = _SAME_TYPE | _COMPARISONS | {"Cast"}
"""Operators whose operands are no larger than their result. So if a size comes from one, those are small."""
_WHOLE = (
    _COMPARISONS | _SHAPE_READERS | {"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "SequenceLength"}
)
_SELECTING = frozenset({"Gather", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Slice"})


class Cutter:
    """Makes the plan of a model, and of each branch and loop in it."""

    def __init__(
        self,
        body: Body,
        inputs: Mapping[Slot, Port | OpaquePort],
        constants: Values,
        dependence: Dependence,
        tracer: Tracer,
    ) -> None:
        self.constants, self.dependence, self.tracer = constants, dependence, tracer
        self.producers: dict[Slot, Step] = {}
        self.order: dict[Step, int] = {}
        self.floating = set[Slot]()
        """The values that any part can trace for itself."""
        self.whole = {slot for slot, port in inputs.items() if not port.dtype.is_float}
        """The values that are surely integers or booleans. Only those can be symbolic in a trace."""
        self.whole.update(
            slot for slot, x in constants.items() if isinstance(x, np.ndarray) and x.dtype.kind in "iub"
        )
        self.rounds = set[Slot]()
        """The round numbers of loops."""
        self.read_on_host = {x for step in self._surely_on_host(body) for x in reads_of(step)}
        self._body = body

    def cut(self, outputs: Sequence[Output]) -> Plan:
        return _Schedule(self, self._body).plan(outputs)

    def _surely_on_host(self, body: Body) -> Iterator[Step]:
        for step in body.steps:
            if step in self.dependence.staged or step.operator in scans.HOST_OPERATORS:
                yield step
                for branch in step.branches:
                    yield from self._surely_on_host(branch)
            elif step.operator and step.operator.on_host is not None and self.dependence.needed_by(step):
                yield step

    def note(self, step: Step) -> None:
        self.order[step] = len(self.order)
        self.producers.update(dict.fromkeys(step.outputs, step))
        if step.kind == "Cast":
            is_whole = step.attributes["to"].kind in "iub"
        else:
            is_whole = step.kind in _WHOLE or (
                step.kind in _SAME_TYPE | _SELECTING and step.inputs[0] in self.whole
            )
        if is_whole:
            self.whole.update(step.outputs)

    def is_foldable(self, step: Step) -> bool:
        """Whether a small result may be worked out while tracing, from operands that are passed as known.

        That must not turn a float that only decides an integer into part of the trace's key.
        """
        return step.kind in _SAME_TYPE or (
            step.kind in _ARITHMETIC and self.whole.issuperset((*reads_of(step), *step.outputs))
        )


@dataclass
class _Level:
    """A part, and the host's stages before it."""

    host: list[Stage] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    exports: dict[Slot, None] = field(default_factory=dict)
    ports: list[tuple[Output, Slot]] = field(default_factory=list)


class _Schedule:
    """Gives each step of one body its level. A value from outside the body is on the host at level 0."""

    def __init__(self, cutter: Cutter, body: Body) -> None:
        self._cutter, self._body = cutter, body
        self._levels = defaultdict[int, _Level](_Level)
        self._ready = Counter[Slot]()
        """The first part that can use each value."""
        self._known = Counter[Slot]()
        """The first part that can be traced with each live value."""
        self._own = set[Slot]()
        """The values that this body's parts make."""
        self._traced = set[Slot]()
        """Those, and the floating values of its steps. The host can have these only from a part."""
        self._traced_branches = Counter[int]()
        for step in body.steps:
            cutter.note(step)
            self._place(step)

    def plan(self, ports: Sequence[Output] = ()) -> Plan:
        """Return the stages. Outputs with `ports` come from parts, unless they are opaque."""
        outputs, levels = self._body.outputs, self._levels
        pairs = list(zip(ports, outputs, strict=False))
        held = [(port, slot) for port, slot in pairs if not isinstance(port, OpaquePort)]
        last = max((self._ready[slot] for _, slot in held), default=0)
        for port, slot in held:
            levels[self._ready[slot] if slot in self._own else last].ports.append((port, slot))
        self._export(
            results := [x for port, x in pairs if isinstance(port, OpaquePort)] if ports else outputs
        )
        stages: list[Stage] = []
        for at in range(max(levels, default=-1), -1, -1):  # A part tells the earlier ones what to export.
            for exports, own_ports in self._groups(at):
                stages.append(self._part(at, exports, own_ports, is_last=bool(own_ports) and not stages))
            stages += reversed(levels[at].host)
        return Plan(stages[::-1], results)

    def _place(self, step: Step) -> None:
        cutter, reads, needed = self._cutter, reads_of(step), self._cutter.dependence.needed_by(step)
        level = max([0, *(self._ready[x] for x in reads), *(self._known[x] for x in needed)])
        if self._runs_on_host(step, reads, needed, level):
            self._place_on_host(step)
            return
        if step.kind == "If" and needed:
            self._traced_branches[level] += 1
        (cutter.floating if self._floats(step, reads) else self._own).update(step.outputs)
        self._traced.update(step.outputs)
        self._levels[level].steps.append(step)
        known = level + 1
        if cutter.is_foldable(step):
            known = min(known, max([level, *(self._known[x] for x in reads if x in cutter.dependence.live)]))
        for slot in step.outputs:
            self._ready[slot], self._known[slot] = level, known

    def _runs_on_host(self, step: Step, reads: Sequence[Slot], needed: Sequence[Slot], level: int) -> bool:
        cutter = self._cutter
        for slot in cutter.dependence.sequences.intersection(reads):  # A part takes no sequence as an input.
            is_here = slot in self._own and self._ready[slot] == level
            if not (is_here or slot in cutter.floating or slot in cutter.constants):
                return True
        if step.branches or step.kind == OPAQUE_KIND:
            is_full = bool(needed) and self._traced_branches[level] >= _MOST_TRACED_BRANCHES
            return is_full or step in cutter.dependence.staged
        assert step.operator is not None
        if step.kind == "Identity":
            return self._is_from_host(reads[0])
        if step.operator in scans.HOST_OPERATORS:
            return True
        if step.kind == "Gather":  # With its row as the input, a loop's body is the same for any length.
            return step.inputs[1] in cutter.rounds and self._is_from_host(reads[0])
        if step.kind == "SplitToSequence" and not cutter.read_on_host.isdisjoint(step.outputs):
            return True  # A trace would fix the count of its pieces.
        if step.kind == "Concat":
            return len(cutter.dependence.sized.intersection(reads)) > _MOST_SIZES_TOGETHER
        if step.kind == "Range":  # A float that is not whole would need a trace for each value.
            return bool(needed) and cutter.whole.isdisjoint(reads) and cutter.floating.isdisjoint(reads)
        return bool(needed) and step.operator.on_host is not None

    def _place_on_host(self, step: Step) -> None:
        stage = self._host_stage(step)
        level = max([0, *(self._ready[x] + (x in self._traced) for x in stage.reads)])
        self._export(stage.reads)
        self._levels[level].host.append(stage)
        for slot in step.outputs:
            self._ready[slot] = self._known[slot] = level

    def _host_stage(self, step: Step) -> Stage:
        cutter = self._cutter
        if step.kind == "If":
            return Branch(step, [_Schedule(cutter, body).plan() for body in step.branches])
        if step.kind == "Loop":
            [body] = step.branches
            cutter.rounds.add(body.inputs[0])
            cutter.whole.update(body.inputs[:2])
            return Loop(step, _Schedule(cutter, body).plan(), cutter.constants)
        if step.kind == OPAQUE_KIND:
            return OpaqueStage(step, cutter.tracer.__name__)
        if step.kind == "Identity":
            return Alias(step)
        return HostStep(replace(step, operator=scans.ROW) if step.kind == "Gather" else step)

    def _is_from_host(self, slot: Slot) -> bool:
        return not (slot in self._own or slot in self._cutter.floating or slot in self._cutter.constants)

    def _floats(self, step: Step, reads: Sequence[Slot]) -> bool:
        cutter, dependence = self._cutter, self._cutter.dependence
        if not dependence.live.keys().isdisjoint(step.outputs):
            return False
        fixed = [slot for slot in reads if not (slot in cutter.floating or slot in cutter.constants)]
        if step.kind in _SHAPE_READERS:  # Passing a shape on is cheaper than passing the array that has it.
            return self._own.isdisjoint(fixed)
        if step.branches:
            return dependence.live.keys().isdisjoint(fixed) and dependence.sequences.isdisjoint(fixed)
        return dependence.sequences.isdisjoint(fixed)

    def _export(self, slots: Iterable[Slot]) -> None:
        """Have the parts give these values to the host."""
        for slot in slots:
            if slot in self._traced:
                self._levels[self._ready[slot]].exports[slot] = None

    def _groups(self, level: int) -> list[tuple[list[Slot], list[tuple[Output, Slot]]]]:
        """Return the exports and the ports of each part of a level. One with ports comes first."""
        at, constants = self._levels[level], self._cutter.constants
        exports = list(at.exports)
        if sum(isinstance(stage, HostStep) for stage in at.host) <= _MOST_SIZES_TOGETHER:
            return [(exports, at.ports)] if exports or at.ports else []
        leaders: dict[Slot | None, Slot | None] = {}

        def leader(slot: Slot | None) -> Slot | None:
            while (above := leaders.setdefault(slot, slot)) != slot:
                leaders[slot], slot = leaders[above], above
            return slot

        for step in at.steps:
            operands = (x for x in reads_of(step) if self._ready[x] == level and x not in constants)
            for slot in (*operands, *step.outputs):
                leaders[leader(slot)] = leader(step.outputs[0])
        for _, slot in at.ports:
            leaders[leader(slot)] = leader(None)
        groups: dict[Slot | None, list[Slot]] = {leader(None): []} if at.ports else {}
        for slot in exports:
            groups.setdefault(leader(slot), []).append(slot)
        return [(slots, at.ports if first == leader(None) else []) for first, slots in groups.items()]

    def _part(
        self, level: int, exports: list[Slot], ports: Sequence[tuple[Output, Slot]], is_last: bool
    ) -> Part:
        cutter = self._cutter
        steps, imports = set[Step](), dict[Slot, Import]()
        waiting = [(slot, Import.ARRAY) for slot in (*exports, *(slot for _, slot in ports))]
        seen = set[tuple[Slot, Import]]()
        while waiting:
            slot, how = wanted = waiting.pop()
            if wanted in seen or slot in cutter.constants:
                continue
            seen.add(wanted)
            if slot in cutter.floating or (slot in self._own and self._ready[slot] == level):
                steps.add(step := cutter.producers[slot])
                waiting += self._operands(step, how)
            else:
                imports[slot] = max(how, imports.get(slot, how))
        for slot in list(imports):  # A shape need not be passed beside the array that has it.
            reader = cutter.producers.get(slot)
            if reader and reader.kind in _SHAPE_READERS and reader.inputs[0] in imports:
                steps.add(reader)
                del imports[slot]
        self._export(imports)
        ordered = sorted(steps, key=lambda step: cutter.order[step])
        return Part(cutter.tracer, ordered, imports, exports, ports, is_last)

    def _operands(self, step: Step, result: Import) -> Iterator[tuple[Slot, Import]]:
        """Yield what a step reads, and how much the trace must know of it to know so much of its result."""
        dependence, operator = self._cutter.dependence, step.operator
        needed = dependence.needed_by(step)
        seen = {x for at, x in enumerate(step.inputs) if operator and at in operator.known}
        used = {x for at, x in enumerate(step.inputs) if operator and at not in operator.like}
        for slot in reads_of(step):
            if slot in dependence.live:
                yield slot, Import.KNOWN if slot in needed or result is Import.KNOWN else Import.ARRAY
            elif step.branches or slot in seen or (slot in used and result is not Import.ARRAY):
                yield slot, Import.KNOWN_IF_SMALL
            else:
                yield slot, Import.ARRAY
