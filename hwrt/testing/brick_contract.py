"""What every brick must do, so that the runtime and other people's backends can rely on it."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hwrt import Array, BrokenReferenceError, InvalidInputError, Spec, bricks
from hwrt.bricks.assertions import Evidence
from hwrt.graph import Node
from hwrt.graph.expansion import expand
from hwrt.graph.tracing import trace
from hwrt.testing.cases import Case
from hwrt.testing.results import ConformanceError, expect, expect_same, needs
from hwrt.values.arrays import as_plain, pack, widen

BrickCheck = Callable[[Sequence[Case]], None]

BRICK_CONTRACT: dict[str, BrickCheck] = {}


def _check(function: BrickCheck) -> BrickCheck:
    BRICK_CONTRACT[f"brick.{function.__name__}"] = function
    return function


def _wide(inputs: Sequence[Array]) -> list[Array]:
    return [widen(each, np.float64).copy() for each in inputs]


def _held_as(spec: Spec, values: Array) -> Array:
    with np.errstate(all="ignore"):
        if spec.dtype.block > 1:
            return pack(values.astype(np.float32), spec.dtype)
        return values.astype(spec.dtype.storage)


def _ideal_run(drawn: Case) -> Evidence:
    """Return what a perfect kernel would give."""
    brick, inputs = drawn.brick, tuple(map(as_plain, drawn.inputs))
    specs, wide = list(map(Spec.of, inputs)), _wide(inputs)
    inferred = brick.output_specs(*specs)
    with np.errstate(all="ignore"):
        results = brick.evaluate(*wide)
    shapes = [each.shape for each in results]
    expect(
        shapes == [spec.shape for spec in inferred],
        f"{drawn}: infer gives {inferred}, and reference {shapes}",
    )
    for spec, result in zip(inferred, results, strict=True):
        is_whole = spec.dtype.is_float or result.dtype.kind != "f" or (result == np.trunc(result)).all()
        expect(is_whole, f"{drawn}: infer gives {spec}, and reference gives fractions")
    written = tuple(_held_as(specs[at], wide[at]) for at in brick.writes)
    return Evidence(brick, inputs, tuple(map(_held_as, inferred, results)), written=written)


@_check
def it_is_a_frozen_value(cases: Sequence[Case]) -> None:
    for brick, _ in cases:
        params = getattr(brick, "__dataclass_params__", None)
        expect(params and params.frozen, f"{brick.name} is no frozen dataclass, so every call would trace it")
        try:
            is_value = len({brick, copy.deepcopy(brick)}) == 1
        except TypeError as error:
            raise ConformanceError(f"{brick!r} has a parameter that is no plain value: {error}") from None
        expect(is_value, f"{brick!r} does not equal its copy")


@_check
def it_is_fit_to_run(cases: Sequence[Case]) -> None:
    for drawn in cases:
        expect(drawn.brick.can_run(), f"{drawn.brick!r} fails its verification:\n{drawn.brick.verify()}")
        cost = drawn.brick.cost(*map(Spec.of, drawn.inputs))
        expect(0 <= cost.operations < math.inf and 0 <= cost.bytes < math.inf, f"{drawn} costs {cost}")


@_check
def infer_and_reference_agree(cases: Sequence[Case]) -> None:
    for drawn in cases:
        _ideal_run(drawn)


@_check
def infer_refuses_what_reference_cannot_take(cases: Sequence[Case]) -> None:
    """A kernel trusts the specs, so one that gets such inputs would read past their ends."""
    for drawn in cases:
        for misfit in _misfits(drawn):
            try:
                _ideal_run(misfit)
            except InvalidInputError:
                continue
            except BrokenReferenceError as error:
                raise ConformanceError(f"infer accepts {misfit}, but {error}") from error


def _misfits(drawn: Case) -> Iterator[Case]:
    for at, array in enumerate(drawn.inputs):
        if 0 < array.size <= 20_000 and array.ndim:
            for changed in (
                np.concatenate([array, array[..., :1]], -1),
                np.stack([array] * 2),
                array[0, ...],
            ):
                yield Case(drawn.brick, [*drawn.inputs[:at], changed, *drawn.inputs[at + 1 :]])


@_check
def reference_is_pure(cases: Sequence[Case]) -> None:
    """It changes only the inputs in `writes`, and gives the same each time."""
    for drawn in cases:
        before, after = _wide(drawn.inputs), _wide(drawn.inputs)
        with np.errstate(all="ignore"):
            first = [each.copy() for each in drawn.brick.evaluate(*after)]
            second = drawn.brick.evaluate(*_wide(drawn.inputs))
        for at in set(range(len(before))).difference(drawn.brick.writes):
            expect(after[at].tobytes() == before[at].tobytes(), f"{drawn}: it changes input {at}")
        for one, other in zip(first, second, strict=True):
            expect_same(other, one, f"{drawn}: a second call's result")


@_check
def its_assertions_hold_for_its_reference(cases: Sequence[Case]) -> None:
    for drawn in cases:
        run = _ideal_run(drawn)
        for assertion in (each for each in drawn.brick.assertions if not each.needs_time):
            if wrong := assertion.find(run):
                raise ConformanceError(
                    f"{drawn}: {assertion.name} expects {wrong.expected}, not {wrong.found}"
                )


@_check
def its_tolerance_catches_a_wrong_kernel(cases: Sequence[Case]) -> None:
    """Results that are half as large again must fail in some case."""

    def spoiled(array: Array) -> Array:
        spec, values = Spec.of(array), widen(array, np.float64)
        with np.errstate(all="ignore"):
            return _held_as(spec, np.asarray(1.5 * values if spec.dtype.is_float else values == 0))

    for run in map(_ideal_run, cases):
        wrong = replace(
            run, outputs=tuple(map(spoiled, run.outputs)), written=tuple(map(spoiled, run.written))
        )
        if bricks.equiv_scalar().find(wrong):
            return
    raise ConformanceError("results that are 50% too large pass in every case")


@_check
def its_expansion_agrees_with_its_reference(cases: Sequence[Case]) -> None:
    expanded = False
    for drawn in cases:
        inputs = tuple(map(as_plain, drawn.inputs))
        [node] = trace(drawn.brick, list(map(Spec.of, inputs))).graph.nodes
        if parts := expand(node):
            expanded = True
            if wrong := bricks.equiv_scalar().find(_run_parts(node, parts, inputs)):
                raise ConformanceError(f"{drawn}: expand gives {wrong.found}, and reference {wrong.expected}")
    needs(expanded, "an expansion")


def _run_parts(node: Node, parts: Sequence[Node], inputs: tuple[Array, ...]) -> Evidence:
    values = dict(zip(node.inputs, inputs, strict=True))
    for part in parts:
        given = [values[each] if each in values else np.asarray(each.constant) for each in part.inputs]
        run = _ideal_run(Case(part.brick, given))
        values |= zip((*part.outputs, *part.written), (*run.outputs, *run.written), strict=True)
    outputs, written = (tuple(map(values.__getitem__, each)) for each in (node.outputs, node.written))
    return Evidence(node.brick, inputs, outputs, written=written)
