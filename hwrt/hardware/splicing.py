"""Run a graph in which some nodes have a plugin's kernels, and the driver runs the nodes between them."""

import ctypes
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import split
from hwrt.hardware.driver import NEVER, Driver, Executable, Kernel, KernelCache, call_kernel, run_to_end
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.values.dtypes import Array
from hwrt.values.route_record import RouteCell
from hwrt.values.spec import Spec


@dataclass
class _OnHost:
    """A value that no buffer of the driver's holds yet."""

    array: Array


@dataclass
class _Stage:
    """Either one node with a plugin's kernel, or the nodes between two such, as the driver linked them."""

    graph: Graph
    executable: Executable[Any] | None = None
    call: Callable[[Sequence[Any], Sequence[Spec]], Sequence[Any]] | None = None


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
    ) -> None:
        """`link` links the nodes between the extra kernels, and is by default the driver's."""
        link, self._cache = link or driver.link, KernelCache() if cache is None else cache
        self.kernels: dict[Node, Kernel] = {}
        self._driver, self._graph, self._constants = driver, graph, dict(constants)
        self._extras, self._stages = extras, list[_Stage]()
        placed = [(str(at) if node in extras else "", node) for at, node in enumerate(graph.nodes)]
        with ExitStack() as cleanup:
            for label, part in split(graph, placed):
                if label:
                    self._stages.append(
                        _Stage(Graph(part.nodes[0].inputs, part.nodes, part.nodes[0].outputs))
                    )
                    continue
                executable = link(part, {value: self._constants[value] for value in part.constants})
                cleanup.callback(executable.close)
                self._stages.append(_Stage(part, executable))
            self._cleanup = cleanup.pop_all()
        self._last_use = {v: each for each in self._stages for v in (*each.graph.inputs, *each.graph.outputs)}
        linked = [each.executable for each in self._stages if each.executable]
        crossing = sum(driver.footprint(value.spec) for each in self._stages for value in each.graph.outputs)
        self.held_bytes = sum(each.held_bytes for each in linked)
        self.transient_bytes = crossing + max((each.transient_bytes for each in linked), default=0)

    def load(self) -> Iterator[None]:
        for stage in self._stages:
            if stage.executable is not None:
                yield from stage.executable.load()
            else:
                extra = self._extras[node := stage.graph.nodes[0]]
                call = self._on_arrays if extra.takes_arrays else self._on_buffers
                self._cache.lower(node, self, partial(extra.lower, node, self._driver))
                stage.call = partial(call, node, self.kernels[node])
                yield

    def borrow(self, array: Array) -> _OnHost:
        return _OnHost(array)

    def take(self, held: Any) -> Array:
        return held.array if isinstance(held, _OnHost) else self._driver.read(held)

    def free(self, held: Any) -> None:
        if not isinstance(held, _OnHost):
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
        self._stages, self._last_use = [], {}  # The stages' calls refer back to this object.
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
                results = yield from self._run_stage(stage, operands, rows, interrupt, node_us, done)
                made.update(zip(stage.graph.outputs, results, strict=True))
                done += len(stage.graph.nodes)
                for value in [each for each in made if self._last_use[each] is stage and each not in outputs]:
                    self.free(made.pop(value))
            for value in outputs:
                if keep and isinstance(made[value], _OnHost):
                    made[value] = self._stored(made[value].array)
            return [made.pop(value) for value in outputs]
        finally:
            for held in made.values():
                self.free(held)

    def _run_stage(
        self,
        stage: _Stage,
        operands: Sequence[Any],
        rows: dict[str, int],
        interrupt: ctypes.c_int,
        node_us: list[float] | None,
        done_before: int,
    ) -> Generator[int, None, Sequence[Any]]:
        if stage.executable is None:
            assert stage.call is not None
            start = time.perf_counter()
            outputs = stage.call(operands, [value.spec.live(rows) for value in stage.graph.outputs])
            if node_us is not None:
                node_us.append(1e6 * (time.perf_counter() - start))
            return outputs
        with ExitStack() as loans:
            buffers = self._as_buffers(operands, self._driver.borrow, loans)
            if node_us is not None:
                outputs, times = stage.executable.run_timed(buffers, rows, True)
                node_us.extend(times)
                return outputs
            steps = loans.enter_context(closing(stage.executable.run_steps(buffers, rows, True, interrupt)))
            try:
                while True:
                    yield done_before + next(steps)
            except StopIteration as end:
                results: Sequence[Any] = end.value
            return results

    def _on_arrays(
        self, node: Node, kernel: Kernel, operands: Sequence[Any], specs: Sequence[Spec]
    ) -> list[Any]:
        views = [each.array if isinstance(each, _OnHost) else self._driver.view(each) for each in operands]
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
        return list(map(_OnHost, outputs))

    def _on_buffers(
        self, node: Node, kernel: Kernel, operands: Sequence[Any], specs: Sequence[Spec]
    ) -> list[Any]:
        with ExitStack() as loans, ExitStack() as unless_done:
            buffers, outputs = self._as_buffers(operands, self._stored, loans), []
            for spec in specs:
                outputs.append(self._driver.allocate(spec))
                unless_done.callback(self._driver.free, outputs[-1])
            call_kernel(kernel, [*buffers, *outputs], node)
            unless_done.pop_all()
            return outputs

    def _as_buffers(
        self, operands: Sequence[Any], lend: Callable[[Array], Any], loans: ExitStack
    ) -> list[Any]:
        buffers = list(operands)
        for at, held in enumerate(operands):
            if isinstance(held, _OnHost):
                buffers[at] = lend(held.array)
                loans.callback(self._driver.free, buffers[at])
        return buffers

    def _stored(self, array: Array) -> Any:
        """Return a buffer like any tensor's, which what a driver's own `borrow` gives need not be."""
        return Driver.borrow(self._driver, array)
