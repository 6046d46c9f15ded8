"""Run a graph in which some nodes have a plugin's kernels, and the driver runs the nodes between them."""

import ctypes
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import split
from hwrt.hardware.driver import (
    NEVER,
    Driver,
    Executable,
    Kernel,
    KernelCache,
    SizedKernel,
    call_kernel,
    kernel_at,
    kernel_of,
    run_to_end,
)
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.values.dtypes import Array
from hwrt.values.memory import DeviceMemory
from hwrt.values.route_record import RouteCell
from hwrt.values.sizes import as_examples
from hwrt.values.spec import Spec

T = TypeVar("T")


@dataclass(slots=True)
class OnHost:
    """A value that no buffer of the driver's holds yet."""

    array: Array


@dataclass
class Stage:
    """Either one node with a plugin's kernel, or the nodes between two such, as the driver linked them."""

    graph: Graph
    executable: Executable[Any] | None = None
    call: Callable[[Kernel, Sequence[Any], Sequence[Spec]], Sequence[Any]] | None = None
    expiring: list[Value] = field(default_factory=list)
    """What a stage has made and no later one needs."""


class SplicedExecutable(Executable[Any]):
    """Runs the stages of such a graph in turn.

    Its values are buffers or host arrays, and are converted only where a stage needs the other form. So it
    stands in for the driver in `borrow`, `take` and `free` too.
    """

    def __init__(
        self,
        driver: Driver[Any],
        graph: Graph,
        constants: Mapping[Value, Any],
        extras: Mapping[Node, ExtraKernel],
        link: Callable[[Graph, Mapping[Value, Any]], Executable[Any]] | None = None,
        cache: KernelCache | None = None,
        apart: Collection[Node] = (),
    ) -> None:
        """`link` links the nodes between the extra kernels, and is by default the driver's.

        The nodes in `apart` are stages of their own too, which a subclass runs.
        """
        link, self._cache = link or driver.link, KernelCache() if cache is None else cache
        self.kernels: dict[Node, Kernel | SizedKernel] = {}
        self._driver, self._graph, self._constants = driver, graph, dict(constants)
        self._extras, self._stages = extras, list[Stage]()
        self.on_stall: Callable[[float], None] = lambda seconds: None
        """The next run tells this the seconds of each wait for something other than its device."""
        placed = [(str(at) if x in extras or x in apart else "", x) for at, x in enumerate(graph.nodes)]
        with ExitStack() as cleanup:
            for label, part in split(graph, placed):
                if label:
                    self._stages.append(Stage(Graph(part.nodes[0].inputs, part.nodes, part.nodes[0].outputs)))
                    continue
                executable = link(part, {value: self._constants[value] for value in part.constants})
                cleanup.callback(executable.close)
                self._stages.append(Stage(part, executable))
            self._cleanup = cleanup.pop_all()
        self._count_memory()

    @as_examples()
    def _count_memory(self) -> None:
        driver, graph = self._driver, self._graph
        last_use = {v: each for each in self._stages for v in (*each.graph.inputs, *each.graph.outputs)}
        live = crossing = 0
        for stage in self._stages:
            for value in stage.graph.outputs:
                if value not in graph.outputs:  # The core counts those.
                    live += driver.footprint(value.spec)
                    last_use[value].expiring.append(value)
            crossing = max(crossing, live)
            live -= sum(driver.footprint(value.spec) for value in stage.expiring)
        linked = [each.executable for each in self._stages if each.executable]
        self.held_bytes = sum(each.held_bytes for each in linked)
        self.transient_bytes = crossing + max((each.transient_bytes for each in linked), default=0)

    def exclusive_handles(self) -> set[DeviceMemory]:
        """Return the memory that a run uses beside its constants. It is the run's alone while it pauses."""
        return set()

    def load(self) -> Iterator[None]:
        for stage in self._stages:
            if stage.executable is not None:
                yield from stage.executable.load()
            elif extra := self._extras.get(node := stage.graph.nodes[0]):
                call = self._on_arrays if extra.takes_arrays else self._on_buffers
                self._cache.lower(node, self, partial(kernel_of, node, partial(_lower, extra, self._driver)))
                stage.call = partial(call, node)
                yield

    def borrow(self, array: Array) -> OnHost:
        return OnHost(array)

    def take(self, held: Any) -> Array:
        return held.array if isinstance(held, OnHost) else self._driver.read(held)

    def free(self, held: Any) -> None:
        if not isinstance(held, OnHost):
            self._driver.free(held)

    def run(self, inputs: Sequence[Any], rows: dict[str, int], keep: bool) -> Sequence[Any]:
        return run_to_end(self._run(inputs, rows, keep, NEVER, None))

    def run_steps(
        self, inputs: Sequence[Any], rows: dict[str, int], keep: bool, interrupt: ctypes.c_int
    ) -> Generator[int, None, Sequence[Any]]:
        return self._run(inputs, rows, keep, interrupt, None)

    def run_timed(
        self, inputs: Sequence[Any], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Any], Array]:
        node_us: list[float] = []
        return run_to_end(self._run(inputs, rows, keep, NEVER, node_us)), np.array(node_us)

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        for stage in self._stages:
            if stage.executable is not None:
                names = (node.name for node in stage.graph.nodes)
                stage.executable.aim({name: cells[name] for name in names if name in cells})

    def close(self) -> None:
        self._stages = []  # The stages' calls refer back to this object.
        self._cleanup.close()

    def _run(
        self,
        inputs: Sequence[Any],
        rows: dict[str, int],
        keep: bool,
        interrupt: ctypes.c_int,
        node_us: list[float] | None,
    ) -> Generator[int, None, Sequence[Any]]:
        given = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        outputs, done = self._graph.outputs, 0
        made: dict[Value, Any] = {}
        try:
            for stage in self._stages:
                if done and interrupt.value:
                    yield done
                operands = [made[value] if value in made else given[value] for value in stage.graph.inputs]
                is_kept = keep or stage is not self._stages[-1]
                results = yield from self._run_stage(stage, operands, rows, is_kept, interrupt, node_us, done)
                made.update(zip(stage.graph.outputs, results, strict=True))
                done += len(stage.graph.nodes)
                for value in stage.expiring:
                    self.free(made.pop(value))
            for value in outputs:
                if keep and isinstance(made[value], OnHost):
                    made[value] = self._stored(made[value].array)
            return [made.pop(value) for value in outputs]
        finally:
            for held in made.values():
                self.free(held)

    def _run_stage(
        self,
        stage: Stage,
        operands: Sequence[Any],
        rows: dict[str, int],
        keep: bool,
        interrupt: ctypes.c_int,
        node_us: list[float] | None,
        done_before: int,
    ) -> Generator[int, None, Sequence[Any]]:
        if stage.executable is None:
            assert stage.call is not None
            start = time.perf_counter()
            kernel = kernel_at(self.kernels[stage.graph.nodes[0]], rows)
            outputs = stage.call(kernel, operands, [value.spec.live(rows) for value in stage.graph.outputs])
            if node_us is not None:
                node_us.append(1e6 * (time.perf_counter() - start))
            return outputs
        loans: list[Any] = []
        try:
            buffers = self._as_buffers(operands, self._driver.borrow, loans)
            if node_us is not None:
                outputs, times = stage.executable.run_timed(buffers, rows, keep)
                node_us.extend(times)
            elif interrupt is NEVER:
                outputs = stage.executable.run(buffers, rows, keep)
            else:
                with closing(stage.executable.run_steps(buffers, rows, keep, interrupt)) as steps:
                    outputs = yield from counting_nodes(steps, lambda done: done_before + done)
            if keep:
                return outputs
            loans += outputs
            return [OnHost(self._driver.take(buffer)) for buffer in outputs]
        finally:
            for buffer in loans:
                self._driver.free(buffer)

    def _on_host(self, held: Any) -> Array:
        if type(held) is OnHost:
            return held.array
        view = self._driver.view(held)
        return self._driver.read(held) if view is None else view

    def _on_arrays(
        self, node: Node, kernel: Kernel, operands: Sequence[Any], specs: Sequence[Spec]
    ) -> list[Any]:
        views = [each.array if isinstance(each, OnHost) else self._driver.view(each) for each in operands]
        arrays = [
            self._driver.read(held) if view is None else view.view()
            for held, view in zip(operands, views, strict=True)
        ]
        for at, array in enumerate(arrays):
            array.flags.writeable = at in node.brick.writes
        outputs = [np.zeros(spec.storage_shape, spec.dtype.storage) for spec in specs]
        call_kernel(kernel, [*arrays, *outputs], node)
        for at in node.brick.writes:
            if views[at] is None:
                self._driver.write(operands[at], arrays[at], 0)
        return list(map(OnHost, outputs))

    def _on_buffers(
        self, node: Node, kernel: Kernel, operands: Sequence[Any], specs: Sequence[Spec]
    ) -> list[Any]:
        loans: list[Any] = []
        outputs: list[Any] = []
        try:
            buffers = self._as_buffers(operands, self._stored, loans)
            for spec in specs:
                outputs.append(self._driver.allocate(spec))
            call_kernel(kernel, [*buffers, *outputs], node)
        except BaseException:
            loans += outputs
            raise
        finally:
            for buffer in loans:
                self._driver.free(buffer)
        return outputs

    def _as_buffers(
        self, operands: Sequence[Any], lend: Callable[[Array], Any], loans: list[Any]
    ) -> list[Any]:
        """Return a buffer for each operand. Those that are made for host arrays are added to `loans`."""
        buffers = list(operands)
        for at, held in enumerate(operands):
            if type(held) is OnHost:
                buffers[at] = lend(held.array)
                loans.append(buffers[at])
        return buffers

    def _stored(self, array: Array) -> Any:
        """Return a buffer like any tensor's, which what a driver's own `borrow` gives need not be."""
        return Driver.borrow(self._driver, array)


def _lower(extra: ExtraKernel, driver: Driver[Any], node: Node) -> Kernel:
    return extra.lower(node, driver)


def counting_nodes(steps: Generator[Any, None, T], count: Callable[[Any], int]) -> Generator[int, None, T]:
    """Pass on a stage's pauses, each as the count of the whole graph's nodes that are done."""
    try:
        while True:
            yield count(next(steps))
    except StopIteration as end:
        result: T = end.value
        return result
