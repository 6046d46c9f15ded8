"""`Scan` and `SequenceMap`, rewritten as a `Loop` whose body reads one row or item of each input."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hwrt import Array, ModelError, Spec
from hwrt.bricks import require
from hwrt.onnx.operators import OPERATORS, Operator
from hwrt.onnx.ports import printable
from hwrt.onnx.steps import Body, Slot, Step
from hwrt.onnx.values import Known, Like, Value, axis_of, padded, sliced, transpose

_OPTIONS = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")
_COPIED_ROW = 1 << 12
"""A row up to this size is made contiguous, which lets a tiny body take the fast path."""
Declared = tuple[Spec | None, ...]


def _length(x: Array, other: Array | None = None, *, axis: int) -> Array:
    length = x.shape[axis_of(axis, x.ndim)]
    require(other is None or other.item() == length, "the scanned inputs differ in length")
    return np.array(length, np.int64)


def _row(x: Array, at: Known, *, axis: int = 0, is_reversed: int = 0) -> Array:
    """Return a view, since the host does this on the event loop."""
    axis, index = axis_of(axis, x.ndim), at.item()
    require(index < x.shape[axis], f"index {index} is out of range for size {x.shape[axis]}")
    row = x[(*[slice(None)] * axis, -1 - index if is_reversed else index, ...)]
    return row.copy() if row.size <= _COPIED_ROW and not row.flags.c_contiguous else row


def _count(first: list[Value], *others: Any) -> Array:
    require(isinstance(first, list), "it takes a sequence")
    require(
        all(len(x) == len(first) for x in others if isinstance(x, list)), "its sequences differ in length"
    )
    return np.array(len(first), np.int64)


def _item(x: Any, at: Known) -> Any:
    return x[at.item()] if isinstance(x, list) else x


def _head(x: Array, length: Known) -> Array:
    require(0 <= length.item() <= len(x), f"a sequence's length must be from 0 to {len(x)}")
    return x[: length.item()]


def _filled(x: Value, scanned: Like) -> Value:
    return padded(x, 0, 0, scanned.shape[0] - x.shape[0])


def _arranged(x: Value, *, axis: int, is_reversed: int) -> Value:
    axes = list(range(1, x.ndim))
    axes.insert(axis_of(axis, x.ndim), 0)
    return transpose(sliced(x, 0, slice(None, None, -1)) if is_reversed else x, axes)


HOST_OPERATORS = [
    Operator(function, 1, on_host=math.inf) for function in (_length, _row, _count, _item, _head)
]
_LENGTH, ROW, _COUNT, _ITEM, _HEAD = HOST_OPERATORS
_ARRANGED, _FILLED = Operator(_arranged, 1), Operator(_filled, 1)


def as_loop(
    scan: Step,
    body: Body,
    declared: Declared,
    options: Mapping[str, Any],
    opset: int,
    new_slot: Callable[[], Slot],
) -> list[Step]:
    """Return the steps that stand for a `Scan` with this body, whose outputs are `declared`."""
    allowed = ("num_scan_inputs", *(_OPTIONS if opset >= 9 else ["directions"]))
    scan.lacks += [f"Scan with {printable(str(name))}" for name in options if name not in allowed]
    if scan.lacks:
        return [scan]
    if opset >= 9:
        return _rewrite(scan, body, declared, options, new_slot)
    # Before opset 9 every input and output has a batch axis in front, so this is a scan of scans.
    options = {**options, "scan_input_directions": options.get("directions")}
    rows, results = tuple(new_slot() for _ in scan.inputs[1:]), tuple(new_slot() for _ in scan.outputs)
    inputs, outputs, before, after = list(rows), list(results), list[Step](), list[Step]()
    outer = Step(scan.label, "Scan", scan.inputs[1:], scan.outputs)
    scanned = options.get("num_scan_inputs")
    if scan.inputs and scan.inputs[0] is not None and isinstance(scanned, int) and 0 < scanned <= len(rows):
        length, states = new_slot(), len(rows) - scanned
        for at in range(states, len(inputs)):
            inputs[at] = new_slot()
            before.append(Step(scan.label, "Scan", (rows[at], length), (inputs[at],), _HEAD))
        for at in range(states, len(outputs)):
            outputs[at] = new_slot()
            after.append(Step(scan.label, "Scan", (outputs[at], rows[-1]), (results[at],), _FILLED))
        outer.inputs, rows = (*outer.inputs, scan.inputs[0]), (*rows, length)
    inner = Step(scan.label, "Scan", tuple(inputs), tuple(outputs))
    steps = [*before, *_rewrite(inner, body, declared, options, new_slot), *after]
    return _rewrite(outer, Body(steps, results, rows), (), {"num_scan_inputs": len(rows)}, new_slot)


def _rewrite(
    scan: Step, body: Body, declared: Declared, options: Mapping[str, Any], new_slot: Callable[[], Slot]
) -> list[Step]:
    def step(operator: Operator, inputs: Sequence[Slot | None], output: Slot, **attributes: int) -> Step:
        return Step(scan.label, "Scan", tuple(inputs), (output,), operator, attributes)

    scanned = options.get("num_scan_inputs")
    if not (isinstance(scanned, int) and 0 < scanned <= len(scan.inputs)) or None in scan.inputs:
        raise ModelError(f"it is damaged: {scan} lacks an input, or has a bad num_scan_inputs")
    states = len(scan.inputs) - scanned
    stacked = len(scan.outputs) - states
    if (len(body.inputs), len(body.outputs)) != (len(scan.inputs), len(scan.outputs)) or stacked < 0:
        raise ModelError(f"it is damaged: {scan} needs a body with its inputs and outputs")
    lists = [
        options.get(name) or (0,) * n
        for name, n in zip(_OPTIONS, (scanned, scanned, stacked, stacked), strict=True)
    ]
    if [isinstance(x, tuple) and len(x) for x in lists] != [scanned, scanned, stacked, stacked]:
        raise ModelError(f"it is damaged: {scan} needs an axis and a direction for each input and output")

    before, rows, after = list[Step](), list[Step](), list[Step]()
    at, goes_on, outputs = new_slot(), new_slot(), list(scan.outputs)
    for x, row, axis, backwards in zip(scan.inputs[states:], body.inputs[states:], *lists[:2], strict=True):
        before.append(step(_LENGTH, [x, *(before[-1].outputs if before else ())], new_slot(), axis=axis))
        rows.append(step(ROW, [x, at], row, axis=axis, is_reversed=backwards))
    for index, (axis, backwards) in enumerate(zip(*lists[2:], strict=True), states):
        if axis or backwards:
            outputs[index] = new_slot()
            after.append(
                step(_ARRANGED, [outputs[index]], scan.outputs[index], axis=axis, is_reversed=backwards)
            )
    rounds = Body([*rows, *body.steps], (goes_on, *body.outputs), (at, goes_on, *body.inputs[:states]))
    inputs = (*before[-1].outputs, None, *scan.inputs[:states])
    loop = Step(scan.label, "Loop", inputs, tuple(outputs), branches=(rounds,), stacks=declared[states:])
    return [*before, loop, *after]


def map_as_loop(node: Step, body: Body, new_slot: Callable[[], Slot]) -> list[Step]:
    """Return the steps that stand for a `SequenceMap` with this body."""
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)) or None in node.inputs:
        raise ModelError(f"it is damaged: {node} needs a body with its inputs and outputs")
    count, empty, at, goes_on = (new_slot() for _ in range(4))
    before, after = ([new_slot() for _ in node.outputs] for _ in range(2))
    items = (
        Step(node.label, node.kind, (x, at), (item,), _ITEM)
        for x, item in zip(node.inputs, body.inputs, strict=True)
    )
    inserts = (
        Step(node.label, "SequenceInsert", (old, result), (new,), OPERATORS["SequenceInsert"])
        for old, result, new in zip(before, body.outputs, after, strict=True)
    )
    rounds = Body([*items, *body.steps, *inserts], (goes_on, *after), (at, goes_on, *before))
    return [
        Step(node.label, node.kind, node.inputs, (count,), _COUNT),
        Step(node.label, "SequenceEmpty", (), (empty,), OPERATORS["SequenceEmpty"]),
        Step(node.label, "Loop", (count, None, *[empty] * len(after)), node.outputs, branches=(rounds,)),
    ]
