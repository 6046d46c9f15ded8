"""The types that the hardware protocols take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from hwrt.bricks.accuracy import Accuracy
from hwrt.bricks.assertions import Evidence
from hwrt.bricks.base import Brick
from hwrt.hardware.compile_cache import CompileCache
from hwrt.values.dtypes import BUILT_IN_DTYPES, Array, DType, float32, float64
from hwrt.values.memory import DeviceMemory
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

if TYPE_CHECKING:
    from hwrt.hardware.extra_kernel import ExtraKernel


class HardwareType(str):
    """`CPU`, `GPU`, or any name that a plugin brings, such as `HardwareType("npu")`."""

    CPU: ClassVar["HardwareType"]
    GPU: ClassVar["HardwareType"]


HardwareType.CPU = HardwareType("cpu")
HardwareType.GPU = HardwareType("gpu")


class Feature(StrEnum):
    """An optional ability of a device. It declares these in `HardwareCapabilities.features`."""

    RAGGED = "ragged"
    """It runs ragged rows: its kernels take their shapes from each run."""
    SYMBOLIC_SIZES = "symbolic-sizes"
    """It links a graph with symbolic sizes once, and runs it at any. Other devices get a graph for each."""
    COMPILED = "compiled"
    """It runs a whole program with no Python per node."""
    VECTOR = "vector"
    """It has vector units."""
    FLOAT64 = "float64"
    """It computes float64 nodes in float64, whatever its `precision` is."""
    FUSES = "fuses"
    """It merges nodes, so a graph that is split differently rounds differently."""
    REFERENCE = "reference"
    """It runs the bricks' references, so it takes any brick with any parameters."""
    REENTRANT = "reentrant"
    """Its driver takes other calls while a slow reference is still running on another thread."""
    REMOTE = "remote"
    """It is across a network."""
    ROUTES = "routes"
    """Its executables implement `aim`, and so record which experts are chosen."""
    TIMED = "timed"
    """Its executables implement `run_timed`. A driver that implements `lower` gets this from the core."""
    PAUSABLE = "pausable"
    """Its executables implement `run_steps`. A driver that implements `lower` gets this from the core."""
    CONCURRENT_LINK = "concurrent-link"
    """Its driver's `link` or `lower` may be called on a compile thread, beside its other calls."""
    SUBGRAPHS = "subgraphs"
    """It compiles whole subgraphs, which is slow. It may claim them, and is checked at their boundaries."""
    LOWERS = "lowers"
    """Its driver gives a kernel for each node, and the core runs the graph. The core declares this."""
    DLPACK = "dlpack"
    """Its driver is a `SharingDriver`. The core declares this."""
    MAPPING = "mapping"
    """Its driver is a `MappingDriver`. The core declares this."""
    EXPERT_SLOTS = "expert-slots"
    """Its driver is a `SlotDriver`. The core declares this."""
    ZERO_COPY = "zero-copy"
    """Its driver's `borrow` uses a host array as it is, so a run's inputs take none of its memory."""


