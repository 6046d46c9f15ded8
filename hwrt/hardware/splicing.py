"""Run a graph in which some nodes have a plugin's kernels, and the stretches between them the driver's."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import split
from hwrt.hardware.driver import Driver, Executable, Kernel, call_kernel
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
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    run: Callable[[Sequence[Any], dict[str, int], list[float] | None], Sequence[Any]]


class Spliced(Executable[Any]):
    """Its values are buffers or host arrays, and change form only where a stage needs the other.

    So it stands in for the driver in `borrow`, `take` and `free` too.
    """

    def __init__(
        self,
        driver: Driver[Any],
        graph: Graph,
        constants: Mapping[Value, Any],
        extras: Mapping[Node, ExtraKernel],
    ) -> None:
        self._driver, self._graph, self._constants = driver, graph, dict(constants)
        self._stretches: list[tuple[Graph, Executable[Any]]] = []
        placed = [(str(at) if node in extras else "", node) for at, node in enumerate(graph.nodes)]
        with ExitStack() as cleanup:
            self._stages = [
                self._lower(part.nodes[0], extras[part.nodes[0]]) if label else self._link(part, cleanup)
                for label, part in split(graph, placed)
            ]
            self._cleanup = cleanup.pop_all()
        self._last_use = {value: each for each in self._stages for value in (*each.inputs, *each.outputs)}
        crossing = sum(driver.footprint(value.spec) for each in self._stages for value in each.outputs)
        self.held_bytes = sum(each.held_bytes for _, each in self._stretches)
        self.transient_bytes = crossing + max(
            (each.transient_bytes for _, each in self._stretches), default=0
        )

    def borrow(self, array: Array) -> _OnHost:
        return _OnHost(array)

    def take(self, held: Any) -> Array:
        return held.array if isinstance(held, _OnHost) else self._driver.read(held)

    def free(self, held: Any) -> None:
        if not isinstance(held, _OnHost):
            self._driver.free(held)

    def run(self, inputs: Sequence[Any], rows: dict[str, int], keep: bool) -> Sequence[Any]:
        return self._run(inputs, rows, keep, None)

    def run_timed(
        self, inputs: Sequence[Any], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Any], Array]:
        node_us: list[float] = []
        return self._run(inputs, rows, keep, node_us), np.array(node_us)

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        for part, executable in self._stretches:
            executable.aim({node.name: cells[node.name] for node in part.nodes if node.name in cells})

    def close(self) -> None:
        self._cleanup.close()

    def _run(
        self, inputs: Sequence[Any], rows: dict[str, int], keep: bool, node_us: list[float] | None
    ) -> list[Any]:
        given, outputs = (
            self._constants | dict(zip(self._graph.inputs, inputs, strict=True)),
            self._graph.outputs,
        )
        made: dict[Value, Any] = {}
        try:
            for stage in self._stages:
                operands = [made[value] if value in made else given[value] for value in stage.inputs]
                made.update(zip(stage.outputs, stage.run(operands, rows, node_us), strict=True))
                for value in [each for each in made if self._last_use[each] is stage and each not in outputs]:
                    self.free(made.pop(value))
            for value in outputs:
                if keep and isinstance(made[value], _OnHost):
                    made[value] = self._stored(made[value].array)
            return [made.pop(value) for value in outputs]
        finally:
            for held in made.values():
                self.free(held)

    def _link(self, part: Graph, cleanup: ExitStack) -> _Stage:
        executable = self._driver.link(part, {value: self._constants[value] for value in part.constants})
        cleanup.callback(executable.close)
        self._stretches.append((part, executable))

        def run(operands: Sequence[Any], rows: dict[str, int], node_us: list[float] | None) -> Sequence[Any]:
            with ExitStack() as loans:
                buffers = self._as_buffers(operands, self._driver.borrow, loans)
                if node_us is None:
                    return executable.run(buffers, rows, True)
                outputs, times = executable.run_timed(buffers, rows, True)
                node_us.extend(times)
                return outputs

        return _Stage(part.inputs, part.outputs, run)

    def _lower(self, node: Node, extra: ExtraKernel) -> _Stage:
        kernel = extra.lower(node, self._driver)
        call = partial(self._on_arrays if extra.takes_arrays else self._on_buffers, node, kernel)

        def run(operands: Sequence[Any], rows: dict[str, int], node_us: list[float] | None) -> Sequence[Any]:
            start = time.perf_counter()
            outputs = call(operands, [value.spec.live(rows) for value in node.outputs])
            if node_us is not None:
                node_us.append(1e6 * (time.perf_counter() - start))
            return outputs

        return _Stage(node.inputs, node.outputs, run)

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
        """A buffer like any tensor's, which what a driver's own `borrow` gives need not be."""
        return Driver.borrow(self._driver, array)
