"""Graphs whose experts are in an expert cache. The kernels find the slots, and stop only at a miss."""

import ctypes
import time
from collections.abc import Generator, Mapping, Sequence

import numpy as np

from hwrt import Array
from hwrt.graph import Graph, Node, Value, expand
from hwrt.hardware import NEVER, SlotExecutable, SlotLayer, run_to_end
from hwrt_cpu import library
from hwrt_cpu.buffers import Buffer, Stored
from hwrt_cpu.executable import CpuExecutable, Machine

_SLOT_OF, _ROUTES = 1, 2
"""Where the options of `native/kernels/experts.c` have those addresses."""


class CpuSlotExecutable(CpuExecutable, SlotExecutable[Buffer]):
    """Runs each layer of experts as its two kernels, and hands one that misses to the core.

    The core starts no other run of it while one is paused, so it needs only one frame.
    """

    def __init__(
        self,
        machine: Machine,
        graph: Graph,
        constants: Mapping[Value, Stored],
        layers: Mapping[Node, SlotLayer],
    ) -> None:
        parts = [
            (at, x)
            for at, node in enumerate(graph.nodes)
            for x in (node in layers and expand(node)) or [node]
        ]
        self._owners = [at for at, _ in parts]
        """For each step, its node's position in the graph."""
        self._layers = {self._owners.index(graph.nodes.index(node)): (node, layers[node]) for node in layers}
        """By the first of a layer's two steps."""
        self._stacks = {v: Stored(np.empty(0), packed=True) for node in layers for v in node.inputs[3:]}
        expanded = Graph(graph.inputs, tuple(part for _, part in parts), graph.outputs)
        super().__init__(machine, expanded, {**constants, **self._stacks})
        for step, (_, layer) in self._layers.items():
            self._steps[step]["integers"][_ROUTES] = layer.routes.ctypes.data

    def use_slots(self, slots: Mapping[Node, tuple[Sequence[Buffer], Array]]) -> None:
        for step, (node, _) in self._layers.items():
            buffers, slot_of = slots[node]
            self._steps["integers"][step : step + 2, _SLOT_OF] = slot_of.ctypes.data
            for value, buffer in zip(node.inputs[3:], buffers, strict=True):
                assert isinstance(buffer, Stored)
                # It has only the address, so that slots which are freed do not stay allocated.
                start = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(buffer.array.ctypes.data))
                self._stacks[value].array, self._stacks[value].packed = start, buffer.packed
        self._place_constants(self._frame)

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        return run_to_end(self.run_steps(inputs, rows, keep, NEVER))

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        microseconds, start = np.zeros(self._owners[-1] + 1), time.perf_counter()
        steps, node = self.run_steps(inputs, rows, keep, ctypes.c_int(1)), 0
        try:
            while True:
                done, end = next(steps), time.perf_counter()
                microseconds[node] += 1e6 * (end - start)
                node, start = done, time.perf_counter()
        except StopIteration as ended:
            microseconds[node] += 1e6 * (time.perf_counter() - start)
            return ended.value, microseconds

    def run_steps(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, interrupt: ctypes.c_int
    ) -> Generator[int, None, Sequence[Buffer]]:
        frame, call = self._frame, self._frame.call
        outputs = self._begin(frame, inputs, rows)
        call.interrupt = ctypes.addressof(interrupt)
        try:
            while True:
                if (fault := frame.resume()) == library.MISSING_EXPERT:
                    step = call.fault.step
                    node, layer = self._layers[step]
                    operands = (*node.inputs[:3], *node.outputs)
                    x, experts, gates, output = (self._array_of(v, inputs, outputs, rows) for v in operands)
                    for _ in layer.compute(x, experts, gates, output, interrupt):
                        yield self._owners[step]
                    call.next = step + 2
                elif fault:
                    raise self._error(frame)
                if call.next == call.count:
                    return list(map(Stored, outputs)) if keep else outputs
                if interrupt.value:
                    yield self._owners[call.next]
                self._catch_up(frame, inputs)
        finally:
            call.interrupt = None

    def _array_of(
        self, value: Value, inputs: Sequence[Buffer], outputs: Sequence[Array], rows: dict[str, int]
    ) -> Array:
        """Return the memory of a value in the run that is under way."""
        slot, offset = self._locations[value]
        buffer = (*inputs, *outputs, *self._constants, self._frame.arena)[slot]
        spec = value.spec.live(rows)
        memory = buffer.array if isinstance(buffer, Stored) else buffer
        return np.ndarray(spec.shape, spec.dtype.storage, memory, offset)
