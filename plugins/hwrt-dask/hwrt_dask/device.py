"""A worker's device, as a `HardwareDevice` of this runtime. Tensors and programs stay on the worker."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from hwrt import Array, DeviceUnavailableError, HandleError, HwrtError, Spec
from hwrt.graph import Graph, Node, Value
from hwrt.hardware import (
    Allocations,
    DeviceMemory,
    DeviceStatus,
    Feature,
    HardwareCapabilities,
    HardwareConfig,
    HardwareMetrics,
    HardwareType,
    Launch,
    Limits,
    MemoryType,
    RouteMarks,
    Worker,
)
from hwrt_dask import wire
from hwrt_dask.connection import Connection

if TYPE_CHECKING:
    from hwrt_dask.cluster import Cluster, WorkerDevice

T = TypeVar("T")

_REMEMBERED_NODES = 4096
_PROBE_BYTES = (1 << 18, 1 << 20, 1 << 22)
_LONG_PROBE_S = 0.05


class RemoteDevice:
    """A device of a Dask worker.

    Each call is one round trip, made in the order of one queue. The next starts when it has ended.
    """

    hardware_type = HardwareType.CPU
    capabilities = HardwareCapabilities("a device that is not open")
    supported_operations: Collection[str] = ()
    _connection: Connection

    def __init__(self, device_id: str, target: "WorkerDevice", cluster: "Cluster") -> None:
        self.device_id, self._target, self._cluster = device_id, target, cluster
        self._handles = Allocations[DeviceMemory](device_id)
        self._queue: Worker | None = None
        self._ask_support = functools.lru_cache(_REMEMBERED_NODES)(functools.partial(self._aside, "supports"))

    def __repr__(self) -> str:
        return f"<device {self.device_id}>"

    def is_available(self) -> bool:
        return self._queue is not None and self._connection.status.online

    def status(self) -> DeviceStatus:
        if self._queue is None:
            return DeviceStatus(online=False)
        return replace(self._connection.status, busy=bool(self._queue.calls))

    def supports(self, node: Node) -> str | None:
        """The first question about each kind of node waits for the worker's answer."""
        try:
            reason: str | None = self._ask_support(wire.pack_alone(node))
        except HwrtError as error:
            return str(error)
        return reason

    async def initialize(self, config: HardwareConfig) -> None:
        if self._queue is not None:
            return
        target, queue = self._target, Worker(self.device_id, depth=config.queue_depth)
        try:
            self._connection, (self.hardware_type, has, self.supported_operations) = await queue.call(
                lambda: self._cluster.connect(self.device_id, target, config.memory_limit),
                undo=lambda opened: self._hang_up(opened[0]),
            )
        except BaseException:
            queue.stop()
            raise
        name = f"{target.device_id} of {target.address}: {has.name}"
        # Over the wire, links and runs share one ordered queue, and neither can pause.
        local = {Feature.CONCURRENT_LINK, Feature.PAUSABLE, Feature.SYMBOLIC_SIZES}
        features = has.features - local | {Feature.REMOTE}
        self.capabilities = replace(has, name=name, features=features)
        self._queue = queue

    async def shutdown(self) -> None:
        queue, self._queue = self._queue, None
        if queue is not None:
            queue.stop(last=lambda: self._hang_up(self._connection))
            await queue.join()

    async def reset(self) -> None:
        await self._open_queue().call_uncancellable(lambda: (self._handles.clear(), self._ask("reset")))

    async def metrics(self) -> HardwareMetrics:
        self._open_queue()
        metrics: HardwareMetrics = await Worker.once(self.device_id, lambda: self._aside("metrics"))
        return metrics

    async def synchronize(self) -> None:
        await self._call(lambda: self._ask("synchronize"))

    async def allocate_memory(self, size: int) -> DeviceMemory:
        return await self._call(lambda: self._adopt(self._ask("allocate_memory", size)), self._free)

    async def allocate_tensor(self, spec: Spec) -> DeviceMemory:
        return await self._call(lambda: self._adopt(self._ask("allocate_tensor", spec)), self._free)

    async def free_memory(self, memory: DeviceMemory) -> None:
        await self._open_queue().call_uncancellable(lambda: self._free(memory))

    async def write(self, memory: DeviceMemory, array: Array, at: int = 0) -> None:
        await self._call(lambda: self._ask("write", self._handles.get(memory), array, at))

    async def read(self, memory: DeviceMemory) -> Array:
        return await self._call(lambda: _owned(self._ask("read", self._handles.get(memory))))

    async def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        def link() -> DeviceMemory:
            theirs = [self._handles.get(constants[value]) for value in graph.constants]
            return self._adopt(self._ask("link", wire.pack(graph), theirs))

        return await self._call(link, self._free)

    async def launch(
        self,
        linked: DeviceMemory,
        inputs: Sequence[Array | DeviceMemory],
        *,
        rows: dict[str, int],
        keep: bool,
        on_start: Callable[[], None],
        timed: bool = False,
        routes: RouteMarks | None = None,
    ) -> Launch:
        def launch() -> Launch:
            on_start()
            options: dict[str, Any] = {"rows": rows, "keep": keep} | ({"timed": True} if timed else {})
            if routes is not None:
                with contextlib.suppress(HandleError):
                    options["routes"] = RouteMarks(self._handles.get(routes.memory), dict(routes.offsets))
            given = [self._handles.get(each) if isinstance(each, DeviceMemory) else each for each in inputs]
            request = "launch_and_keep" if keep else "launch"
            done: Launch = self._ask(request, self._handles.get(linked), given, options)
            return replace(done, outputs=tuple(map(self._adopt if keep else _owned, done.outputs)))

        return await self._call(launch, lambda done: keep and list(map(self._free, done.outputs)))

    async def measure(self, on_progress: Callable[[], None], again: bool = False) -> Limits:
        """The worker times its device. The way there and back is timed from here."""
        limits: Limits = await self._call(lambda: self._ask("limits", again))
        trips = []
        for _ in range(7):
            start = time.perf_counter()
            await self.synchronize()
            trips.append(time.perf_counter() - start)
        on_progress()
        per_byte = await self._call(self._seconds_a_byte) + (0 if limits.borrows else 1 / limits.transfer)
        return replace(limits, hop_us=1e6 * statistics.median(trips), transfer=1 / per_byte, borrows=False)

    def _seconds_a_byte(self) -> float:
        def echo(size: int) -> float:
            payload, start = np.ones(size, np.uint8), time.perf_counter()
            self._ask("echo", payload)
            return time.perf_counter() - start

        empty = min(echo(0), echo(0))
        for size in _PROBE_BYTES:
            if (seconds := min(echo(size), echo(size))) > empty + _LONG_PROBE_S:
                break
        return max(seconds - empty, seconds / 10) / (2 * size)

    def _open_queue(self) -> Worker:
        if self._queue is None:
            raise DeviceUnavailableError(f"{self.device_id} is not open")
        return self._queue

    async def _call(self, function: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        return await self._open_queue().call(function, undo=undo)

    def _ask(self, request: str, *arguments: Any) -> Any:
        return self._cluster.call(self._connection.work, request, *arguments)

    def _aside(self, request: str, *arguments: Any) -> Any:
        return self._cluster.call(self._connection.aside, request, *arguments)

    def _adopt(self, theirs: Any) -> DeviceMemory:
        kind = MemoryType.LOCAL if theirs.memory_type is MemoryType.HOST else theirs.memory_type
        return self._handles.add(theirs, theirs.size, kind)

    def _free(self, memory: Any) -> None:
        self._ask("free_memory", self._handles.remove(memory))

    def _hang_up(self, connection: Connection) -> None:
        self._handles.clear()
        with contextlib.suppress(HwrtError):  # A worker that is gone has let go of everything.
            self._cluster.call(connection.finish)


def _owned(array: Any) -> Array:
    """Return an aligned, writable array. An array comes as a view of a message, at any address."""
    owned: Array = np.require(array, requirements=["ALIGNED", "WRITEABLE"])
    return owned
