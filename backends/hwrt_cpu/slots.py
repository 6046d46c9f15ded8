"""Graphs whose experts are in an expert cache. The kernels find the slots, and stop only at a miss."""

import ctypes
import time
from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np

from hwrt import Array, Spec
from hwrt.graph import Graph, Node, Value, expand
from hwrt.hardware import NEVER, SlotExecutable, SlotLayer, run_to_end
from hwrt_cpu import library
from hwrt_cpu.buffers import Buffer, Stored
from hwrt_cpu.executable import CpuExecutable, Machine

# The options of `native/kernels/experts.c`, and its kinds of `LayerPart`.
_SLOT_OF, _ROUTES_COPY, _ROUTE_OUTPUTS, _PART = range(1, 5)
_WAVE, _SUM = 1, 2


class CpuSlotExecutable(CpuExecutable, SlotExecutable[Buffer]):
    """Runs each layer of experts as its two kernels, and one that misses in waves, as its experts arrive.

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
        self._options = self._steps["integers"]
        for step, (_, layer) in self._layers.items():
            self._options[step, _ROUTES_COPY] = layer.routes.ctypes.data

    def use_slots(self, slots: Mapping[Node, tuple[Sequence[Buffer], Array]]) -> None:
        for step, (node, _) in self._layers.items():
            buffers, slot_of = slots[node]
            self._options[step : step + 2, _SLOT_OF] = slot_of.ctypes.data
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
                    for _ in self._run_in_waves(step, inputs, outputs, rows, interrupt):
                        yield self._owners[step]
                elif fault:
                    raise self._error(frame)
                if call.next == call.count:
                    return list(map(Stored, outputs)) if keep else outputs
                if interrupt.value:
                    yield self._owners[call.next]
                self._catch_up(frame, inputs)
        finally:
            call.interrupt = None

    def _run_in_waves(
        self,
        step: int,
        inputs: Sequence[Buffer],
        outputs: Sequence[Array],
        rows: dict[str, int],
        interrupt: ctypes.c_int,
    ) -> Iterator[None]:
        (node, layer), frame = self._layers[step], self._frame
        experts = self._array_of(node.inputs[1], inputs, outputs, rows)
        route_outputs = self._machine.memory.maker(Spec((experts.size, node.outputs[0].spec.shape[1])))()
        call, options = frame.call, self._options[step : step + 2]
        before = options.copy(), call.count, call.interrupt

        def run_part(first: int, part: int) -> None:
            options[:, _PART], call.next = part, first
            if frame.resume():
                raise self._error(frame)

        def compute_wave(slot_of: Array) -> None:
            self._catch_up(frame, inputs)
            options[:, _SLOT_OF] = slot_of.ctypes.data
            run_part(step, _WAVE)

        options[:, _ROUTES_COPY], options[:, _ROUTE_OUTPUTS] = 0, route_outputs.ctypes.data
        call.count, call.interrupt = step + 2, None
        try:
            yield from layer.run_in_waves(experts, compute_wave, interrupt)
            self._catch_up(frame, inputs)
            run_part(step + 1, _SUM)
        finally:
            options[:], call.count, call.interrupt = before

    def _array_of(
        self, value: Value, inputs: Sequence[Buffer], outputs: Sequence[Array], rows: dict[str, int]
    ) -> Array:
        """Return the memory of a value in the run that is under way."""
        slot, offset = self._locations[value]
        buffer = (*inputs, *outputs, *self._constants, self._frame.arena)[slot]
        spec = value.spec.live(rows)
        memory = buffer.array if isinstance(buffer, Stored) else buffer
        return np.ndarray(spec.shape, spec.dtype.storage, memory, offset)
