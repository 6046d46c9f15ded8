"""A program traced at one set of shapes, and what it would take on each device."""

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import islice

from hwrt.graph.graph import Node, Value
from hwrt.graph.segments import assign
from hwrt.graph.tracing import Trace
from hwrt.hardware.records import BrickUse, Forecast, Survey
from hwrt.runtime.constants import Snapshots
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs, Typing
from hwrt.scheduling.costs import Kinds, Load, load_of
from hwrt.scheduling.cuts import SCRATCH_MARGIN, Cut, Share, cut, working_bytes
from hwrt.scheduling.placement import Wish
from hwrt.stations.sources import source_of
from hwrt.stations.station import Station
from hwrt.values.dtypes import float32, float64
from hwrt.values.errors import InvalidInputError, OutOfMemoryError, require
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

_FEW_KINDS = 2
"""Up to this many, working out costs takes less time than a hop to a thread."""

Homes = tuple[str | None, ...]
"""The device of each input that is written in place."""

Key = tuple[tuple[Spec, ...], Typing]
"""What a function is traced for."""


class Variant:
    """A trace, with what can be worked out from it once and for all calls."""

    def __init__(
        self,
        name: str,
        key: Key,
        trace: Trace,
        session: Session,
        snapshots: Snapshots,
        wanted: OperationRequirements,
    ) -> None:
        self.name, self.trace, self.graph = name, trace, trace.graph
        self._session, self._snapshots, self._wanted = session, snapshots, wanted
        self.key = key
        constants = [value.constant for value in self.graph.constants]
        self.tensors = frozenset(constant for constant in constants if isinstance(constant, Tensor))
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
        self.source = source_of(*(node.brick for node in self._kinds.examples))
        """The users' own bricks among its nodes."""
        self._operation = _operation_of(self._kinds)
        self._abilities = Lru[Hashable, tuple[dict[str, tuple[str, ...]], dict[str, Forecast]]](8)
        self._surveys = Lru[Hashable, Survey](64)

    def fits(self, key: Key) -> bool:
        """Whether these inputs differ from the traced ones only by having fewer ragged rows."""
        return key[1] == self.key[1] and all(
            given == traced
            if traced.ragged is None
            else given.dtype is traced.dtype
            and given.shape[1:] == traced.shape[1:]
            and given.shape[0] <= traced.shape[0]
            for given, traced in zip(key[0], self.key[0], strict=True)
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
        alone = {device_id: partial(_supports, self._session.stations[device_id], {})}
        return any(assign([node], alone).placed for node in self._kinds.examples)

    def requirements(self) -> OperationRequirements:
        graph, wanted = self.graph, self._wanted
        values = {*graph.inputs, *graph.constants, *graph.outputs}
        return OperationRequirements(
            max(wanted.min_memory, sum(value.spec.nbytes for value in values)),
            wanted.compute_units,
            wanted.dtypes.union(*(node.dtypes for node in graph.nodes)),
            wanted.capabilities.union(["ragged"] * any(node.is_ragged for node in graph.nodes)),
            wanted.performance,
        )

    async def survey(self, inputs: Inputs, wish: Wish) -> Survey:
        """Asking the devices about each node, and the costs of a large graph, are left to a thread."""
        key = self._key(inputs, wish)
        if survey := self._surveys.use(key):
            return survey
        ability, call = self._ability_key(inputs, wish), self._session.user_code.call
        if ability not in self._abilities:
            self._abilities.keep(ability, await call(partial(self._ask, inputs, wish), self.source))
        work = partial(self._survey, inputs, *self._abilities[ability])
        is_quick = len(self._kinds.counts) <= _FEW_KINDS and self.source is None
        survey = self._surveys.keep(key, work() if is_quick else await call(work, self.source))
        has_joined = len(survey.refusals) < len(self._session.stations)
        return await self.survey(inputs, wish) if has_joined else survey

    def survey_now(self, inputs: Inputs, wish: Wish) -> Survey:
        key, ability = self._key(inputs, wish), self._ability_key(inputs, wish)
        known = self._abilities.use(ability) or self._abilities.keep(ability, self._ask(inputs, wish))
        return self._surveys.use(key) or self._surveys.keep(key, self._survey(inputs, *known))

    def cut(self, device_ids: Sequence[str], inputs: Inputs, favours_first: bool = False) -> Cut:
        """A device for each node."""
        graph = self.graph
        operands = {v: v.constant for v in graph.constants} | dict(
            zip(graph.inputs, inputs.operands, strict=True)
        )
        homes = {
            value: self._snapshots.home_of(x, value.spec.dtype)
            for value, x in operands.items()
            if value.is_constant or isinstance(x, Tensor)
        }
        holders = {value: home for value, home in homes.items() if home}
        shares = []
        for station in map(self._session.stations.__getitem__, device_ids):
            usage = station.status().memory_usage if len(device_ids) > 1 else None
            supports = partial(_supports, station, holders)
            shares.append(
                Share(
                    station.id,
                    supports,
                    station.limits,
                    usage.free if usage else None,
                    station.footprint,
                    station.widens,
                )
            )
        return cut(graph, shares, holders, favours_first)

    def _ability_key(self, inputs: Inputs, wish: Wish) -> Hashable:
        return self.homes(inputs), self._session.version, wish.devices, wish.fallback

    def _key(self, inputs: Inputs, wish: Wish) -> Hashable:
        holders = [x.device_id if isinstance(x, Tensor) else None for x in inputs.operands]
        state = self._session.version, self._snapshots.taken, self.linked_on, wish.devices, wish.fallback
        return *state, *holders, *inputs.rows.values()

    def _ask(self, inputs: Inputs, wish: Wish) -> tuple[dict[str, tuple[str, ...]], dict[str, Forecast]]:
        """For each device the nodes that it can neither run nor expand, and a cut that may beat them all.

        Each can take longer than the trace. So a device that the call rules out is asked only up to its
        first refusal, and no cut is sought where placement would not weigh one.
        """
        stations, nodes = dict(self._session.stations), self.graph.nodes  # A device may join meanwhile.
        holders = {v: v.constant.device_id for v in self.graph.written if isinstance(v.constant, Tensor)}
        homes = zip(self.written_inputs, self.homes(inputs), strict=True)
        holders |= {self.graph.inputs[at]: home for at, home in homes if home}
        is_bound, named = wish.devices and not wish.fallback, self._session.named(wish)
        refusals = {}
        for id, station in stations.items():
            alone = {id: partial(_supports, station, holders)}
            lines = (line for node in nodes for line in assign([node], alone).refused)
            refusals[id] = tuple(islice(lines, 1 if is_bound and station not in named else None))
        traced = sum(len(node.pieces) or 1 for node in nodes)
        online = [
            id
            for id, station in stations.items()
            if station.is_online
            and not (self._precision and not station.device.capabilities.computes_in(self._precision))
        ]
        config = self._session.config
        is_free = not (wish.devices or config.device.prefer or config.scheduler.mode == "fixed")
        if is_free and not self.graph.written and any(0 < len(refusals[id]) < traced for id in online):
            with contextlib.suppress(OutOfMemoryError):
                best = self.cut(online, inputs)
                if len(used := dict(best.placed)) > 1 and not best.refused:
                    return refusals, {"+".join(used): Forecast(best.expected_us, basis="their limits")}
        return refusals, {}

    def _survey(
        self, inputs: Inputs, refusals: Mapping[str, tuple[str, ...]], joint: dict[str, Forecast]
    ) -> Survey:
        kinds, stations = self._kinds, {id: self._session.stations[id] for id in refusals}
        for node in kinds.examples:
            _require_rows_enough(node, inputs.rows)
        loads = {
            widened: [load_of(node, inputs.rows, widened=widened) for node in kinds.examples]
            for widened in {False, *(station.widens for station in stations.values())}
        }
        forecasts = {id: self._forecast(each, loads[each.widens], inputs) for id, each in stations.items()}
        given = [x for x in inputs.operands if isinstance(x, Tensor)]
        resident = Counter[str]()
        for tensor in (*self.tensors, *given):
            resident[tensor.device_id] += tensor.spec.nbytes

        weights = [
            (n * load.cost.operations, n * load.cost.bytes)
            for n, load in zip(kinds.counts, loads[False], strict=True)
        ]
        operations, size = (_size_class(sum(pair[at] for pair in weights)) for at in range(2))
        ranked = sorted(zip(weights, kinds.examples, strict=True), key=lambda pair: -sum(pair[0]))
        return Survey(
            self.name,
            refusals,
            resident,
            self._wanted,
            forecasts | joint,
            f"{self._operation}, {len(given)} resident, 2^{operations:g} operations, 2^{size:g} bytes",
            tuple(dict.fromkeys(_use_of(node, inputs.rows) for _, node in ranked)),
            len(self.graph.nodes) == 1,
            self._precision,
            frozenset(filter(None, (*self.homes(inputs), *(tensor.device_id for tensor in self.written)))),
        )

    def _forecast(self, station: Station, loads: Sequence[Load], inputs: Inputs) -> Forecast:
        limits, graph = station.limits, self.graph
        run_us = limits.launch_us + sum(
            n * load.expected_us(limits) for n, load in zip(self._kinds.counts, loads, strict=True)
        )
        outputs = [value.spec.live(inputs.rows) for value in graph.outputs]
        given = list(zip(inputs.operands, (spec.live(inputs.rows) for spec in inputs.specs), strict=True))
        passed = [spec for operand, spec in given if not isinstance(operand, Tensor)]
        away = [spec for x, spec in given if isinstance(x, Tensor) and x.device_id != station.id]
        memory = sum(map(station.footprint, (*outputs, *away, *(() if limits.borrows else passed))))
        is_fixed = self._session.config.scheduler.mode == "fixed"  # Then what it made before must not count.
        if is_fixed or station.id not in self.linked_on:
            lacking = [
                v
                for v in graph.constants
                if self._snapshots.home_of(v.constant, v.spec.dtype) != station.id
                or (is_fixed and not isinstance(v.constant, Tensor))
            ]
            away += [value.spec for value in lacking if isinstance(value.constant, Tensor)]
            scratch = self.working_bytes - sum(value.spec.nbytes for value in graph.outputs)
            memory += sum(station.footprint(v.spec) for v in lacking) + scratch * (
                SCRATCH_MARGIN if lacking else 1
            )
        copied = 0 if limits.borrows else sum(spec.nbytes for spec in (*passed, *outputs))
        moving_us = sum(limits.hop_us + 2 * limits.copy_us(spec.nbytes) for spec in away)
        return Forecast(
            run_us, limits.hop_us + limits.copy_us(copied), moving_us, memory, f"{limits.source} limits"
        )


def _supports(station: Station, holders: Mapping[Value, str], node: Node) -> str | None:
    for value in node.written:
        if holders.get(value, station.id) != station.id:
            return f"it writes in place to a tensor on {holders[value]}"
    if float64 in node.dtypes and not (has := station.device.capabilities).computes_in(float64):
        return f"it computes in {has.best_precision}, so float64 is kept off it unless it is named"
    return station.supports(node)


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
    """A name that is the same at every size and in every process: the bricks, their options and dtypes."""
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


def _use_of(node: Node, rows: dict[str, int]) -> BrickUse:
    specs = node.input_specs
    size = max((spec.live(rows).size for spec in specs), default=0)
    return BrickUse(node.brick.name, frozenset(spec.dtype.name for spec in specs), size)
