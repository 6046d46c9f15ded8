"""Read arithmetic as a product or a polynomial, so that a rule need not know the order it was written in.

Both look only through values that are used once. So they stop at a function's argument, which is used more.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from hwrt.bricks import Add, Divide, Multiply, Negative, Power, Reciprocal, Rsqrt, Sqrt, Square, Subtract
from hwrt.graph.fusion.rewriting import Draft, scalar
from hwrt.graph.graph import Node, Value

_DEPTH = 8
_DEGREE = 3
_LARGEST_SCALE = 2.0**16
_ROOTS: dict[type, float] = {Sqrt: 0.5, Rsqrt: -0.5}
_MULTIPLYING = (Multiply, Divide, Negative, Reciprocal, Power, *_ROOTS)


class Factors(NamedTuple):
    """`coefficient` times each value to its power."""

    coefficient: float
    powers: tuple[tuple[Value, float], ...] = ()

    def __mul__(self, other: "Factors") -> "Factors":  # type: ignore[override]
        return Factors(self.coefficient * other.coefficient, self.powers + other.powers)

    def inverse(self) -> "Factors":
        coefficient = 1 / self.coefficient if self.coefficient else math.nan
        return Factors(coefficient, tuple((value, -power) for value, power in self.powers))


def factors(draft: Draft, node: Node, depth: int = _DEPTH) -> Factors:
    """Return the output of a node that multiplies, divides or takes a root."""

    def of(value: Value) -> Factors:
        if (number := scalar(value)) is not None:
            return Factors(number)
        inner = draft.sole_maker(value, *_MULTIPLYING) if depth else None
        return factors(draft, inner, depth - 1) if inner else Factors(1, ((value, 1),))

    kind, first, last = type(node.brick), node.inputs[0], node.inputs[-1]
    if kind is Multiply:
        return of(first) * of(last)
    if kind is Divide:
        return of(first) * of(last).inverse()
    if kind is Negative:
        return Factors(-1) * of(first)
    if kind is Reciprocal:
        return of(first).inverse()
    power = scalar(last) if kind is Power else _ROOTS[kind]
    return Factors(1, ((node.outputs[0], 1) if power is None else (first, power),))


def unscaled(draft: Draft, value: Value) -> tuple[float, Value]:
    """Write `value` as a number times an earlier value.

    An extreme scale stays, as it may keep sums in range.
    """
    if node := draft.sole_maker(value, Multiply, Divide):
        coefficient, powers = factors(draft, node)
        is_moderate = 1 / _LARGEST_SCALE <= abs(coefficient) <= _LARGEST_SCALE
        if is_moderate and len(powers) == 1 and powers[0][1] == 1 and powers[0][0].spec == value.spec:
            return coefficient, powers[0][0]
    return 1, value


class Polynomial(NamedTuple):
    """A polynomial in one value of the graph."""

    variable: Value | None
    coefficients: Sequence[float]
    """From the constant term up."""

    def matches(self, variable: Value, *coefficients: float) -> bool:
        pairs = zip_longest(self.coefficients, coefficients, fillvalue=math.nan)
        return self.variable is variable and all(is_about(*pair, variable) for pair in pairs)


def polynomial(draft: Draft, value: Value, depth: int = _DEPTH) -> Polynomial:
    """Write `value` as a polynomial in one earlier value, or else in itself."""
    if (number := scalar(value)) is not None:
        return Polynomial(None, [number])
    itself = Polynomial(value, [0, 1])
    node = draft.sole_maker(value, Add, Subtract, Multiply, Divide, Negative, Square, Power)
    if not (node and depth):
        return itself
    operands = [polynomial(draft, each, depth - 1) for each in node.inputs]
    variables = {each.variable for each in operands} - {None}
    terms = _combine(type(node.brick), operands[0].coefficients, operands[-1].coefficients)
    return (
        Polynomial(variables.pop(), terms)
        if len(variables) == 1 and 0 < len(terms) <= _DEGREE + 1
        else itself
    )


def _combine(kind: type, a: Sequence[float], b: Sequence[float]) -> Sequence[float]:
    """Return the coefficients of two polynomials combined, or none if the result is no polynomial."""
    if kind in (Add, Subtract):
        return [x + y if kind is Add else x - y for x, y in zip_longest(a, b, fillvalue=0.0)]
    if kind is Negative:
        return [-x for x in a]
    if kind is Divide:
        return [x / b[0] for x in a] if len(b) == 1 and b[0] else []
    if kind is Power:
        return _times(a, a) if b == [2] else _times(a, _times(a, a)) if b == [3] else []
    return _times(a, b)


def _times(a: Sequence[float], b: Sequence[float]) -> list[float]:
    terms = [0.0] * (len(a) + len(b) - 1)
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            terms[i + j] += x * y
    return terms


def is_about(found: float, wanted: float, x: Value) -> bool:
    """Whether two numbers are within a few roundings at the precision of `x`. A shortened constant is not."""
    return math.isclose(found, wanted, rel_tol=2e-15 if x.spec.dtype == "float64" else 1e-6)
