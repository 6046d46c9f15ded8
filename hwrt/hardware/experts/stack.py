"""What a tiered tensor's handle stands for, and which nodes may use one."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from hwrt.graph.graph import Node
from hwrt.hardware.driver_memory import DriverMemory, Stored
from hwrt.values.dtypes import Array
from hwrt.values.errors import HandleError, InvalidInputError
from hwrt.values.memory import Tensor


@dataclass(slots=True)
class TieredStack(Stored):
    """A stack of which only some experts are on the device. Its `buffer` is their cache."""

    layer: int
    position: int

    def read(self) -> Array:
        whole = np.empty(self.spec.storage_shape, self.spec.dtype.storage)
        for expert in range(len(whole)):
            whole[expert] = self.buffer.source.read(self.layer, expert)[self.position][0]
        return whole

    def write(self, array: Array, at: int) -> NoReturn:
        raise InvalidInputError(
            "a stack of an expert cache has the values of its files, and cannot be written"
        )

    def close(self) -> None:
        self.buffer.close()

    @property
    def operand(self) -> "TieredStack":
        """A `TieredExecutable` needs more than the cache."""
        return self


def tiered_refusal(node: Node, memory: DriverMemory) -> str | None:
    """Return why a node cannot use the tiered stacks that it has among its inputs. Any thread may ask."""
    is_here = [value.tiered_on == memory.config.device_id for value in node.inputs]
    try:
        stacks = [
            memory.stored(value.constant.memory) if here and isinstance(value.constant, Tensor) else None
            for value, here in zip(node.inputs, is_here, strict=True)
        ]
    except HandleError:  # Linking it gives the error.
        return None
    found = [
        (each.buffer, each.layer, each.position) if isinstance(each, TieredStack) else None for each in stacks
    ]
    cache, number, _ = next(filter(None, found))
    layer = cache.layers[number]
    expected = [None] * 3 + [(cache, number, at) for at in range(len(layer.stacks))]
    if node.brick != layer.brick or found != expected:
        return f"the stacks of an expert cache serve only their own {layer.brick}, all together"
    x, experts, gates = (spec.dtype.name for spec in node.input_specs[:3])
    if (x, gates) != ("float32", "float32") or experts not in ("int32", "int64"):
        return "an expert cache takes float32 rows and gates, and int32 or int64 experts"
    return None
