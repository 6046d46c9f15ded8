"""Translate a whole graph: for a device that compiles it, or as a model that stands alone."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwrt import Array, Spec, convert
from hwrt.bricks import Size, give_way
from hwrt.graph import Graph, Node, Value, expansions
from hwrt.hardware import split_blocks, widen
from hwrt.onnx.exporter.builder import (
    INT64,
    Body,
    Builder,
    Dim,
    Inexpressible,
    OnnxValue,
    RangeCheck,
    Rows,
    dims_of,
    key_of,
)
from hwrt.onnx.exporter.sizes import SizeSources, guarded, table_of
from hwrt.onnx.exporter.translations import computed_in, translate


@dataclass
class Exported:
    """A model that has not been serialised yet."""

    body: Body
    axis_names: dict[Hashable, str] = field(default_factory=dict)
    """By `key_of` a size."""
    fed: list[Value | Size | Rows] = field(default_factory=list)
    """What each input of the model is: a value of the graph, or a size as one int64."""
    checks: Sequence[RangeCheck] = ()
    """If there are any, the last output has the `values` of each."""
    input_checks: Sequence[tuple[OnnxValue, Dim, RangeCheck]] = ()
    """Inputs that are indices, each with the size that it indexes."""


def operators_of(node: Node) -> set[str]:
    """Return the operators that a node becomes on a device, or raise `Inexpressible`."""
    b = Builder(lambda b, size: b.value(INT64), checks_values=True)
    inputs = [b.value(computed_in(spec.dtype), dims_of(spec)) for spec in node.input_specs]
    for x, value in zip(inputs, node.inputs, strict=True):
        if value.is_frozen and value.spec.dtype == "float32":  # Its layout is then changed on the host.
            x.array = np.broadcast_to(np.float32(0), value.spec.shape)
    outputs, b.root.inputs = translate(b, node, inputs), inputs
    _set_outputs(b, outputs, [""] * len(outputs), [()] * len(outputs))
    return {each.kind for each in b.root.all_nodes()}


def export_for_device(
    graph: Graph, baked: Mapping[Value, Array], operators: Collection[str] | None
) -> Exported:
    """Its other constants become inputs. Narrow floats and block formats come and go as float32.

    A baked constant keeps its narrow form if the device has the `operators` that widen it.
    """
    exported, inputs = Exported(Body()), list[OnnxValue]()

    def feed(b: Builder, source: Value | Size | Rows) -> OnnxValue:
        spec = source.spec if type(source) is Value else Spec([1], INT64)
        inputs.append(x := b.value(computed_in(spec.dtype), dims_of(spec)))
        x.name = f"input_{len(exported.fed)}"
        exported.fed.append(source)
        return x

    b = Builder(sizes := SizeSources(feed), checks_values=True)
    values = {value: feed(b, value) for value in (*graph.inputs, *graph.constants) if value not in baked}
    b.known_to_host = set(inputs)
    for x in inputs:
        sizes.note(x)
    for value, array in baked.items():
        needed = {"Cast"} if value.spec.dtype.block == 1 else {"DequantizeLinear", "Reshape", "Sub"}
        # NumPy's arrays of bfloat16 are foreign to most SDKs.
        stays = value.spec.dtype != "bfloat16" and (operators is None or needed.issubset(operators))
        values[value] = _constant(b, array if stays else widen(array, np.float32))
    for node in graph.nodes:
        give_way()
        values.update(zip(node.outputs, translate(b, node, [values[x] for x in node.inputs]), strict=True))
    outputs = [values[value] for value in graph.outputs]
    if b.checks:
        outputs.append(b.concat(0, *(x for check in b.checks for x in check.values)))
        outputs[-1].dims = (3 * len(b.checks),)
    b.root.inputs = inputs
    _set_outputs(b, outputs, [f"output_{at}" for at in range(len(outputs))], [x.dims for x in outputs])
    exported.body, exported.checks, exported.input_checks = b.root, b.checks, b.input_checks
    return exported


def export_alone(
    graph: Graph,
    constants: Mapping[Value, Array],
    input_names: Sequence[str],
    output_names: Sequence[str],
    axis_names: dict[Hashable, str],
) -> Exported:
    """Bricks with no translation are expanded. `constants` has the values of the graph's tensors."""
    environment = next(filter(None, (node.environment for node in graph.nodes)), None)
    with nullcontext() if environment is None else environment.active():
        b = Builder(sizes := SizeSources(_refuse_size), checks_values=False)
        exporter = _Alone(b, constants)
        b.root.inputs = [exporter.input(*pair) for pair in zip(graph.inputs, input_names, strict=True)]
        for x in b.root.inputs:
            sizes.note(x)
        for node in graph.nodes:
            exporter.add(node)
        outputs = [exporter.output(value) for value in graph.outputs]
        if environment is not None and outputs:
            outputs[0] = guarded(b, outputs[0], environment.variables[0], axis_names)
        _set_outputs(b, outputs, output_names, [dims_of(value.spec) for value in graph.outputs])
    return Exported(b.root, axis_names)


