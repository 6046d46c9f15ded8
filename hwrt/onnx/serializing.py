"""Turn an exported graph into ONNX's messages."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from hwrt import Array, __version__
from hwrt.bricks import Size, give_way
from hwrt.onnx.exported_model import EXTERNAL
from hwrt.onnx.exporter.builder import OPSET, Body, OnnxNode, OnnxValue, Rows, key_of
from hwrt.onnx.exporter.graphs import Exported

_IR_VERSION = 10
"""The first that has `OPSET`."""
_LARGEST_INLINE_BYTES = 1024
"""Runtimes read shapes and axes while they load a graph, so small constants stay inside it."""


def serialized(exported: Exported, name: str) -> tuple[ModelProto, dict[str, Array]]:
    """Return the model and its large initializers, which it refers to as external data."""
    writer = _Writer(exported)
    graph = writer.graph(exported.body, name, is_root=True)
    weights = {}
    for x in writer.constants:
        assert x.array is not None
        if x.array.nbytes <= _LARGEST_INLINE_BYTES:
            graph.initializer.append(numpy_helper.from_array(x.array, writer.name_of(x)))
            continue
        weights[writer.name_of(x)] = np.ascontiguousarray(x.array)
        tensor = graph.initializer.add(name=writer.name_of(x), data_type=_code(x.dtype), dims=x.array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=EXTERNAL)
    opsets = [helper.make_opsetid(*each) for each in writer.opsets.items()]
    options: Any = {"ir_version": _IR_VERSION, "producer_name": "hwrt", "producer_version": __version__}
    return helper.make_model(graph, opset_imports=opsets, **options), weights


class _Writer:
    """Writes the nodes that an output needs, and notes the constants that those read."""

    def __init__(self, exported: Exported) -> None:
        self.constants: dict[OnnxValue, None] = {}
        self.opsets = {"": OPSET}
        self._needed, self._axis_names = set[OnnxValue](), dict(exported.axis_names)
        self._ports = {*exported.body.inputs, *exported.body.outputs}
        self._prefix = "v"
        while any(x.name.startswith(self._prefix) for x in self._ports):
            self._prefix = f"_{self._prefix}"

    def name_of(self, x: OnnxValue | None) -> str:
        return "" if x is None else x.name if x in self._ports else self._prefix + x.name

    def graph(self, body: Body, name: str, is_root: bool = False) -> GraphProto:
        self._needed.update(body.outputs)
        nodes = [self._node(x) for x in reversed(body.nodes) if not self._needed.isdisjoint(x.outputs)]
        inputs, outputs = ([self._port(x, is_root) for x in each] for each in (body.inputs, body.outputs))
        if inputs and not is_root:  # A loop's round and its condition are scalars.
            for port in inputs[:2]:
                port.type.tensor_type.shape.SetInParent()
        return helper.make_graph(nodes[::-1], name, inputs, outputs)

    def _node(self, node: OnnxNode) -> NodeProto:
        give_way()
        given = [x for x in node.inputs if x is not None]
        self._needed.update(given)
        self.constants.update(dict.fromkeys(x for x in given if x.array is not None))
        inputs, outputs = (list(map(self.name_of, each)) for each in (node.inputs, node.outputs))
        if (source := node.attributes.get("source")) is None:
            return helper.make_node(node.kind, inputs, outputs, node.name, **dict(self._attributes(node)))
        self.opsets.update((each.domain, each.opset) for each in source.operators)
        message = NodeProto(input=inputs, output=outputs, name=node.name)
        message.MergeFromString(source.message)
        return message

    def _attributes(self, node: OnnxNode) -> Iterator[tuple[str, Any]]:
        for name, value in node.attributes.items():
            if isinstance(value, Body):
                yield name, self.graph(value, f"{node.name}/{name}")
            elif isinstance(value, np.ndarray):
                yield name, numpy_helper.from_array(value)
            else:
                yield name, _code(value) if isinstance(value, np.dtype) else value

    def _port(self, x: OnnxValue, has_shape: bool) -> ValueInfoProto:
        make = helper.make_tensor_sequence_value_info if x.is_sequence else helper.make_tensor_value_info
        return make(self.name_of(x), _code(x.dtype), list(map(self._axis, x.dims)) if has_shape else None)

    def _axis(self, dim: Any) -> int | str:
        if type(dim) is Size:
            return self._axis_names.setdefault(key_of(dim), f"size_{len(self._axis_names)}")
        return dim.name if type(dim) is Rows else int(dim)


def _code(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))
