"""Apply the options of `load` to a model's graph, before it is parsed."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from hwrt import InvalidInputError, convert
from hwrt.bricks import require
from hwrt.onnx.external import ExternalData
from hwrt.onnx.ports import printable
from hwrt.onnx.request import Request
from hwrt.onnx.tensors import DTYPES, type_name

_MOST_LISTED = 20
_MOST_COMPARED = 5000


def edit(graph: GraphProto, request: Request, external: ExternalData) -> None:
    """Change `graph` in place. A name or a value that does not fit it is an `InvalidInputError`."""
    for name, value in request.initializers.items():
        _set_initializer(graph, name, value, external)
    for name in request.as_inputs:
        _make_input(graph, name)
    if request.outputs is not None:
        _choose_outputs(graph, request.outputs)
        _prune(graph)


def _set_initializer(graph: GraphProto, name: str, value: Any, external: ExternalData) -> None:
    """Replace an initializer, or give an input one, which makes it a constant."""
    declared = _declaration(graph, name, "initializers").type.tensor_type
    what = f"initializers[{name!r:.200}]"
    require(
        declared.elem_type in DTYPES, f"{what} cannot be set: its type is {type_name(declared.elem_type)}"
    )
    dtype = DTYPES[declared.elem_type]
    sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in declared.shape.dim]
    try:
        given = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"{what} is not an array: {error}") from None
    kinds = "fiuV" if dtype.is_float else "iu" if dtype.is_integer else "b"
    require(given.dtype.kind in kinds, f"{what} is {given.dtype}, but the model takes {dtype}; convert it")
    if given.ndim == 0 and set(sizes) == {1}:
        given = given.reshape(sizes)
    fits = len(sizes) == given.ndim and all(n < 0 or n == m for n, m in zip(sizes, given.shape, strict=True))
    shown = ", ".join(str(size) if size >= 0 else "any" for size in sizes)
    require(
        fits or not declared.HasField("shape"),
        f"{what} has the shape {list(given.shape)}, but the model takes [{shown}]",
    )
    try:
        array = np.array(convert(given, dtype), order="C")  # A copy, since the caller may change its own.
    except InvalidInputError as error:
        raise InvalidInputError(f"{what}: {error}") from None
    _keep(graph.initializer, [each.name != name for each in graph.initializer])
    tensor = graph.initializer.add(name=name, data_type=declared.elem_type, dims=array.shape)
    external.hold(tensor, array.reshape(-1).view(np.uint8))


def _make_input(graph: GraphProto, name: str) -> None:
    """Turn an initializer into an input, after the others."""
    declared = ValueInfoProto()
    declared.CopyFrom(_declaration(graph, name, "as_inputs"))
    if any(each.name == name for each in graph.initializer):
        _keep(graph.initializer, [each.name != name for each in graph.initializer])
        _keep(graph.input, [each.name != name for each in graph.input])
        graph.input.append(declared)


def _declaration(graph: GraphProto, name: str, option: str) -> ValueInfoProto:
    """Return the type and shape of an input or an initializer. As an input it may have dynamic axes."""
    declared: ValueInfoProto | None = _named(graph.input, name)
    tensor: TensorProto | None = _named(graph.initializer, name)
    if declared is not None:
        return declared
    if tensor is None:
        known = [each.name for each in (*graph.initializer, *graph.input)]
        raise _unknown(option, name, "initializer or input", known, known)
    return helper.make_tensor_value_info(name, tensor.data_type, list(tensor.dims))


def _choose_outputs(graph: GraphProto, names: Sequence[str]) -> None:
    declared = {each.name: each for each in (*graph.value_info, *graph.input, *graph.output)}
    known = {name for node in graph.node for name in node.output if name}
    known |= {each.name for each in (*graph.input, *graph.initializer)}
    chosen = [ValueInfoProto() for _ in names]
    for name, output in zip(names, chosen, strict=True):
        if name not in known:
            raise _unknown("outputs", name, "value", known, [each.name for each in graph.output])
        output.name = name
        if name in declared:
            output.type.CopyFrom(declared[name].type)
    del graph.output[:]
    graph.output.extend(chosen)


def _prune(graph: GraphProto) -> None:
    """Drop the nodes, inputs and initializers that no output depends on."""
    needed, kept = {each.name for each in graph.output}, list[bool]()
    for node in reversed(graph.node):
        kept.append(any(name and name in needed for name in node.output))
        if kept[-1]:
            needed.update(read_by(node))
    _keep(graph.node, kept[::-1])
    for values in (graph.input, graph.initializer):
        _keep(values, [each.name in needed for each in values])


def read_by(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the values around it that its branches read."""
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g,) * attribute.HasField("g"):
            own = {each.name for each in (*graph.input, *graph.initializer)}
            for inner in graph.node:
                yield from (name for name in read_by(inner) if name not in own)
                own.update(inner.output)
            yield from (each.name for each in graph.output if each.name not in own)


def _named(entries: Any, name: str) -> Any:
    return next((each for each in entries if each.name == name), None)


def _keep(entries: Any, kept: Sequence[bool]) -> None:
    for at in reversed(range(len(kept))):
        if not kept[at]:
            del entries[at]


def _unknown(option: str, name: str, kind: str, known: Collection[str], usual: Sequence[str]) -> Exception:
    candidates = sorted(map(str, known))[:_MOST_COMPARED]
    nearest = difflib.get_close_matches(name[:200], [each for each in candidates if len(each) <= 200], 3)
    names = list(dict.fromkeys(nearest or usual))
    listed = ", ".join(f"'{printable(str(each))}'" for each in names[:_MOST_LISTED])
    more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
    advice = f". {'The nearest are' if nearest else 'It has'} {listed}{more}" if names else ""
    return InvalidInputError(f"{option} names {name!r:.200}, which is no {kind} of the model{advice}")
