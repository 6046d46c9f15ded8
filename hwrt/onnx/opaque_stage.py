"""The stage that hands a group of opaque nodes to a backend."""

from functools import cache
from typing import Any

import numpy as np

from hwrt import InvalidInputError
from hwrt.bricks import Symbol
from hwrt.onnx.foreign import Opaque, boxed, unboxed
from hwrt.onnx.opaque_groups import Group
from hwrt.onnx.stages import Call
from hwrt.onnx.steps import Step

_CONVERTED_ON_LOOP = 1 << 12


class OpaqueStage:
    """Runs its group as a part of one node. Its values are boxed, so one compile serves all sizes."""

    def __init__(self, step: Step, model_name: str) -> None:
        self._step, self._model_name = step, model_name
        self._group: Group = step.attributes["group"]
        self.reads, self.writes = [slot for slot in step.inputs if slot is not None], step.outputs
        self._part_for = cache(self._new_part)

    async def run(self, call: Call) -> None:
        inputs = [await call.read(slot) for slot in self.reads]
        for at, (x, dtype) in enumerate(zip(inputs, self._group.dtypes, strict=True)):
            if dtype is not None and (dtype.hasobject or not isinstance(x, np.ndarray) or x.dtype != dtype):
                is_small = isinstance(x, np.ndarray) and x.size <= _CONVERTED_ON_LOOP
                inputs[at] = self._typed(at, x) if is_small else await call.run.to_thread(self._typed, at, x)
        dtypes = tuple(x.dtype.name if isinstance(x, np.ndarray) else "object" for x in inputs)
        boxes = await call.run.part(self._part_for(dtypes), *map(boxed, inputs))
        call.values.update(zip(self.writes, map(unboxed, boxes), strict=True))

    def _typed(self, at: int, x: Any) -> Any:
        """Narrow floats have been computed in float32, and a caller's strings may be in a list."""
        dtype, what = self._group.dtypes[at], f"the value {self._group.inputs[at]!r:.200}"
        try:
            array = np.asarray(x, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise InvalidInputError(f"{what} is not an array of {dtype}: {error}") from None
        if array.dtype == object and not all(isinstance(each, str) for each in array.flat):
            raise InvalidInputError(f"{what} must be an array of str, or lists of str that are equally long")
        return array

    def _new_part(self, dtypes: tuple[str, ...]) -> Any:
        def part(*boxes: Symbol) -> tuple[Symbol, ...]:
            results = Opaque(self._group.source, dtypes)(*boxes, name=self._step.label)
            return results if isinstance(results, tuple) else (results,)

        part.__name__ = self._model_name
        return part
