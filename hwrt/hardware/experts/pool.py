"""The slots of one kind of layer on a device, and the programs that compute routes from them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwrt.graph.graph import Graph
from hwrt.graph.segments import Supports, assign
from hwrt.graph.tracing import trace
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts.slot_table import SlotTable
from hwrt.hardware.experts.types import ExpertLayer, SlotDriver
from hwrt.hardware.linked import LinkedGraph
from hwrt.values.dtypes import Array
from hwrt.values.errors import UnsupportedError
from hwrt.values.memory import DeviceMemory, Tensor
from hwrt.values.spec import Spec

FEWEST_SLOTS = 2
"""One is computed while the other is filled."""
FEW_ROUTES = 16
"""Decoding gets a program of its own, as a driver may choose its kernels by the most rows."""


def layers_by_kind(layers: Sequence[ExpertLayer]) -> list[list[int]]:
    kinds: dict[Hashable, list[int]] = {}
    for index, layer in enumerate(layers):
        kinds.setdefault(layer.kind, []).append(index)
    return list(kinds.values())


class PoolSize(NamedTuple):
    """The bytes of one slot, and the count of all the experts that may want it."""

    slot_bytes: int
    experts: int

    @property
    def fewest(self) -> int:
        return min(FEWEST_SLOTS, self.experts)


def pool_sizes(layers: Sequence[ExpertLayer], footprint: Callable[[Spec], int]) -> list[PoolSize]:
    firsts = ((layers[members[0]], len(members)) for members in layers_by_kind(layers))
    return [PoolSize(sum(map(footprint, first.slot_specs)), count * first.experts) for first, count in firsts]


def slot_counts(sizes: Sequence[PoolSize], memory: int) -> list[int]:
    """Divide some bytes between the pools, so that each holds about the same share of its experts."""
    spare = memory - sum(size.fewest * size.slot_bytes for size in sizes)
    wanted = sum((size.experts - size.fewest) * size.slot_bytes for size in sizes)
    return [
        size.fewest + (size.experts - size.fewest) * min(spare, wanted) // max(wanted, 1) for size in sizes
    ]


def routes_graph(
    layer: ExpertLayer, stacks: Sequence[Tensor | Spec], routes: int, supports: Supports
) -> Graph:
    """Return the graph that computes up to so many routes, each as a row with one expert."""
    width = layer.stacks[0].spec.shape[-1]
    shapes = ((width, "float32"), (1, "int32"), (1, "float32"))
    specs = [Spec((routes, size), dtype, "routes") for size, dtype in shapes]
    graph = trace(lambda *inputs: layer.brick(*inputs, *stacks, name="experts"), specs).graph
    assigned = assign(graph.nodes, {"": supports})
    if assigned.refused:
        raise UnsupportedError(f"the device cannot run {assigned.refused[0]}")
    return Graph(graph.inputs, tuple(node for _, node in assigned.placed), graph.outputs)


class SlotPool:
    """Stacks whose entries are slots, shared by the layers of one kind. Use it on the device's thread."""

    def __init__(
        self, memory: DriverMemory, layers: list[int], experts: int, stacks: Sequence[DeviceMemory]
    ) -> None:
        self.layers, self.handles = layers, list(stacks)
        self._memory, self._stacks = memory, [memory.stored(handle) for handle in stacks]
        self.table = SlotTable(len(layers), experts, self._stacks[0].spec.shape[0])
        self.holds_all = self.table.slots == len(layers) * experts
        self._driver = memory.driver if isinstance(memory.driver, SlotDriver) else None
        self.bytes = [self._driver.slots_of(each.buffer) for each in self._stacks] if self._driver else []
        """Each stack's memory, if other threads can fill it."""
        self._programs: dict[int, LinkedGraph] = {}
        self.most_routes = 0

    @property
    def buffers(self) -> list[Any]:
        return [stack.buffer for stack in self._stacks]

    def add_program(self, handle: DeviceMemory) -> None:
        """Take a linked `routes_graph`. They must come from the smallest to the largest."""
        linked = self._memory.allocations.get(handle)
        assert isinstance(linked, LinkedGraph)
        self.handles.append(handle)
        self.most_routes = linked.graph.inputs[0].spec.shape[0]
        self._programs[self.most_routes] = linked

    def write(self, slot: int, arrays: Sequence[Array]) -> None:
        for stack, array in zip(self._stacks, arrays, strict=True):
            stack.write(np.ascontiguousarray(array), slot)

    def unpack(self, slot: int) -> list[Array]:
        """Return what a slot holds, if the pool has `bytes`. Any thread may call this."""
        assert self._driver is not None
        pairs = zip(self.bytes, self._stacks, strict=True)
        return [self._driver.unpack_slot(held[slot], stack.spec.with_rows(1)) for held, stack in pairs]

    def compute(self, x: Array, slots: Array, gates: Array) -> Array:
        """Return each row of `x` through the expert in its slot, times its gate."""
        count = len(x)
        linked = self._programs.get(FEW_ROUTES) if count <= FEW_ROUTES else None
        inputs = x, slots.reshape(count, 1), gates.reshape(count, 1)
        return (linked or self._programs[self.most_routes]).run_nested(inputs, {"routes": count})[0]
