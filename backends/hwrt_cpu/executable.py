"""A graph as the array of steps that the library replays."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hwrt.bricks import TopKRouter
from hwrt.graph import Graph, Node, Value, plan_memory
from hwrt.hardware import Executable, RouteCell
from hwrt.values.dtypes import Array, uint8
from hwrt.values.errors import InvalidInputError
from hwrt.values.spec import Spec
from hwrt_cpu import library
from hwrt_cpu.buffers import Buffer, Stored, pack_all
from hwrt_cpu.library import DTYPES, MAX_RANK
from hwrt_cpu.lowering import LOWERINGS, weights_of
from hwrt_cpu.memory import MemoryPool, advise


@dataclass
class Machine:
    """What all programs of one device run on."""

    context: int
    """The library's threads and temporaries."""
    kernels: int
    """The table of one instruction set."""
    memory: MemoryPool = field(default_factory=lambda: MemoryPool(0))
    threads: int = 1
    packings: int = 0
    """Counts changes of layout: linking one program may pack a tensor that another has as a constant."""


class CpuExecutable(Executable[Buffer]):
    """Its slots are the inputs, the outputs, the constants, and last the arena of intermediate values."""

    def __init__(self, machine: Machine, graph: Graph, constants: Mapping[Value, Stored]) -> None:
        self._machine, self._graph = machine, graph
        plan = plan_memory(graph)
        self.held_bytes = plan.size
        arena = Stored(machine.memory.zeros(Spec([plan.size], uint8)))
        self._held = [*(constants[value] for value in graph.constants), arena]
        self._axes = list(dict.fromkeys(value.spec.ragged for value in graph.inputs if value.spec.ragged))
        self._makers = [machine.memory.maker(value.spec) for value in graph.outputs]

        own_slots = (*graph.inputs, *graph.outputs, *graph.constants)
        places = {value: (slot, 0) for slot, value in enumerate(own_slots)}
        places |= {value: (len(own_slots), offset) for value, offset in plan.offsets.items()}
        self._steps = np.zeros(len(graph.nodes), library.STEP)
        for step, node in zip(self._steps, graph.nodes, strict=True):
            self._describe(step, node, places)
        weights = (constants[each] for node in graph.nodes for each in weights_of(node))
        if plain := {each for each in weights if not each.packed}:
            machine.packings += 1
            pack_all(plain, machine.threads)
        for value in graph.written.intersection(constants):
            advise(constants[value].array, "MADV_NOHUGEPAGE")  # A KV cache is committed a page at a time.

        self._slots = memoryview(bytearray(16 * (len(own_slots) + 1))).cast("q")
        """For each slot its array's id, then whether it is packed."""
        self._rows = (ctypes.c_int64 * len(self._axes))()
        self._packings = -1
        self._call = library.Run(
            machine.context,
            machine.kernels,
            self._steps.ctypes.data,
            len(self._steps),
            np.asarray(self._slots).ctypes.data,
            library.ADDRESS_FIELD,
            ctypes.addressof(self._rows),
        )
        self._replay = partial(library.load().hwrt_run, ctypes.byref(self._call))

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        """Tiny bricks run on the event loop's thread, where each line here costs as much as their kernel."""
        slots, at, makers = self._slots, 0, self._makers
        if self._packings != self._machine.packings:
            self._place_held()
        if self._axes:
            self._rows[:] = [rows[axis] for axis in self._axes]
            makers = [self._machine.memory.maker(value.spec.live(rows)) for value in self._graph.outputs]
        for buffer in inputs:
            if type(buffer) is Stored:
                slots[at], slots[at + 1] = id(buffer.array), buffer.packed
            else:
                slots[at], slots[at + 1] = id(buffer), 0
            at += 2
        outputs = []
        for make in makers:
            outputs.append(array := make())
            slots[at] = id(array)
            at += 2
        if self._replay():
            raise self._error()
        return list(map(Stored, outputs)) if keep else outputs

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        ends = np.empty(len(self._steps) + 1, np.int64)
        self._call.ends = ends.ctypes.data
        try:
            return self.run(inputs, rows, keep), (ends[1:] - ends[:-1]) / 1000
        finally:
            self._call.ends = None

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        for step, node in zip(self._steps, self._graph.nodes, strict=True):
            if type(node.brick) is TopKRouter:
                cell = cells.get(node.name)
                step["integers"][0] = cell.buffer.array[cell.offset :].ctypes.data if cell else 0

    def _place_held(self) -> None:
        fields = [each for buffer in self._held for each in (id(buffer.array), buffer.packed)]
        np.asarray(self._slots)[-len(fields) :] = fields
        self._packings = self._machine.packings

    def _error(self) -> Exception:
        fault = self._call.fault
        name = self._graph.nodes[fault.step].name
        if fault.kind == library.UNDEFINED_RESULT:
            return InvalidInputError(f"{name}: {self._graph.nodes[fault.step].brick.undefined_result}")
        if fault.kind == library.INDEX_OUT_OF_RANGE:
            return InvalidInputError(f"{name}: index {fault.value} is out of range for size {fault.limit}")
        return MemoryError(f"{name} needs {fault.value:,} bytes to work in")

    def _describe(self, step: np.void, node: Node, places: Mapping[Value, tuple[int, int]]) -> None:
        operands, kind = (*node.inputs, *node.outputs), type(node.brick)
        integers, reals = LOWERINGS[kind].options(node.brick, *node.input_specs)
        step["kernel"] = library.load().hwrt_find_kernel(kind.__name__.encode())
        step["count"], step["inputs"] = len(operands), len(node.inputs)
        step["integers"][: len(integers)], step["reals"][: len(reals)] = integers, reals
        step["operands"][: len(operands)] = [self._operand(value.spec, *places[value]) for value in operands]

    def _operand(self, spec: Spec, slot: int, offset: int) -> tuple[object, ...]:
        axis = -1 if spec.ragged is None else self._axes.index(spec.ragged)
        shape = spec.shape + (0,) * (MAX_RANK - spec.ndim)
        return slot, DTYPES.index(spec.dtype.name), spec.ndim, axis, offset, shape
