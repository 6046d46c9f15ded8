"""A function traced at one set of shapes, and what it would cost on each device."""

import contextlib
import hashlib
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import anyio

from hwrt.bricks.accuracy import accuracy_of
from hwrt.compiler.claims import Claims
from hwrt.compiler.constants import ConstantStore
from hwrt.compiler.context import CompilerContext
from hwrt.compiler.forecaster import Forecaster
from hwrt.compiler.plan import Plan
from hwrt.compiler.signature import InputLayout, Inputs, Typing
from hwrt.compiler.templates import Template
from hwrt.compiler.uses import BrickUses
from hwrt.devices.sources import source_of
from hwrt.devices.supervisor import DeviceSupervisor
from hwrt.graph.graph import Graph, Node, Value
from hwrt.graph.segments import assign
from hwrt.graph.sizing import graph_at
from hwrt.graph.tracing import Trace
from hwrt.hardware.types import Feature, Forecast, Placement, Survey
from hwrt.scheduling.costs import Kinds, load_of
from hwrt.scheduling.history import ScaledHistory
from hwrt.scheduling.partition import Partition, PartitionTarget, partition, working_bytes
from hwrt.scheduling.placement import DeviceRequest
from hwrt.scheduling.scheduler import Trial
from hwrt.values.dtypes import float32, float64
from hwrt.values.errors import InvalidInputError, OutOfMemoryError, require
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.sizes import MOST_SIZE_CLASSES, Sizes, rows_key
from hwrt.values.spec import Spec

_MOST_PLANS = 8
_FEW_KINDS = 2
"""Up to this many, working out costs takes less time than a hop to a thread."""

Homes = tuple[str | None, ...]
"""The device of each input that is written in place."""

Key = tuple[tuple[Spec, ...], Typing, Template | None]
"""What a function is traced for. A template says all of that by itself."""


