"""The five protocols. The runtime talks to hardware through these and nothing else."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.types import (
    DeviceStatus,
    HardwareCapabilities,
    HardwareConfig,
    HardwareMetrics,
    HardwareType,
    JobStatus,
    Launch,
    OperationHandle,
    Placement,
    RouteMarks,
    SchedulerStatistics,
    Survey,
)
from hwrt.values.dtypes import Array
from hwrt.values.memory import DeviceMemory
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec


@runtime_checkable
class HardwareDevice(Protocol):
    """One place that holds memory and runs graphs.

    No method blocks the loop. Calls take effect in the order in which they were made. A cancelled
    call returns at once, and the device keeps what that call uses until it is done with it.
    Misuse of a handle raises a `HandleError`. Host arrays are C-contiguous, in one of hwrt's dtypes.
    """

    @property
    def device_id(self) -> str:
        """`backend:index`."""

    @property
    def hardware_type(self) -> HardwareType: ...

    @property
    def capabilities(self) -> HardwareCapabilities: ...

    def is_available(self) -> bool: ...

    def status(self) -> DeviceStatus: ...

    def supports(self, node: Node) -> str | None:
        """Return `None` if the device can run `node`, else the reason.

        It is pure, and is called from any thread.
        """

    async def initialize(self, config: HardwareConfig) -> None: ...

    async def shutdown(self) -> None:
        """Finish the queued work, then release everything. A second call does nothing."""

    async def reset(self) -> None:
        """Start afresh. Every handle from before raises `UseAfterResetError` afterwards."""

    async def metrics(self) -> HardwareMetrics: ...

    async def synchronize(self) -> None:
        """Wait for all earlier calls."""

    async def allocate_memory(self, size: int) -> DeviceMemory:
        """Allocate `size` zero bytes. This is the same as a tensor of `size` uint8 values."""

    async def allocate_tensor(self, spec: Spec) -> DeviceMemory:
        """Allocate a tensor of zeros, in whatever layout the device likes."""

    async def free_memory(self, memory: DeviceMemory) -> None:
        """Free a tensor or a linked graph, once earlier work is done. Cancelling does not undo it."""

    async def write(self, memory: DeviceMemory, array: Array, at: int = 0) -> None:
        """Copy `array` over the rows from `at` on. It has the tensor's dtype and its other axes."""

    async def read(self, memory: DeviceMemory) -> Array:
        """Return a copy that belongs to the caller."""

    async def link(self, graph: Graph, constants: Mapping[Value, DeviceMemory]) -> DeviceMemory:
        """Make a graph of supported nodes ready to launch."""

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
        """Run a linked graph once.

        `rows` has the count of each ragged axis; ragged inputs and outputs hold just those rows.
        The outputs are new tensors if `keep`, else new host arrays. `on_start` is called, from any
        thread, when the work leaves the queue; if it raises, the work is not done and the launch
        raises the same. `timed` is passed only to a device with the feature "timed", and `routes` only
        to one with "routes". Records that cannot be reached are left unmarked, and the run goes on.
        """


@runtime_checkable
class HardwareBackend(Protocol):
    """Finds devices. The runtime calls `validate_config`, `discover_devices`, then `create_device`."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def supported_operations(self) -> Collection[str]:
        """The names of the bricks that it has kernels for, or "*" for any. `supports` has the last word."""

    def is_compatible(self, hardware_type: HardwareType) -> bool: ...

    def validate_config(self, config: Mapping[str, Any]) -> Any:
        """Turn the backend's section of the config into its options, or raise `ConfigError`."""

    async def discover_devices(self) -> Sequence[str]:
        """Return the ids of its devices.

        With none, raise `DeviceUnavailableError` with the cause and the remedy.
        """

    async def create_device(self, config: HardwareConfig) -> HardwareDevice:
        """Return a device that is not yet initialised."""


@runtime_checkable
class HardwareOperation(Protocol):
    """Work that a device can run. A `Program` is one; `rt.capture(brick, ...)` wraps a brick as one."""

    @property
    def name(self) -> str: ...

    def validate_params(self) -> None:
        """Raise a `BrickError` if any of its bricks is not fit to run."""

    def requirements(self) -> OperationRequirements: ...

    def estimate_cost(self, device: HardwareDevice, inputs: Sequence[Any]) -> float:
        """Microseconds that `device` is expected to take, or infinity if it cannot run the operation."""

    def survey(self, inputs: Sequence[Any]) -> Survey:
        """Return which devices can run this call, and where its data lives."""

    async def execute(self, device: HardwareDevice, inputs: Sequence[Any]) -> Any:
        """Run on `device` alone, and return the result."""


@runtime_checkable
class AsyncHardwareOperation(Protocol):
    """Work that is started now and collected later."""

    async def start(self, device: HardwareDevice, inputs: Sequence[Any]) -> OperationHandle: ...

    async def status(self, handle: OperationHandle) -> JobStatus: ...

    async def results(self, handle: OperationHandle) -> Any:
        """Wait for the result. Raises the cause of a failure, or `JobCancelledError`."""

    async def cancel(self, handle: OperationHandle) -> None: ...


@runtime_checkable
class HardwareScheduler(Protocol):
    """Chooses devices."""

    def schedule_operation(
        self,
        operation: HardwareOperation,
        inputs: Sequence[Any],
        *,
        device: str | Sequence[str] | None = None,
        fallback: bool = False,
        priority: float = 0,
    ) -> Placement:
        """Choose a device, with reasons. A named `device` is strict, unless `fallback`."""

    def record_failure(self, placement: Placement) -> None:
        """Learn that an operation failed after it was placed."""

    def statistics(self) -> SchedulerStatistics: ...

    def update_priorities(self, priorities: Mapping[str, float]) -> None:
        """Weigh devices or backends by name. The default is 1, and the heavier of two devices wins."""
