"""A model's nodes with their values numbered, and what is done with them: pruning, checking and running."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hwrt import Array, HwrtError, InvalidInputError, Spec, bricks
from hwrt.onnx.limits import MAX_VALUE_BYTES
from hwrt.onnx.operators import Operator
from hwrt.onnx.size_rules import apply_operator, on_host
from hwrt.onnx.sized import Sized
from hwrt.onnx.values import SMALL, Memo, TooLargeToFold, Work, concatenate, dtype_of, reshape

Slot = int
OPAQUE_KIND = "opaque"
"""The kind of a step that stands for a group of opaque nodes."""
Values = dict[Slot, Any]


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
    stacks: tuple[Spec | None, ...] = ()
    """Of a `Loop`: a row of each output that it stacks, as far as its body declares that."""
    is_bounded: bool = False
    """Whether values decide the sizes of its results, which are then held to a limit."""
    memo: Memo = field(default_factory=dict)
    position: int | None = None
    """That of its node in the file's graph, if it is at the top level."""
    foreign: Callable[[Any], Any] | None = None
    """Traces it as one brick that a backend may run, or else returns `None`."""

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


def lacks_of(body: Body, needed: set[Slot]) -> Iterator[tuple[str, Step]]:
    """Yield what keeps each step from running."""
    for step in body.steps:
        yield from ((lack, step) for lack in step.lacks)
        for branch in step.branches:
            yield from lacks_of(branch, needed)
        given = step.operator and step.operator.outputs
        if given and not needed.isdisjoint(step.outputs[given:]):
            yield f"{step.kind} with more than {given} of its outputs in use", step


def all_inputs(step: Step) -> Iterator[Slot | None]:
    """Yield what a step reads, and all that its branches read or give."""
    yield from step.inputs
    for branch in step.branches:
        yield from branch.outputs
        for inner in branch.steps:
            yield from all_inputs(inner)


def fold(body: Body, values: Values, work: Work) -> None:
    """Replace the steps that follow from constants alone by their values."""
    _fold(body, values, work, {}, is_sure_to_run=True)


def _fold(body: Body, values: Values, work: Work, done: dict[Hashable, Step], is_sure_to_run: bool) -> None:
    """Steps that are alike share their results, so that two branches hold one copy of a converted weight."""
    kept = []
    for step in body.steps:
        for branch in step.branches:
            _fold(branch, values, work, done, is_sure_to_run=False)
        is_known = all(slot is None or slot in values for slot in step.inputs)
        if step.branches or step.kind == OPAQUE_KIND or not is_known:
            kept.append(step)
            continue
        arguments = (*_operands(step, values), *step.attributes.values())
        key = (step.operator, len(step.outputs), *step.attributes, *map(_identity, arguments))
        try:
            if twin := done.get(key):
                values.update(
                    (x, values[y]) for x, y in zip(step.outputs, twin.outputs, strict=True) if y in values
                )
            else:
                _run(step, values, work)
                done[key] = step
        except TooLargeToFold:
            kept.append(step)
        except InvalidInputError:
            if is_sure_to_run:
                raise
            kept.append(step)
    body.steps[:] = kept


def _identity(x: Any) -> Hashable:
    if isinstance(x, np.ndarray) and x.size <= SMALL:
        return x.tobytes(), x.dtype, x.shape
    return id(x) if isinstance(x, np.ndarray | list) else repr(x)


def run(body: Body, values: Values, work: Work) -> list[Any]:
    for step in body.steps:
        if step.kind == "Loop":
            values.update(zip(step.outputs, _unroll(step, values, work), strict=True))
        elif step.branches:
            branch = step.branches[bool(one_value(step, values[step.inputs[0] or 0]))]
            values.update(zip(step.outputs, run(branch, values, work), strict=True))
        else:
            with bricks.scope(step.label):
                _run(step, values, work)
            if step.is_bounded:
                _require_bounded(step, values)
    return [values[slot] for slot in body.outputs]


