"""From a program, a function or a graph to an ONNX model."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import hwrt
from hwrt import Array, InvalidInputError, Spec, Tensor, UnsupportedError
from hwrt.graph import Graph, Value, name_of
from hwrt.onnx.exported_model import OnnxModel


async def export(
    rt: hwrt.Runtime,
    work: hwrt.Program | Callable[..., Any] | Graph,
    *inputs: Any,
    dynamic_axes: Mapping[str | int, Mapping[int, str]] | None = None,
    path: str | os.PathLike[str] | None = None,
) -> OnnxModel:
    """Export work as an ONNX model, and save it if there is a `path`.

    A program, a function or a brick is traced with the `inputs`, for each of which a `Spec` will do.
    `dynamic_axes` names the sizes that may change, by an input's name or position and then by axis. A `Graph`
    is exported as it is. Tensors that the work closes over become weights, with their present values.
    Work that ONNX cannot express is an `UnsupportedError`.
    """
    if not isinstance(rt, hwrt.Runtime):
        raise InvalidInputError(
            f"the first argument is an async runtime, not {rt!r:.100}. A blocking one has `export_onnx`"
        )
    if not isinstance(work, Graph):
        traced = await rt.trace_symbolic(work, *inputs, dynamic_axes=dynamic_axes)
        name = work.name if isinstance(work, hwrt.Program) else name_of(work)
    elif inputs or dynamic_axes:
        raise InvalidInputError("a graph has been traced already, so it takes no inputs and no dynamic_axes")
    else:
        traced, name = hwrt.TracedWork(work, None, list(range(len(work.outputs))), {}), "graph"
    constants = {}
    for value in traced.graph.constants:
        if isinstance(value.constant, Spec):
            raise InvalidInputError(f"{name} closes over the spec {value.constant}, which has no values")
        if isinstance(value.constant, Tensor):
            constants[value] = await rt.get(value.constant)
    model = await rt.to_thread(_model_of, name, traced, constants)
    if path is not None:
        await rt.to_thread(_save, model, path)
    return model


def _model_of(name: str, traced: hwrt.TracedWork, constants: Mapping[Value, Array]) -> OnnxModel:
    # Importing `onnx` would stall the loop for a quarter of a second.
    from hwrt.onnx.exporter.builder import Inexpressible
    from hwrt.onnx.exporter.graphs import axis_names_of, export_alone
    from hwrt.onnx.serializing import serialized

    graph = traced.graph
    if not graph.outputs:
        raise InvalidInputError(f"{name} returns no array, and an ONNX model needs an output")
    inputs = list(traced.names or (f"input_{at}" for at in range(len(graph.inputs))))
    outputs = [each for _, each in sorted(_names_in(traced.returned, ""))]
    axes = axis_names_of([value.spec for value in graph.inputs], traced.dynamic_axes)
    try:
        exported = export_alone(graph, constants, inputs, _distinct(outputs, inputs), axes)
    except Inexpressible as error:
        raise UnsupportedError(f"cannot export {name}: {error}") from None
    return OnnxModel(*serialized(exported, name or "graph"))


def _names_in(returned: Any, name: str) -> Iterator[tuple[int, str]]:
    """Yield each output's position with its name, which comes from the keys and fields that lead to it."""
    if type(returned) is int:
        yield returned, name or "output"
    elif isinstance(returned, Mapping) or hasattr(returned, "_asdict"):
        for key, each in (returned if isinstance(returned, Mapping) else returned._asdict()).items():
            yield from _names_in(each, f"{name}.{key}" if name else str(key))
    elif isinstance(returned, tuple | list):
        for at, each in enumerate(returned):
            yield from _names_in(each, f"{name or 'output'}_{at}")


def _distinct(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """ONNX gives each value one name, so an output that is named as an input gets a suffix."""
    uses, result = Counter(taken), []
    for name in names:
        while uses[name]:
            name += "_output"
        uses[name] += 1
        result.append(name)
    return result


def _save(model: OnnxModel, path: str | os.PathLike[str]) -> None:
    try:
        model.save(path)
    except OSError as error:
        raise InvalidInputError(f"cannot write {error.filename or path}: {error.strerror}") from None
