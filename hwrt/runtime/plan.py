"""A variant made ready on its devices: linked segments, and the transfers between them."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from hwrt.bricks.budget import TokenBudget
from hwrt.graph.graph import Graph, Value
from hwrt.graph.segments import Segment, split
from hwrt.graph.tracing import array_identity
from hwrt.hardware.protocols import HardwareDevice
from hwrt.runtime.session import Session
from hwrt.runtime.signature import Inputs
from hwrt.runtime.tensors import Replica
from hwrt.runtime.variant import Homes, Variant, estimate_us
from hwrt.scheduling.placement import listed
from hwrt.values.dtypes import Array
from hwrt.values.errors import InvalidInputError, UnsupportedError
from hwrt.values.memory import DeviceMemory, Tensor
from hwrt.values.spec import Spec

# A derived budget allows this many times the least possible time, and a fixed part for each node.
_BUDGET_SLACK = 4
_BUDGET_US_PER_NODE = 500


@dataclass(eq=False)
class Snapshot:
    """A host array that a traced function closed over, as it was when the program first met it."""

    array: Array
    """Held so that no other array can take its address."""
    tensor: Tensor


Snapshots = weakref.WeakValueDictionary[Hashable, Snapshot]
"""A program's snapshots. Its plans share them, and the last plan that uses one frees it."""


@dataclass(eq=False)
class _Step:
    device: HardwareDevice
    graph: Graph
    linked: DeviceMemory
    replicas: Sequence[tuple[Tensor, Replica]]


class Replay(NamedTuple):
    """What one run of a plan gave: the graph's outputs, and the time on each device."""

    outputs: list[Array | Tensor]
    run_us: dict[str, float]


@dataclass(eq=False)
class Plan:
    session: Session
    graph: Graph
    home: str
    """The device that the work was placed on."""
    derived_us: float = 0.0
    declared_us_per_token: float = 0.0
    steps: list[_Step] = field(default_factory=list)
    constants: dict[Value, Tensor] = field(default_factory=dict)
    snapshots: list[Snapshot] = field(default_factory=list)

    @classmethod
    async def link(
        cls, session: Session, variant: Variant, device_ids: Sequence[str], homes: Homes, snapshots: Snapshots
    ) -> Self:
        plan = cls(session, variant.graph, device_ids[0])
        for segment in await session.host.call(lambda: plan._cut(variant, device_ids, homes)):
            await plan._link(segment, snapshots)
        for value in variant.graph.outputs:
            if value.is_constant:
                await plan._constant(value, plan.home, snapshots)
        return plan

    def budget(self, tokens: int) -> TokenBudget:
        """The bricks' own budgets, and for those without one, what their cost allows on their device."""
        return TokenBudget(self.declared_us_per_token + self.derived_us / max(tokens, 1))

    async def run(
        self, inputs: Inputs, writes: frozenset[Tensor], keep: bool, on_start: Callable[[], None]
    ) -> Replay:
        """Run the segments in turn. What crosses a border passes through the host, as a plain array."""
        tensors = self.session.tensors
        values: dict[Value, Array | Tensor] = {}
        for value, operand in zip(self.graph.inputs, inputs.operands, strict=True):
            if isinstance(operand, Spec):
                raise InvalidInputError(f"{operand} has no values; a run needs an array or a Tensor")
            values[value] = operand if isinstance(operand, Tensor) else await tensors.plain(operand)

        run_us: dict[str, float] = {}
        made_on: dict[Value, str] = {}
        for step in self.steps:
            device_id = step.device.device_id
            for tensor, replica in step.replicas:
                await tensors.refresh(tensor, replica)
            arguments = [await self._argument(values[value], device_id) for value in step.graph.inputs]
            if step.graph.written:
                tensors.mark_changed(writes)
            launch = await step.device.launch(
                step.linked,
                arguments,
                rows=inputs.rows,
                keep=keep and step is self.steps[-1],
                on_start=on_start,
            )
            run_us[device_id] = run_us.get(device_id, 0.0) + launch.run_us
            for value, output in zip(step.graph.outputs, launch.outputs, strict=True):
                if isinstance(output, DeviceMemory):
                    values[value] = tensors.adopt(output, value.spec.live(inputs.rows))
                else:
                    values[value] = output
                made_on[value] = device_id
        # Popped, so that a value that is returned twice is copied the second time.
        return Replay(
            [await self._output(v, values, made_on.pop(v, None), keep) for v in self.graph.outputs], run_us
        )

    async def _argument(self, operand: Array | Tensor, device_id: str) -> Array | DeviceMemory:
        if not isinstance(operand, Tensor):
            return operand
        return operand.memory if operand.device_id == device_id else await self.session.tensors.read(operand)

    async def _output(
        self, value: Value, values: Mapping[Value, Array | Tensor], made_on: str | None, keep: bool
    ) -> Array | Tensor:
        """The value as the caller gets it. An input or a constant that is returned as it is gets copied."""
        tensors = self.session.tensors
        output = self.constants[value] if value.is_constant else values[value]
        if isinstance(output, Tensor):
            if made_on is not None:
                return output
            output = await tensors.read(output)
        elif made_on is None and not keep:
            output = await self.session.host.call(output.copy)
        return await tensors.put(output, made_on or self.home) if keep else output

    def _cut(self, variant: Variant, device_ids: Sequence[str], homes: Homes) -> Sequence[Segment]:
        assignment = variant.assign(device_ids, homes)
        if assignment.refused:
            raise UnsupportedError(
                f"no device can run these nodes of {variant.name}:{listed(assignment.refused)}"
            )
        self.declared_us_per_token = sum(
            n.brick.budget.us_per_token for n in self.graph.nodes if n.brick.budget
        )
        slowest = [self.session.devices[device_id].capabilities for device_id in device_ids]
        self.derived_us = sum(
            _BUDGET_US_PER_NODE + _BUDGET_SLACK * max(estimate_us(node, device) for device in slowest)
            for node in self.graph.nodes
            if node.brick.budget is None
        )
        return split(self.graph, assignment.placed)

    async def _link(self, segment: Segment, snapshots: Snapshots) -> None:
        tensors, device = self.session.tensors, self.session.devices[segment.device_id]
        memories, replicas = {}, []
        for value in segment.graph.constants:
            tensor = await self._constant(value, segment.device_id, snapshots)
            if tensor.device_id != segment.device_id:
                replica = await tensors.replica(tensor, segment.device_id)
                replicas.append((tensor, replica))
                tensor = replica.tensor
            memories[value] = tensor.memory
        step = _Step(device, segment.graph, await device.link(segment.graph, memories), replicas)
        tensors.free_with(step, step.linked)
        self.steps.append(step)

    async def _constant(self, value: Value, device_id: str, snapshots: Snapshots) -> Tensor:
        constant = value.constant
        if isinstance(constant, np.ndarray):
            key = array_identity(constant)
            snapshot = snapshots.get(key)
            if snapshot is None:
                fresh = Snapshot(constant, await self.session.tensors.put(constant, device_id))
                snapshot = snapshots.setdefault(key, fresh)
            self.snapshots.append(snapshot)
            constant = snapshot.tensor
        if not isinstance(constant, Tensor):
            raise InvalidInputError(
                f"the constant {constant} has no values; only `rt.place` takes a Spec for one"
            )
        self.constants[value] = self.session.tensors.check(constant)
        return constant