@dataclass(frozen=True)
class HardwareCapabilities:
    """What a device is and can do. `None` is a figure that it does not know."""

    name: str
    dtypes: frozenset[DType] = BUILT_IN_DTYPES
    """What its memory can hold."""
    precision: DType = float32
    """The precision of its arithmetic, from which tolerances follow."""
    memory_size: int | None = None
    compute_units: int = 1
    bandwidth: float | None = None
    """Bytes a second."""
    throughput: float | None = None
    """Arithmetic operations a second."""
    features: frozenset[str] = frozenset()
    """What it can do: members of `Feature`, which the core reads, and any names of the backend's own."""
    exact_weights: frozenset[DType] = frozenset()
    """Formats of weights against which its products round no activation. Tolerances are then tighter."""
    parameters: Mapping[str, frozenset[str]] = field(default_factory=dict, hash=False)
    """The parameters that its kernels obey, by the name of the brick's class.

    For a brick that is not listed, those of plugin API version 1 are assumed. The device gets a brick only
    if each of its other parameters is at its default value.
    """
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict, hash=False)
    """How far its kernels may err beyond their bricks' tolerances, by the name of the brick's class."""

    @property
    def best_precision(self) -> DType:
        """The finest floats that it can compute in."""
        return float64 if Feature.FLOAT64 in self.features and float64 in self.dtypes else self.precision

    def computes_in(self, precision: DType) -> bool:
        """Whether its arithmetic is at least as precise as `precision`."""
        best = self.best_precision
        return best.is_float and best.epsilon <= precision.epsilon

    def evidence(
        self, brick: Brick, inputs: Sequence[Array], outputs: Sequence[Array], written: Sequence[Array] = ()
    ) -> Evidence:
        """Return a run on this device, with all that it declares about how the run is to be judged."""
        return Evidence(
            brick,
            tuple(inputs),
            tuple(outputs),
            self.precision,
            written=tuple(written),
            exact_weights=self.exact_weights,
            accuracy=self.accuracy,
        )


@dataclass(frozen=True)
class HardwareConfig:
    """How to open one device."""

    device_id: str
    memory_limit: int | None = None
    queue_depth: int = 64
    options: Any = None
    """What the backend's `validate_config` returned."""
    processes: int = 1
    """How many processes share the machine. Default threads and memory are divided by it."""
    cache_dir: Path | None = None
    kernels: tuple["ExtraKernel", ...] = ()
    """What other plugins add to its backend. The core runs them on a device that has a driver."""
    compile_cache: CompileCache = field(default_factory=CompileCache, compare=False)
    """The place in `cache_dir` for what it compiles."""

    @property
    def index(self) -> int:
        """The number after the colon in the id of a driver's device."""
        return int(self.device_id.partition(":")[2])


@dataclass(frozen=True)
class HardwareMetrics:
    """Totals and means since the device was opened."""

    operations_done: int = 0
    operations_failed: int = 0
    operations_per_s: float = 0.0
    latency_us: float = 0.0
    bytes_moved: int = 0
    """The bytes copied between the host and the device, both ways."""
    utilization: float = 0.0


@dataclass(frozen=True)
class MemoryUsage:
    """A device's memory, in bytes.

    `total` is the limit in force; it and `free` are `None` if there is none.
    """

    total: int | None
    used: int
    free: int | None
    fragmentation: float | None = None
    """The share of what the device holds that lies idle in its pool."""
    pooled: int = 0
    """Freed, but kept for reuse. It counts as free."""
    host_free: int | None = None
    """For a device in host memory, what the host has free whatever the limit. All such devices share it."""


@dataclass(frozen=True)
class DeviceStatus:
    """A device at this moment. What cannot be read is `None`."""

    online: bool
    busy: bool = False
    error: str | None = None
    memory_usage: MemoryUsage | None = None
    temperature: float | None = None
    """Degrees Celsius."""
    power_consumption: float | None = None
    """Watts."""
    utilization: float | None = None


@dataclass(frozen=True)
class Launch:
    """What one run of a linked graph gave."""

    outputs: tuple[Array | DeviceMemory, ...]
    run_us: float
    node_us: Array | None = None
    """The time of each node, if the run was timed."""


@dataclass(frozen=True, eq=False)
class RouteMarks:
    """The records that a run is to mark: a tensor of uint32, and where each routing node's begins in it."""

    memory: DeviceMemory
    offsets: Mapping[str, int]


class JobStatus(StrEnum):
    """The state of a job."""

    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(eq=False)
class OperationHandle:
    """An operation that has been started."""

    id: int
    device_id: str
    operation_name: str
    start_time: float
    """Seconds since the epoch."""
    status: JobStatus = JobStatus.QUEUED
    error: BaseException | None = None
    """The cause, once the status is failed."""


