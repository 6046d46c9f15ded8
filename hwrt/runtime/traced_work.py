"""The graph of some work, for a caller that wants to read or export it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hwrt.compiler.function import CompiledFunction
from hwrt.compiler.signature import DynamicAxes
from hwrt.graph.graph import Graph
from hwrt.values.errors import InvalidInputError, require
from hwrt.values.spec import Spec


class TracedWork(NamedTuple):
    """What `rt.trace_symbolic` returns."""

    graph: Graph
    names: Sequence[str] | None
    """Those of the inputs, if the work takes them by name."""
    returned: Any
    """What the work returns, with the position of one of the graph's outputs in place of each array."""
    dynamic_axes: DynamicAxes
    """The name of each symbolic size, by an input's position and then by axis."""


async def traced_work(function: CompiledFunction, given: Sequence[Any], dynamic_axes: Any) -> TracedWork:
    inputs, names = await function.bind(given), function.signature.keywords
    specs = inputs.layout.specs
    axes = function.signature.dynamic_axes if dynamic_axes is None else _checked(dynamic_axes, names, specs)
    require(not (axes and inputs.layout.rows), "work with ragged rows cannot have dynamic axes too")
    trace = (await function.traced_with(inputs, axes)).trace
    return TracedWork(trace.graph, names, trace.returned, axes)


def _checked(given: Any, names: Sequence[str] | None, specs: Sequence[Spec]) -> DynamicAxes:
    form = 'dynamic_axes is a dict such as {0: {0: "batch"}}: by input, and then by axis'
    require(isinstance(given, Mapping) and all(isinstance(x, Mapping) for x in given.values()), form)
    positions: dict[Any, int] = {
        key: at for keys in (range(len(specs)), names or ()) for at, key in enumerate(keys)
    }
    checked, sizes = dict[int, dict[int, str]](), dict[str, int]()
    for key, axes in given.items():
        if key not in positions:
            known = ", ".join(map(repr, positions)) or "none"
            raise InvalidInputError(f"dynamic_axes names the input {key!r:.100}, but the work has {known}")
        spec = specs[positions[key]]
        for axis, name in axes.items():
            require(type(axis) is int and isinstance(name, str) and name, form)
            require(-spec.ndim <= axis < spec.ndim, f"the input {key!r} is {spec}, and has no axis {axis}")
            size = sizes.setdefault(name, spec.shape[axis])
            require(size == spec.shape[axis], f"the axis {name!r} is both {size} and {spec.shape[axis]}")
            checked.setdefault(positions[key], {})[axis % spec.ndim] = name
    return checked
