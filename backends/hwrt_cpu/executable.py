"""A graph as the array of steps that the library replays."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwrt.graph import Graph, Value, plan_memory
from hwrt.hardware import Executable
from hwrt.values.dtypes import Array, uint8
from hwrt.values.errors import InvalidInputError
from hwrt.values.spec import Spec
from hwrt_cpu import library
from hwrt_cpu.buffers import Buffer
from hwrt_cpu.library import DTYPES, MAX_RANK
from hwrt_cpu.lowering import LOWERINGS


@dataclass
class Machine:
    """What all programs of one device run on."""

    context: int
    """The library's threads and temporaries."""
    kernels: int
    """The table of one instruction set."""
    packings: int = 0
    """Counts changes of layout: linking one program may pack a tensor that another has as a constant."""


class CpuExecutable(Executable[Buffer]):
    """Its slots are the inputs, the outputs, the constants, and last the arena of intermediate values."""

    def __init__(self, machine: Machine, graph: Graph, constants: Mapping[Value, Buffer]) -> None:
        self._machine, self._graph = machine, graph
        memory = plan_memory(graph)
        self.held_bytes = memory.size
        self._held = [
            *(constants[value] for value in graph.constants),
            Buffer.zeros(Spec([memory.size], uint8)),
        ]
        self._axes = list(dict.fromkeys(value.spec.ragged for value in graph.inputs if value.spec.ragged))

        own_slots = (*graph.inputs, *graph.outputs, *graph.constants)
        places = {value: (slot, 0) for slot, value in enumerate(own_slots)}
        places |= {value: (len(own_slots), offset) for value, offset in memory.offsets.items()}
        self._slots = np.zeros(len(own_slots) + 1, library.SLOT)
        self._packings = -1

        self._steps = np.zeros(len(graph.nodes), library.STEP)
        for step, node in zip(self._steps, graph.nodes, strict=True):
            lowering, operands = LOWERINGS[type(node.brick)], (*node.inputs, *node.outputs)
            step["kernel"] = library.load().hwrt_find_kernel(type(node.brick).__name__.encode())
            step["count"], step["parameter"] = len(operands), lowering.parameter(node.brick, node)
            step["operands"][: len(operands)] = [self._operand(v.spec, *places[v]) for v in operands]
            for weight in (node.inputs[position] for position in lowering.weights):
                if weight.is_constant and not constants[weight].packed:
                    constants[weight].pack()
                    machine.packings += 1
        self._rows, self._fault = (ctypes.c_int64 * len(self._axes))(), library.Fault()
        self._arguments = (
            self._steps.ctypes.data,
            len(self._steps),
            self._slots.ctypes.data,
            self._rows,
            self._fault,
        )
        for value in graph.written.intersection(constants):
            constants[value].advise("MADV_NOHUGEPAGE")  # A KV cache is committed a page at a time.

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        return self._run(inputs, rows, None)

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        ends = np.empty(len(self._steps) + 1, np.int64)
        return self._run(inputs, rows, ends.ctypes.data), (ends[1:] - ends[:-1]) / 1000

    def _run(self, inputs: Sequence[Buffer], rows: dict[str, int], ends: int | None) -> list[Buffer]:
        machine = self._machine
        if self._packings != machine.packings:
            self._slots[-len(self._held) :] = [(buffer.address, buffer.packed) for buffer in self._held]
            self._packings = machine.packings
        specs = [value.spec.live(rows) for value in self._graph.outputs]
        outputs = [Buffer(spec, np.empty(spec.shape, spec.dtype.storage)) for spec in specs]
        self._slots[: len(inputs) + len(outputs)] = [
            (each.address, each.packed) for each in (*inputs, *outputs)
        ]
        self._rows[:] = [rows[axis] for axis in self._axes]

        fault = self._fault
        library.load().hwrt_run(machine.context, machine.kernels, *self._arguments, ends)
        if fault.kind == library.INDEX_OUT_OF_RANGE:
            node = self._graph.nodes[fault.step]
            raise InvalidInputError(
                f"{node.name}: index {fault.value} is out of range for size {fault.limit}"
            )
        if fault.kind == library.OUT_OF_MEMORY:
            raise MemoryError(f"{self._graph.nodes[fault.step].name} needs {fault.value:,} bytes to work in")
        return outputs

    def _operand(self, spec: Spec, slot: int, offset: int) -> tuple[object, ...]:
        axis = -1 if spec.ragged is None else self._axes.index(spec.ragged)
        shape = spec.shape + (0,) * (MAX_RANK - spec.ndim)
        return slot, DTYPES.index(spec.dtype.name), spec.ndim, axis, offset, shape
