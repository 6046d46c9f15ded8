"""The few blocking calls behind a device."""

import ctypes
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.memory_plan import plan_memory
from hwrt.hardware.claim import Claim
from hwrt.hardware.types import DeviceStatus, HardwareCapabilities, HardwareConfig, HardwareType
from hwrt.values.dtypes import Array
from hwrt.values.errors import ComputeError, HwrtError, UnsupportedError, describe, locate
from hwrt.values.memory import MemoryType
from hwrt.values.route_record import RouteCell
from hwrt.values.settings import Section
from hwrt.values.spec import Spec

Buffer = TypeVar("Buffer")
T = TypeVar("T")

Kernel = Callable[..., object]
"""Called with a node's input buffers and then its output buffers, which it fills.

On a device with the feature "routes", an armed `TopKRouter` also gets a `RouteCell` as `record`.
"""


class Executable(ABC, Generic[Buffer]):
    """A linked graph, as `Driver.link` returns it. Only `run` must be implemented."""

    held_bytes: int = 0
    """Scratch memory that it holds until `close`."""
    transient_bytes: int = 0
    """The most scratch memory that it allocates during a run. For symbolic sizes, the core works it out."""

    def load(self) -> Iterator[None]:
        """Finish linking, on the device's thread. Yield between pieces of work, so that runs can go first.

        With `Feature.CONCURRENT_LINK`, this is the place to allocate memory and to read or repack constants.
        """
        return iter(())

    def use_scratch(self, buffer: Buffer) -> None:
        """Work in this buffer of at least `held_bytes` bytes, and allocate none. It is called before `load`.

        Implement it so that the parts of a model with an expert cache share their scratch memory. The buffer
        outlasts the executable, and none of its runs is paused.
        """

    def expect_reads(self, outputs: Collection[Value]) -> None:
        """Note that the host reads these outputs after each run. It is called before `load`.

        Implement it to fetch them with the run's own wait. They may also be inputs of other runs, and never
        become tensors.
        """

    def loaded(self) -> Self:
        """Do all of `load` now, for an executable that is used without the core."""
        for _ in self.load():
            pass
        return self

    @abstractmethod
    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        """Run to the end, and return a new buffer for each output. Unless `keep`, they go to `take`."""

    def run_steps(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, interrupt: ctypes.c_int
    ) -> Generator[int, None, Sequence[Buffer]]:
        """Like `run`, as a generator that can pause between nodes. Declare it with `Feature.PAUSABLE`.

        After a node, if `interrupt.value` is not zero, yield the count of nodes that are done. The driver
        may get any call before the generator is resumed, or closed because its job was cancelled. That
        includes another run of this executable, which then needs scratch memory of its own.
        """
        yield from ()
        return self.run(inputs, rows, keep)

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        """Like `run`, and give each node's microseconds. Declare it with `Feature.TIMED`.

        Where nodes are fused, one of them gets the time and the others get zero.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot time its nodes")

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        """From now on each `TopKRouter` node that is named marks that record, and the others mark none.

        Declare it with `Feature.ROUTES`. It is called between runs, and only for a change.
        A record may be freed before the next call, but not before a run that marks it.
        """
        raise UnsupportedError(f"{type(self).__name__} cannot record routes")

    def close(self) -> None:
        """Release what linking made."""


class Driver(ABC, Generic[Buffer]):
    """The blocking calls behind a device.

    Subclass it, and the core supplies the async device: a thread, a queue, handles and accounting.

    All calls may block, and come one at a time on the device's thread, except for `count`, `supports`,
    `claim`, `footprint`, `pooled_bytes` and `status`. With `Feature.CONCURRENT_LINK`, `link` and `lower` come
    on a compile thread instead, one at a time, while the device goes on running programs.

    Buffers are opaque to the core. Raise `UnsupportedError`, `OutOfMemoryError` or `DeviceLostError` where
    they apply. Any other exception fails that one call.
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
        """Return how many devices there are. With none, raise `DeviceUnavailableError` with the reason."""
        return 1

    def __init__(self, config: HardwareConfig) -> None:
        """Open the device."""
        self.config = config

    def close(self) -> None:
        """Close the device. Its buffers and executables have been released."""

    @abstractmethod
    def supports(self, node: Node) -> str | None:
        """Return `None` if the driver can run `node`, else the reason.

        It is pure, and is called from any thread.
        """

    def claim(self, graph: Graph, runnable: Sequence[Node]) -> Claim:
        """Choose among the nodes of a traced graph that it `supports`, as they are or expanded.

        Implementing it declares `Feature.SUBGRAPHS`. It is pure, and is called from any thread.
        """
        return Claim([runnable])

    def complete_capabilities(self) -> HardwareCapabilities:
        """Return `capabilities`, with what a base class adds for its subclasses. It follows `__init__`."""
        return self.capabilities

    @abstractmethod
    def allocate(self, spec: Spec) -> Buffer:
        """Return a buffer of zeros. Its dtype is one that the device declares, or uint8 for plain bytes."""

    def free(self, buffer: Buffer) -> None:
        """Release a buffer. The default leaves it to the garbage collector."""

    @abstractmethod
    def write(self, buffer: Buffer, array: Array, at: int) -> None:
        """Copy `array` over the rows from `at` on. It fits, and has the buffer's dtype and rank."""

    @abstractmethod
    def read(self, buffer: Buffer) -> Array:
        """Return a copy of the whole buffer."""

    def lower(self, node: Node) -> Kernel:
        """Return the kernel for a supported node. A driver implements either this or `link`."""
        raise UnsupportedError(f"{type(self).__name__} implements neither `lower` nor `link`")

    def link(self, graph: Graph, constants: Mapping[Value, Buffer]) -> Executable[Buffer]:
        """Make a graph ready to run. The default calls each node's kernel in turn."""
        return KernelSequence(self, graph, constants).loaded()

    def borrow(self, array: Array) -> Buffer:
        """Return a buffer with the array's values, which one run reads. A host driver can avoid the copy."""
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
        """Return the buffer's own memory, if the host can use it as a plain array.

        It spares a plugin a copy.
        """
        return None

    def footprint(self, spec: Spec) -> int:
        """Return the bytes that a buffer of `spec` takes."""
        return spec.nbytes

    def pooled_bytes(self) -> int:
        """Return the freed memory that the driver keeps for reuse.

        It must be quick, and is called from any thread.
        """
        return 0

    def trim(self) -> None:
        """Give that memory back. The core calls this before it refuses an allocation."""

    def runs_inline(self, graph: Graph) -> bool:
        """Whether a run of `graph` that has measured quick may be made on the event loop's thread.

        It is made only while the device is idle, so calls still come one at a time.
        """
        return False

    def status(self) -> DeviceStatus:
        """Return what the sensors tell: free memory, temperature, power and utilization.

        It must be quick, and is called from any thread.
        """
        return DeviceStatus(online=True)