class BrickUse(NamedTuple):
    """A brick in a call, as rules and heuristics see it."""

    name: str
    dtypes: frozenset[str]
    """The dtypes of its inputs."""
    size: int
    """The values in its largest input."""


class Forecast(NamedTuple):
    """What a call would take on a device, by that device's limits."""

    run_us: float
    overhead_us: float = 0.0
    """The time to reach the device and return, with the arrays that the host passes and gets."""
    moving_us: float = 0.0
    """The time to bring over the tensors and constants that it lacks."""
    memory: int = 0
    """The bytes that it would have to allocate."""
    basis: str = "nominal limits"
    least_us: float = 0.0
    """The time that its measured arithmetic and memory allow, or 0 if those have not been measured."""
    compile_us: float = 0.0
    """For a device that compiles whole subgraphs, a rough time for that, unless it is done."""


@dataclass(frozen=True, eq=False)
class Survey:
    """What a scheduler needs to know about a call. Calls that are alike may share one, and its placement."""

    name: str
    refusals: Mapping[str, tuple[str, ...]]
    """For each device, a line for each node that it cannot run. Empty if it can run them all."""
    resident_bytes: Mapping[str, int] = field(default_factory=dict)
    """How many bytes of the inputs and constants each device holds already."""
    requirements: OperationRequirements = field(default_factory=OperationRequirements)
    forecasts: Mapping[str, Forecast] = field(default_factory=dict)
    """By device. A key such as "a:0+b:0" offers to cut the work between those devices."""
    kind: str | None = None
    """The operation, dtype and size class under which its times are remembered, if they are."""
    bricks: Sequence[BrickUse] = ()
    """Each different use once, the costliest first."""
    is_one_brick: bool = False
    precision: DType | None = None
    """What a device's arithmetic must match for it to get any of the work without being named."""
    written_on: frozenset[str] = frozenset()
    """The devices of the tensors that it writes in place. They count as named."""
    lossy_bricks: Mapping[str, str] = field(default_factory=dict)
    """By device, a brick of the work for which it declares more error than rounding. It must be named."""
    foreign_kernels: frozenset[str] = frozenset()
    """The devices with their own kernels for the work's foreign operators, which others expand."""


@dataclass(frozen=True)
class Estimate:
    """When a candidate would finish a call, and what became of it."""

    device_id: str
    verdict: str
    queue_us: float = 0.0
    transfer_us: float = 0.0
    run_us: float | None = None
    """`None` if it cannot run the call."""
    source: str = ""
    """Where the times came from."""

    @property
    def finish_us(self) -> float | None:
        return None if self.run_us is None else self.queue_us + self.transfer_us + self.run_us


@dataclass(frozen=True)
class Placement:
    """Where an operation runs, and why."""

    devices: tuple[str, ...]
    """Usually one. With more, the graph is cut between them by cost."""
    reasons: tuple[str, ...]
    """Why the first device won, then why each other one lost."""
    fell_back: bool = False
    """Whether some of the work leaves the device that the caller or the config asked for."""
    candidates: tuple[Estimate, ...] = ()
    """The winner first."""
    is_trial: bool = False
    """Whether the device was chosen in order to measure it."""
    favours_first: bool = False
    """Whether the first of several devices gets all that it can run and hold, whatever that costs."""
    homes: tuple[tuple[Spec, str], ...] = field(default=(), repr=False)

    @property
    def device_id(self) -> str:
        return self.devices[0]

    def device_of(self, constant: Spec) -> str:
        """Return where to put the tensor that this very object stood for in `rt.place`."""
        return next((device_id for spec, device_id in self.homes if spec is constant), self.device_id)

    def __str__(self) -> str:
        return "\n".join(self.reasons)


@dataclass(frozen=True)
class SchedulerStatistics:
    """The scheduler's counts since the runtime opened."""

    total_operations: int
    operations_per_device: Mapping[str, int]
    failed_operations: int
    mean_scheduling_us: float
    utilization: Mapping[str, float | None]
