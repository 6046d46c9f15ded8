"""A graph as the array of steps that the library runs in one call."""

import ctypes
from array import array
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hwrt import Array, InvalidInputError, Spec
from hwrt.bricks import Reshape, TopKRouter, give_way
from hwrt.graph import Graph, MemoryPlan, Node, Value, plan_memory
from hwrt.hardware import DTYPE_CODES, MAX_RANK, Executable, RouteCell
from hwrt_cpu import library
from hwrt_cpu.buffers import Buffer, Stored, batches_to_pack, pack_all
from hwrt_cpu.lowering import LOWERINGS, KernelOptions, weights_of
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


class Frame:
    """The state of one run: its scratch memory, the arrays in its slots, and the step that it is at."""

    def __init__(
        self, machine: Machine, steps: Array, slots: int, axes: int, size: int, arena: Stored | None = None
    ) -> None:
        self._steps = steps
        self.arena = arena or Stored(machine.memory.zeros(Spec([size], "uint8")))
        self.slots = memoryview(bytearray(16 * slots)).cast("q")
        """For each slot the id of its array, then whether that is packed."""
        self.rows = (ctypes.c_int64 * axes)()
        self.last_rows: dict[str, int] = {}
        self.makers: list[Callable[[], Array]] = []
        """What makes the outputs for `last_rows`."""
        self.packings, self.is_paused = -1, False
        self.call = library.RunArguments(
            context=machine.context,
            kernels=machine.kernels,
            steps=steps.ctypes.data,
            count=len(steps),
            slots=np.asarray(self.slots).ctypes.data,
            address_field=library.ADDRESS_FIELD,
            rows=ctypes.addressof(self.rows),
        )
        self.resume = partial(library.load().hwrt_run, ctypes.byref(self.call))


