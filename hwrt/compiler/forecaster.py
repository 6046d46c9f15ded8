"""Work out the time and memory that one traced graph would take on a device."""

from collections.abc import Hashable, Sequence

from hwrt.compiler.constants import ConstantStore
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.signature import Inputs
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.graph import Graph
from hwrt.graph.memory_plan import SymbolicMemoryPlan
from hwrt.hardware.limits import Limits
from hwrt.hardware.types import Feature, Forecast, HardwareType
from hwrt.scheduling import standby
from hwrt.scheduling.costs import Load
from hwrt.scheduling.partition import SCRATCH_MARGIN
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor

_MOST_REMEMBERED = 64


class Forecaster:
    """Forecasts a graph's runs from the devices' limits.

    `counts` has the nodes of each kind. `working_bytes` is `None` if the graph has symbolic sizes.
    """

    def __init__(
        self,
        graph: Graph,
        counts: Sequence[int],
        working_bytes: int | None,
        context: CompilerContext,
        constants: ConstantStore,
    ) -> None:
        self._graph, self._counts, self._context, self._constants = graph, counts, context, constants
        self._tensors = [v for v in graph.constants if isinstance(v.constant, Tensor)]
        self._arrays = [v for v in graph.constants if not isinstance(v.constant, Tensor)]
        self._constant_bytes = sum(value.spec.nbytes for value in graph.constants)
        self._run_scratch = SymbolicMemoryPlan(graph) if working_bytes is None else None
        self._link_scratch = (
            0 if working_bytes is None else working_bytes - sum(value.spec.nbytes for value in graph.outputs)
        )
        self._lacking = Lru[Hashable, list[int]](_MOST_REMEMBERED)

    def forecast(
        self,
        supervisor: DeviceSupervisor,
        loads: Sequence[Load],
        inputs: Inputs,
        rows: dict[str, int],
        is_linked: bool,
    ) -> Forecast:
        """`loads` has the work of one node of each kind. `is_linked` is whether the device has a plan."""
        limits, counted = self._limits_of(supervisor), list(zip(self._counts, loads, strict=True))
        run_us = limits.launch_us + sum(n * load.expected_us(limits) for n, load in counted)
        outputs = [value.spec.live(rows) for value in self._graph.outputs]
        specs = (spec.live(inputs.layout.rows) for spec in inputs.layout.specs)
        given = list(zip(inputs.operands, specs, strict=True))
        passed = [spec for operand, spec in given if not isinstance(operand, Tensor)]
        away = [spec for x, spec in given if isinstance(x, Tensor) and x.device_id != supervisor.id]
        memory = sum(map(supervisor.footprint, (*outputs, *away, *(() if limits.borrows else passed))))
        is_fixed = self._context.config.scheduler.mode == "fixed"  # Then what it made before must not count.
        if is_fixed or not is_linked:
            home_of = self._constants.home_of
            moved = [v.spec for v in self._tensors if home_of(v.constant, v.spec.dtype) != supervisor.id]
            lacking = [*map(supervisor.footprint, moved), *self._arrays_lacking(supervisor, is_fixed)]
            memory += sum(lacking) + self._link_scratch * (SCRATCH_MARGIN if lacking else 1)
            away += moved
        if self._run_scratch:
            memory += self._run_scratch.offsets(rows)[-1]
        copied = 0 if limits.borrows else sum(spec.nbytes for spec in (*passed, *outputs))
        moving_us = sum(limits.hop_us + 2 * limits.copy_us(spec.nbytes) for spec in away)
        least_us = compile_us = 0.0
        if limits.source == "measured":
            least_us = sum(n * load.least_us(limits) for n, load in counted)
        if supervisor.has(Feature.SUBGRAPHS) and not is_linked:
            is_first = supervisor.last_link_s is None
            compile_us = standby.compile_us(len(self._graph.nodes), self._constant_bytes, is_first)
        overhead_us = limits.hop_us + limits.copy_us(copied)
        basis = f"{limits.source} limits" if limits is supervisor.limits else "its processor's limits"
        return Forecast(run_us, overhead_us, moving_us, memory, basis, least_us, compile_us)

    def _arrays_lacking(self, supervisor: DeviceSupervisor, counts_all: bool) -> list[int]:
        """Return the bytes of each host array that a device has no copy of. They hold for all sizes."""
        key = supervisor.id, self._context.devices.version, self._constants.taken
        if (sizes := self._lacking.touch(key)) is None:
            sizes = [
                supervisor.footprint(v.spec)
                for v in self._arrays
                if counts_all or self._constants.home_of(v.constant, v.spec.dtype) != supervisor.id
            ]
            self._lacking.put(key, sizes)
        return sizes

    def _limits_of(self, supervisor: DeviceSupervisor) -> Limits:
        """A standby device is not measured, and is assumed to be as fast as its processor's own kernels."""
        is_unmeasured = supervisor.is_standby and supervisor.limits.source == "nominal"
        peers = self._context.devices.values() if is_unmeasured else ()
        kernels = (x for x in peers if x.device.hardware_type == HardwareType.CPU and x.has(Feature.COMPILED))
        return next((x for x in kernels if x.has(Feature.VECTOR)), supervisor).limits
