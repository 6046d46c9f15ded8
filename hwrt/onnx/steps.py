"""A model's nodes with their values numbered, and what is done with them: pruning, checking and running."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hwrt import HwrtError, InvalidInputError, Spec, bricks
from hwrt.onnx.operators import Operator
from hwrt.onnx.values import Memo, TooLargeToFold, Work, concatenate, remembered, reshape

Slot = int
Values = dict[Slot, Any]
Live = dict[Slot, tuple[str, ...]]
"""The values that only a run can give, each with the names of the first few inputs that it depends on."""

_MOST_NAMED = 3


class Body(NamedTuple):
    """The steps of a graph or a branch, and its outputs."""

    steps: list["Step"]
    outputs: tuple[Slot, ...]
    inputs: tuple[Slot, ...] = ()


@dataclass(eq=False, slots=True)
class Step:
    """One node, with numbers for its values."""

    label: str
    kind: str
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    operator: Operator | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    branches: tuple[Body, ...] = ()
    """Of an `If`: for false, and for true. Of a `Loop`: its body."""
    lacks: list[str] = field(default_factory=list)
    """What hwrt would need to run it."""
    memo: Memo = field(default_factory=dict)

    def __str__(self) -> str:
        return f"the node '{self.label}' ({self.kind})"


def prune(body: Body, needed: set[Slot]) -> None:
    """Drop the steps that no output depends on, and add all that the rest read to `needed`."""
    needed.update(body.outputs)
    kept = []
    for step in reversed(body.steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(slot for slot in step.inputs if slot is not None)
            for branch in step.branches:
                prune(branch, needed)
    body.steps[:] = reversed(kept)


def lacks_of(body: Body, needed: set[Slot], live: Live) -> Iterator[tuple[str, Step]]:
    """Yield what keeps each step from running. It fills `live` on the way."""
    for step in body.steps:
        yield from ((lack, step) for lack in step.lacks)
        if step.branches:
            yield from (_lacks_of_loop if step.kind == "Loop" else _lacks_of_if)(step, needed, live)
            continue
        read = list(step.inputs)
        if operator := step.operator:
            for at, name in operator.known.items():
                if at < len(read) and read[at] in live:
                    yield f"{step.kind} whose `{name}` depends on the inputs' values", step
            if operator.outputs and not needed.isdisjoint(step.outputs[operator.outputs :]):
                yield f"{step.kind} with more than {operator.outputs} of its outputs in use", step
            read = [slot for at, slot in enumerate(read) if at not in operator.like]
        _spread(live, read, step.outputs)


def _lacks_of_if(step: Step, needed: set[Slot], live: Live) -> Iterator[tuple[str, Step]]:
    if step.inputs[0] in live:
        yield "If on a condition that depends on the inputs' values", step
    for branch in step.branches:
        yield from lacks_of(branch, needed, live)
    for mine, *theirs in zip(step.outputs, *(branch.outputs for branch in step.branches), strict=True):
        _spread(live, [*step.inputs, *theirs], [mine])


def _lacks_of_loop(step: Step, needed: set[Slot], live: Live) -> Iterator[tuple[str, Step]]:
    [body] = step.branches
    carried = body.inputs[2:]
    for first, slot in zip(step.inputs[2:], carried, strict=True):
        _spread(live, [first], [slot])
    lacks = list(lacks_of(body, needed, live))
    if any(old not in live and new in live for old, new in zip(carried, body.outputs[1:], strict=False)):
        _spread(live, body.outputs, carried)  # In later rounds it may reach any of them.
        lacks = list(lacks_of(body, needed, live))
    yield from lacks
    if any(slot in live for slot in (*step.inputs[:2], body.outputs[0])):
        yield "Loop whose count of rounds depends on the inputs' values", step
    for at, (mine, its) in enumerate(zip(step.outputs, body.outputs[1:], strict=True)):
        _spread(live, [its, *carried[at : at + 1]], [mine])


def _spread(live: Live, sources: Iterable[Slot | None], targets: Iterable[Slot]) -> None:
    if names := _inputs_behind(live, sources):
        live.update(dict.fromkeys(targets, names))


def _inputs_behind(live: Live, slots: Iterable[Slot | None]) -> tuple[str, ...]:
    names = (name for slot in slots if slot is not None for name in live.get(slot, ()))
    return tuple(dict.fromkeys(names))[:_MOST_NAMED]


def label_indices(body: Body, live: Live) -> None:
    """A device reports an index out of range under its node's name, so that must say where it came from."""
    for step in body.steps:
        for branch in step.branches:
            label_indices(branch, live)
        indices = step.operator.indices if step.operator else ()
        if names := _inputs_behind(live, (step.inputs[at] for at in indices if at < len(step.inputs))):
            step.label += f"[{', '.join(f'input {name!r:.100}' for name in names)}]"