def _unroll(step: Step, values: Values, work: Work) -> list[Any]:
    """Return the values that a `Loop` carries, as they end, and then those of each round, stacked."""
    [body], (most, condition, *carried) = step.branches, _operands(step, values)
    rounds, goes_on = list[list[Any]](), condition is None or one_value(step, condition)
    while goes_on and (most is None or len(rounds) < one_value(step, most)):
        work.step(len(body.outputs))
        values.update(zip(body.inputs, [np.array(len(rounds)), np.array(True), *carried], strict=True))
        again, *results = run(body, values, work)
        goes_on, carried = one_value(step, again), results[: len(carried)]
        rounds.append(results[len(carried) :])
    with bricks.scope(step.label), blaming(step, carried):
        if not rounds:
            return [
                *carried,
                *(stack_without_rounds(step, at) for at in range(len(step.outputs) - len(carried))),
            ]
        stacks = ([reshape(x, (1, *x.shape)) for x in each] for each in zip(*rounds, strict=True))
        return [*carried, *(concatenate(stack, 0) for stack in stacks)]


def stack_without_rounds(loop: Step, at: int) -> Array:
    row = loop.stacks[at] if at < len(loop.stacks) else None
    if row is None:
        raise InvalidInputError("it runs no round, and its body declares no type for what it stacks")
    return np.zeros((0, *row.shape), row.dtype.storage)


def _require_bounded(step: Step, values: Values) -> None:
    """Refuse a result beyond the limit, unless an operand is as large. Nothing is allocated yet."""
    for slot in step.outputs:
        size = _bytes_of(result := values.get(slot))
        if size > MAX_VALUE_BYTES and all(size > _bytes_of(x) for x in _operands(step, values)):
            raise InvalidInputError(
                f"{step} would give {_shown(result)}, and a size that follows from values is limited "
                f"to {MAX_VALUE_BYTES:,} bytes"
            )


def _bytes_of(x: Any) -> int:
    return x.size * dtype_of(x).itemsize if isinstance(x, np.ndarray | bricks.Symbol) else 0


def one_value(step: Step, x: Any) -> Any:
    if not (isinstance(x := on_host(x), np.ndarray | Sized) and x.size == 1):
        raise InvalidInputError(f"{step} needs one known value, not {_shown(x)}")
    return x.item()


def _run(step: Step, values: Values, work: Work) -> None:
    operator, inputs = step.operator, _operands(step, values)
    assert operator is not None
    work.memo = step.memo
    with blaming(step, inputs):
        work.step()
        for at, name in operator.known.items():
            if at < len(inputs) and isinstance(inputs[at], bricks.Symbol):
                inputs[at] = on_host(inputs[at])
                if isinstance(inputs[at], bricks.Symbol):
                    raise InvalidInputError(f"its `{name}` is too large to be computed before the run")
        if (result := step.foreign(*inputs) if step.foreign else None) is None:
            result = apply_operator(step.kind, operator, inputs, step.attributes)
        results = result if isinstance(result, tuple) else (result,)
        if not operator.outputs and len(results) != len(step.outputs):
            raise InvalidInputError(f"it gives {len(results)} outputs, but names {len(step.outputs)}")
    values.update(zip(step.outputs, results, strict=False))


def _operands(step: Step, values: Values) -> list[Any]:
    return [None if slot is None else values[slot] for slot in step.inputs]


@contextmanager
def blaming(step: Step, inputs: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except TooLargeToFold:
        raise
    except Exception as error:  # Whatever a damaged graph makes of an operator's operands.
        raise blame(step, inputs, error) from error


def blame(step: Step, inputs: Sequence[Any], error: Exception) -> InvalidInputError:
    cause = error if isinstance(error, HwrtError) else f"{type(error).__name__}: {error}"
    return InvalidInputError(f"{step} cannot take {_shown(inputs)}: {cause!s:.500}")


def _shown(x: Any) -> str:
    if isinstance(x, Sequence):
        return f"({', '.join([*map(_shown, x[:8]), *['…'] * (len(x) > 8)])})"
    if isinstance(x, np.ndarray):
        return str(x.tolist()) if 0 < x.size <= 8 and x.ndim < 2 else str(Spec.of(x))
    return "none" if x is None else str(x.spec)