class CpuExecutable(Executable[Buffer]):
    """A graph as an array of steps. Making one touches no tensor, so the compile thread can do it.

    Steps find their operands in slots: the inputs, the outputs, the constants, and last the scratch memory.
    """

    _frame: Frame
    _scratch: Stored | None = None

    def __init__(self, machine: Machine, graph: Graph, constants: Mapping[Value, Stored]) -> None:
        self._machine, self._graph = machine, graph
        plan = self._plan_memory(_views_of(graph))
        self.held_bytes = plan.size
        self._constants = [constants[value] for value in graph.constants]
        self._weights = list(dict.fromkeys(constants[v] for node in graph.nodes for v in weights_of(node)))
        self._written = [constants[value] for value in graph.written.intersection(constants)]
        self._axes = list(dict.fromkeys(value.spec.ragged for value in graph.inputs if value.spec.ragged))
        self._makers = self._output_makers()

        own_slots = (*graph.inputs, *graph.outputs, *graph.constants)
        locations = {value: (slot, 0) for slot, value in enumerate(own_slots)}
        locations |= {value: (len(own_slots), offset) for value, offset in plan.offsets.items()}
        self._locations = locations
        """Each value's slot, and its offset there."""
        self._steps = np.zeros(len(graph.nodes), library.STEP)
        for step, node in zip(self._steps, graph.nodes, strict=True):
            give_way()
            self._describe(step, node, locations)
        self._slot_count = len(own_slots) + 1

    def use_scratch(self, buffer: Buffer) -> None:
        assert isinstance(buffer, Stored)
        self._scratch = buffer

    def load(self) -> Iterator[None]:
        """Pack the weights in place, a few at a time."""
        machine = self._machine
        for batch in batches_to_pack(self._weights, machine.threads):
            machine.packings += 1
            pack_all(batch, machine.threads)
            yield
        for buffer in self._written:
            advise(buffer.array, "MADV_NOHUGEPAGE")  # A KV cache is committed a page at a time.
        self._frame = self._new_frame(self._scratch)

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        frame = self._new_frame() if self._frame.is_paused else self._frame
        outputs = self._begin(frame, inputs, rows)
        if frame.resume():
            raise self._error(frame)
        return list(map(Stored, outputs)) if keep else outputs

    def run_steps(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, interrupt: ctypes.c_int
    ) -> Generator[int, None, Sequence[Buffer]]:
        frame = self._new_frame() if self._frame.is_paused else self._frame
        outputs, call = self._begin(frame, inputs, rows), frame.call
        call.interrupt = ctypes.addressof(interrupt)
        try:
            while not frame.resume():
                if call.next == call.count:
                    return list(map(Stored, outputs)) if keep else outputs
                frame.is_paused = True
                yield call.next
                self._catch_up(frame, inputs)
            raise self._error(frame)
        finally:
            call.interrupt, frame.is_paused = None, False

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        frame = self._new_frame() if self._frame.is_paused else self._frame
        outputs, ends = self._begin(frame, inputs, rows), np.empty(len(self._steps) + 1, np.int64)
        frame.call.ends = ends.ctypes.data
        try:
            if frame.resume():
                raise self._error(frame)
        finally:
            frame.call.ends = None
        return list(map(Stored, outputs)) if keep else outputs, (ends[1:] - ends[:-1]) / 1000

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        for step, node in zip(self._steps, self._graph.nodes, strict=True):
            if type(node.brick) is TopKRouter:
                cell = cells.get(node.name)
                step["integers"][0] = cell.buffer.array[cell.offset :].ctypes.data if cell else 0

    def _plan_memory(self, views: Mapping[Value, Value]) -> MemoryPlan:
        return plan_memory(self._graph, views=views)

    def _output_makers(self) -> list[Callable[[], Array]]:
        return [self._machine.memory.maker(value.spec) for value in self._graph.outputs]

    def _options_of(self, node: Node) -> KernelOptions:
        return LOWERINGS[type(node.brick)].lower.options(node.brick, *node.input_specs)

    def _new_frame(self, arena: Stored | None = None) -> Frame:
        return Frame(self._machine, self._steps, self._slot_count, len(self._axes), self.held_bytes, arena)

    def _begin(self, frame: Frame, inputs: Sequence[Buffer], rows: dict[str, int]) -> list[Array]:
        """Fill the frame's slots for a run, and return its new output arrays.

        Tiny bricks run on the event loop's thread, where each line here costs as much as their kernel.
        """
        slots, at, makers = frame.slots, 0, self._makers
        frame.call.next = 0
        if frame.packings != self._machine.packings:
            self._place_constants(frame)
        if self._axes:
            if rows != frame.last_rows:
                frame.rows[:] = [rows[axis] for axis in self._axes]
                frame.makers = [self._machine.memory.maker(v.spec.live(rows)) for v in self._graph.outputs]
                frame.last_rows = dict(rows)
            makers = frame.makers
        for buffer in inputs:
            if type(buffer) is Stored:
                slots[at], slots[at + 1] = id(buffer.array), buffer.packed
            else:
                slots[at], slots[at + 1] = id(buffer), 0
            at += 2
        outputs = []
        for make in makers:
            outputs.append(output := make())
            slots[at] = id(output)
            at += 2
        return outputs

    def _catch_up(self, frame: Frame, inputs: Sequence[Buffer]) -> None:
        """After a pause, allow for the tensors that another program's link has packed meanwhile."""
        if frame.packings != self._machine.packings:
            self._place_constants(frame)
            frame.slots[1 : 2 * len(inputs) : 2] = array("q", map(_is_packed, inputs))

    def _place_constants(self, frame: Frame) -> None:
        fields = [x for buffer in (*self._constants, frame.arena) for x in (id(buffer.array), buffer.packed)]
        frame.slots[-len(fields) :] = array("q", fields)
        frame.packings = self._machine.packings

    def _error(self, frame: Frame) -> Exception:
        fault = frame.call.fault
        name = self._graph.nodes[fault.step].name
        if fault.kind == library.UNDEFINED_RESULT:
            return InvalidInputError(f"{name}: {self._graph.nodes[fault.step].brick.undefined_result}")
        if fault.kind == library.INDEX_OUT_OF_RANGE:
            return InvalidInputError(f"{name}: index {fault.value} is out of range for size {fault.limit}")
        return MemoryError(f"{name} needs {fault.value:,} bytes to work in")

    def _describe(self, step: np.void, node: Node, locations: Mapping[Value, tuple[int, int]]) -> None:
        operands, kind = (*node.inputs, *node.outputs), type(node.brick)
        integers, reals = self._options_of(node)
        step["kernel"] = library.load().hwrt_find_kernel(kind.__name__.encode())
        step["count"], step["inputs"] = len(operands), len(node.inputs)
        step["integers"][: len(integers)], step["reals"][: len(reals)] = integers, reals
        step["operands"][: len(operands)] = [
            self._operand(value.spec, *locations[value]) for value in operands
        ]

    def _operand(self, spec: Spec, slot: int, offset: int) -> tuple[object, ...]:
        axis = -1 if spec.ragged is None else self._axes.index(spec.ragged)
        shape = spec.shape + (0,) * (MAX_RANK - spec.ndim)
        return slot, DTYPE_CODES.index(spec.dtype.name), spec.ndim, axis, offset, shape


def _views_of(graph: Graph) -> dict[Value, Value]:
    """Map each reshape of an intermediate value to that value. They share memory, so nothing is copied."""
    views: dict[Value, Value] = {}
    own = {*graph.inputs, *graph.outputs, *graph.constants}
    for node in graph.nodes:
        is_inner = own.isdisjoint((*node.inputs, *node.outputs))
        if type(node.brick) is Reshape and is_inner and len(node.dtypes) == 1:
            views[node.outputs[0]] = views.get(node.inputs[0], node.inputs[0])
    return views


def _is_packed(buffer: Buffer) -> bool:
    return type(buffer) is Stored and buffer.packed