class _Alone:
    """The values of a model that stands alone, whose inputs and outputs keep their own dtypes."""

    def __init__(self, b: Builder, constants: Mapping[Value, Array]) -> None:
        self._b, self._constants = b, constants
        self._values: dict[Value, OnnxValue] = {}

    def input(self, value: Value, name: str) -> OnnxValue:
        x = self._b.value(_storage(value, f"the input {name!r}"), dims_of(value.spec))
        x.name, self._values[value] = name, x.cast(computed_in(value.spec.dtype))
        return x

    def output(self, value: Value) -> OnnxValue:
        return self._value(value).cast(_storage(value, "an output"))

    def add(self, node: Node) -> None:
        give_way()
        try:
            inputs = list(map(self._value, node.inputs))
        except Inexpressible as error:
            raise Inexpressible(f"{node}: {error}. Leave out the dynamic axis that it follows from") from None
        try:
            self._values.update(zip(node.outputs, translate(self._b, node, inputs), strict=True))
        except Inexpressible as error:
            if (parts := next(expansions(node), None)) is None:
                raise Inexpressible(f"{node}: {error}") from None
            for part in parts:
                self.add(part)

    def _value(self, value: Value) -> OnnxValue:
        if value not in self._values:
            if value.table is not None:
                made = table_of(self._b, value)
            else:
                made = _constant(
                    self._b, convert(self._constants.get(value, value.constant), value.spec.dtype)
                )
            made.dims, self._values[value] = dims_of(value.spec), made
        return self._values[value]


def _refuse_size(b: Builder, size: Any) -> OnnxValue:
    raise Inexpressible("it needs a size that the model cannot compute from the shapes of its inputs")


def _storage(value: Value, what: str) -> np.dtype[Any]:
    if value.spec.dtype.block > 1:
        raise Inexpressible(f"{what} is {value.spec.dtype}, and only constants can be in a block format")
    return value.spec.dtype.storage


def _constant(b: Builder, array: Array) -> OnnxValue:
    """Return a constant as it is computed with. A block format becomes int8 values with their scales."""
    spec = Spec.of(array)
    if (split := split_blocks(array) if spec.size else None) is None:
        plain = widen(array, np.float32) if spec.dtype.block > 1 else array
        return b.constant(plain).cast(computed_in(spec.dtype))
    integers, scales, offsets = split
    size = integers.shape[-1] // scales.shape[-1]
    operands = b.constant(integers), b.constant(scales)
    x = b.op("DequantizeLinear", *operands, dtype=np.float32, axis=spec.ndim - 1, block_size=size)
    if offsets is not None:
        x = (x.reshape(*scales.shape, size) - b.constant(offsets[..., None])).reshape(*spec.shape)
    x.dims = spec.shape
    return x


def _set_outputs(
    b: Builder, outputs: Sequence[OnnxValue], names: Sequence[str], shapes: Sequence[tuple[Any, ...]]
) -> None:
    """Each output needs a node of its own."""
    b.scope, taken, b.root.outputs = "", set(b.root.inputs), []
    for x, name, dims in zip(outputs, names, shapes, strict=True):
        own = b.op("Identity", x) if x in taken or x.array is not None else x
        own.name, own.dims, b.root.outputs = name, dims, [*b.root.outputs, own]
        taken.add(own)


def axis_names_of(specs: Sequence[Spec], given: Mapping[int, Mapping[int, str]]) -> dict[Hashable, str]:
    """Return the name of each size that is `given` one, by input and axis."""
    pairs = ((specs[at].shape[axis], name) for at, axes in given.items() for axis, name in axes.items())
    return {key_of(size): name for size, name in pairs}
