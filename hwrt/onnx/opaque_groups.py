"""Gather the nodes that hwrt cannot import into as few groups as possible, each of which a backend runs.

Values that hwrt cannot hold, such as strings and maps, pass only between groups and the caller. So each node
that touches one joins a group too.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper
from xxhash import xxh3_128

from hwrt import Array, DType, ModelError
from hwrt.onnx.editing import read_by
from hwrt.onnx.exported_model import EXTERNAL, OnnxModel
from hwrt.onnx.external import ExternalData
from hwrt.onnx.foreign import OpaqueNodes, OperatorName
from hwrt.onnx.limits import MAX_AXES
from hwrt.onnx.tensors import DTYPES, STORAGE, array_of, storage_of

_LARGEST_INLINE_VALUES = 1024
_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
"""For the types that take less than a byte, by a part of their names."""


class Group(NamedTuple):
    """Nodes that run together, with the names of the values that they take and give."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype[Any] | None, ...]
    """For each input, the dtype in which the nodes take it, if that is known and it is a tensor."""
    source: OpaqueNodes


def with_groups(
    file: ModelProto, external: ExternalData, lacking: Collection[int]
) -> list[NodeProto | Group]:
    """Return the nodes that the outputs need, in order, with groups in place of those that hwrt cannot run.

    `lacking` has the positions of the nodes that it cannot import.
    """
    graph, types = file.graph, _types_in(file)
    constants = {x.name: x for x in graph.initializer} | {x.values.name: x for x in graph.sparse_initializer}
    reads, needed = dict[int, list[str]](), {each.name for each in graph.output}
    for at in reversed(range(len(graph.node))):
        if any(name and name in needed for name in graph.node[at].output):
            reads[at] = [name for name in dict.fromkeys(read_by(graph.node[at])) if name]
            needed.update(reads[at])
    nodes = {at: graph.node[at] for at in sorted(reads)}
    reads_of_values = {at: [x for x in names if x not in constants] for at, names in reads.items()}
    opaque = _opaque(graph, nodes, reads_of_values, types, lacking)

    levels, ready = defaultdict[tuple[int, bool], list[int]](list), Counter[str]()
    makers = {name: at for at, node in nodes.items() for name in node.output}
    for at, node in nodes.items():
        waits = (ready[x] + (makers.get(x) in opaque and at not in opaque) for x in reads[at])
        levels[level := max(waits, default=0), at in opaque].append(at)
        ready.update(dict.fromkeys(filter(None, node.output), level))
    uses = Counter(itertools.chain(*reads.values(), (each.name for each in graph.output)))
    ordered: list[NodeProto | Group] = []
    for (_, is_opaque), members in sorted(levels.items()):
        own = [nodes[at] for at in members]
        if not is_opaque:
            ordered += own
            continue
        read = Counter(name for at in members for name in reads[at])
        made = dict.fromkeys(name for node in own for name in node.output if name)
        inputs = tuple(name for name in read if name not in made and name not in constants)
        outputs = tuple(name for name in made if uses[name] > read[name])
        ordered.append(
            _group(
                file, external, own, inputs, outputs, [constants[x] for x in read if x in constants], types
            )
        )
    return ordered


def _types_in(file: ModelProto) -> dict[str, TypeProto]:
    try:
        graph = onnx.shape_inference.infer_shapes(file).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = file.graph
    values = (*graph.value_info, *graph.input, *graph.output)
    return {
        x.name: x.type
        for x in values
        if x.type.WhichOneof("value") not in (None, "tensor_type") or x.type.tensor_type.elem_type
    }


def _is_foreign(kind: TypeProto | None) -> bool:
    return kind is not None and kind.tensor_type.elem_type not in DTYPES


def _opaque(
    graph: GraphProto,
    nodes: Mapping[int, NodeProto],
    reads: Mapping[int, Sequence[str]],
    types: Mapping[str, TypeProto],
    lacking: Collection[int],
) -> set[int]:
    """Return the lacking nodes, and those that values which hwrt cannot hold connect to them or to a port."""
    neighbours = defaultdict[str, list[int]](list)
    for at, node in nodes.items():
        for name in filter(None, (*reads[at], *node.output)):
            neighbours[name].append(at)
    foreign = {each.name for each in (*graph.input, *graph.output) if _is_foreign(types.get(each.name))}
    waiting = [*(at for at in lacking if at in nodes), *(at for name in foreign for at in neighbours[name])]
    opaque = set[int]()
    while waiting:
        opaque.add(at := waiting.pop())
        found = {name for name in (*reads[at], *nodes[at].output) if _is_foreign(types.get(name))}
        if found.union(foreign.intersection(reads[at])):  # An output of unknown type may then be text too.
            found.update(name for name in nodes[at].output if name and name not in types)
        for name in found - foreign:
            foreign.add(name)
            waiting += neighbours[name]
    return opaque


