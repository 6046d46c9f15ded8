"""Compute symbolic sizes inside the model, from the shapes of its inputs."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from hwrt.bricks import Size
from hwrt.graph import Value
from hwrt.onnx.exporter.builder import END, INT64, Builder, Inexpressible, OnnxValue, Rows, key_of


class SizeSources:
    """Knows which input has each size as an axis. `otherwise` supplies a size that follows from none."""

    def __init__(self, otherwise: Callable[[Builder, Any], OnnxValue]) -> None:
        self._otherwise = otherwise
        self._axes: dict[Hashable, tuple[OnnxValue, int]] = {}

    def note(self, x: OnnxValue) -> None:
        for axis, dim in enumerate(x.dims):
            self._axes.setdefault(key_of(dim), (x, axis))

    def __call__(self, b: Builder, size: Any) -> OnnxValue:
        if found := self._axes.get(key_of(size)):
            return b.length(*found)
        if type(size) is Rows:
            return self._otherwise(b, size)
        if (atom := size.environment.atom_in(size)) is None:
            return functools.reduce(operator.add, (_term(b, size, *term) for term in size.terms))
        if atom not in size.environment.quotients:
            return self._otherwise(b, size)
        dividend, divisor = (b.shape([each]) for each in size.environment.quotients[atom])
        return (dividend - b.op("Mod", dividend, divisor)) / divisor


def _term(b: Builder, size: Size, atoms: Sequence[int], factor: int) -> OnnxValue:
    factors = [*map(size.environment.atom, atoms), *[factor] * (factor != 1 or not atoms)]
    return functools.reduce(operator.mul, (b.shape([each]) for each in factors))


def table_of(b: Builder, value: Value) -> OnnxValue:
    """Return an array that the host would compute from the sizes of each run."""
    assert value.table is not None
    function, arguments, dtype = value.table.function, value.table.arguments, value.spec.dtype.storage
    numbers = arguments[0] if function is np.reshape else arguments
    if function in (np.arange, np.reshape, int, float) and all(type(x) in (int, Size) for x in numbers):
        if function is not np.arange:
            return b.shape(numbers).reshape(*value.spec.shape).cast(dtype)
        start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        return b.op("Range", *map(b.scalar, (start, end, step))).cast(dtype)
    raise Inexpressible(f"the host computes its {value.spec} from the sizes of each run")


def guarded(b: Builder, x: OnnxValue, size: Size, names: dict[Hashable, str]) -> OnnxValue:
    """Return `x`, behind nodes that fail at the sizes for which the trace that has `size` does not hold."""
    guards, ones = size.environment.guards(), []
    positive = {key_of(each) for each, guard in guards if guard.low > 0 or 0 in guard.excluded}
    for polynomial, (low, high, excluded) in guards:
        name = names.get(key_of(polynomial))
        if low == high and name:
            raise Inexpressible(f"the axis {name!r} cannot be dynamic, as the work is traced for {low} alone")
        least = 0 if name else _least(polynomial, positive)
        refused = [
            *([(operator.lt, low)] if low > least else []),
            *([(operator.gt, high)] if high < END else []),
            *((b.equal, each) for each in sorted(excluded) if each >= max(least, low)),
        ]
        b.scope = f"this model was not exported for this size of {name or ' and '.join(names.values())}"
        for is_refused, limit in refused:  # There is no second line to take.
            ones.append(
                b.constant([[1]], INT64).take(is_refused(b.scalar(polynomial), int(limit)).cast(INT64))
            )
    return b.op("Expand", x, functools.reduce(operator.mul, ones).slice(0, 0, x.ndim)) if ones else x


def _least(size: Size, positive: Collection[Hashable]) -> float:
    """Return a lower bound of a polynomial, given the variables that are at least 1."""
    variables = size.environment.variables
    if not all(factor > 0 and max(atoms) < len(variables) for atoms, factor in size.terms):
        return -math.inf
    return sum(factor for atoms, factor in size.terms if all(key_of(variables[x]) in positive for x in atoms))
