"""`TopK`."""

import numpy as np

from hwrt import Spec, bricks
from hwrt.onnx.limits import MAX_FOLDED_VALUES
from hwrt.onnx.multiple_outputs import trace_all
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import Known, Value, axis_of, one_int, reserve


@operator("TopK", outputs=2)
def top_k(x: Value, k: Known, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> tuple[Value, ...]:
    brick = bricks.TopK(one_int(k), axis_of(axis, x.ndim), bool(largest))
    if not isinstance(x, np.ndarray) or x.size > MAX_FOLDED_VALUES:
        return trace_all(brick, x)
    reserve(2 * x.size)
    brick.output_specs(Spec.of(x))
    return brick.evaluate(x)
