"""A graph as one CUDA graph.

Constants and scratch have fixed addresses. Those of inputs and outputs change, so kernels find them in
the mailbox, beside the counts of live rows. The mailbox stands in the middle of the staging memory,
with the host's inputs after it and the outputs for the host before it. A run is then one copy in, one
launch, one copy out and one wait. Only what does not fit there is allocated and copied by itself.

A timed run replays a second graph, in which each kernel notes the GPU's clock as it starts. Those stamps
stand just before the mailbox, so they come back in the same copy.

Each routing kernel finds its record through a word of the mailbox too, which is null while it marks none.
So a record comes and goes in the stream's order, under a graph that stays as it is.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hwrt import Array, InvalidInputError, Spec
from hwrt.graph import Graph, Node, Value, plan_memory
from hwrt.hardware import Executable, RouteCell
from hwrt_cuda import steps
from hwrt_cuda.api import call
from hwrt_cuda.gpu import Gpu
from hwrt_cuda.launches import launches_of
from hwrt_cuda.pool import Block, Pool, aligned
from hwrt_cuda.staging import HALF, Staging, from_device_layout, to_device_layout
from hwrt_cuda.steps import FAULT_WORDS, WARP, KernelLaunch, Place, Target

_LINE = 256  # Values start on a line of the GPU's cache.
_STOP_CLOCK = KernelLaunch("clock", "stop_clock", 1, WARP, ())


@dataclass(eq=False)
class Buffer:
    """A tensor on the GPU, or a host array on its way into or out of one run."""

    spec: Spec
    block: Block | None = None
    array: Array | None = None

    @property
    def address(self) -> int:
        assert self.block is not None
        return self.block.address


class Machine(NamedTuple):
    """What all programs of one GPU run on."""

    gpu: Gpu
    pool: Pool
    staging: Staging

    @property
    def mailbox(self) -> int:
        return self.staging.device_address + HALF

    def values_of(self, buffer: Buffer) -> Array:
        return self.staging.read(buffer.address, buffer.spec) if buffer.array is None else buffer.array


class CudaExecutable(Executable[Buffer]):
    """A graph as a CUDA graph. Making one only compiles, and `load` makes all calls to the CUDA driver.

    The mailbox's words are the addresses of inputs and outputs, row counts, and records' addresses.
    """

    def __init__(
        self, machine: Machine, target: Target, graph: Graph, constants: Mapping[Value, Buffer]
    ) -> None:
        self._machine, self._graph = machine, graph
        self._axes = list(dict.fromkeys(value.spec.ragged for value in graph.inputs if value.spec.ragged))
        self._launches = launches_of(graph, target)
        self._memory = plan_memory(
            Graph(graph.inputs, tuple(_as_node(*pair) for pair in self._launches), graph.outputs), _LINE
        )
        self.held_bytes, self._constants = self._memory.size, constants
        self._images = machine.gpu.compile(launch.family for _, launch in self._launches)
        self._replay = self._timed_replay = None
        self._scratch: Block | None = None
        self._fetched: Collection[Value] = ()

    def expect_reads(self, outputs: Collection[Value]) -> None:
        self._fetched = outputs

    def use_scratch(self, buffer: Buffer) -> None:
        self._scratch = buffer.block

    def load(self) -> Iterator[None]:
        machine, graph, memory, constants = self._machine, self._graph, self._memory, self._constants
        machine.gpu.load(self._images)
        self._images = {}
        yield
        if self._scratch is None and memory.size:
            self._scratch = machine.pool.allocate(memory.size)
        scratch = self._scratch.address if self._scratch else 0

        ends = (*graph.inputs, *graph.outputs)
        places = {value: Place(slot=slot) for slot, value in enumerate(ends)}
        places |= {value: Place(buffer.address) for value, buffer in constants.items()}
        places |= {value: Place(scratch + offset) for value, offset in memory.offsets.items()}
        axes = {axis: len(ends) + index for index, axis in enumerate(self._axes)}
        self._routers = [node for node, launch in self._launches if launch.marks]
        self._records = [0] * len(self._routers)
        cells = {node: Place(slot=slot) for slot, node in enumerate(self._routers, len(ends) + len(axes))}

        self._steps: list[tuple[KernelLaunch, Array]] = []
        for number, (node, launch) in enumerate(self._launches, 1):
            operands = [
                None
                if v is None
                else steps.operand(launch.views.get(at, v.spec), places[v], axes.get(v.spec.ragged or "", -1))
                for at, v in enumerate(launch.operands)
            ]
            if launch.marks:
                operands.append(steps.operand(Spec((0,), "uint32"), cells[node]))
            self._steps.append((launch, steps.pack(launch, machine.mailbox, number, operands)))
            yield
        self._replay = self._record(self._steps)

    def _record(self, packed: Sequence[tuple[KernelLaunch, Array]]) -> Any:
        gpu = self._machine.gpu
        gpu.load(gpu.compile(launch.family for launch, _ in packed))
        ready = [(gpu.function(launch.family, launch.kernel), launch, step) for launch, step in packed]

        def enqueue(stream: object) -> None:
            for each in ready:
                steps.enqueue(stream, *each)

        return gpu.record(enqueue)

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        found = (cells.get(node.name) for node in self._routers)
        self._records = [0 if cell is None else cell.buffer.address + 4 * cell.offset for cell in found]

    def close(self) -> None:
        self._scratch = None
        for replay in (self._replay, self._timed_replay):
            if replay is not None:
                call("cuGraphExecDestroy", replay)
        self._machine.pool.collect()

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        return self._run(self._replay, inputs, rows, keep)

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        """A launch lasts from its start to the start of the next."""
        machine, count = self._machine, len(self._steps) + 1
        stamp_bytes = aligned(8 * count, _LINE)
        if self._timed_replay is None:
            packed = [*self._steps, (_STOP_CLOCK, steps.pack(_STOP_CLOCK, machine.mailbox, 0, ()))]
            first = machine.mailbox - stamp_bytes
            self._timed_replay = self._record(
                [(launch, steps.stamping(step, first + 8 * at)) for at, (launch, step) in enumerate(packed)]
            )
        outputs = self._run(self._timed_replay, inputs, rows, keep, stamp_bytes)
        stamps = machine.staging.host[HALF - stamp_bytes : HALF].view(np.int64)[:count]
        microseconds = np.zeros(len(self._graph.nodes))
        np.add.at(microseconds, self._owners, np.diff(stamps).clip(0) / 1e3)
        return outputs, microseconds

    @cached_property
    def _owners(self) -> Array:
        """For each launch, its node's position in the graph."""
        positions = {node: position for position, node in enumerate(self._graph.nodes)}
        return np.array([positions[node] for node, _ in self._launches], np.intp)

    def _run(
        self, replay: Any, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, stamp_bytes: int = 0
    ) -> Sequence[Buffer]:
        gpu, pool, staging = self._machine
        outputs = [Buffer(value.spec.live(rows)) for value in self._graph.outputs]
        words = FAULT_WORDS + len(inputs) + len(outputs) + len(self._axes) + len(self._records)
        start, end = HALF - stamp_bytes, HALF + aligned(8 * words, _LINE)
        staged: dict[Buffer, int] = {}
        for buffer in inputs:
            if buffer.array is not None and end + buffer.spec.nbytes <= 2 * HALF:
                staged[buffer], end = end, aligned(end + buffer.spec.nbytes, _LINE)
            elif buffer.array is not None:
                buffer.block = pool.allocate(buffer.spec.nbytes)
                staging.write(buffer.address, buffer.spec, buffer.array, 0)
        for value, buffer in zip(self._graph.outputs, outputs, strict=True):
            if (not keep or value in self._fetched) and buffer.spec.nbytes <= start:
                staged[buffer] = start = start - aligned(buffer.spec.nbytes, _LINE)
            else:
                buffer.block = pool.allocate(buffer.spec.nbytes)

        for buffer in inputs:
            if buffer.array is not None and buffer in staged:
                np.concatenate(to_device_layout(buffer.array), out=self._bytes(staged[buffer], buffer))
        addresses = [
            staging.device_address + staged[b] if b in staged else b.address for b in (*inputs, *outputs)
        ]
        mailbox = staging.host[HALF : HALF + 8 * words].view(np.int64)
        mailbox[:] = [0] * FAULT_WORDS + addresses + [rows[axis] for axis in self._axes] + self._records

        host, device = staging.host_address, staging.device_address
        call("cuMemcpyHtoDAsync", device + HALF, host + HALF, end - HALF, gpu.stream)
        call("cuGraphLaunch", replay, gpu.stream)
        call("cuMemcpyDtoHAsync", host + start, device + start, HALF + 8 * FAULT_WORDS - start, gpu.stream)
        gpu.wait()

        number, index, limit, _ = mailbox[:FAULT_WORDS].tolist()
        if number:
            node, _ = self._launches[number - 1]
            cause = node.brick.undefined_result or f"index {index} is out of range for size {limit}"
            raise InvalidInputError(f"{node.name}: {cause}")
        for buffer in outputs:
            if buffer in staged:
                buffer.array = from_device_layout(self._bytes(staged[buffer], buffer).copy(), buffer.spec)
        return outputs

    def _bytes(self, offset: int, buffer: Buffer) -> Array:
        return self._machine.staging.host[offset : offset + buffer.spec.nbytes]


def _as_node(node: Node, launch: KernelLaunch) -> Node:
    """Return a launch as the memory planner sees it."""
    inputs = tuple(value for value in launch.operands if value is not None and value not in launch.makes)
    return Node(node.name, node.brick, inputs, tuple(launch.makes))