def _group(
    file: ModelProto,
    external: ExternalData,
    nodes: Sequence[NodeProto],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    constants: Sequence[Any],
    types: Mapping[str, TypeProto],
) -> Group:
    model = ModelProto(
        ir_version=max(file.ir_version, 4), opset_import=file.opset_import, functions=file.functions
    )
    model.graph.name, weights = "opaque", {}
    model.graph.node.extend(nodes)
    for tensor in constants:
        (model.graph.initializer if type(tensor) is TensorProto else model.graph.sparse_initializer).append(
            tensor
        )
    for tensor in model.graph.initializer:
        if (
            tensor.data_type in STORAGE
            and math.prod(tensor.dims[:MAX_AXES]) > _LARGEST_INLINE_VALUES
            and tensor.data_type != TensorProto.BFLOAT16
        ):
            weights[tensor.name] = array_of(tensor, external)
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    for tensor in _tensors_in(model):
        _read_in(tensor, external)
    for tensor in (each for each in model.graph.initializer if each.name in weights):
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=EXTERNAL)
    for ports, names in ((model.graph.input, inputs), (model.graph.output, outputs)):
        for name in names:
            ports.add(name=name, type=_without_shape(types[name]) if name in types else None)
    digest = xxh3_128(model.SerializeToString())
    for array in weights.values():
        digest.update(array.reshape(-1).view(np.uint8).data)
    operators = tuple(dict.fromkeys(_operators_in(nodes, file)))
    source = OpaqueNodes(digest.hexdigest(), operators, len(outputs), partial(_model_for, model, weights))
    codes = (types[name].tensor_type.elem_type if name in types else 0 for name in inputs)
    dtypes = tuple(map(storage_of, codes))
    first = nodes[0]
    return Group(str(first.name or next(iter(first.output))).strip("/"), inputs, outputs, dtypes, source)


def _without_shape(kind: TypeProto) -> TypeProto:
    """A file's inner shapes are often stale, and the caller's inputs have been checked already."""
    code = kind.tensor_type.elem_type
    return helper.make_tensor_type_proto(code, None) if code else kind


def _model_for(model: ModelProto, weights: Mapping[str, Array], dtypes: tuple[str, ...]) -> OnnxModel:
    typed = ModelProto()
    typed.CopyFrom(model)
    for port, dtype in zip(typed.graph.input, dtypes, strict=True):
        if not port.HasField("type"):
            storage = np.dtype(object) if dtype == "object" else DType.of(dtype).storage
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(storage)
    return OnnxModel(typed, weights)


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    if type(message) is TensorProto:
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in (value,) if isinstance(value, Message) else value:
                yield from _tensors_in(inner)


def _read_in(tensor: TensorProto, external: ExternalData) -> None:
    """Put a tensor's values into its message, so that no backend follows a path that the file gives."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    what = f"the tensor {tensor.name!r:.200}"
    if tensor.data_type not in helper.get_all_tensor_dtypes() or tensor.data_type == TensorProto.STRING:
        raise ModelError(f"{what} is in external data, which its type does not allow")
    name, itemsize = (
        TensorProto.DataType.Name(tensor.data_type),
        helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize,
    )
    bits = next((bits for part, bits in _BITS.items() if part in name), 8 * itemsize)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    tensor.raw_data = external.read(
        entries, -(-math.prod(tensor.dims[:MAX_AXES]) * bits // 8), what
    ).tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _operators_in(nodes: Sequence[NodeProto], file: ModelProto) -> Iterator[OperatorName]:
    """Yield the operators of nodes, of their branches, and of the functions that they call."""
    functions = {(each.domain, each.name, each.overload): each for each in file.functions}
    imports = (each for owner in (*file.functions, file) for each in owner.opset_import)
    opsets = {_domain(each.domain): each.version for each in imports}
    waiting, called = list(nodes)[::-1], set[tuple[str, str, str]]()
    while waiting:
        node = waiting.pop()
        waiting += (inner for x in node.attribute if x.type == AttributeProto.GRAPH for inner in x.g.node)
        if (key := (node.domain, node.op_type, node.overload)) not in functions:
            yield OperatorName(domain := _domain(node.domain), str(node.op_type), opsets.get(domain, 1))
        elif key not in called:
            called.add(key)
            waiting += functions[key].node


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)
