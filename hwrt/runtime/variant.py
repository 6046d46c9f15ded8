"""A program traced at one set of shapes, and which devices can run it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from hwrt.graph.graph import Node, Value
from hwrt.graph.segments import Assignment, assign
from hwrt.graph.tracing import Trace
from hwrt.hardware.protocols import HardwareDevice
from hwrt.hardware.records import HardwareCapabilities, Survey
from hwrt.runtime.signature import Inputs
from hwrt.values.errors import InvalidInputError, describe
from hwrt.values.lru import Lru
from hwrt.values.memory import Tensor
from hwrt.values.requirements import OperationRequirements
from hwrt.values.spec import Spec

# Modest limits for a device that declares none: one core without vector units.
_NOMINAL_OPERATIONS_PER_S = 5e9
_NOMINAL_BYTES_PER_S = 4e9

Homes = tuple[str | None, ...]
"""The device of each input that is written in place."""


class Variant:
    """A trace, with what can be worked out from it once and for all calls."""

    def __init__(self, name: str, trace: Trace, devices: Mapping[str, HardwareDevice]) -> None:
        self.name, self.trace, self.graph = name, trace, trace.graph
        self._devices = devices
        self.specs = tuple(value.spec for value in self.graph.inputs)
        constants = [value.constant for value in self.graph.constants]
        self.tensors = frozenset(constant for constant in constants if isinstance(constant, Tensor))
        self.written = frozenset(v.constant for v in self.graph.written if isinstance(v.constant, Tensor))
        self.written_inputs = [i for i, value in enumerate(self.graph.inputs) if value in self.graph.written]
        for node in self.graph.nodes:
            for value in node.written:
                if not (isinstance(value.constant, Tensor | Spec) or value in self.graph.inputs):
                    raise InvalidInputError(f"{node} writes in place, so that {value.spec} must be a Tensor")

        self._resident: Counter[str] = Counter()
        for tensor in self.tensors:
            self._resident[tensor.device_id] += tensor.spec.nbytes
        self._refusals: dict[Homes, dict[str, tuple[str, ...]]] = {}
        self._surveys = Lru[tuple[str | None, ...], Survey](16)

    def fits(self, specs: Sequence[Spec]) -> bool:
        """Whether these inputs differ from the traced ones only by having fewer ragged rows."""
        return all(
            given == traced
            if traced.ragged is None
            else given.dtype is traced.dtype
            and given.shape[1:] == traced.shape[1:]
            and given.shape[0] <= traced.shape[0]
            for given, traced in zip(specs, self.specs, strict=True)
        )

    def homes(self, inputs: Inputs) -> Homes:
        if not self.written_inputs:
            return ()
        operands = [inputs.operands[index] for index in self.written_inputs]
        if not all(isinstance(operand, Tensor | Spec) for operand in operands):
            raise InvalidInputError(
                f"{self.name} writes the inputs {self.written_inputs}, so they must be Tensors"
            )
        return tuple(operand.device_id if isinstance(operand, Tensor) else None for operand in operands)

    def is_surveyed(self, homes: Homes) -> bool:
        return homes in self._refusals

    def refusals(self, homes: Homes) -> Mapping[str, tuple[str, ...]]:
        """For each device, the nodes that it can neither run nor expand. Slow the first time."""
        if homes not in self._refusals:
            self._refusals[homes] = {
                id: tuple(self.assign([id], homes).refused) for id in list(self._devices)
            }
        return self._refusals[homes]

    def assign(self, device_ids: Sequence[str], homes: Homes) -> Assignment:
        home_of = {value: getattr(value.constant, "device_id", None) for value in self.graph.written}
        home_of |= {self.graph.inputs[i]: home for i, home in zip(self.written_inputs, homes, strict=True)}
        return assign(self.graph.nodes, {id: partial(self._supports, id, home_of) for id in device_ids})

    def survey(self, inputs: Inputs) -> Survey:
        holders = tuple([x.device_id if isinstance(x, Tensor) else None for x in inputs.operands])
        if survey := self._surveys.use(holders):
            return survey
        resident = self._resident.copy()
        for holder, spec in zip(holders, self.specs, strict=True):
            if holder is not None:
                resident[holder] += spec.nbytes
        return self._surveys.keep(holders, Survey(self.name, self.refusals(self.homes(inputs)), resident))

    def requirements(self) -> OperationRequirements:
        graph = self.graph
        values = {*graph.inputs, *graph.constants, *graph.outputs}
        dtypes = {value.spec.dtype for node in graph.nodes for value in (*node.inputs, *node.outputs)}
        return OperationRequirements(
            min_memory=sum(value.spec.nbytes for value in values),
            dtypes=frozenset(dtypes),
            capabilities=frozenset(["ragged"] if any(node.is_ragged for node in graph.nodes) else []),
        )

    def estimate_us(self, device: HardwareDevice, homes: Homes) -> float:
        if self.refusals(homes)[device.device_id]:
            return math.inf
        return sum(estimate_us(node, device.capabilities) for node in self.graph.nodes)

    def _supports(self, device_id: str, home_of: Mapping[Value, str | None], node: Node) -> str | None:
        for value in node.written:
            if home_of.get(value) not in (None, device_id):
                return f"it writes in place to a tensor on {home_of[value]}"
        try:
            return self._devices[device_id].supports(node)
        except Exception as error:
            return f"its `supports` raised {describe(error)}"


def estimate_us(node: Node, device: HardwareCapabilities) -> float:
    """The least time in which the device can run the node."""
    cost = node.brick.cost(*(Spec(spec.shape, spec.dtype) for spec in node.input_specs))
    return cost.microseconds(
        device.throughput or _NOMINAL_OPERATIONS_PER_S, device.bandwidth or _NOMINAL_BYTES_PER_S
    )
