"""Link a graph in short steps, so that the device's runs go on meanwhile."""

import threading
import time
from collections.abc import Generator, Mapping
from typing import Any

from hwrt.graph.graph import Graph, Value
from hwrt.graph.sizing import symbolically
from hwrt.hardware.driver import Executable, KernelCache, KernelSequence
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.experts.executable import TieredExecutable
from hwrt.hardware.experts.stack import TieredStack
from hwrt.hardware.extra_kernel import kernel_for
from hwrt.hardware.linked import LinkedGraph
from hwrt.hardware.splicing import SplicedExecutable
from hwrt.hardware.types import Feature
from hwrt.values.errors import UseAfterResetError
from hwrt.values.memory import DeviceMemory, MemoryType

STEP_S = 0.005
"""Linking gives the device's thread back after this long, as soon as the driver's call returns."""


class Linker:
    """One link that is under way.

    The device calls `advance` on its thread until that returns a handle. When `needs_compile` is set, it
    first calls `compile` on the compile thread. Only a driver with `Feature.CONCURRENT_LINK` needs that.
    """

    def __init__(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> None:
        self._graph, self._constants = graph, constants
        self._steps: Generator[None, None, None] | None = None
        self._executable: Executable[Any] | None = None
        self._spliced: SplicedExecutable | None = None
        self._handle: DeviceMemory | None = None
        self._compiling = threading.Lock()
        self._is_closed = False
        self.needs_compile = False
        self.busy_s = self.longest_step_s = 0.0

    @property
    def held_bytes(self) -> int:
        return self._executable.held_bytes if self._executable else 0

    @property
    def has_started(self) -> bool:
        return self._steps is not None

    def advance(self, memory: DriverMemory, kernels: KernelCache) -> DeviceMemory | None:
        if self._is_closed:
            raise UseAfterResetError(f"{memory.config.device_id} was reset while a program was being linked")
        self._steps = self._steps or self._link(memory, kernels)
        start = time.perf_counter()
        for _ in self._steps:
            if self.needs_compile or time.perf_counter() > start + STEP_S:
                break
        seconds = time.perf_counter() - start
        self.busy_s, self.longest_step_s = self.busy_s + seconds, max(self.longest_step_s, seconds)
        return self._handle

    def compile(self) -> None:
        with self._compiling:
            start = time.perf_counter()
            if not self._is_closed:
                self._build()
            self.needs_compile = False
            self.busy_s += time.perf_counter() - start

    def close(self) -> None:
        """Release what an unfinished link has made. This waits for a `compile` that is running."""
        with self._compiling:
            self._is_closed = True
            if self._steps is not None:
                self._steps.close()

    def _link(self, memory: DriverMemory, kernels: KernelCache) -> Generator[None, None, None]:
        graph, handles = self._graph, list(self._constants.values())
        self._buffers = {
            each: memory.buffer_for(each.spec, self._constants[each]) for each in graph.constants
        }
        self._memory, self._kernels = memory, kernels
        with memory.pinned(handles):
            try:
                if Feature.CONCURRENT_LINK in memory.driver.capabilities.features:
                    self.needs_compile = True
                    yield
                else:
                    self._build()
                executable = self._executable
                assert executable is not None
                memory.quota.require(executable.held_bytes)
                yield from executable.load()
                memory.quota.require(executable.held_bytes)  # Other calls may have allocated meanwhile.
                linked = LinkedGraph(memory, executable, graph, handles, self._spliced)
            except BaseException:
                if self._executable is not None:
                    self._executable.close()
                raise
        self._handle = memory.allocations.add(linked, executable.held_bytes, MemoryType.CACHE)

    def _build(self) -> None:
        driver, graph, buffers = self._memory.driver, self._graph, self._buffers
        offered = self._memory.config.kernels
        with symbolically(graph.nodes):
            extras = {node: each for node in graph.nodes if offered and (each := kernel_for(node, offered))}
            for node in (node for node in graph.nodes if node.environment and node not in extras):
                # Its answer was for the example. Asking again limits the sizes to those that get the same.
                driver.supports(node)
        is_tiered = any(isinstance(buffer, TieredStack) for buffer in buffers.values())
        if extras or is_tiered:
            kind = TieredExecutable if is_tiered else SplicedExecutable
            self._spliced = kind(driver, graph, buffers, extras, self._link_part, self._kernels)
            self._executable = self._spliced
        else:
            self._executable = self._link_part(graph, buffers)

    def _link_part(self, graph: Graph, buffers: Mapping[Value, Any]) -> Executable[Any]:
        """Link nodes that the driver has its own kernels for."""
        if Feature.LOWERS not in self._memory.capabilities.features:
            with symbolically(graph.nodes):
                return self._memory.driver.link(graph, buffers)
        sequence = KernelSequence(self._memory.driver, graph, buffers, self._kernels)
        return sequence.loaded() if self.needs_compile else sequence
