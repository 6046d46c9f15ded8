"""An LSTM whose recurrence is of 8-bit integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwrt.bricks.budget import Cost
from hwrt.bricks.functions import Clip, Round, Tanh
from hwrt.bricks.logic import Where
from hwrt.bricks.operands import require_floats
from hwrt.bricks.quantization import Quantized, require_bytes, single
from hwrt.bricks.rnn import Lstm, apply_brick
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array, DType, float32, q8_0
from hwrt.values.errors import require
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class QuantizedLstm(Quantized, Lstm):
    """The steps of an `Lstm`, in each of which `h` is rounded to uint8 before it meets an 8-bit recurrence.

    `given` is (steps, batch, directions × 4 × hidden), the products with the weight plus both biases.
    `recurrence` is (directions × 4 × hidden, hidden), and `scale` and `zero` have an entry for each of its
    rows. Each sequence's `h` is rounded by itself, as `DynamicQuantizeLinear` would round it.
    """

    def infer(self, given: Spec, recurrence: Spec, scale: Spec, zero: Spec, *optional: Spec) -> Any:  # type: ignore[override]
        require_bytes(recurrence=recurrence)
        require_floats(scale=scale)
        require(
            recurrence.ndim == 2 and given.ndim == 3, "given must have three axes, and the recurrence two"
        )
        ways, hidden = self.directions, recurrence.shape[1]
        rows = ways * 4 * hidden
        require(recurrence.shape[0] == given.shape[2] == rows, f"given and the recurrence need {rows} gates")
        require(scale.shape == zero.shape == (rows,), "each row of the recurrence needs a scale and a zero")
        require(zero.dtype is recurrence.dtype, "a zero point must have the dtype of its tensor")
        require(len(optional) <= 4, "after zero it takes only h, c, lengths and peepholes")
        weight, floats = (Spec((ways, 4 * hidden, size)) for size in (rows, hidden))
        return super().infer(given, weight, floats, None, *optional)

    def _floats(self, given: Any, recurrence: Any, scale: Any, zero: Any) -> Any:
        hidden = recurrence.shape[1]
        steps, centre = (
            single(x) if isinstance(x, Symbol) else x.astype(given.dtype) for x in (recurrence, zero)
        )
        return ((steps - centre[:, None]) * scale[:, None]).reshape(self.directions, 4 * hidden, hidden)

    def _run(self, *inputs: Any) -> tuple[Any, ...]:
        return super()._run(inputs[0], None, self._floats(*inputs[:4]), None, *inputs[4:])

    def _projected(self, x: Any, weight: Any, way: int) -> Any:
        width = x.shape[2] // self.directions
        return x[:, :, way * width : (way + 1) * width]

    def _step(self, own: Any, given: Any, *states: Any) -> Sequence[Any]:
        h, c = states
        return super()._step(own, given, _rounded(h) if h.shape[1] else h, c)

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[1].shape[1]

    def tolerance(self, *inputs: Spec, precision: DType = float32) -> float:
        """Allow for a value of `h` that is nearly midway, and rounds the other way."""
        return super().tolerance(*inputs, precision=precision) + 2 * q8_0.epsilon

    def term_size(self, *inputs: Array) -> tuple[Array, ...]:
        """Return that of the same layer without rounding, where a small error could become a whole step."""
        recurrence = self._floats(*inputs[:4])
        ways, rows, _ = recurrence.shape
        weight, bias = np.eye(ways * rows).reshape(ways, rows, ways * rows), np.zeros((ways, 2 * rows))
        return Lstm(**vars(self)).term_size(inputs[0], weight, recurrence, bias, *inputs[4:])

    def cost(self, *inputs: Spec) -> Cost:
        (given, recurrence), steps = inputs[:2], inputs[0].shape[bool(self.batch_first)]
        products = 2 * recurrence.size * (given.shape[0] * given.shape[1] + 4 * steps)
        return Cost(products + Tanh.effort * given.size, Quantized.cost(self, *inputs).bytes)


def _rounded(h: Any) -> Any:
    low = apply_brick(Clip(None, 0), h.min(1, keepdims=True))
    high = apply_brick(Clip(0, None), h.max(1, keepdims=True))
    scale = apply_brick(Where(), low == high, np.ones((), np.float32), (high - low) / 255)
    zero = apply_brick(Round(), -low / scale)
    return (apply_brick(Clip(0, 255), apply_brick(Round(), h / scale) + zero) - zero) * scale
