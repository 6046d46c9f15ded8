"""Run a linked graph on its driver: check the inputs, lend them to the driver, and collect the outputs."""

import logging
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hwrt.graph.graph import Graph
from hwrt.graph.memory_plan import SymbolicMemoryPlan
from hwrt.hardware.driver import Executable
from hwrt.hardware.driver_memory import DriverMemory
from hwrt.hardware.splicing import SplicedExecutable
from hwrt.hardware.types import Feature, Launch, RouteMarks
from hwrt.hardware.worker import Call
from hwrt.values.arrays import as_plain
from hwrt.values.dtypes import Array
from hwrt.values.errors import InvalidInputError, UnsupportedError
from hwrt.values.lru import Lru
from hwrt.values.memory import DeviceMemory, MemoryType
from hwrt.values.route_record import RouteCell
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")

_MOST_ROW_COUNTS = 256

InlineRun = Callable[[Sequence[Any]], tuple[Sequence[Any], float] | None]
"""Runs a linked graph on the calling thread, and returns its outputs and its microseconds.

Its inputs are not checked: they must be of the kinds and specs that it was made for. It returns `None`, and
does nothing, if the device has work or its memory has changed since.
"""


class RunSizes(NamedTuple):
    """The specs and byte counts of a run with one set of live row counts."""

    inputs: list[Spec]
    outputs: list[Spec]
    allocated: int
    """The bytes of the outputs and of the run's temporary memory."""
    output_bytes: int


