"""Run a graph in which some `ExpertFeedForward` nodes have tiered tensors for their stacks."""

import ctypes
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.driver import NEVER, Driver, Executable, KernelCache
from hwrt.hardware.experts.cache import DeviceExpertCache
from hwrt.hardware.experts.stack import TieredStack
from hwrt.hardware.experts.whole_graph import WholeGraph
from hwrt.hardware.extra_kernel import ExtraKernel
from hwrt.hardware.splicing import OnHost, SplicedExecutable, Stage, counting_nodes
from hwrt.values.memory import DeviceMemory
from hwrt.values.spec import Spec


class TieredExecutable(SplicedExecutable):
    """Runs the nodes between the experts as the driver links them, and gives the experts to their caches.

    Those stages never run at once, so they share their scratch memory if the driver allows it. A run
    therefore pauses only between stages and within experts. A driver that has `link_slots` gets the whole
    graph as one stage instead.
    """

    def __init__(
        self,
        driver: Driver[Any],
        graph: Graph,
        constants: Mapping[Value, Any],
        extras: Mapping[Node, ExtraKernel],
        link: Callable[[Graph, Mapping[Value, Any]], Executable[Any]],
        cache: KernelCache,
    ) -> None:
        self._stacks: dict[Node, TieredStack] = {
            node: constants[node.inputs[-1]]
            for node in graph.nodes
            if node.inputs and isinstance(constants.get(node.inputs[-1]), TieredStack)
        }
        extras = {node: kernel for node, kernel in extras.items() if node not in self._stacks}
        self._whole = None if extras else WholeGraph.link(driver, graph, constants, self._stacks)
        if (whole := self._whole) is None:
            super().__init__(driver, graph, constants, extras, link, cache, apart=self._stacks)
        else:
            super().__init__(driver, graph, constants, {}, lambda *_: whole.executable, cache)
        self._caches: set[DeviceExpertCache] = {each.buffer for each in self._stacks.values()}
        linked = [stage.executable for stage in self._stages if stage.executable and not whole]
        read = {value for node in self._stacks for value in node.inputs[:3]}
        read -= {*graph.outputs, *graph.written, *(value for node in extras for value in node.inputs)}
        for stage in self._stages:
            if stage.executable is not None:
                stage.executable.expect_reads(read.intersection(stage.graph.outputs))
        self._sharing = [each for each in linked if type(each).use_scratch is not Executable.use_scratch]
        self._scratch_bytes = max((each.held_bytes for each in self._sharing), default=0)
        self.held_bytes += self._scratch_bytes - sum(each.held_bytes for each in self._sharing)
        # Each route's output is kept until its row is summed.
        self.transient_bytes += max(
            n.input_specs[1].shape[1] * n.outputs[0].spec.nbytes for n in self._stacks
        )

    def exclusive_handles(self) -> set[DeviceMemory]:
        return {handle for cache in self._caches for handle in cache.handles}

    def load(self) -> Iterator[None]:
        if self._scratch_bytes:
            scratch = self._driver.allocate(Spec([self._scratch_bytes], "uint8"))
            self._cleanup.callback(self._driver.free, scratch)
            for executable in self._sharing:
                executable.use_scratch(scratch)
        return super().load()

    def _run(
        self,
        inputs: Sequence[Any],
        rows: dict[str, int],
        keep: bool,
        interrupt: ctypes.c_int,
        node_us: list[float] | None,
    ) -> Generator[int, None, Sequence[Any]]:
        with ExitStack() as passes:
            for cache in self._caches:
                passes.enter_context(cache.running(self.on_stall))
            if self._whole is not None:
                passes.enter_context(self._whole.running(rows))
            return (yield from super()._run(inputs, rows, keep, interrupt, node_us))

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
        if stage.executable is not None or (stack := self._stacks.get(stage.graph.nodes[0])) is None:
            pausing = NEVER if self._whole is None else interrupt
            return (yield from super()._run_stage(stage, operands, rows, keep, pausing, node_us, done_before))
        start = time.perf_counter()
        steps = stack.buffer.run_layer(stack.layer, *map(self._on_host, operands[:3]), interrupt)
        output = yield from counting_nodes(steps, lambda _: done_before)
        if node_us is not None:
            node_us.append(1e6 * (time.perf_counter() - start))
        return [OnHost(output)]