class Specialization:
    """A function traced at one set of input shapes, with what all calls at those shapes share.

    Its survey tells the scheduler which devices can run the graph, and how long each would take. It also
    keeps a plan for each placement that has been used.

    With a `template`, the graph has symbolic sizes, and serves all calls that match it.
    """

    def __init__(
        self,
        name: str,
        key: Key,
        trace: Trace,
        context: CompilerContext,
        constants: ConstantStore,
        wanted: OperationRequirements,
    ) -> None:
        self.name, self.trace, self.graph, self.template = name, trace, trace.graph, key[2]
        is_single = type(trace.returned) is int
        self.arrange: Callable[[Sequence[Any]], Any] = operator.itemgetter(0) if is_single else trace.arrange
        """Turns the graph's outputs into what the function returned."""
        self._context, self._constants, self._wanted = context, constants, wanted
        self.key = key
        captured = [value.constant for value in self.graph.constants]
        self.tensors = frozenset(constant for constant in captured if isinstance(constant, Tensor))
        self._is_tiered = any(tensor.is_tiered for tensor in self.tensors)
        self.written = frozenset(v.constant for v in self.graph.written if isinstance(v.constant, Tensor))
        self.written_inputs = [i for i, value in enumerate(self.graph.inputs) if value in self.graph.written]
        for node in self.graph.nodes:
            for value in node.written:
                if not (isinstance(value.constant, Tensor | Spec) or value in self.graph.inputs):
                    raise InvalidInputError(f"{node} writes in place, so that {value.spec} must be a Tensor")
                _require_own_dtype(name, value, value.constant)

        self._precision = float32 if any(dtype.is_float for dtype in self.graph.dtypes) else None
        """What a device must compute in to get any node. Each float64 node asks for more by itself."""
        self.linked_on: frozenset[str] = frozenset()
        """The devices that hold a plan for all of it, and so its constants and scratch memory."""
        self._kinds, self.working_bytes = Kinds(self.graph.nodes), working_bytes(self.graph)
        working = None if self.template else self.working_bytes
        self._forecaster = Forecaster(self.graph, self._kinds.counts, working, context, constants)
        self._lossy_bricks: dict[str, str | None] = {}
        self._latest_sizes: Sizes | None = None
        self.other_sizes = ScaledHistory() if self.template else None
        """What its runs at all sizes say of the devices."""
        self.source = source_of(*(node.brick for node in self._kinds.examples))
        """The users' own bricks among its nodes."""
        self._signatures = [(node.brick.name, node.input_specs) for node in self._kinds.examples]
        self._operation = _operation_of(self._kinds)
        self._support = Lru[Hashable, tuple[dict[str, tuple[str, ...]], dict[str, Forecast]]](8)
        self._surveys = Lru[Hashable, Survey](MOST_SIZE_CLASSES)
        self._plans = Lru[tuple[tuple[str, ...], bool, Homes], Plan](_MOST_PLANS)
        self.building = defaultdict[tuple[str, ...], anyio.Lock](anyio.Lock)
        """For each set of devices, a lock that is held while a plan for it is built."""
        self.trials: dict[tuple[str, ...], Trial] = {}
        """The devices whose plans are being linked for a trial run, and those where that has failed."""
        self.losses: dict[tuple[str, ...], int] = {}
        """For the devices that have compiled subgraphs for a trial, the decisions in a row against them."""
        self._example = _example_of(self.graph, self.template)
        self.claims = Claims(self.graph, self._example)

    @property
    def example(self) -> Graph:
        """The graph, with the example's numbers in place of any symbolic sizes."""
        return self._example()

    @property
    def as_last_used(self) -> Graph:
        """The graph, with the numbers of the latest call that it has served."""
        return self.example if self._latest_sizes is None else graph_at(self.graph, self._latest_sizes)

    def rows_of(self, inputs: Inputs) -> dict[str, int]:
        """Return a call's counts of ragged rows, or else the values of its symbolic sizes."""
        if self.template is None:
            return inputs.layout.rows
        sizes = self._latest_sizes = self.template.sizes_of(inputs.layout)
        return sizes

    def needs_fixed_shapes(self, supervisor: DeviceSupervisor) -> bool:
        """Whether a device, or a plugin's kernel on it, cannot take this graph with symbolic sizes."""
        extras = supervisor.driver_device.extra_operations if supervisor.driver_device else ()
        has_extras = extras and any(type(node.brick).__name__ in extras for node in self._kinds.examples)
        return bool(has_extras or self._is_tiered or not supervisor.has(Feature.SYMBOLIC_SIZES))

    def find_plan(self, inputs: Inputs, placement: Placement) -> Plan | None:
        plan = self._plans.touch((placement.devices, placement.favours_first, self.homes(inputs)))
        return plan if plan is not None and plan.is_usable() else None

    def keep_plan(self, inputs: Inputs, placement: Placement, plan: Plan) -> None:
        self._plans.put((placement.devices, placement.favours_first, self.homes(inputs)), plan)
        if len(placement.devices) == 1:
            self.linked_on |= set(placement.devices)

    def forget_plans(self) -> None:
        self._plans.clear()
        self.linked_on = frozenset()

    def forget_plans_on(self, device_ids: tuple[str, ...]) -> None:
        for key in [key for key in self._plans if key[0] == device_ids]:
            del self._plans[key]
        self.linked_on -= set(device_ids)

    def fits(self, layout: InputLayout) -> bool:
        """Whether these inputs differ from the traced ones only by having fewer ragged rows."""
        return (
            not self.template
            and layout.typing == self.key[1]
            and all(
                given == traced
                if traced.ragged is None
                else given.dtype is traced.dtype
                and given.shape[1:] == traced.shape[1:]
                and given.shape[0] <= traced.shape[0]
                for given, traced in zip(layout.specs, self.key[0], strict=True)
            )
        )

    def homes(self, inputs: Inputs) -> Homes:
        if not self.written_inputs:
            return ()
        operands = [inputs.operands[index] for index in self.written_inputs]
        if not all(isinstance(operand, Tensor | Spec) for operand in operands):
            raise InvalidInputError(
                f"{self.name} writes the inputs {self.written_inputs}, so they must be Tensors"
            )
        for index, operand in zip(self.written_inputs, operands, strict=True):
            _require_own_dtype(self.name, self.graph.inputs[index], operand)
        return tuple(operand.device_id if isinstance(operand, Tensor) else None for operand in operands)

    def has_work_for(self, device_id: str) -> bool:
        """Whether the device can run any of the nodes, or of their parts."""
        alone = {device_id: partial(self._supports, self._context.devices[device_id], {})}
        return any(assign([node], alone).placed for node in self._example_kinds())

    def requirements(self) -> OperationRequirements:
        graph, wanted = self.example, self._wanted
        values = {*graph.inputs, *graph.constants, *graph.outputs}
        return OperationRequirements(
            max(wanted.min_memory, sum(value.spec.nbytes for value in values)),
            wanted.compute_units,
            wanted.dtypes.union(*(node.dtypes for node in graph.nodes)),
            wanted.capabilities.union(["ragged"] * any(node.is_ragged for node in graph.nodes)),
            wanted.performance,
        )

    async def survey(self, inputs: Inputs, request: DeviceRequest) -> Survey:
        """Return what the scheduler needs to place a call. The slow parts of finding out run on a thread."""
        key = self._key(inputs, request)
        if survey := self._surveys.touch(key):
            return survey
        ability, call = self._support_key(inputs, request), self._context.user_code.call
        if ability not in self._support:
            self._support.put(ability, await call(partial(self._ask_devices, inputs, request), self.source))
        work = partial(self._survey, inputs, *self._support[ability])
        is_quick = len(self._kinds.counts) <= _FEW_KINDS and self.source is None
        survey = self._surveys.put(key, work() if is_quick else await call(work, self.source))
        has_joined = len(survey.refusals) < len(self._context.devices)
        return await self.survey(inputs, request) if has_joined else survey

    def survey_now(self, inputs: Inputs, request: DeviceRequest) -> Survey:
        key, ability = self._key(inputs, request), self._support_key(inputs, request)
        known = self._support.touch(ability) or self._support.put(ability, self._ask_devices(inputs, request))
        return self._surveys.touch(key) or self._surveys.put(key, self._survey(inputs, *known))

    def partition(self, device_ids: Sequence[str], inputs: Inputs, favours_first: bool = False) -> Partition:
        """Assign each node to one of these devices."""
        if self.template:
            device_ids = [id for id in device_ids if not self.needs_fixed_shapes(self._context.devices[id])]
        return self._partition(self.graph, device_ids, inputs, favours_first)

    def _example_kinds(self) -> list[Node]:
        return [self.example.nodes[first] for first, *_ in self._kinds.members]

    def _partition(
        self, graph: Graph, device_ids: Sequence[str], inputs: Inputs, favours_first: bool = False
    ) -> Partition:
        operands = {v: v.constant for v in graph.constants} | dict(
            zip(graph.inputs, inputs.operands, strict=True)
        )
        homes = {
            value: self._constants.home_of(x, value.spec.dtype)
            for value, x in operands.items()
            if value.is_constant or isinstance(x, Tensor)
        }
        holders = {value: home for value, home in homes.items() if home}
        targets = []
        for at, supervisor in enumerate(map(self._context.devices.__getitem__, device_ids)):
            usage = supervisor.status().memory_usage if len(device_ids) > 1 else None
            supports = partial(self._supports, supervisor, holders)
            targets.append(
                PartitionTarget(
                    supervisor.id,
                    supports,
                    supervisor.limits,
                    usage.free if usage else None,
                    supervisor.footprint,
                    supervisor.has(Feature.REFERENCE),
                    is_last_resort=supervisor.is_standby and not (favours_first and at == 0),
                )
            )
        return partition(graph, targets, holders, favours_first)

    def _supports(self, supervisor: DeviceSupervisor, holders: Mapping[Value, str], node: Node) -> str | None:
        for value in node.written:
            if holders.get(value, supervisor.id) != supervisor.id:
                return f"it writes in place to a tensor on {holders[value]}"
        if float64 in node.dtypes and not (has := supervisor.device.capabilities).computes_in(float64):
            return f"it computes in {has.best_precision}, so float64 is kept off it unless it is named"
        return self.claims.refusal(supervisor, node) or supervisor.supports(node)

    def _support_key(self, inputs: Inputs, request: DeviceRequest) -> Hashable:
        return self.homes(inputs), self._context.devices.version, request.devices, request.fallback

    def _key(self, inputs: Inputs, request: DeviceRequest) -> Hashable:
        holders = [x.device_id if isinstance(x, Tensor) else None for x in inputs.operands]
        state = (
            self._context.devices.version,
            self._constants.taken,
            self.linked_on,
            request.devices,
            request.fallback,
        )
        return *state, *holders, *rows_key(self.rows_of(inputs))

    def _ask_devices(
        self, inputs: Inputs, request: DeviceRequest
    ) -> tuple[dict[str, tuple[str, ...]], dict[str, Forecast]]:
        """Return the nodes that each device can neither run nor expand, and a partition that may beat all.

        Each can take longer than the trace. So a device that the call rules out is asked only up to its
        first refusal, and no partition is sought where placement would not weigh one.
        """
        supervisors, nodes = dict(self._context.devices), self.example.nodes  # A device may join meanwhile.
        holders = {v: v.constant.device_id for v in self.graph.written if isinstance(v.constant, Tensor)}
        homes = zip(self.written_inputs, self.homes(inputs), strict=True)
        holders |= {self.example.inputs[at]: home for at, home in homes if home}
        is_bound, named = request.devices and not request.fallback, self._context.named(request)
        refusals = {}
        for id, supervisor in supervisors.items():
            alone = {id: partial(self._supports, supervisor, holders)}
            lines = (
                line
                for node in nodes
                for line in assign([node], alone, may_unroll=supervisor in named).refused
            )
            refusals[id] = tuple(islice(lines, 1 if is_bound and supervisor not in named else None))
        traced = sum(len(node.pieces) or 1 for node in nodes)
        online = [
            id
            for id, supervisor in supervisors.items()
            if supervisor.is_online
            and not supervisor.is_standby
            and not (self._precision and not supervisor.device.capabilities.computes_in(self._precision))
        ]
        whole = (supervisors[id] for id in online if not refusals[id])
        if any(each.has(Feature.COMPILED) and each.has(Feature.VECTOR) for each in whole):
            # Limits can favour the references' products, but a run that is shared with them is slower.
            online = [id for id in online if not supervisors[id].has(Feature.REFERENCE)]
        config = self._context.config
        is_free = not (request.devices or config.device.prefer or config.scheduler.mode == "fixed")
        if is_free and not self.graph.written and any(0 < len(refusals[id]) < traced for id in online):
            with contextlib.suppress(OutOfMemoryError):
                best = self._partition(self.example, online, inputs)
                if len(used := dict(best.placed)) > 1 and not best.refused:
                    return refusals, {"+".join(used): Forecast(best.expected_us, basis="their limits")}
        return refusals, {}

    def _survey(
        self, inputs: Inputs, refusals: Mapping[str, tuple[str, ...]], joint: dict[str, Forecast]
    ) -> Survey:
        kinds, supervisors = self._kinds, {id: self._context.devices[id] for id in refusals}
        rows = self.rows_of(inputs)
        for node in kinds.examples:
            _require_rows_enough(node, rows)
        loads = {
            widened: [load_of(node, rows, widened=widened) for node in kinds.examples]
            for widened in {
                False,
                *(supervisor.has(Feature.REFERENCE) for supervisor in supervisors.values()),
            }
        }
        forecasts = {
            id: self._forecaster.forecast(
                each, loads[each.has(Feature.REFERENCE)], inputs, rows, id in self.linked_on
            )
            for id, each in supervisors.items()
        }
        given = [x for x in inputs.operands if isinstance(x, Tensor)]
        resident = Counter[str]()
        for tensor in (*self.tensors, *given):
            resident[tensor.device_id] += tensor.spec.nbytes

        weights = [
            (n * load.cost.operations, n * load.cost.bytes)
            for n, load in zip(kinds.counts, loads[False], strict=True)
        ]
        operations, size = (_size_class(sum(pair[at] for pair in weights)) for at in range(2))
        if self.template and joint:  # It was worked out for the example.
            example = (load_of(node).cost for node in kinds.examples)
            before = sum(n * (x.operations + x.bytes) for n, x in zip(kinds.counts, example, strict=True))
            growth = sum(map(sum, weights)) / max(before, 1)
            joint = {ids: each._replace(run_us=each.run_us * growth) for ids, each in joint.items()}
        ranked = tuple(sorted(range(len(weights)), key=lambda at: -sum(weights[at])))
        return Survey(
            self.name,
            refusals,
            resident,
            self._wanted,
            forecasts | joint,
            f"{self._operation}, {len(given)} resident, 2^{operations:g} operations, 2^{size:g} bytes",
            BrickUses(self._signatures, ranked, rows),
            len(self.graph.nodes) == 1 and not self.graph.nodes[0].brick.is_foreign,
            self._precision,
            frozenset(filter(None, (*self.homes(inputs), *(tensor.device_id for tensor in self.written)))),
            {id: name for id, each in supervisors.items() if (name := self._lossy_brick(each))},
            frozenset(id for id, each in supervisors.items() if self._has_foreign_kernels(each)),
        )

    def _lossy_brick(self, supervisor: DeviceSupervisor) -> str | None:
        if supervisor.id not in self._lossy_bricks:
            declared = supervisor.device.capabilities.accuracy
            bricks = (node.brick for node in self._kinds.examples) if declared else ()
            lossy = (brick.name for brick in bricks if accuracy_of(brick, declared).is_lossy)
            self._lossy_bricks[supervisor.id] = next(lossy, None)
        return self._lossy_bricks[supervisor.id]

    def _has_foreign_kernels(self, supervisor: DeviceSupervisor) -> bool:
        foreign = [node for node in self._kinds.examples if node.brick.is_foreign]
        return (
            bool(foreign) and supervisor.has(Feature.SUBGRAPHS) and not any(map(supervisor.supports, foreign))
        )