class SizedKernel:
    """Stands for the kernel of a node with symbolic sizes, which is lowered again when those change."""

    def __init__(self, node: Node, lower: Callable[[Node], Kernel]) -> None:
        self._node, self._lower = node, lower
        self._last: tuple[dict[str, int], Kernel] | None = None

    def at(self, rows: dict[str, int]) -> Kernel:
        if (last := self._last) is None or last[0] != rows:
            last = self._last = rows, self._lower(self._node.live(rows))
        return last[1]


def kernel_of(node: Node, lower: Callable[[Node], Kernel]) -> Kernel | SizedKernel:
    return lower(node) if node.environment is None else SizedKernel(node, lower)


def kernel_at(kernel: Kernel | SizedKernel, rows: dict[str, int]) -> Kernel:
    return kernel.at(rows) if isinstance(kernel, SizedKernel) else kernel


class KernelHolder(Protocol):
    """An executable that has a kernel for each of some nodes."""

    kernels: dict[Node, Kernel | SizedKernel]


class KernelCache(weakref.WeakValueDictionary[Node, KernelHolder]):
    """For each node, a live executable that has its kernel. A node is then lowered only once."""

    def lower(self, node: Node, holder: KernelHolder, make: Callable[[], Kernel | SizedKernel]) -> None:
        """Give `holder` the node's kernel, which is made only if no live executable has it."""
        earlier = self.get(node)
        holder.kernels[node] = earlier.kernels[node] if earlier else make()
        self.setdefault(node, holder)


class KernelSequence(Executable[Buffer]):
    """Runs a graph node by node, and frees each intermediate buffer after its last use."""

    def __init__(
        self,
        driver: Driver[Buffer],
        graph: Graph,
        constants: Mapping[Value, Buffer],
        cache: KernelCache | None = None,
    ) -> None:
        self._driver, self._graph, self._constants = driver, graph, dict(constants)
        self._cache = KernelCache() if cache is None else cache
        self._expiring = graph.expiring()
        self._cells: Mapping[str, RouteCell] = {}
        self.kernels: dict[Node, Kernel | SizedKernel] = {}
        self.transient_bytes = plan_memory(graph).size

    def load(self) -> Iterator[None]:
        for node in self._graph.nodes:
            if node not in self.kernels:
                self._cache.lower(node, self, partial(kernel_of, node, self._driver.lower))
                yield

    def aim(self, cells: Mapping[str, RouteCell]) -> None:
        self._cells = cells

    def run(self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool) -> Sequence[Buffer]:
        return run_to_end(self.run_steps(inputs, rows, keep, NEVER))

    def run_timed(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool
    ) -> tuple[Sequence[Buffer], Array]:
        moments = [time.perf_counter()]
        steps = self.run_steps(inputs, rows, keep, ctypes.c_int(1))
        outputs = run_to_end(steps, lambda: moments.append(time.perf_counter()))
        return outputs, 1e6 * np.diff([*moments, time.perf_counter()])[: len(self.kernels)]

    def run_steps(
        self, inputs: Sequence[Buffer], rows: dict[str, int], keep: bool, interrupt: ctypes.c_int
    ) -> Generator[int, None, Sequence[Buffer]]:
        graph, driver = self._graph, self._driver
        given = self._constants | dict(zip(graph.inputs, inputs, strict=True))
        made: dict[Value, Buffer] = {}
        try:
            for done, (node, lowered) in enumerate(self.kernels.items()):
                if done and interrupt.value:
                    yield done
                for value in node.outputs:
                    made[value] = driver.allocate(value.spec.live(rows))
                buffers = [made[v] if v in made else given[v] for v in (*node.inputs, *node.outputs)]
                cell = self._cells.get(node.name)
                kernel = kernel_at(lowered, rows)
                call_kernel(kernel if cell is None else partial(kernel, record=cell), buffers, node)
                for value in self._expiring[done]:
                    driver.free(made.pop(value))
            return [made.pop(value) for value in graph.outputs]
        finally:
            for buffer in made.values():
                driver.free(buffer)


NEVER = ctypes.c_int(0)
"""The interrupt of a run that is not to pause."""


def run_to_end(steps: Generator[Any, None, T], on_pause: Callable[[], object] = lambda: None) -> T:
    """Resume the generator from `Executable.run_steps` until it ends, and return its outputs."""
    try:
        while True:
            next(steps)
            on_pause()
    except StopIteration as end:
        outputs: T = end.value
        return outputs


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
