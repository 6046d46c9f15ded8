"""`FlexAttention` as plain steps, with the graphs that change its scores and its weights between them."""

from collections.abc import Callable, Mapping

from hwrt import ModelError
from hwrt.onnx.operators import OPERATORS, Operator
from hwrt.onnx.operators.attention import flex_output, flex_scores
from hwrt.onnx.steps import Body, Slot, Step

KIND = "ai.onnx.preview.FlexAttention"
MODIFIERS = ("score_mod", "prob_mod")

_SCORES, _OUTPUT = Operator(flex_scores, 1), Operator(flex_output, 1)


def as_steps(node: Step, modifiers: Mapping[str, Body], new_slot: Callable[[], Slot]) -> list[Step]:
    """Return the steps for a node that has been bound as if it had no modifiers."""
    if node.lacks or not modifiers:
        return [node]
    (q, k, v), steps = node.inputs, list[Step]()

    def then(
        operator: Operator, *inputs: Slot | None, output: Slot | None = None, **attributes: object
    ) -> Slot:
        output = new_slot() if output is None else output
        steps.append(Step(node.label, node.kind, inputs, (output,), operator, attributes))
        return output

    def modified(name: str, x: Slot) -> Slot:
        if (body := modifiers.get(name)) is None:
            return x
        if (len(body.inputs), len(body.outputs), len(node.outputs)) != (1, 1, 1):
            raise ModelError(f"it is damaged: {node} and its {name} need one output, and that one input")
        then(OPERATORS["Identity"], x, output=body.inputs[0])
        steps.extend(body.steps)
        return body.outputs[0]

    scores = modified("score_mod", then(_SCORES, q, k, **node.attributes))
    weights = modified("prob_mod", then(OPERATORS["Softmax"], scores, opset=13))
    then(_OUTPUT, weights, v, output=node.outputs[0])
    return steps
