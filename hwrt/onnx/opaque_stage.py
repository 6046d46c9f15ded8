"""The stage that hands a group of opaque nodes to a backend."""

from functools import cache
from typing import Any

import numpy as np

from hwrt.bricks import Symbol
from hwrt.onnx.foreign import Opaque, boxed, unboxed
from hwrt.onnx.opaque_groups import Group
from hwrt.onnx.stages import Call
from hwrt.onnx.steps import Step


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
            if dtype is not None and x.dtype != dtype:  # Narrow floats have been computed in float32.
                inputs[at] = await call.run.to_thread(x.astype, dtype)
        dtypes = tuple(x.dtype.name if isinstance(x, np.ndarray) else "object" for x in inputs)
        boxes = await call.run.part(self._part_for(dtypes), *map(boxed, inputs))
        call.values.update(zip(self.writes, map(unboxed, boxes), strict=True))

    def _new_part(self, dtypes: tuple[str, ...]) -> Any:
        def part(*boxes: Symbol) -> tuple[Symbol, ...]:
            results = Opaque(self._group.source, dtypes)(*boxes, name=self._step.label)
            return results if isinstance(results, tuple) else (results,)

        part.__name__ = self._model_name
        return part
