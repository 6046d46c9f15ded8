"""A driver, with the handles, checks and counts that every device needs. It lives on one thread."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from hwrt.graph.graph import Graph, Value
from hwrt.hardware.allocations import Allocations
from hwrt.hardware.driver import Driver, Executable
from hwrt.hardware.extra_kernel import kernel_for
from hwrt.hardware.local import Direct
from hwrt.hardware.mapping import Image, MappingDriver
from hwrt.hardware.quota import Quota
from hwrt.hardware.records import HardwareConfig, HardwareMetrics, Launch, RouteMarks
from hwrt.hardware.sharing import SharingDriver
from hwrt.hardware.splicing import Spliced
from hwrt.values.arrays import as_plain
from hwrt.values.dtypes import Array
from hwrt.values.errors import HandleError, InvalidInputError, OutOfMemoryError, UnsupportedError, require
from hwrt.values.memory import DeviceMemory, MemoryType
from hwrt.values.route_record import RouteCell
from hwrt.values.spec import Spec

logger = logging.getLogger("hwrt")


@dataclass
class _Stored:
    buffer: Any
    spec: Spec


@dataclass
class _Linked:
    executable: Executable[Any]
    graph: Graph
    constants: tuple[DeviceMemory, ...]
    checked_at: int
    """The count of removals at which all constants were last known to be live."""
    runs_inline: bool = False
    routes: RouteMarks | None = None
    """What its routing nodes may be aimed at."""


class Ledger:
    """Checks each call before the driver sees it, so a driver never meets a dead or misfit buffer."""

    def __init__(self, driver_type: type[Driver[Any]], config: HardwareConfig) -> None:
        self._driver_type, self._config = driver_type, config
        self._allocations = Allocations[_Stored | _Linked](config.device_id)
        self._opened = time.perf_counter()
        self._done = self._failed = self._bytes_moved = 0
        self._busy_s = 0.0
        self._running: _Linked | None = None
        self._stranded: list[_Stored | _Linked] = []
        self._is_closed = True
        self.reopen()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as steps:  # Each step runs even if one before it fails, as on a lost device.
            steps.callback(self.driver.close)
            for entry in reversed([*self._stranded, *self._allocations.clear()]):
                steps.callback(self._release, entry)

    def reopen(self) -> None:
        self.driver = driver = self._driver_type(self._config)
        self.quota, self._is_closed = Quota(driver, self._config, self._allocations), False
        self._copies_inputs = (
            type(driver).borrow is Driver.borrow or driver.memory_type is not MemoryType.HOST
        )
        self.capabilities = driver.capabilities
        if type(driver).link is Driver.link:
            self.capabilities = replace(self.capabilities, features=self.capabilities.features | {"timed"})

    def held_bytes(self) -> int:
        """All that is allocated, and what the current run has taken besides. From any thread."""
        running = self._running
        return self._allocations.used + (self._run_bytes(running, None) if running else 0)

    def abandon(self) -> None:
        """Called from another thread while this one hangs. What needs no call of the driver is let go."""
        entries = self._allocations.clear()
        self._stranded = [] if type(self.driver).free is Driver.free else entries

    def metrics(self) -> HardwareMetrics:
        elapsed, runs = time.perf_counter() - self._opened, self._done + self._failed
        return HardwareMetrics(
            operations_done=self._done,
            operations_failed=self._failed,
            operations_per_s=self._done / elapsed,
            latency_us=1e6 * self._busy_s / runs if runs else 0.0,
            bytes_moved=self._bytes_moved,
            utilization=self._busy_s / elapsed,
        )

    def allocate(self, spec: Spec) -> DeviceMemory:
        if spec.dtype not in self.driver.capabilities.dtypes:
            raise UnsupportedError(f"{self._config.device_id} cannot hold {spec.dtype}")
        require(spec.ragged is None, f"a tensor cannot be ragged, but {spec} is")
        return self.allocate_raw(spec)

    def allocate_raw(self, spec: Spec) -> DeviceMemory:
        self.quota.require(self.driver.footprint(spec))
        return self._store(self.driver.allocate(spec), spec)

    def free(self, *memories: DeviceMemory) -> None:
        for memory in memories:
            self._release(self._allocations.remove(memory))

    def write(self, memory: DeviceMemory, array: Array, at: int) -> None:
        stored, array = self._stored(memory), as_plain(array)
        target, source = stored.spec, Spec.of(array)
        require(
            (source.dtype, source.ndim, source.shape[1:]) == (target.dtype, target.ndim, target.shape[1:]),
            f"cannot write {source} into {target}: the dtype and all axes but the first must match",
        )
        rows, room = (source.shape or (1,))[0], (target.shape or (1,))[0]
        require(0 <= at <= room - rows, f"{rows} rows at {at} do not fit {target}")
        if target.ndim == 1:
            require(at % target.dtype.block == 0, f"{at} is inside a block of {target}")
        self.driver.write(stored.buffer, array, at)
        self._bytes_moved += array.nbytes

    def read(self, memory: DeviceMemory) -> Array:
        stored = self._stored(memory)
        self.quota.require(0, passing=stored.spec.nbytes)
        array = self.driver.read(stored.buffer)
        self._bytes_moved += array.nbytes
        return array

    def import_capsule(self, capsule: Any, copy: bool) -> tuple[DeviceMemory, Spec]:
        buffer, spec = self.sharing.import_capsule(capsule, copy)
        return self._store(buffer, spec), spec

    def export_capsule(self, memory: DeviceMemory) -> Any:
        """The one call that comes from other threads. It only reads the table."""
        return self.sharing.export_capsule(self._stored(memory).buffer)

    @property
    def sharing(self) -> SharingDriver[Any]:
        if not isinstance(self.driver, SharingDriver):
            raise UnsupportedError(f"{self._config.device_id} shares no memory through DLPack")
        return self.driver

    def expose(self, memory: DeviceMemory) -> Image:
        return self.mapping.expose(self._stored(memory).buffer)

    def adopt(self, images: Mapping[DeviceMemory, Image]) -> None:
        for memory, image in images.items():
            self.mapping.adopt(self._stored(memory).buffer, image)

    @property
    def mapping(self) -> MappingDriver[Any]:
        if not isinstance(self.driver, MappingDriver):
            raise UnsupportedError(f"{self._config.device_id} maps no files")
        return self.driver

    def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        buffers = {value: self._buffer_for(value.spec, constants[value]) for value in graph.constants}
        extras = {node: each for node in graph.nodes if (each := kernel_for(node, self._config.kernels))}
        executable = (
            Spliced(self.driver, graph, buffers, extras) if extras else self.driver.link(graph, buffers)
        )
        try:
            self.quota.require(executable.held_bytes)
        except OutOfMemoryError:
            executable.close()
            raise
        linked = _Linked(executable, graph, tuple(constants.values()), self._allocations.removals)
        linked.runs_inline = not extras and self.driver.runs_inline(graph)
        return self._allocations.add(linked, executable.held_bytes, MemoryType.CACHE)

    def runs_inline(self, memory: DeviceMemory) -> bool:
        return self._linked(memory).runs_inline

    def launch(
        self,
        memory: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        rows: dict[str, int],
        keep: bool,
        timed: bool = False,
        routes: RouteMarks | None = None,
    ) -> Launch:
        start = time.perf_counter()
        try:
            self._running = linked = self._linked(memory)
            self._aim(linked, routes)
            outputs, node_us = self._run(linked, inputs, rows, keep, timed)
        except BaseException:
            self._failed += 1
            raise
        finally:
            seconds, self._running = time.perf_counter() - start, None
            self._busy_s += seconds
        self._done += 1
        return Launch(outputs, 1e6 * seconds, node_us)

    def direct(self, memory: DeviceMemory, rows: dict[str, int]) -> Direct:
        """`launch` for arrays that fit, for as long as nothing has been allocated or freed."""
        linked, allocations, driver = self._linked(memory), self._allocations, self.driver
        self.quota.require(self._run_bytes(linked, rows))
        self._aim(linked, None)
        removals, used, clock = allocations.removals, allocations.used, time.perf_counter
        moved = sum(value.spec.live(rows).nbytes for value in (*linked.graph.inputs, *linked.graph.outputs))
        borrow, run, take = driver.borrow, linked.executable.run, driver.take

        def direct(arrays: Sequence[Array]) -> tuple[list[Array], float] | None:
            if allocations.removals != removals or allocations.used != used:
                return None
            start = clock()
            outputs = list(map(take, run(list(map(borrow, arrays)), rows, False)))
            seconds = clock() - start
            self._busy_s += seconds
            self._done += 1
            self._bytes_moved += moved
            return outputs, 1e6 * seconds

        return direct

    def _aim(self, linked: _Linked, routes: RouteMarks | None) -> None:
        """A record that cannot be reached is no reason to fail a run: its reader finds the rows missing."""
        if routes is not None:
            try:
                buffer = self._stored(routes.memory).buffer
                if routes is not linked.routes:
                    linked.routes = routes
                    linked.executable.aim(
                        {name: RouteCell(buffer, at) for name, at in routes.offsets.items()}
                    )
                return
            except Exception as error:
                logger.debug("%s runs unrecorded: %s", self._config.device_id, error)
        if linked.routes is not None:
            with suppress(UnsupportedError):  # Then no cell was ever set.
                linked.executable.aim({})
            linked.routes = None

    def _run_bytes(self, linked: _Linked, rows: dict[str, int] | None) -> int:
        specs = (value.spec if rows is None else value.spec.live(rows) for value in linked.graph.outputs)
        return linked.executable.transient_bytes + sum(map(self.driver.footprint, specs))

    def _run(
        self,
        linked: _Linked,
        inputs: Sequence[Array | DeviceMemory],
        rows: dict[str, int],
        keep: bool,
        timed: bool,
    ) -> tuple[tuple[Array | DeviceMemory, ...], Array | None]:
        graph, driver, executable = linked.graph, self.driver, linked.executable
        specs, size = [value.spec.live(rows) for value in graph.outputs], self._run_bytes(linked, rows)
        if self._copies_inputs:
            size += sum(
                driver.footprint(Spec.of(each)) for each in inputs if not isinstance(each, DeviceMemory)
            )
        # A reference makes temporaries of its own, which nothing counts.
        self.quota.require(size, passing=2 * size if "reference" in self.capabilities.features else 0)
        buffers, temporary = [], []
        port = executable if type(executable) is Spliced else driver
        try:
            for value, given in zip(graph.inputs, inputs, strict=True):
                spec = value.spec.live(rows)
                if spec.shape > value.spec.shape:
                    raise InvalidInputError(f"{spec} has more rows than {value.spec}")
                if isinstance(given, DeviceMemory):
                    buffers.append(self._buffer_for(spec, given))
                    continue
                if Spec.of(given) != spec or value in graph.written:
                    raise InvalidInputError(f"an array of {Spec.of(given)} cannot stand for this {spec}")
                temporary.append(port.borrow(as_plain(given)))
                buffers.append(temporary[-1])
                self._bytes_moved += given.nbytes
            results, node_us = (
                executable.run_timed(buffers, rows, keep)
                if timed
                else (executable.run(buffers, rows, keep), None)
            )
            if keep:
                return tuple(map(self._store, results, specs)), node_us
            temporary += results
            self._bytes_moved += sum(spec.nbytes for spec in specs)
            return tuple(map(port.take, results)), node_us
        finally:
            for buffer in temporary:
                port.free(buffer)

    def _store(self, buffer: Any, spec: Spec) -> DeviceMemory:
        return self._allocations.add(
            _Stored(buffer, spec), self.driver.footprint(spec), self.driver.memory_type
        )

    def _stored(self, memory: DeviceMemory) -> _Stored:
        entry = self._allocations.get(memory)
        if not isinstance(entry, _Stored):
            raise HandleError("this handle is a linked graph, not a tensor")
        return entry

    def _buffer_for(self, spec: Spec, memory: DeviceMemory) -> Any:
        stored = self._stored(memory)
        if stored.spec != spec:
            raise InvalidInputError(f"the graph needs {spec}, but the tensor is {stored.spec}")
        return stored.buffer

    def _linked(self, memory: DeviceMemory) -> _Linked:
        entry = self._allocations.get(memory)
        if not isinstance(entry, _Linked):
            raise HandleError("this handle is a tensor, not a linked graph")
        if entry.checked_at != self._allocations.removals:
            for constant in entry.constants:
                self._allocations.get(constant)
            entry.checked_at = self._allocations.removals
        return entry

    def _release(self, entry: _Stored | _Linked) -> None:
        if isinstance(entry, _Stored):
            self.driver.free(entry.buffer)
        else:
            entry.executable.close()
