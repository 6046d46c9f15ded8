"""The state of one run, and the hooks through which checks, history, telemetry and route recording see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hwrt.bricks.assertions import Evidence
from hwrt.bricks.budget import TokenBudget
from hwrt.compiler.plan import LinkedSegment, Plan
from hwrt.compiler.segments import NO_INSTRUMENTATION, Instrumentation, Segment
from hwrt.compiler.signature import Inputs
from hwrt.compiler.specialization import Specialization
from hwrt.devices.registry import DeviceRegistry
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.devices.user_code import Slot
from hwrt.graph.graph import Graph, Node, Value
from hwrt.hardware.linked import InlineRun
from hwrt.hardware.queue import Priority
from hwrt.hardware.types import Placement, RouteMarks, Survey
from hwrt.memory.dependencies import NOTHING, Dependency
from hwrt.memory.scope import Origin
from hwrt.runs.options import Options
from hwrt.runs.result import TokenResult
from hwrt.scheduling.history import KindHistory
from hwrt.scheduling.placement import DeviceRequest
from hwrt.values.dtypes import Array
from hwrt.values.memory import Tensor

_MOST_RESCHEDULES = 2
"""How often a queued job is placed again because a better device may have turned up."""


@dataclass(eq=False, slots=True)
class PlacementDecision:
    """All that was decided for a call. Later calls with the same input layout and devices share it.

    With symbolic sizes, so do calls whose sizes are near its own.
    """

    specialization: Specialization
    request: DeviceRequest
    survey: Survey
    placement: Placement
    supervisors: Sequence[DeviceSupervisor]
    """The devices of the placement."""
    history: KindHistory | None
    history_key: str
    """The name under which the history keeps the times of this placement."""
    expected_us: float
    """The expected time on each of its devices."""
    is_pinned: bool
    """Whether no other placement is possible, so that queues and other devices' times cannot change it."""
    # The state of the devices, the scheduler and the history when this was decided.
    devices_version: int
    device_count: int
    epoch: int
    history_version: int
    reuses_left: int = 0
    plan: Plan | None = None


@dataclass(eq=False, slots=True, repr=False)
class Run:
    """One call of a program, from its admission to its result. Each step of `dispatch` fills in its part."""

    name: str
    given: Sequence[Any]
    """The inputs as the caller passed them."""
    options: Options
    devices: DeviceRegistry
    priority: Priority
    keep: Origin | None
    """Where the call was made, if its outputs are to stay on their device."""
    on_start: Callable[[], None] | None = None
    is_cancelled: bool = False

    # Set by admission and placement.
    inputs: Inputs = field(init=False)
    hooks: Sequence["RunHook"] = ()
    has_attached_hooks: bool = False
    dependency: Dependency | None = None
    decision: PlacementDecision = field(init=False)
    rows: dict[str, int] = field(init=False)
    """Its counts of ragged rows, or the values of its symbolic sizes."""
    placed_at: float | None = None
    reserved: Sequence[DeviceSupervisor] = ()
    expected_us: float = 0.0
    is_alone: bool = True
    """Whether its devices had no other job when it was placed."""
    is_disturbed: bool = False
    """Whether a check was being prepared or computed meanwhile, which takes the GIL and a core."""
    reschedules: int = 0

    # Set for each attempt. A hook's `before_run` may change the first four.
    instrumentation: Instrumentation = NO_INSTRUMENTATION
    segments: Sequence[LinkedSegment] | None = None
    listeners: Sequence["RunListener"] = ()
    budget: TokenBudget = field(init=False)
    plan: Plan = field(init=False)
    tokens: int = 1
    started_at: float = 0.0
    finished_at: float = 0.0
    run_us: dict[str, float] = field(default_factory=dict)
    """The time on each device so far."""
    node_us: Array | None = None
    """The time of each traced node, if the run is timed."""
    inline: InlineRun | None = None
    """Set if it ran on the loop's thread."""
    slot: Slot | None = None
    """Set if its last launch ran a user's `reference`, which may outlive a cancelled call."""
    is_recorded: bool = True
    """Whether the history kept its time. Of very short runs it keeps only a sample."""

    def __repr__(self) -> str:
        return f"<run of {self.name}>"

    def reset_attempt(self) -> None:
        """Clear the state of an attempt, before the next."""
        self.instrumentation, self.segments, self.listeners, self.run_us = NO_INSTRUMENTATION, None, (), {}

    @property
    def writes(self) -> frozenset[Tensor]:
        return frozenset(self.dependency.writes) if self.dependency else NOTHING

    def confirm_launch(self) -> bool:
        """Decide, as a launch leaves its queue, whether it runs. This is called from any thread.

        A job that has waited is sent back to be placed again if one of its kernels may have been
        quarantined meanwhile, or if another device may now finish it sooner.
        """
        if self.is_cancelled or (not self.run_us and self.plan.quarantines != self.devices.quarantines):
            return False
        decision = self.decision
        if not (self.is_alone or self.run_us or self.reschedules >= _MOST_RESCHEDULES):
            has_learned = (
                decision.history is not None and decision.history.version != decision.history_version
            )
            if len(self.devices) != decision.device_count or (has_learned and not decision.is_pinned):
                self.reschedules += 1
                return False
        if self.on_start is not None:
            self.on_start()
        for listener in self.listeners:
            listener.on_launch_started()
        return True


class RunHook:
    """Sees each run of the programs that it is attached to. Subclass it, and pass it to `rt.attach`.

    Its methods are called on the loop, in the path of every run, so they must be quick.
    """

    tensors: frozenset[Tensor] = NOTHING
    """Tensors that each run counts as reading, so that `rt.lock` on them falls between two runs."""

    def before_run(self, run: Run) -> None:
        """Called before each attempt. To follow the attempt's launches, add to `run.listeners`."""

    def after_run(self, run: Run, result: TokenResult) -> None:
        """Called when the run has succeeded. An error that it raises fails the call."""

    def on_error(self, run: Run, error: Exception) -> None:
        """Called when a call that was placed has failed for good."""


class RunListener:
    """Follows one attempt of one run. A hook adds it in `before_run`, and ordinary runs have none."""

    def needs_copy(self, value: Value) -> bool:
        """Whether the run must use a private copy of this input, which its caller might change."""
        return False

    def before_launch(self, run: Run, device_id: str, graph: Graph) -> RouteMarks | None:
        """Called before each segment is queued. It may return the route records that the launch marks."""
        return None

    def on_launch_started(self) -> None:
        """Called from any thread when that launch leaves its queue, and again if it is retried."""

    async def after_launch(self, run: Run, segment: Segment, values: Mapping[Value, Array | Tensor]) -> None:
        """Called when a segment has run. `values` has its inputs and outputs, until this returns."""

    async def on_node(self, run: Run, node: Node, evidence: Evidence) -> None:
        """Called with the values of each node that `run.instrumentation` exposes."""

    async def on_result(self, run: Run, result: TokenResult, outputs: Sequence[Array | Tensor]) -> None:
        """Called after the last segment, with the graph's outputs. An error that it raises fails the call."""

    def on_failure(self) -> None:
        """Called if the attempt fails or is cancelled before `on_result` has returned."""