def fold(body: Body, values: Values, work: Work) -> None:
    """Replace the steps that follow from constants alone by their values. A branch may never be taken."""
    kept = []
    for step in body.steps:
        try:
            if step.branches or not all(slot is None or slot in values for slot in step.inputs):
                kept.append(step)
            else:
                _run(step, values, work)
        except TooLargeToFold:
            kept.append(step)
    body.steps[:] = kept


def run(body: Body, values: Values, work: Work) -> list[Any]:
    for step in body.steps:
        if step.kind == "Loop":
            values.update(zip(step.outputs, _unroll(step, values, work), strict=True))
        elif step.branches:
            branch = step.branches[bool(_known(step, values[step.inputs[0] or 0]))]
            values.update(zip(step.outputs, run(branch, values, work), strict=True))
        else:
            with bricks.scope(step.label):
                _run(step, values, work)
    return [values[slot] for slot in body.outputs]


def _unroll(step: Step, values: Values, work: Work) -> list[Any]:
    """Return the values that a `Loop` carries, as they end, and then those of each round, stacked."""
    [body], (most, condition, *carried) = step.branches, _operands(step, values)
    rounds, goes_on = list[list[Any]](), condition is None or _known(step, condition)
    while goes_on and (most is None or len(rounds) < _known(step, most)):
        work.step(len(body.outputs))
        values.update(zip(body.inputs, [np.array(len(rounds)), np.array(True), *carried], strict=True))
        again, *results = run(body, values, work)
        goes_on, carried = _known(step, again), results[: len(carried)]
        rounds.append(results[len(carried) :])
    with bricks.scope(step.label), _blaming(step, carried):
        bricks.require(rounds or len(step.outputs) == len(carried), "it runs no round, so it stacks nothing")
        stacks = ([reshape(x, (1, *x.shape)) for x in each] for each in zip(*rounds, strict=True))
        return [*carried, *(concatenate(stack, 0) for stack in stacks)]


def _known(step: Step, x: Any) -> Any:
    if not (isinstance(x, np.ndarray) and x.size == 1):
        raise InvalidInputError(f"{step} needs one known value, not {_shown(x)}")
    return x.item()


def _run(step: Step, values: Values, work: Work) -> None:
    operator, inputs = step.operator, _operands(step, values)
    assert operator is not None
    work.memo = step.memo
    with _blaming(step, inputs):
        work.step()
        for at, name in operator.known.items():
            if at < len(inputs) and isinstance(inputs[at], bricks.Symbol):
                raise InvalidInputError(f"its `{name}` is too large to be computed before the run")
        result = remembered(operator.function, *inputs, **step.attributes)
        results = result if isinstance(result, tuple) else (result,)
        if not operator.outputs and len(results) != len(step.outputs):
            raise InvalidInputError(f"it gives {len(results)} outputs, but names {len(step.outputs)}")
    values.update(zip(step.outputs, results, strict=False))


def _operands(step: Step, values: Values) -> list[Any]:
    return [None if slot is None else values[slot] for slot in step.inputs]


@contextmanager
def _blaming(step: Step, inputs: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except TooLargeToFold:
        raise
    except Exception as error:  # Whatever a damaged graph makes of an operator's operands.
        cause = error if isinstance(error, HwrtError) else f"{type(error).__name__}: {error}"
        raise InvalidInputError(f"{step} cannot take {_shown(inputs)}: {cause!s:.500}") from error


def _shown(x: Any) -> str:
    if isinstance(x, Sequence):
        return f"({', '.join([*map(_shown, x[:8]), *['…'] * (len(x) > 8)])})"
    if isinstance(x, np.ndarray):
        return str(x.tolist()) if 0 < x.size <= 8 and x.ndim < 2 else str(Spec.of(x))
    return "none" if x is None else str(x.spec)
