"""A linked graph: its launches go into the queue back to back, and the host waits once."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from hwrt import Array, InvalidInputError
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import Executable, RouteCell
from hwrt_opencl import products
from hwrt_opencl.device import Buffer, Device
from hwrt_opencl.lowering import LOWERINGS, with_casts
from hwrt_opencl.steps import FAULT, LANES, Operand, Step

_FAULT = np.dtype([("is_set", np.int32), ("node", np.int32), ("index", np.int64), ("size", np.int64)])
_REMEMBERED_ROWS = 8


class _KernelLaunch(NamedTuple):
    node: int
    """Its place in the graph as it was given."""
    kernel: cl.Kernel
    items: tuple[int]
    arguments: list[Any]
    """What `set_arg` takes, or a `Value` for an input or an output, whose buffer each run brings."""


class OpenClExecutable(Executable[Buffer]):
    """A graph as OpenCL launches. Making one builds its programs, and `load` allocates its memory."""

    def __init__(self, device: Device, graph: Graph, constants: Mapping[Value, Buffer]) -> None:
        self._device, self._given, self._graph = device, graph.nodes, with_casts(graph)
        self._cells: Mapping[str, RouteCell] = {}
        self._launches: dict[tuple[tuple[str, int], ...], list[_KernelLaunch]] = {}
        self._may_fault = False
        for node in self._graph.nodes:
            for step in self._steps(node, None):
                device.compiler.kernels(step.source)
                self._may_fault |= any(each is FAULT for each in step.arguments)
        self._slots, self._sizes = _share_scratch(self._graph)
        self._memory = {value: buffer.memory for value, buffer in constants.items()}
        self._owned: list[cl.Buffer] = []
        *self._starts, self.held_bytes = accumulate(map(device.aligned, self._sizes), initial=0)
        self._shared: cl.Buffer | None = None

    def use_scratch(self, buffer: Buffer) -> None:
        self._shared = buffer.memory

    def load(self) -> Iterator[None]:
        with self._device.typed_errors():
            if self._shared is None:
                self._owned += map(self._device.reserve, self._sizes)
            else:
                sizes = map(self._device.aligned, self._sizes)
                self._owned += map(self._shared.get_sub_region, self._starts, sizes)
            self._fault = self._device.zeros(_FAULT.itemsize)
        self._owned.append(self._fault)
        self._memory |= {value: self._owned[slot] for value, slot in self._slots.items()}
        yield

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        return self._run(inputs, rows)[0]

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        outputs, events = self._run(inputs, rows)
        node_us = np.zeros(len(self._given))
        for node, event in events:
            node_us[node] += (event.profile.end - event.profile.start) / 1000
        return outputs, node_us

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        self._cells = cells
        self._launches.clear()

    def close(self) -> None:
        for memory in self._owned:
            memory.release()

    def _run(
        self, inputs: Sequence[Buffer], rows: dict[str, int]
    ) -> tuple[list[Buffer], list[tuple[int, cl.Event]]]:
        device, graph, events = self._device, self._graph, []
        with device.typed_errors():
            specs = [value.spec.live(rows) for value in graph.outputs]
            outputs = [Buffer(device.reserve(spec.nbytes), spec) for spec in specs]
            brought = dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True))
            try:
                for node, kernel, items, arguments in self._launches_for(rows):
                    for at, each in enumerate(arguments):
                        kernel.set_arg(at, brought[each].memory if type(each) is Value else each)
                    events.append((node, cl.enqueue_nd_range_kernel(device.queue, kernel, items, (LANES,))))
            finally:
                device.queue.finish()
            if self._may_fault:
                self._raise_any_fault()
        return outputs, events

    def _raise_any_fault(self) -> None:
        found = np.zeros(1, _FAULT)
        cl.enqueue_copy(self._device.queue, found, self._fault)
        is_set, node, index, size = found.item()
        if is_set:
            cl.enqueue_copy(self._device.queue, self._fault, np.zeros(1, _FAULT))
            cause = (
                self._given[node].brick.undefined_result or f"index {index} is out of range for size {size}"
            )
            raise InvalidInputError(f"{self._given[node].name}: {cause}")

    def _launches_for(self, rows: dict[str, int]) -> list[_KernelLaunch]:
        key = tuple(rows.items())
        self._launches[key] = launches = self._launches.pop(key, None) or self._lower(rows)
        if len(self._launches) > _REMEMBERED_ROWS:
            del self._launches[next(iter(self._launches))]
        return launches

    def _lower(self, rows: dict[str, int]) -> list[_KernelLaunch]:
        places, launches = {node: at for at, node in enumerate(self._given)}, []
        for node in self._graph.nodes:
            place = places[node.origin]
            for source, name, groups, given in self._steps(node, rows):
                if groups:
                    arguments = [part for each in given for part in self._arguments(each, place)]
                    kernel = self._device.compiler.kernels(source)[name]
                    launches.append(_KernelLaunch(place, kernel, (groups * LANES,), arguments))
        return launches

    def _steps(self, node: Node, rows: dict[str, int] | None) -> Iterator[Step]:
        """Yield a node's launches with the live `rows`, or else at full capacity."""
        values = (*node.inputs, *node.outputs)
        operands = [Operand(v, v.spec if rows is None else v.spec.live(rows)) for v in values]
        lowering = LOWERINGS[type(node.brick)].lower.steps
        yield from lowering(node.brick, *operands)
        if lowering is products.route and node.name in self._cells:
            yield products.mark(self._cells[node.name], *operands)

    def _arguments(self, given: Any, node: int) -> list[Any]:
        if given is FAULT:
            return [self._fault, np.int32(node)]
        if type(given) is Operand:
            return [self._memory.get(given.value, given.value)]
        if type(given) is float:
            with np.errstate(over="ignore"):
                return [np.float32(given)]
        return [np.int64(given) if type(given) is int else given]


def _share_scratch(graph: Graph) -> tuple[dict[Value, int], list[int]]:
    """Return the buffer of each intermediate value, and the buffers' sizes.

    Values take turns in whole buffers. One block for all would pass a driver's limit on an allocation sooner.
    """
    slots, sizes, idle, outputs = dict[Value, int](), list[int](), list[int](), set(graph.outputs)
    for node, expired in zip(graph.nodes, graph.expiring(), strict=True):
        for value in (each for each in node.outputs if each not in outputs):
            needed = value.spec.nbytes
            if idle:
                slots[value] = min(idle, key=lambda slot: (sizes[slot] < needed, abs(sizes[slot] - needed)))
                idle.remove(slots[value])
            else:
                slots[value] = len(sizes)
                sizes.append(0)
            sizes[slots[value]] = max(sizes[slots[value]], needed)
        idle += (slots[value] for value in expired)
    return slots, sizes
