"""Activations that were written out as arithmetic."""

import math

from hwrt.bricks import (
    Clip,
    Divide,
    Erf,
    Exp,
    Gelu,
    Hardsigmoid,
    Hardswish,
    Maximum,
    Multiply,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
)
from hwrt.bricks.base import Brick
from hwrt.graph.fusion.algebra import factors, is_about, polynomial
from hwrt.graph.fusion.rewriting import Draft, Replacement, Rules, either_way, scalar
from hwrt.graph.graph import Node, Value

_TANH_SLOPE = math.sqrt(2 / math.pi)

_GATES: dict[tuple[Brick, float], tuple[Brick, tuple[float, float], tuple[float, ...]]] = {
    (Erf(), 1): (Gelu(), (0.5, 0.5), (0, math.sqrt(0.5))),
    (Tanh(), 1): (Gelu("tanh"), (0.5, 0.5), (0, _TANH_SLOPE, 0, 0.044715 * _TANH_SLOPE)),
    (Sigmoid(), 1): (Silu(), (0, 1), (0, 1)),
    (Exp(), -1): (Silu(), (1, 1), (0, -1)),
    (Hardsigmoid(), 1): (Hardswish(), (0, 1), (0, 1)),
    (Clip(0, 6), 1): (Hardswish(), (0, 1 / 6), (3, 1)),
    (Clip(0, 1), 1): (Hardswish(), (0, 1), (0.5, 1 / 6)),
}
"""By f and n, the activation that is `x * p(f(q(x))) ** n`, then the coefficients of p and of q."""
_KINDS = {type(function) for function, _ in _GATES}


def _gated(draft: Draft, node: Node) -> Replacement | None:
    coefficient, powers = factors(draft, node)
    if len(powers) != 2 or not coefficient:
        return None
    for (x, power), (gate, gate_power) in (powers, powers[::-1]):
        if power == 1 and (activation := _activation(draft, x, gate, gate_power, coefficient)):
            return Replacement(activation, x)
    return None


def _activation(draft: Draft, x: Value, gate: Value, power: float, coefficient: float) -> Brick | None:
    inner, terms = polynomial(draft, gate)
    function = inner and draft.sole_maker(inner, *_KINDS)
    if not function or len(terms) != 2 or (function.brick, power) not in _GATES:
        return None
    activation, outer, argument = _GATES[function.brick, power]
    pairs = zip(terms, outer, strict=True)
    fits = all(is_about(term * coefficient**power, wanted, x) for term, wanted in pairs)
    return activation if fits and polynomial(draft, function.inputs[0]).matches(x, *argument) else None


def _relu(draft: Draft, node: Node) -> Replacement | None:
    return next((Replacement(Relu(), x) for x, floor in either_way(node) if scalar(floor) == 0), None)


RULES: Rules = {Multiply: (_gated,), Divide: (_gated,), Maximum: (_relu,)}
