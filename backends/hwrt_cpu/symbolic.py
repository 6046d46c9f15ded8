"""A graph with symbolic sizes. It is linked once, and each run writes its own sizes into the steps."""

import ctypes
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from hwrt import Array, Spec
from hwrt.bricks import Size, give_way
from hwrt.graph import Graph, MemoryPlan, Node, Sizes, SymbolicMemoryPlan, Value
from hwrt_cpu import library
from hwrt_cpu.buffers import Buffer, Stored
from hwrt_cpu.executable import CpuExecutable, Frame, Machine
from hwrt_cpu.lowering import KernelOptions

_NO_ARENA = np.empty(0, np.uint8)
_MOST_KNOWN = 256

_AtSizes = tuple[Array, list[Callable[[], Array]], int]
"""A run's numbers, what makes its outputs, and the size of its scratch memory."""


class SymbolicExecutable(CpuExecutable):
    """Its steps have gaps for sizes, strides and offsets. It borrows its scratch memory for each run."""

    def __init__(self, machine: Machine, graph: Graph, constants: Mapping[Value, Stored]) -> None:
        self._integers: dict[Node, Sequence[int]] = {}
        super().__init__(machine, graph, constants)
        self._known: dict[tuple[int, ...], _AtSizes] = {}
        self._sizes: list[int] = []
        """The different sizes in the steps. A run's numbers are the values of these, then its offsets."""
        numbers: dict[Hashable, int] = {}
        sizes, offsets = dict[int, int](), dict[int, int]()

        def note(first: int, fields: Sequence[int]) -> None:
            for word, size in enumerate(fields, first):
                if isinstance(size, Size):
                    sizes[word] = numbers.setdefault(size.terms, len(numbers))
                    self._sizes[sizes[word] : sizes[word] + 1] = [size]

        for at, node in enumerate(graph.nodes):
            give_way()
            step = at * library.STEP.itemsize // 8
            note(step + _word(library.STEP, "integers"), self._integers.pop(node))
            for position, value in enumerate((*node.inputs, *node.outputs)):
                operand = step + _word(library.STEP, "operands") + position * library.OPERAND.itemsize // 8
                note(operand + _word(library.OPERAND, "shape"), value.spec.shape)
                if value in self._scratch_plan.blocks:
                    offsets[operand + _word(library.OPERAND, "offset")] = self._scratch_plan.blocks[value]
        self._gaps = np.array([*sizes, *offsets], np.intp)
        """The positions of the 64-bit words that a run fills."""
        self._fillers = np.array([*sizes.values(), *(len(numbers) + n for n in offsets.values())], np.intp)
        """For each gap, which of the run's numbers goes there."""

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        frame = self._borrow_frame(rows)
        try:
            return super().run(inputs, rows, keep)
        finally:
            self._return_scratch(frame)

    def run_steps(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, interrupt: ctypes.c_int
    ) -> Generator[int, None, Sequence[Buffer]]:
        frame = self._borrow_frame(rows)
        try:
            return (yield from super().run_steps(inputs, rows, keep, interrupt))
        finally:
            self._return_scratch(frame)

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        frame = self._borrow_frame(rows)
        try:
            return super().run_timed(inputs, rows, keep)
        finally:
            self._return_scratch(frame)

    def _borrow_frame(self, rows: dict[str, int]) -> Frame:
        """Return the frame that the next run takes, with these sizes in its steps and with scratch memory."""
        if self._frame.is_paused:  # That run keeps the steps as they are.
            self._steps = self._steps.copy()
            self._frame = self._new_frame()
        frame = self._frame
        if rows != frame.last_rows:
            numbers, self._makers, self._scratch_bytes = self._known.get(tuple(rows.values())) or self._at(
                rows
            )
            self._steps.view(np.int64)[self._gaps] = numbers[self._fillers]
            frame.last_rows = rows
        _use_arena(frame, self._machine.memory.lend_scratch(self._scratch_bytes))
        return frame

    def _return_scratch(self, frame: Frame) -> None:
        self._machine.memory.return_scratch(frame.arena.array)
        _use_arena(frame, _NO_ARENA)

    def _at(self, rows: dict[str, int]) -> _AtSizes:
        assert isinstance(rows, Sizes)
        offsets = self._scratch_plan.offsets(rows)
        numbers = np.array([*map(rows.of, self._sizes), *offsets], np.int64)
        makers = [self._machine.memory.maker(value.spec.live(rows)) for value in self._graph.outputs]
        if len(self._known) >= _MOST_KNOWN:
            del self._known[next(iter(self._known))]
        return self._known.setdefault(tuple(rows.values()), (numbers, makers, offsets[-1]))

    def _plan_memory(self, views: Mapping[Value, Value]) -> MemoryPlan:
        self._scratch_plan = SymbolicMemoryPlan(self._graph, views=views)
        return MemoryPlan(dict.fromkeys(self._scratch_plan.blocks, 0), 0)

    def _output_makers(self) -> list[Any]:
        return []

    def _options_of(self, node: Node) -> KernelOptions:
        options = super()._options_of(node)
        self._integers[node] = options.integers
        return options._replace(integers=_with_gaps(options.integers))

    def _operand(self, spec: Spec, slot: int, offset: int) -> tuple[object, ...]:
        return super()._operand(Spec(_with_gaps(spec.shape), spec.dtype), slot, offset)


def _use_arena(frame: Frame, arena: Array) -> None:
    frame.arena, frame.slots[-2] = Stored(arena), id(arena)


def _with_gaps(numbers: Sequence[int]) -> list[int]:
    return [0 if isinstance(number, Size) else number for number in numbers]


def _word(record: np.dtype[Any], field: str) -> int:
    """Return the position of a field, in 64-bit words."""
    assert record.fields is not None
    return record.fields[field][1] // 8
