"""From ONNX's messages to steps: values get numbers, functions are inlined, and attributes are checked."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    ValueInfoProto,
)

from hwrt import Array, ModelError, Spec
from hwrt.bricks import give_way
from hwrt.onnx import flex_attention, offering, scans
from hwrt.onnx.external import ExternalData
from hwrt.onnx.foreign import OperatorName, Takers
from hwrt.onnx.key_inputs import add_key
from hwrt.onnx.limits import MAX_AXES, MAX_INLINED_BYTES, MAX_NESTING, MAX_NODES, MAX_SPARSE_VALUES
from hwrt.onnx.opaque_groups import Group
from hwrt.onnx.operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS, Operator, operator_in
from hwrt.onnx.ports import Input, OpaquePort, Output, Port, UntypedPort, printable
from hwrt.onnx.steps import OPAQUE_KIND, Body, Slot, Step, Values
from hwrt.onnx.tensors import DTYPES, STORAGE, Lacking, array_of, storage_of, type_name

_STANDARD = ("", "ai.onnx")
_FLOATS = (AttributeProto.FLOAT, AttributeProto.FLOATS)
_UNNAMED = ("", "?", "None")
"""What tools call a dynamic axis that has nothing to do with any other."""


@dataclass(frozen=True)
class _Scope:
    opset: int
    names: MutableMapping[str, Slot | None] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0
    arguments: Mapping[str, AttributeProto] | None = None
    """The attributes of the call, inside a function."""

    def nested(self) -> "_Scope":
        return replace(self, names=ChainMap({}, self.names), depth=self.depth + 1)


class Parser:
    """Turns a model's graph into steps."""

    def __init__(
        self,
        model: ModelProto,
        external: ExternalData,
        takers: Takers,
        nodes: Sequence[NodeProto | Group] | None = None,
    ) -> None:
        """`nodes` replaces those of the graph. With it, inputs and outputs may be of any type."""
        self._external, self._takers, self._has_groups = external, takers, nodes is not None
        self._ml_opset = next((x.version for x in model.opset_import if x.domain == offering.DOMAIN), None)
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._slots, self._nodes, self._inlined_bytes = itertools.count(), 0, 0
        self._sparse_values = 0
        self.constants: Values = {}
        self.lacks: list[str] = []
        """Of the inputs and outputs."""

        graph, scope = model.graph, _Scope(_opset(model.opset_import))
        given = {each.name for each in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
        inputs = [each for each in graph.input if each.name not in given]
        self.inputs = self._ports(inputs, "input")
        self.outputs = tuple(port for each in graph.output for port in self._output(each))
        names = [each.name for each in inputs]
        self.input_slots = dict(zip(self._define(names, scope), names, strict=True))
        if not graph.output:
            raise ModelError("its graph has no outputs")
        self.body = self._graph(graph, scope, nodes)
        self.key_slot = add_key(self.body, self.constants, self._slots)
        """The extra input that random nodes draw from, if there are any."""

    def _output(self, declared: ValueInfoProto) -> tuple[Output, ...]:
        is_untyped = declared.type.WhichOneof("value") in (None, "tensor_type") and (
            not declared.type.tensor_type.elem_type
        )
        if is_untyped and isinstance(declared.name, str) and declared.name:
            return (UntypedPort(declared.name),)
        return self._ports([declared], "output")

    def _ports(self, declared: Iterable[ValueInfoProto], role: str) -> tuple[Input, ...]:
        ports: list[Input] = []
        for each in declared:
            kind, tensor = each.type.WhichOneof("value"), each.type.tensor_type
            if not (isinstance(each.name, str) and each.name and kind):
                raise ModelError(f"it is damaged: the {role} {each.name!r:.200} has no name or no type")
            sizes = tuple(_axis(dim, f"{each.name}_{at}") for at, dim in enumerate(tensor.shape.dim))
            shape = sizes if tensor.HasField("shape") else None
            if tensor.elem_type in DTYPES:
                ports.append(Port(each.name, DTYPES[tensor.elem_type], shape))
            elif self._has_groups:
                ports.append(
                    OpaquePort(each.name, _type_text(each.type), shape, storage_of(tensor.elem_type))
                )
            else:
                name = type_name(tensor.elem_type) if kind == "tensor_type" else kind.removesuffix("_type")
                self.lacks.append(f"the type {name}, of the {role} {each.name!r:.200}")
        return tuple(ports)

    def _graph(
        self, graph: GraphProto, scope: _Scope, nodes: Sequence[NodeProto | Group] | None = None
    ) -> Body:
        steps: list[Step] = []
        for tensor in itertools.chain(graph.initializer, graph.sparse_initializer):
            name = getattr(tensor, "values", tensor).name
            [slot] = self._define([name], scope)
            try:
                is_text = self._has_groups and getattr(tensor, "data_type", 0) == onnx.TensorProto.STRING
                self.constants[slot] = _texts(tensor) if is_text else self._array(tensor)
            except Lacking as lack:
                steps.append(Step(printable(str(name)), "initializer", (), (slot,), lacks=[str(lack)]))
        for position, node in enumerate(graph.node if nodes is None else nodes):
            first = len(steps)
            if isinstance(node, Group):
                steps.append(self._opaque(node, scope))
            else:
                self._nodes_of([node], scope, steps)
            for step in steps[first:]:
                step.position = position
        return Body(steps, tuple(_look_up(each.name, scope, "the graph's outputs") for each in graph.output))

    def _opaque(self, group: Group, scope: _Scope) -> Step:
        label = printable(group.label)
        inputs = tuple(_find(name, scope, f"the node '{label}'") for name in group.inputs)
        return Step(
            label, OPAQUE_KIND, inputs, self._define(group.outputs, scope), attributes={"group": group}
        )

    def _nodes_of(self, nodes: Iterable[NodeProto], scope: _Scope, steps: list[Step]) -> None:
        if scope.depth > MAX_NESTING:
            raise ModelError(f"its branches and functions nest more than {MAX_NESTING} deep")
        for node in nodes:
            give_way()
            self._nodes += 1
            if self._nodes > MAX_NODES:
                raise ModelError(f"it has more than {MAX_NODES:,} nodes, counting those of each call")
            name = str(node.name or next(iter(node.output), "")).strip("/") or str(node.op_type)
            label = printable(scope.prefix + name)
            inputs = [_find(name, scope, f"the node '{label}'") for name in node.input]
            attributes = _attributes(node, scope)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                slots = self._call(function, inputs, attributes, replace(scope, prefix=f"{label}/"), steps)
                if len(slots) < len(node.output):
                    raise ModelError(f"it is damaged: the node '{label}' names too many outputs")
                self._define(node.output, scope, slots)
                continue
            kind = printable(
                str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
            )
            step = Step(label, kind, tuple(inputs), ())
            _require_recent(kind, scope.opset)
            if kind == "If":
                step.branches = self._branches(step, attributes, len(node.output), scope)
            elif kind == "Loop":
                step.branches = (self._loop(step, attributes, len(node.output), scope),)
            elif kind in ("Scan", "SequenceMap"):
                steps += self._scan(step, attributes, node.output, scope)
                continue
            elif kind == flex_attention.KIND:
                steps += self._flex_attention(step, attributes, node.output, scope)
                continue
            elif kind not in OPERATORS:
                step.lacks.append(kind + _advice(kind, node))
            elif _is_newer(kind, scope.opset):
                step.lacks.append(f"{kind} as of opset {scope.opset}")
            else:
                operator = operator_in(scope.opset, kind)
                outputs = _count_named(node.output) if operator.outputs else len(node.output)
                opset = (
                    {} if kind == "com.microsoft.QLinearSoftmax" else {"opset": scope.opset}
                )  # It has its own.
                self._bind(step, operator, attributes, opset | {"outputs": outputs})
                self._offer(step, node, scope)
            step.outputs = self._define(node.output, scope)
            steps.append(step)

    def _offer(self, step: Step, node: NodeProto, scope: _Scope) -> None:
        """Let a backend have a classical operator, unless the node refers to anything outside itself."""
        if not (offering.suits(step) and self._ml_opset):
            return
        is_whole = scope.arguments is None and not any(x.t.external_data for x in node.attribute)
        if is_whole and self._takers.take([OperatorName(node.domain, node.op_type, self._ml_opset)]):
            offering.offer(step, node, self._ml_opset)

    def _call(
        self,
        function: FunctionProto,
        inputs: Sequence[Slot | None],
        attributes: Mapping[str, AttributeProto],
        outer: _Scope,
        steps: list[Step],
    ) -> list[Slot]:
        names = len(function.input) + len(function.output) + sum(len(node.input) for node in function.node)
        self._inlined_bytes += (
            function.ByteSize() + 128 * names + sum(a.ByteSize() for a in attributes.values())
        )
        if self._inlined_bytes > MAX_INLINED_BYTES:
            raise ModelError(f"the calls of its functions come to more than {MAX_INLINED_BYTES:,} bytes")
        scope = _Scope(
            _opset(function.opset_import, outer.opset),
            dict(zip(function.input, itertools.chain(inputs, itertools.repeat(None)), strict=False)),
            outer.prefix,
            outer.depth + 1,
            {**{each.name: each for each in function.attribute_proto}, **attributes},
        )
        self._nodes_of(function.node, scope, steps)
        return [_look_up(name, scope, f"the function {function.name!r:.200}") for name in function.output]

    def _branches(
        self, step: Step, attributes: Mapping[str, AttributeProto], outputs: int, scope: _Scope
    ) -> tuple[Body, ...]:
        graphs = [attributes[name].g for name in ("else_branch", "then_branch") if name in attributes]
        if (
            [len(graph.output) for graph in graphs] != [outputs] * 2
            or len(step.inputs) != 1
            or None in step.inputs
        ):
            raise ModelError(f"it is damaged: {step} needs a condition, and two branches with its outputs")
        return tuple(self._graph(graph, scope.nested()) for graph in graphs)

    def _loop(
        self, step: Step, attributes: Mapping[str, AttributeProto], outputs: int, outer: _Scope
    ) -> Body:
        graph = attributes.get("body", AttributeProto()).g
        step.inputs += (None,) * (2 - len(step.inputs))
        carried = step.inputs[2:]
        if (
            (len(graph.input), len(graph.output)) != (2 + len(carried), 1 + outputs)
            or outputs < len(carried)
            or None in carried
        ):
            raise ModelError(f"it is damaged: {step} needs a body with its inputs and outputs")
        step.stacks = tuple(map(_row_of, graph.output[1 + len(carried) :]))
        return self._body(graph, outer)

    def _scan(
        self, step: Step, attributes: Mapping[str, AttributeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Step]:
        graph = attributes.get("body", AttributeProto()).g
        options = {name: self._value_of(each) for name, each in attributes.items() if name != "body"}
        body, step.outputs = self._body(graph, scope), self._define(outputs, scope)
        if step.kind == "SequenceMap":
            return scans.map_as_loop(step, body, self._slots.__next__)
        rows = tuple(map(_row_of, graph.output))
        return scans.as_loop(step, body, rows, options, scope.opset, self._slots.__next__)

    def _flex_attention(
        self, step: Step, attributes: dict[str, AttributeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Step]:
        names = [name for name in flex_attention.MODIFIERS if name in attributes]
        modifiers = {name: self._body(attributes.pop(name).g, scope) for name in names}
        self._bind(step, OPERATORS[step.kind], attributes, {})
        step.outputs = self._define(outputs, scope)
        return flex_attention.as_steps(step, modifiers, self._slots.__next__)

    def _body(self, graph: GraphProto, outer: _Scope) -> Body:
        scope = outer.nested()
        inputs = self._define([each.name for each in graph.input], scope)
        return self._graph(graph, scope)._replace(inputs=inputs)

    def _bind(
        self,
        step: Step,
        operator: Operator,
        attributes: Mapping[str, AttributeProto],
        facts: Mapping[str, int],
    ) -> None:
        step.operator, inputs = operator, list(step.inputs)
        for name, attribute in attributes.items():
            try:
                value = self._value_of(attribute)
                if name in operator.inputs:  # Later opsets made an input of it.
                    at, slot = operator.inputs.index(name), next(self._slots)
                    inputs += [None] * (at + 1 - len(inputs))
                    inputs[at], self.constants[slot] = (
                        slot,
                        np.array(value, np.float32 if attribute.type in _FLOATS else np.int64),
                    )
                elif name in facts or not operator.takes(name, value):
                    shown = (
                        type_name(value)
                        if name in operator.types and isinstance(value, int)
                        else f"{value!r:.60}"
                    )
                    raise Lacking(f"{step.kind} with {printable(str(name))}={shown}")
                else:
                    step.attributes[name] = STORAGE[value] if name in operator.types else value
            except Lacking as lack:
                step.lacks.append(str(lack))
            except (TypeError, ValueError, OverflowError):
                raise ModelError(f"it is damaged: {step} has a bad attribute {name!r:.200}") from None
        given = (name for at, name in operator.refused.items() if at < len(inputs) and inputs[at] is not None)
        step.lacks.extend(f"{step.kind} with the input `{name}`" for name in given)
        step.attributes = operator.float_defaults | step.attributes
        step.attributes |= {name: value for name, value in facts.items() if name in operator.attributes}
        while inputs and inputs[-1] is None:
            inputs.pop()
        step.inputs = tuple(inputs)
        if not step.lacks and (fault := operator.misfit(inputs, step.attributes)):
            raise ModelError(f"it is damaged: {step} {fault}")

    def _value_of(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._array(value)
        if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            return tuple(value)
        if attribute.type == AttributeProto.STRINGS:
            return tuple(each.decode(errors="replace") for each in value)
        if isinstance(value, onnx.TypeProto):
            return str(value.WhichOneof("value"))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value if isinstance(value, int | float) else ...

    def _array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            self._sparse_values += abs(math.prod(tensor.dims[:MAX_AXES]))
            if self._sparse_values > MAX_SPARSE_VALUES:
                raise ModelError(f"its sparse tensors stand for more than {MAX_SPARSE_VALUES:,} values")
        return array_of(tensor, self._external)

    def _define(self, names: Sequence[str], scope: _Scope, slots: Sequence[Slot] = ()) -> tuple[Slot, ...]:
        slots = slots or [next(self._slots) for _ in names]
        own = scope.names.maps[0] if isinstance(scope.names, ChainMap) else scope.names
        for name, slot in zip(names, slots, strict=False):
            if name and name in own:
                raise ModelError(f"it is damaged: two values are named {name!r:.200}")
            own[name] = slot
        return tuple(slots)


def _opset(imports: Iterable[OperatorSetIdProto], usual: int | None = None) -> int:
    opset = next((each.version for each in imports if each.domain in _STANDARD), usual)
    if opset is None:
        if not imports:
            raise ModelError("it names no opset, so it is cut short or damaged")
        return NEWEST_OPSET
    return opset


def _require_recent(kind: str, opset: int) -> None:
    """Refuse an older opset, unless the operator is the same there as in the oldest that hwrt reads."""
    if opset < OLDEST_OPSET and (
        onnx.defs.has(kind, OLDEST_OPSET) and onnx.defs.get_schema(kind, OLDEST_OPSET).since_version > opset
    ):
        raise ModelError(
            f"it has opset {opset}, but hwrt reads opset {OLDEST_OPSET} and later. "
            "Export it again, or convert it with onnx.version_converter"
        )


def _advice(kind: str, node: NodeProto) -> str:
    """Return how to load a model without an operator that hwrt lacks, if there is a usual way."""
    if kind != "ai.onnx.ml.ZipMap" or not node.input:
        return ""
    return f" (for the scores as a tensor, load with outputs=[...] and name {node.input[0]!r:.200} there)"


def _count_named(outputs: Sequence[str]) -> int:
    """Return a node's count of outputs, less the trailing ones that an empty name leaves out."""
    return max((count for count, name in enumerate(outputs, 1) if name), default=0)


def _is_newer(kind: str, opset: int) -> bool:
    """Whether an operator may have changed since it was implemented here."""
    return (
        opset > NEWEST_OPSET
        and onnx.defs.has(kind)
        and (
            opset > onnx.defs.onnx_opset_version()
            or onnx.defs.get_schema(kind, opset).since_version > NEWEST_OPSET
        )
    )


def _axis(dim: onnx.TensorShapeProto.Dimension, unnamed: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return unnamed if dim.dim_param in _UNNAMED else str(dim.dim_param)


def _texts(tensor: Any) -> Array:
    """Strings are held only to be given back, as a classifier's labels may be."""
    try:
        array = np.array([each.decode() for each in tensor.string_data], object).reshape(tuple(tensor.dims))
    except ValueError:
        raise ModelError(f"the tensor {tensor.name!r:.200} does not hold text of its shape") from None
    array.flags.writeable = False
    return array


def _type_text(kind: onnx.TypeProto) -> str:
    name = str(kind.WhichOneof("value")).removesuffix("_type")
    if name == "map":
        return f"map({type_name(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    inner = getattr(getattr(kind, f"{name}_type", None), "elem_type", 0)
    held = type_name(inner) if isinstance(inner, int) else _type_text(inner)
    return f"{name.replace('sequence', 'seq')}({held})"


def _row_of(declared: ValueInfoProto) -> Spec | None:
    """Return what a body declares for an output, with 0 for each dynamic axis."""
    tensor = declared.type.tensor_type
    sizes = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
    is_valid = tensor.elem_type in DTYPES and len(sizes) < MAX_AXES and math.prod(filter(None, sizes)) < 2**48
    return Spec(sizes, DTYPES[tensor.elem_type]) if is_valid else None


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    arguments = scope.arguments or {}
    pairs = ((a.name, arguments.get(a.ref_attr_name) if a.ref_attr_name else a) for a in node.attribute)
    return {name: attribute for name, attribute in pairs if attribute is not None}


def _find(name: str, scope: _Scope, reader: str) -> Slot | None:
    """`None` for an optional input that is left out."""
    if name and name not in scope.names:
        raise ModelError(f"it is damaged: nothing before {reader} gives the value {name!r:.200}")
    return scope.names[name] if name else None


def _look_up(name: str, scope: _Scope, reader: str) -> Slot:
    slot = _find(name, scope, reader)
    if slot is None:
        raise ModelError(f"it is damaged: {reader} would give a value that is left out")
    return slot
