"""`Scan`, rewritten as a `Loop` whose body reads one row of each scanned input."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hwrt import Array, ModelError, Spec
from hwrt.bricks import require
from hwrt.onnx.operators import Operator
from hwrt.onnx.ports import printable
from hwrt.onnx.steps import Body, Slot, Step
from hwrt.onnx.values import Known, Value, axis_of, sliced, transpose

_OPTIONS = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")
Declared = tuple[Spec | None, ...]


def _length(x: Array, other: Array | None = None, *, axis: int) -> Array:
    length = x.shape[axis_of(axis, x.ndim)]
    require(other is None or other.item() == length, "the scanned inputs differ in length")
    return np.array(length, np.int64)


def _row(x: Value, at: Known, *, axis: int, is_reversed: int) -> Value:
    axis = axis_of(axis, x.ndim)
    index = x.shape[axis] - 1 - at.item() if is_reversed else at.item()
    return x[(*[slice(None)] * axis, index, ...)] if isinstance(x, np.ndarray) else sliced(x, axis, index)


def _arranged(x: Value, *, axis: int, is_reversed: int) -> Value:
    axes = list(range(1, x.ndim))
    axes.insert(axis_of(axis, x.ndim), 0)
    return transpose(sliced(x, 0, slice(None, None, -1)) if is_reversed else x, axes)


_LENGTH, _ROW = (Operator(function, 1, on_host=math.inf) for function in (_length, _row))
_ARRANGED = Operator(_arranged, 1)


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
    if opset < 9 and scan.inputs and scan.inputs[0] is not None:
        scan.lacks.append("Scan with the input `sequence_lens`")
    if scan.lacks:
        return [scan]
    if opset >= 9:
        return _rewrite(scan, body, declared, options, new_slot)
    # Before opset 9 every input and output has a batch axis in front, so this is a scan of scans.
    rows, results = tuple(new_slot() for _ in scan.inputs[1:]), tuple(new_slot() for _ in scan.outputs)
    options = {**options, "scan_input_directions": options.get("directions")}
    steps = _rewrite(Step(scan.label, "Scan", rows, results), body, declared, options, new_slot)
    outer = Step(scan.label, "Scan", scan.inputs[1:], scan.outputs)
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
        rows.append(step(_ROW, [x, at], row, axis=axis, is_reversed=backwards))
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
