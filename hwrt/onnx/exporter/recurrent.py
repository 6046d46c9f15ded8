"""The recurrent layers, whose weights are already laid out as ONNX has them."""

from typing import Any

import numpy as np

from hwrt import bricks
from hwrt.onnx.exporter.builder import Builder, Inexpressible, OnnxValue
from hwrt.onnx.exporter.translations import Translation, translates


@translates(bricks.Lstm, bricks.Gru, bricks.Rnn)
def _layer(b: Builder, t: Translation, x: OnnxValue, *inputs: OnnxValue) -> list[OnnxValue]:
    brick, hidden = t.brick, inputs[1].dims[2]
    x = x.transpose(1, 0, 2) if brick.batch_first else x
    steps, _, width = x.dims
    if any(dim == 0 for dim in (steps, width)):
        raise Inexpressible("runtimes refuse a recurrent layer with no steps or no inputs")
    optional: list[Any] = [*inputs[2:], *[None] * (5 + brick.states - len(inputs))]
    bias, *firsts, lengths, peepholes = optional
    if lengths is not None:
        lengths = b.indices(lengths, steps + 1 if type(steps) is int else b.shape([steps]) + 1).cast(np.int32)
    operands = [x, *inputs[:2], bias, lengths, *firsts, *[peepholes] * (peepholes is not None)]
    kind, dtypes = type(brick).__name__.upper(), [x.dtype] * (1 + brick.states)
    output, *lasts = b.ops(kind, operands, dtypes, hidden_size=int(hidden), **_attributes(brick))
    for at, first in enumerate(firsts):  # Runtimes lose the state of a sequence that has no steps.
        if lengths is not None or type(steps) is not int:
            has_steps = (b.shape([steps]) if lengths is None else lengths) > 0
            lasts[at] = b.where(has_steps.unsqueeze(1), lasts[at], first or 0)
    output = output.transpose(2, 0, 1, 3) if brick.batch_first else output.transpose(0, 2, 1, 3)
    return [output.reshape(*t.dims), *lasts]


def _attributes(brick: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {"direction": brick.direction}
    if brick.clip is not None:
        attributes["clip"] = float(brick.clip)
    if brick.activations is not None:
        given = brick.all_activations()
        attributes["activations"] = [name.title().replace("_", "") for name, *_ in given]
        for at, name in enumerate(("activation_alpha", "activation_beta"), 1):
            if parameters := [each[at] for each in given if each[at:]]:
                attributes[name] = parameters
    for name in ("input_forget", "linear_before_reset"):
        if getattr(brick, name, False):
            attributes[name] = 1
    return attributes
