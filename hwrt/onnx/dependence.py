"""Find which values of a model depend on those of its inputs, and which nodes need to see such a value."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from hwrt.bricks import give_way
from hwrt.onnx.limits import MAX_UNROLLED_ROUNDS, MAX_UNROLLED_STEPS
from hwrt.onnx.steps import OPAQUE_KIND, Body, Slot, Step, Values

_MOST_NAMED = 3
_SEARCHES = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
"""Operators that read a whole array to find their size. In a trace, that would fix the array's own sizes."""


class Dependence:
    """What is known of each value before any shape is. It sets `Step.is_bounded` on the way."""

    def __init__(self, body: Body, inputs: Mapping[Slot, str | None], constants: Values) -> None:
        """`inputs` has the name of each input, or `None` for one that the caller does not give."""
        self.live: dict[Slot, tuple[str, ...]] = {
            slot: () if name is None else (name,) for slot, name in inputs.items()
        }
        """The values that only a run can give, each with the first few inputs that it depends on."""
        self.sequences = {slot for slot, value in constants.items() if isinstance(value, list)}
        self.staged = set[Step]()
        """The opaque steps, and the branches and loops whose bodies are programs of their own."""
        self.sized = set[Slot]()
        """The values whose sizes follow from values."""
        self._constants = constants
        self.needs_values = self._visit(body)
        """Whether a size, a branch or a count of rounds has to be found during the run."""

    def label_indices(self, body: Body) -> None:
        """A device reports an index out of range under its node's name, which must then name its source."""
        for step in body.steps:
            give_way()
            for branch in step.branches:
                self.label_indices(branch)
            indices = step.operator.indices if step.operator else ()
            if names := self._inputs_behind(step.inputs[at] for at in indices if at < len(step.inputs)):
                step.label += f"[{', '.join(f'input {name!r:.100}' for name in names)}]"

    def needed_by(self, step: Step) -> list[Slot]:
        """Return the values that a step must see, and that a trace would not have."""
        positions = step.operator.known if step.operator else [0] * (step.kind == "If")
        slots = (step.inputs[at] for at in positions if at < len(step.inputs))
        if step.kind in _SEARCHES:
            return [slot for slot in slots if slot is not None and slot not in self._constants]
        return [slot for slot in slots if slot is not None and slot in self.live]

    def _visit(self, body: Body) -> bool:
        """Follow the values through a body, and return whether any of its steps needs one."""
        visit = {"If": self._visit_if, "Loop": self._visit_loop, OPAQUE_KIND: self._visit_opaque}
        return sum(visit.get(step.kind, self._visit_node)(step) for step in body.steps) > 0

    def _visit_node(self, step: Step) -> bool:
        assert step.operator is not None
        self._spread([x for at, x in enumerate(step.inputs) if at not in step.operator.like], step.outputs)
        needs_value = bool(self.needed_by(step))
        if needs_value:
            self.live.update(dict.fromkeys(step.outputs, self._inputs_behind(step.inputs)))
        if needs_value or not self.sized.isdisjoint(step.inputs):
            step.is_bounded = True
            self.sized.update(step.outputs)
        if step.operator.gives_sequence or (step.kind == "Identity" and step.inputs[0] in self.sequences):
            self.sequences.update(step.outputs)
        return needs_value

    def _visit_opaque(self, step: Step) -> bool:
        self.staged.add(step)
        self.live.update(dict.fromkeys(step.outputs, self._inputs_behind(step.inputs)))
        self.sized.update(step.outputs)
        return True

    def _visit_if(self, step: Step) -> bool:
        if sum(map(self._visit, step.branches)):
            self.staged.add(step)
        for mine, *theirs in zip(step.outputs, *(branch.outputs for branch in step.branches), strict=True):
            self._spread(step.inputs, [mine])
            self._pass(theirs, mine)
        return step in self.staged or step.inputs[0] in self.live

    def _visit_loop(self, step: Step) -> bool:
        [body] = step.branches
        carried, results = body.inputs[2:], body.outputs[1:]
        for first, slot in zip(step.inputs[2:], carried, strict=True):
            self._pass([first], slot)
        if step not in self.staged and not self._may_unroll(step):
            self.staged.add(step)
        if step in self.staged:
            sources = [*step.inputs, *free_slots(body)]
            self.live.update(dict.fromkeys(body.inputs, self._inputs_behind(sources)))
            self.sized.update(carried)  # They may grow with each round.
            self._visit(body)
            self.live.update(dict.fromkeys(step.outputs, self._inputs_behind(sources)))
            self.sized.update(step.outputs)
        for at, (mine, its) in enumerate(zip(step.outputs, results, strict=True)):
            self._pass([its, *carried[at : at + 1]], mine)
        return step in self.staged

    def _may_unroll(self, step: Step) -> bool:
        """Whether a loop has a few rounds that the file fixes, and needs no value in them."""
        [body] = step.branches
        if self._unrolled_size(step) > MAX_UNROLLED_STEPS:
            return False
        carried, needs_value = body.inputs[2:], self._visit(body)
        pairs = zip(carried, body.outputs[1:], strict=False)
        if any(old not in self.live and new in self.live for old, new in pairs):
            self._spread(body.outputs, carried)  # In later rounds it may reach any of them.
            needs_value = self._visit(body)
        return not (needs_value or step.inputs[1] in self.live or body.outputs[0] in self.live)

    def _unrolled_size(self, step: Step) -> float:
        inner = 1 + sum(self._unrolled_size(each) for body in step.branches for each in body.steps)
        if step.kind != "Loop":
            return inner
        count = None if step.inputs[0] is None else self._constants.get(step.inputs[0])
        rounds = count.item() if isinstance(count, np.ndarray) and count.size == 1 else math.inf
        return inner * max(rounds, 1) if rounds <= MAX_UNROLLED_ROUNDS else math.inf

    def _pass(self, sources: Sequence[Slot | None], target: Slot) -> None:
        """Note that `target` is one of `sources`."""
        self._spread(sources, [target])
        for kind in (self.sized, self.sequences):
            if not kind.isdisjoint(sources):
                kind.add(target)

    def _spread(self, sources: Sequence[Slot | None], targets: Iterable[Slot]) -> None:
        if any(slot in self.live for slot in sources):
            self.live.update(dict.fromkeys(targets, self._inputs_behind(sources)))

    def _inputs_behind(self, slots: Iterable[Slot | None]) -> tuple[str, ...]:
        names = (name for slot in slots if slot is not None for name in self.live.get(slot, ()))
        return tuple(dict.fromkeys(names))[:_MOST_NAMED]


def reads_of(step: Step) -> list[Slot]:
    """Return the values that a step reads, with those that its branches take from around it."""
    inputs = [slot for slot in step.inputs if slot is not None]
    return [*dict.fromkeys([*inputs, *(x for body in step.branches for x in free_slots(body))])]


def free_slots(body: Body) -> Iterator[Slot]:
    """Yield the values that a body reads and does not make."""
    own = {*body.inputs, *(slot for step in body.steps for slot in step.outputs)}
    read = (*(slot for step in body.steps for slot in reads_of(step)), *body.outputs)
    return (slot for slot in read if slot not in own)
