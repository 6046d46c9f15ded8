"""One run of a plan. What crosses from leg to leg passes through the host, as a plain array."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwrt.bricks.assertions import Evidence
from hwrt.graph.graph import Node, Value
from hwrt.hardware.records import Launch
from hwrt.runtime.inspection import Inspection
from hwrt.runtime.marking import MarkedRun
from hwrt.runtime.plan import Linked, Plan
from hwrt.runtime.scope import Origin
from hwrt.runtime.signature import Inputs
from hwrt.stations.lane import Urgency
from hwrt.stations.user_code import Slot
from hwrt.values.dtypes import Array
from hwrt.values.errors import InvalidInputError
from hwrt.values.memory import DeviceMemory, Tensor
from hwrt.values.spec import Spec


@dataclass(eq=False, slots=True)
class Replay:
    plan: Plan
    inputs: Inputs
    writes: Set[Tensor]
    keep: Origin | None
    """If the outputs are to stay on their device."""
    urgency: Urgency
    on_start: Callable[[], None]
    may_run_inline: bool
    inspection: Inspection
    marked: MarkedRun | None

    run_us: dict[str, float] = field(default_factory=dict)
    node_us: Array | None = None
    """For each traced node, if the run was timed."""
    ran_inline: bool = False
    slot: Slot | None = None
    """Of the last launch that called a user's references."""
    arrays: dict[Value, Array] = field(default_factory=dict)
    """The inputs that came from the host."""
    _values: dict[Value, Array | Tensor] = field(default_factory=dict)
    _before: dict[Node, list[Array]] = field(default_factory=dict)

    async def run(self, route: Sequence[Linked]) -> list[Array | Tensor]:
        graph, tensors = self.plan.graph, self.plan.session.tensors
        for value, operand in zip(graph.inputs, self.inputs.operands, strict=True):
            if isinstance(operand, Spec):
                raise InvalidInputError(f"{operand} has no values; a run needs an array or a Tensor")
            if not isinstance(operand, Tensor):
                operand = self.arrays[value] = await tensors.plain(operand, value.spec.dtype)
            elif operand.dtype is not value.spec.dtype:
                operand = await tensors.converted(operand, value.spec.dtype)
            self._values[value] = operand
        if self.inspection.sampled or self.inspection.shadowed:
            await self._copy_borrowed_inputs()
        if self.inspection.sight.is_timed:
            self.node_us = np.zeros(len(graph.nodes))

        made_on: dict[Value, str] = {}
        for linked in route:
            await self._run_leg(linked, self.keep if linked is route[-1] else None)
            made_on |= dict.fromkeys(linked.leg.graph.outputs, linked.leg.station.id)
        # Popped, so that a value that is returned twice is copied the second time.
        return [await self._output(value, made_on.pop(value, None)) for value in graph.outputs]

    async def _copy_borrowed_inputs(self) -> None:
        """A caller may change an array, or a tensor that it shares with another library, at any time."""
        session = self.plan.session
        for value, operand in self._values.items():
            is_borrowed = not isinstance(operand, Tensor) or (
                operand not in self.writes and operand._sharer is not None
            )
            if is_borrowed and self.inspection.needs_private(value):
                self._values[value] = await session.tensors.host_copy(operand)

    async def _run_leg(self, linked: Linked, keep: Origin | None) -> None:
        station, graph, opens, closes, spent, origins, _ = linked.leg
        tensors, subjects = self.plan.session.tensors, self.inspection.sight.subjects
        if len(self.plan.placed) == 1:  # Its one route serves every sight.
            closes = [node for node in self.plan.stations if node in subjects]
            opens = closes if graph.written else []
        for tensor, replica in linked.replicas:
            await tensors.refresh(tensor, replica)
        for node in opens:
            self._before[node] = [await self._on_host(value) for value in node.inputs]
        arguments = [await self._argument(self._values[value], station.id) for value in graph.inputs]
        if graph.written:
            tensors.mark_changed(self.writes)

        is_timed = self.node_us is not None and origins[0] != origins[-1]
        launch = await self._launch(linked, arguments, keep is not None, is_timed)
        self.run_us[station.id] = self.run_us.get(station.id, 0.0) + launch.run_us
        if self.node_us is not None and launch.node_us is not None:
            self.node_us += np.bincount(origins, launch.node_us, len(self.node_us))
        elif self.node_us is not None:
            self.node_us[origins[0]] += launch.run_us
        for value, output in zip(graph.outputs, launch.outputs, strict=True):
            if isinstance(output, DeviceMemory):
                self._values[value] = tensors.adopt(
                    output, value.spec.live(self.inputs.rows), keep or Origin("")
                )
            else:
                self._values[value] = output

        if closes:
            with self.inspection.on_the_clock():
                for node in closes:
                    await self.inspection.see(node, await self._evidence(node, subjects[node]))
        for value in spent:
            del self._values[value]

    async def _launch(self, linked: Linked, arguments: list[Any], keep: bool, is_timed: bool) -> Launch:
        station, rows = linked.leg.station, self.inputs.rows
        if self.may_run_inline and not (is_timed or self.marked):
            launch = station.launch_inline(linked.memory, arguments, self.on_start, rows, keep)
            if launch is not None:
                self.ran_inline = True
                return launch
        options: dict[str, Any] = {"timed": True} if is_timed else {}
        graph, on_start = linked.leg.graph, self.on_start
        if self.marked:
            marks, on_start = self.marked.launching(station.id, graph, rows, on_start)
            options |= {"routes": marks} if marks else {}
        options |= {"rows": rows, "keep": keep}
        call = linked.memory, arguments, self.urgency, on_start, not graph.written
        if linked.leg.references is None:
            return await station.launch(*call, **options)
        with self.plan.session.user_code.slot(linked.leg.references, self.urgency.rank) as self.slot:
            return await station.launch(*call, self.slot, **options)

    async def _evidence(self, node: Node, with_inputs: bool) -> Evidence:
        inputs = self._before.pop(node, None)
        if inputs is None:
            inputs = [await self._on_host(value) for value in node.inputs if with_inputs]
        has = self.plan.stations[node].device.capabilities
        return Evidence(
            node.brick,
            tuple(inputs),
            tuple([await self._on_host(value) for value in node.outputs]),
            has.precision,
            exact_weights=has.exact_weights,
            written=tuple([await self._on_host(value) for value in node.written]),
        )

    def _operand(self, value: Value) -> Array | Tensor:
        return self.plan.constants[value] if value.is_constant else self._values[value]

    async def _on_host(self, value: Value) -> Array:
        tensors, operand = self.plan.session.tensors, self._operand(value)
        return await tensors.read_as(operand, value.spec.dtype) if isinstance(operand, Tensor) else operand

    async def _argument(self, operand: Array | Tensor, device_id: str) -> Array | DeviceMemory:
        if not isinstance(operand, Tensor):
            return operand
        return (
            operand.memory
            if operand.device_id == device_id
            else await self.plan.session.tensors.read(operand)
        )

    async def _output(self, value: Value, made_on: str | None) -> Array | Tensor:
        """The value as the caller gets it. An input or a constant that is returned as it is gets copied."""
        tensors, output = self.plan.session.tensors, self._operand(value)
        if isinstance(output, Tensor):
            if made_on is not None:
                return output
            output = await tensors.read_as(output, value.spec.dtype)
        elif made_on is None and not self.keep:
            output = await tensors.host_copy(output)
        return await tensors.put(output, made_on or self.plan.home, self.keep) if self.keep else output
