"""The few blocking calls behind a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.memory_plan import plan_memory
from hwrt.hardware.records import DeviceStatus, HardwareCapabilities, HardwareConfig, HardwareType
from hwrt.values.dtypes import Array
from hwrt.values.errors import ComputeError, HwrtError, UnsupportedError, describe, locate
from hwrt.values.memory import MemoryType
from hwrt.values.route_record import RouteCell
from hwrt.values.settings import Section
from hwrt.values.spec import Spec

Buffer = TypeVar("Buffer")

Kernel = Callable[..., object]
"""Called with a node's input buffers and then its output buffers, which it fills.

On a device with the feature "routes", an armed `TopKRouter` also gets a `RouteCell` as `record`.
"""


class Executable(ABC, Generic[Buffer]):
    """A linked graph."""

    held_bytes: int = 0
    """Scratch memory that it holds until `close`."""
    transient_bytes: int = 0
    """The most scratch memory that it allocates during a run."""

    @abstractmethod
    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        """Run to the end, and return a new buffer for each output. Unless `keep`, they go to `take`."""

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        """Like `run`, and give each node's microseconds. Only for a device with the feature "timed".

        Where nodes are fused, one of them gets the time and the others get zero.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot time its nodes")

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        """From now on each `TopKRouter` node that is named marks that record, and the others mark none.

        Only for a device with the feature "routes". It is called between runs, and only for a change.
        A record may be freed before the next call, but not before a run that marks it.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot record routes")

    def close(self) -> None:
        """Release what linking made."""


class Driver(ABC, Generic[Buffer]):
    """Subclass this, and the core supplies the async device: a thread, a queue, handles and accounting.

    All calls may block, and come one at a time on the device's thread, except for `count`, `supports`,
    `footprint`, `pooled_bytes` and `status`. Buffers are opaque to the core. Raise `UnsupportedError`,
    `OutOfMemoryError` or `DeviceLostError` where they apply; any other exception fails that one call.
    """

    hardware_type: HardwareType = HardwareType.CPU
    """A driver whose devices differ sets it in `__init__`, and lists the others in `other_types`."""
    other_types: ClassVar[Collection[HardwareType]] = ()
    memory_type: ClassVar[MemoryType] = MemoryType.HOST
    options: ClassVar[type[Section]] = Section
    """The backend's section of the config."""
    operations: ClassVar[Collection[str]] = ()
    """The names of the bricks that it has kernels for."""

    capabilities: HardwareCapabilities

    @classmethod
    def count(cls, options: Any) -> int:
        """How many devices there are. With none, raise `DeviceUnavailableError` with the reason."""
        return 1

    def __init__(self, config: HardwareConfig) -> None:
        """Open the device."""
        self.config = config

    def close(self) -> None:
        """Close the device. Its buffers and executables have been released."""

    @abstractmethod
    def supports(self, node: Node) -> str | None:
        """`None` if the driver can run `node`, else the reason. Pure, and called from any thread."""

    @abstractmethod
    def allocate(self, spec: Spec) -> Buffer:
        """A buffer of zeros. Its dtype is one that the device declares, or uint8 for plain bytes."""

    def free(self, buffer: Buffer) -> None:
        """Release a buffer. The default leaves it to the garbage collector."""

    @abstractmethod
    def write(self, buffer: Buffer, array: Array, at: int) -> None:
        """Copy `array` over the rows from `at` on. It fits, and has the buffer's dtype and rank."""

    @abstractmethod
    def read(self, buffer: Buffer) -> Array:
        """A copy of the whole buffer."""

    def lower(self, node: Node) -> Kernel:
        """The kernel for a supported node. A driver implements either this or `link`."""
        raise UnsupportedError(f"{type(self).__name__} implements neither `lower` nor `link`")

    def link(self, graph: Graph, constants: Mapping[Value, Buffer]) -> Executable[Buffer]:
        """Make a graph ready to run. The default calls each node's kernel in turn."""
        return KernelSequence(self, graph, constants)

    def borrow(self, array: Array) -> Buffer:
        """A buffer with the array's values, which one run reads. A host driver can avoid the copy."""
        buffer = self.allocate(Spec.of(array))
        try:
            self.write(buffer, array, 0)
        except BaseException:
            self.free(buffer)
            raise
        return buffer

    def take(self, buffer: Buffer) -> Array:
        """Read a buffer that is freed next. A host driver can avoid the copy."""
        return self.read(buffer)

    def view(self, buffer: Buffer) -> Array | None:
        """The buffer's own memory, if the host can use it as a plain array. It spares a plugin a copy."""
        return None

    def footprint(self, spec: Spec) -> int:
        """The bytes that a buffer of `spec` takes."""
        return spec.nbytes

    def pooled_bytes(self) -> int:
        """Freed memory that the driver keeps for reuse. Quick, and on any thread."""
        return 0

    def trim(self) -> None:
        """Give that memory back. The core calls this before it refuses an allocation."""

    def runs_inline(self, graph: Graph) -> bool:
        """Whether a run of `graph` that has measured quick may be made on the event loop's thread.

        It is made only while the device is idle, so calls still come one at a time.
        """
        return False

    def status(self) -> DeviceStatus:
        """What sensors tell: free memory, temperature, power, utilization. Quick, and on any thread."""
        return DeviceStatus(online=True)


class KernelSequence(Executable[Buffer]):
    """Runs a graph node by node, and frees each intermediate buffer after its last use."""

    def __init__(self, driver: Driver[Buffer], graph: Graph, constants: Mapping[Value, Buffer]) -> None:
        self._driver, self._graph, self._constants = driver, graph, dict(constants)
        self._plain = list(zip(graph.nodes, map(driver.lower, graph.nodes), graph.expiring(), strict=True))
        self._steps = self._plain
        self.transient_bytes = plan_memory(graph).size

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        self._steps = [
            (node, partial(kernel, record=cells[node.name]) if node.name in cells else kernel, expired)
            for node, kernel, expired in self._plain
        ]

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        return self._run(inputs, rows, None)

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        moments = [time.perf_counter()]
        return self._run(inputs, rows, moments), 1e6 * np.diff(moments)

    def _run(
        self, inputs: Sequence[Buffer], rows: dict[str, int], moments: list[float] | None
    ) -> list[Buffer]:
        given = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        made: dict[Value, Buffer] = {}
        try:
            for node, kernel, expired in self._steps:
                for value in node.outputs:
                    made[value] = self._driver.allocate(value.spec.live(rows))
                buffers = [made[v] if v in made else given[v] for v in (*node.inputs, *node.outputs)]
                call_kernel(kernel, buffers, node)
                for value in expired:
                    self._driver.free(made.pop(value))
                if moments is not None:
                    moments.append(time.perf_counter())
            return [made.pop(value) for value in self._graph.outputs]
        finally:
            for buffer in made.values():
                self._driver.free(buffer)


def call_kernel(kernel: Kernel, buffers: Sequence[object], node: Node) -> None:
    try:
        kernel(*buffers)
    except HwrtError as error:
        locate(error, node.name)
        raise
    except MemoryError:
        raise
    except Exception as error:
        raise ComputeError(f"{node}: {describe(error)}") from error