class LinkedGraph:
    """A driver's `Executable`, with input checks and memory accounting around each run."""

    def __init__(
        self,
        memory: DriverMemory,
        executable: Executable[Any],
        graph: Graph,
        constants: Sequence[DeviceMemory],
        spliced: SplicedExecutable | None = None,
    ) -> None:
        """`spliced` is the executable again, if it is the core's and not the driver's."""
        self.executable, self.graph, self.constants = executable, graph, constants
        self._memory, features = memory, memory.driver.capabilities.features
        self._spliced = spliced
        self.runs_inline = not spliced and memory.driver.runs_inline(graph)
        self._buffer_owner: Any = spliced or memory.driver
        """The object whose `borrow`, `take` and `free` suit the executable's buffers."""
        self._copies_inputs = Feature.ZERO_COPY not in features
        self._makes_temporaries = Feature.REFERENCE in features
        writers = [at for at, node in enumerate(graph.nodes) if node.written]
        self._partly_written = range(writers[0] + 1, writers[-1] + 1) if writers else range(0)
        """The counts of finished nodes at which some, but not all, of the in-place writes have been made."""
        self._sizes = Lru[tuple[tuple[str, int], ...], RunSizes](_MOST_ROW_COUNTS)
        self._scratch = SymbolicMemoryPlan(graph) if graph.is_symbolic else None
        self._routes: RouteMarks | None = None
        self.checked_at = -1
        """The count of removals at which all constants were last known to be live."""

    def close(self) -> None:
        self.executable.close()

    def exclusive_handles(self) -> set[DeviceMemory]:
        return self._spliced.exclusive_handles() if self._spliced else set()

    def check_constants(self) -> None:
        allocations = self._memory.allocations
        removals = allocations.removals
        for constant in self.constants:
            allocations.get(constant)
        self.checked_at = removals

    def sizes(self, rows: dict[str, int]) -> RunSizes:
        if (sizes := self._sizes.get(key := tuple(rows.items()))) is not None:
            return sizes
        inputs = [value.spec.live(rows) for value in self.graph.inputs]
        for spec, value in zip(inputs, self.graph.inputs, strict=True):
            if value.spec.ragged and spec.shape > value.spec.shape:
                raise InvalidInputError(f"{spec} has more rows than {value.spec}")
        outputs = [value.spec.live(rows) for value in self.graph.outputs]
        scratch = self._scratch.offsets(rows)[-1] if self._scratch else self.executable.transient_bytes
        allocated = scratch + sum(map(self._memory.driver.footprint, outputs))
        return self._sizes.put(key, RunSizes(inputs, outputs, allocated, sum(x.nbytes for x in outputs)))

    def bytes_needed(self, inputs: Sequence[Array | DeviceMemory], sizes: RunSizes) -> int:
        if not self._copies_inputs:
            return sizes.allocated
        copied = (spec for spec, x in zip(sizes.inputs, inputs, strict=True) if type(x) is not DeviceMemory)
        return sizes.allocated + sum(map(self._memory.driver.footprint, copied))

    def run(
        self,
        call: Call,
        inputs: Sequence[Array | DeviceMemory],
        rows: dict[str, int],
        keep: bool,
        timed: bool = False,
        routes: RouteMarks | None = None,
    ) -> Generator[bool, None, None]:
        """Run once and set the call's result. Yield at each pause, and stop there if the call is cancelled.

        A run is never stopped between its first and its last in-place write, so that it makes all or none.
        """
        memory, executable, owner, sizes = self._memory, self.executable, self._buffer_owner, self.sizes(rows)
        size, counters = self.bytes_needed(inputs, sizes), memory.counters
        # A reference makes temporaries of its own, which nothing counts.
        memory.quota.require(size, passing=2 * size if self._makes_temporaries else 0)
        if routes is not None or self._routes is not None:
            self._set_route_targets(routes)
        temporary: list[Any] = []
        seconds, start, node_us = 0.0, time.perf_counter(), None
        if self._spliced is not None:

            def on_stall(stalled_s: float) -> None:
                """Like a pause, a wait counts neither against the run's budget nor as a hang."""
                nonlocal seconds
                seconds -= stalled_s
                call.started_at += stalled_s

            self._spliced.on_stall = on_stall
        try:
            buffers = self._buffers(inputs, sizes.inputs, temporary)
            if timed:
                results, node_us = executable.run_timed(buffers, rows, keep)
            elif call.step_us is None:
                results = executable.run(buffers, rows, keep)
            else:
                steps = executable.run_steps(buffers, rows, keep, call.interrupt)
                try:
                    while True:
                        nodes_done = next(steps)
                        if not call.is_cancelled:
                            seconds += time.perf_counter() - start
                            yield True
                            start = time.perf_counter()
                        if call.is_cancelled and nodes_done not in self._partly_written:
                            return
                except StopIteration as end:
                    results = end.value
                finally:
                    steps.close()
            if keep:
                outputs = tuple(map(memory.store, results, sizes.outputs))
            else:
                temporary += results
                counters.bytes_moved += sizes.output_bytes
                outputs = tuple(map(owner.take, results))
        finally:
            for buffer in temporary:
                owner.free(buffer)
            if self._spliced is not None:
                self._spliced.on_stall = lambda stalled_s: None
            seconds += time.perf_counter() - start
            counters.busy_s += seconds
        counters.done += 1
        call.result = Launch(outputs, 1e6 * seconds, node_us)

    def run_nested(self, inputs: Sequence[Array], rows: dict[str, int]) -> list[Array]:
        """Run within another run, which has allowed for the memory. The inputs are not checked."""
        owner, temporary = self._buffer_owner, []
        try:
            for array in inputs:
                temporary.append(owner.borrow(array))
            results = self.executable.run(temporary, rows, False)
            temporary += results
            return list(map(owner.take, results))
        finally:
            for buffer in temporary:
                owner.free(buffer)

    def inline(
        self, inputs: Sequence[Array | DeviceMemory], rows: dict[str, int], keep: bool, busy: set[Any]
    ) -> InlineRun:
        """Return an `InlineRun` for inputs like these. It declines while `busy`, the queue, has calls."""
        memory, sizes = self._memory, self.sizes(rows)
        memory.quota.require(self.bytes_needed(inputs, sizes))
        self._set_route_targets(None)
        allocations, counters, driver, clock = (
            memory.allocations,
            memory.counters,
            memory.driver,
            time.perf_counter,
        )
        borrow, run, take, free = driver.borrow, self.executable.run, driver.take, driver.free
        removals, used = allocations.removals, allocations.used
        has_tensors = any(type(each) is DeviceMemory for each in inputs)
        moved = 0 if has_tensors else sum(spec.nbytes for spec in sizes.inputs)
        moved += 0 if keep else sizes.output_bytes

        def run_inline(given: Sequence[Any]) -> tuple[Sequence[Any], float] | None:
            if busy or allocations.removals != removals or allocations.used != used:
                return None
            temporary: list[Any] = []
            start = clock()
            try:
                if has_tensors:
                    buffers = self._buffers(given, sizes.inputs, temporary)
                else:
                    temporary += map(borrow, given)
                    buffers = temporary
                results = run(buffers, rows, keep)
                if keep:
                    outputs: list[Any] = list(map(memory.store, results, sizes.outputs))
                else:
                    temporary += results
                    outputs = list(map(take, results))
            finally:
                for buffer in temporary:
                    free(buffer)
            seconds = clock() - start
            counters.busy_s += seconds
            counters.done += 1
            counters.bytes_moved += moved
            return outputs, 1e6 * seconds

        return run_inline

    def _buffers(self, inputs: Sequence[Any], specs: Sequence[Spec], temporary: list[Any]) -> list[Any]:
        """Return a buffer for each input. Those that are made for host arrays are added to `temporary`."""
        buffers = []
        for value, spec, given in zip(self.graph.inputs, specs, inputs, strict=True):
            if type(given) is DeviceMemory:
                if given.memory_type is MemoryType.TIERED:
                    raise InvalidInputError(
                        "a stack of an expert cache cannot be an input. Let the function close over it"
                    )
                buffers.append(self._memory.buffer_for(spec, given))
                continue
            flags = given.flags
            is_plain = given.dtype == spec.dtype.storage and flags.c_contiguous and flags.aligned
            if not (is_plain and given.shape == spec.storage_shape):
                if Spec.of(given) != spec:
                    raise InvalidInputError(f"an array of {Spec.of(given)} cannot stand for this {spec}")
                given = as_plain(given)
            if value in self.graph.written:
                raise InvalidInputError(f"an array of {Spec.of(given)} cannot stand for this {spec}")
            temporary.append(self._buffer_owner.borrow(given))
            buffers.append(temporary[-1])
            self._memory.counters.bytes_moved += given.nbytes
        return buffers

    def _set_route_targets(self, routes: RouteMarks | None) -> None:
        """Point the routing nodes at their records. If that fails the run goes on, and readers notice."""
        if routes is not None:
            try:
                buffer = self._memory.stored(routes.memory).buffer
                if routes is not self._routes:
                    self._routes = routes
                    self.executable.aim({name: RouteCell(buffer, at) for name, at in routes.offsets.items()})
                return
            except Exception as error:
                logger.debug("%s runs unrecorded: %s", self._memory.config.device_id, error)
        if self._routes is not None:
            with suppress(UnsupportedError):  # Then no cell was ever set.
                self.executable.aim({})
            self._routes = None
