"""The pass that has each `Shape` read the earliest value with that shape, so that it waits for no cut."""

from hwrt.onnx.steps import Body, Slot

_KEEPING = frozenset(
    {"Abs", "Cast", "CastLike", "Ceil", "Clip", "CumSum", "Exp", "Floor", "Identity", "Log", "Neg", "Not"}
    | {"Relu", "Round", "ScatterElements", "ScatterND", "Sigmoid", "Softmax", "Sqrt", "Tanh"}
)
"""Operators whose result has the shape of their first input."""


def read_shapes_early(body: Body) -> None:
    """PyTorch writes `y[mask] = x` with the shape of `y`, which an earlier such line has just made."""
    _redirect(body, {}, {})


def _redirect(body: Body, alike: dict[Slot, Slot], shapes: dict[Slot, Slot]) -> None:
    for step in body.steps:
        for branch in step.branches:
            _redirect(branch, alike, shapes)
        if not (step.inputs and step.outputs) or (first := step.inputs[0]) is None:
            continue
        source, result = alike.get(first, first), step.outputs[0]
        if step.kind in _KEEPING:
            alike[result] = source
        elif step.kind == "ConstantOfShape" and first in shapes:
            alike[result] = shapes[first]
        elif step.kind == "Shape":
            step.inputs = (source,)
            if not step.attributes:
                shapes[result] = source
