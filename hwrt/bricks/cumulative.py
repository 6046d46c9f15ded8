"""Running sums and products along an axis."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from hwrt.bricks.arithmetic import Add, Multiply
from hwrt.bricks.base import Brick, Numeric
from hwrt.bricks.budget import Cost
from hwrt.bricks.layout import BroadcastTo, Concatenate
from hwrt.bricks.operands import as_floats, axis_of
from hwrt.bricks.reductions import Sum
from hwrt.bricks.symbol import Symbol
from hwrt.values.dtypes import Array
from hwrt.values.spec import Spec


@dataclass(frozen=True)
class Cumulative(Numeric):
    """The base of the bricks that combine each value with all those before it along `axis`.

    With `exclusive` a value is left out of its own result, and with `reverse` the axis runs backwards.
    Integers and bools give int64, and uint64 stays.
    """

    axis: int = -1
    exclusive: bool = False
    reverse: bool = False

    _function: ClassVar[np.ufunc]
    _combine: ClassVar[Brick]

    def infer(self, x: Spec) -> Spec:
        axis_of(self.axis, x.ndim)
        return Spec(x.shape, Sum().result_dtype(x))

    def reference(self, x: Array) -> Array:
        dtype = x.dtype if x.dtype.kind == "f" or x.dtype == np.uint64 else np.dtype(np.int64)
        result = np.full(x.shape, self._function.identity, dtype)
        values, totals = (
            np.moveaxis(each, self.axis, 0)[:: -1 if self.reverse else 1] for each in (x, result)
        )
        if self.exclusive:
            values, totals = values[:-1], totals[1:]
        self._function.accumulate(values, 0, dtype, totals)
        return result

    def expand(self, x: Symbol) -> Any:
        """Each round brings in the results from twice as far back, so there are log₂ n of them."""
        axis, dtype = self.axis % x.ndim, self.infer(x.spec).dtype
        if x.spec.ragged:
            return NotImplemented

        def delayed(x: Symbol, count: int) -> Any:
            shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
            start = BroadcastTo(shape)(np.array(self._function.identity, dtype.storage))
            kept = x[(*[slice(None)] * axis, slice(count, None) if self.reverse else slice(-count))]
            return Concatenate(axis)(*((kept, start) if self.reverse else (start, kept)))

        x, length = x.astype(dtype), x.shape[axis]
        if self.exclusive and length:
            x = delayed(x, 1)
        for level in range(max(length - 1, 0).bit_length()):
            x = self._combine(x, delayed(x, 1 << level))
        return x

    def reduction_length(self, *inputs: Spec) -> int:
        return inputs[0].shape[self.axis]

    def cost(self, *inputs: Spec) -> Cost:
        return Cost(32 * inputs[0].size, super().cost(*inputs).bytes)


class CumSum(Cumulative):
    """The running sum."""

    _function, _combine = np.add, Add()

    def term_size(self, *inputs: Array) -> Array:
        return self.reference(np.abs(as_floats(inputs[0])))


class CumProd(Cumulative):
    """The running product."""

    _function, _combine = np.multiply, Multiply()
