"""A digest of all that a compiled form of a graph follows from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

from hwrt.bricks.base import Brick
from hwrt.graph.graph import Graph, Value
from hwrt.values.dtypes import Array
from hwrt.values.sizes import Size
from hwrt.values.spec import Spec


def fingerprint(graph: Graph, baked: Mapping[Value, Array] | None = None) -> str:
    """Return 32 hex digits that are the same in every process for graphs that compute the same.

    They follow from the bricks with their parameters, the wiring, the specs, and the values of the `baked`
    constants. Nodes' names, the capacity of ragged rows and the example of a symbolic size do not count.
    """
    digest = xxh3_128()
    numbers = {value: at for at, value in enumerate((*graph.inputs, *graph.constants))}
    for value in numbers:
        array = (baked or {}).get(value)
        digest.update(ascii((_plain(value.spec), value.is_constant, _plain(array))).encode())
    for node in graph.nodes:
        inputs, outputs = [numbers[x] for x in node.inputs], [_plain(x.spec) for x in node.outputs]
        digest.update(ascii((_plain(node.brick), inputs, outputs)).encode())
        numbers.update((value, at) for at, value in enumerate(node.outputs, len(numbers)))
    digest.update(ascii([numbers[value] for value in graph.outputs]).encode())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    """Return nested lists of numbers and text that stand for a value."""
    if type(value) is Size:
        return "size", value.terms
    if isinstance(value, Spec):
        return value.dtype.name, value.ragged, _plain(value.shape[value.ragged is not None :])
    if isinstance(value, np.ndarray):
        digest = xxh3_128()
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)  # This frees the GIL.
        return str(value.dtype), value.shape, digest.hexdigest()
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return [(_plain(key), _plain(each)) for key, each in value.items()]
    if isinstance(value, Brick):
        fields: Any = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        own = {field.name: getattr(value, field.name) for field in fields} | vars(value)
        parameters = sorted((name, x) for name, x in own.items() if name not in ("assertions", "budget"))
        return type(value).__module__, type(value).__qualname__, _plain(parameters)
    return repr(value)
