"""A model's nodes with their values numbered, and what is done with them: pruning, checking and running."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hwrt import HwrtError, InvalidInputError, Spec, bricks
from hwrt.onnx.operators import Operator
from hwrt.onnx.values import Memo, TooLargeToFold, Work, remembered

Slot = int
Values = dict[Slot, Any]


class Body(NamedTuple):
    steps: list["Step"]
    outputs: tuple[Slot, ...]


@dataclass(eq=False, slots=True)
class Step:
    label: str
    kind: str
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    operator: Operator | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    branches: tuple[Body, ...] = ()
    """Of an `If`: for false, and for true."""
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


def lacks_of(body: Body, needed: set[Slot], live: set[Slot]) -> Iterator[tuple[str, Step]]:
    """What keeps each step from running. `live` gathers the values that only a run can give."""
    for step in body.steps:
        yield from ((lack, step) for lack in step.lacks)
        is_live = any(slot in live for slot in step.inputs)
        if step.branches and is_live:
            yield "If on a condition that depends on the inputs' values", step
        for branch in step.branches:
            yield from lacks_of(branch, needed, live)
            live.update(mine for mine, its in zip(step.outputs, branch.outputs, strict=True) if its in live)
        if operator := step.operator:
            for at, name in operator.known.items():
                if live.intersection(step.inputs[at : at + 1]):
                    yield f"{step.kind} whose `{name}` depends on the inputs' values", step
            if operator.outputs and not needed.isdisjoint(step.outputs[operator.outputs :]):
                yield f"{step.kind} with more than {operator.outputs} of its outputs in use", step
            is_live = any(slot in live for at, slot in enumerate(step.inputs) if at not in operator.like)
        if is_live:
            live.update(step.outputs)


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
        with bricks.scope(step.label):
            if step.branches:
                condition = values[step.inputs[0] or 0]
                if not (isinstance(condition, np.ndarray) and condition.size == 1):
                    raise InvalidInputError(f"{step} needs one known truth value, not {_shown(condition)}")
            else:
                _run(step, values, work)
        if step.branches:
            values.update(zip(step.outputs, run(step.branches[bool(condition)], values, work), strict=True))
    return [values[slot] for slot in body.outputs]


def _run(step: Step, values: Values, work: Work) -> None:
    operator, inputs = step.operator, [None if slot is None else values[slot] for slot in step.inputs]
    assert operator is not None
    work.memo = step.memo
    try:
        work.step()
        for at, name in operator.known.items():
            if at < len(inputs) and isinstance(inputs[at], bricks.Symbol):
                raise InvalidInputError(f"its `{name}` is too large to be computed before the run")
        result = remembered(operator.function, *inputs, **step.attributes)
        results = result if isinstance(result, tuple) else (result,)
        if not operator.outputs and len(results) != len(step.outputs):
            raise InvalidInputError(f"it gives {len(results)} outputs, but names {len(step.outputs)}")
    except TooLargeToFold:
        raise
    except Exception as error:  # Whatever a damaged graph makes of an operator's operands.
        cause = error if isinstance(error, HwrtError) else f"{type(error).__name__}: {error}"
        raise InvalidInputError(f"{step} cannot take {_shown(inputs)}: {cause!s:.500}") from error
    values.update(zip(step.outputs, results, strict=False))


def _shown(x: Any) -> str:
    if isinstance(x, Sequence):
        return f"({', '.join([*map(_shown, x[:8]), *['…'] * (len(x) > 8)])})"
    if isinstance(x, np.ndarray):
        return str(x.tolist()) if 0 < x.size <= 8 and x.ndim < 2 else str(Spec.of(x))
    return "none" if x is None else str(x.spec)
