"""The table of translations, and the rules that all of them share.

A translation takes the builder, its brick, and a value for each input. It returns a value for each output.
Narrow floats and block formats reach it as float32. Its results are then cast to the outputs' dtypes.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from hwrt import Brick, DType, Spec
from hwrt.graph import Node
from hwrt.onnx.exporter.builder import Builder, Inexpressible, OnnxValue, dims_of

F = TypeVar("F", bound=Callable[..., Any])

TRANSLATIONS: dict[type[Brick], Callable[..., Any]] = {}
"""By exact type. A brick that has none is exported as its expansion."""
LATER_FEATURES = frozenset({"biases", "kv_heads", "scores", "sinks", "value_dim"})
"""Those of the bricks' `later_features` that the translations handle."""


class Translation:
    """What a translation knows of its node. `dims` and `dtype` are those of its first output."""

    def __init__(self, node: Node) -> None:
        self.brick: Any = node.brick
        self.specs, self.output = node.input_specs, node.outputs[0].spec
        self.dims: tuple[Any, ...] = dims_of(self.output)
        self.dtype = computed_in(self.output.dtype)


def translates(*kinds: type[Brick]) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


def computed_in(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype.is_narrow_float else dtype.storage


def arithmetic_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a dtype that holds the same values, and for which runtimes have all of their kernels."""
    return np.dtype(np.int32 if dtype.itemsize == 1 else np.int64 if dtype == np.uint32 else dtype)


def widened(x: OnnxValue) -> OnnxValue:
    return x.cast(arithmetic_for(x.dtype))


def why_untranslated(brick: Brick) -> str:
    if brick.is_foreign:
        return "it is opaque to hwrt, so only its own file has it"
    return "it writes in place, which ONNX cannot" if brick.writes else "ONNX has no operator for it"


def translate(b: Builder, node: Node, inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
    """Add a node's operators, or else raise `Inexpressible` and add none."""
    if (function := TRANSLATIONS.get(type(node.brick))) is None:
        raise Inexpressible(why_untranslated(node.brick))
    b.scope, specs = node.name, [value.spec for value in node.outputs]
    if all(map(_is_empty, specs)):
        results = [b.full(dims_of(spec), 0, computed_in(spec.dtype)) for spec in specs]
    else:
        if any(x.dtype == np.float64 for x in inputs) and not node.brick.sets_dtype:
            promoted = node.brick.promoted_inputs(*node.input_specs)
            inputs = [
                x.cast(np.float64) if x.is_float and at in promoted else x for at, x in enumerate(inputs)
            ]
        returned = function(b, Translation(node), *inputs)
        results = [returned] if isinstance(returned, OnnxValue) else returned
    results = [x.cast(computed_in(spec.dtype)) for x, spec in zip(results, specs, strict=True)]
    for result, spec in zip(results, specs, strict=True):
        result.dims = dims_of(spec)
    return results


def _is_empty(spec: Spec) -> bool:
    return any(type(dim) is int and dim == 0 for dim in dims_of(spec))