def _example_of(graph: Graph, template: Template | None) -> Callable[[], Graph]:
    """Return what makes the example when it is first wanted. Threads that ask at once get the same one."""
    made: dict[None, Graph] = {} if template else {None: graph}

    def example() -> Graph:
        if template and not made:
            made.setdefault(None, graph_at(graph, template.environment.example))
        return made[None]

    return example


def _require_own_dtype(program: str, written: Value, operand: object) -> None:
    """A write to a converted copy would be lost."""
    if isinstance(operand, Tensor) and operand.dtype is not written.spec.dtype:
        raise InvalidInputError(
            f"{program} writes {operand} in place, but computes in {written.spec.dtype}. "
            f"Make the tensor with dtype={written.spec.dtype.name!r}"
        )


def _require_rows_enough(node: Node, rows: dict[str, int]) -> None:
    """A slice of ragged rows, say, has the shape that it was traced with only while there are enough."""
    traced = tuple(value.spec for value in node.outputs)
    if node.is_ragged and not all(spec.ragged for spec in traced):
        found = node.brick.output_specs(*(spec.live(rows) for spec in node.input_specs))
        require(
            [spec.shape for spec in found] == [spec.live(rows).shape for spec in traced],
            f"{node} was traced to give {traced}, but gives {found} with the rows {rows}",
        )


def _operation_of(kinds: Kinds) -> str:
    """Return a name made of the bricks, options and dtypes. It is the same at any size and in any process."""
    uses = Counter[str]()
    for node, count in zip(kinds.examples, kinds.counts, strict=True):
        options = [
            value for name, value in vars(node.brick).items() if isinstance(value, str) or "ax" in name
        ]
        dtypes = [f"{spec.dtype}/{spec.ndim}" for spec in node.input_specs]
        uses[f"{node.brick.name}({', '.join(map(str, (*dtypes, *options)))})"] += count
    if uses.total() == 1:
        return next(iter(uses))[:200]
    return f"{uses.total()} nodes {hashlib.sha256(repr(sorted(uses.items())).encode()).hexdigest()[:16]}"


def _size_class(amount: int) -> float:
    return round(2 * math.log2(max(amount, 1))) / 2
