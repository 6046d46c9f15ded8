"""Norms and softmax that were written out as arithmetic and reductions."""

from typing import cast

import numpy as np

from hwrt.bricks import (
    Add,
    Divide,
    Exp,
    LayerNorm,
    Log,
    LogSoftmax,
    Max,
    Mean,
    Multiply,
    RmsNorm,
    Softmax,
    Subtract,
    Sum,
)
from hwrt.bricks.reductions import Reduction
from hwrt.graph.fusion.algebra import factors, is_about, polynomial
from hwrt.graph.fusion.rewriting import Draft, Operand, Replacement, Rules, either_way, host_array
from hwrt.graph.graph import Node, Value

Axes = tuple[int, ...]


def _norm(draft: Draft, node: Node) -> Replacement | None:
    """Match `x / sqrt(mean(x²) + eps)`, perhaps with a weight. It is a LayerNorm if x has been centred."""
    coefficient, powers = factors(draft, node)
    roots = [value for value, power in powers if power == -0.5]
    others = [value for value, power in powers if power == 1]
    if coefficient != 1 or len(roots) != 1 or len(powers) != len(others) + 1 or len(others) > 2:
        return None
    mean_square, terms = polynomial(draft, roots[0])
    averaged = mean_square and len(terms) == 2 and _averaged(draft, mean_square, terms[1])
    if not averaged:
        return None
    (squares, axes), eps = averaged, terms[0]
    square = polynomial(draft, squares)
    if not (square.variable and square.matches(square.variable, 0, 0, 1)):
        return None
    if not axes or axes != tuple(range(squares.spec.ndim - len(axes), squares.spec.ndim)):
        return None

    row, uncentred = squares.spec.shape[axes[0] :], _uncentred(draft, square.variable, axes)
    for x, *extra in (others, others[::-1]) if others else ():
        weights = [_as_row(each, row) for each in extra]
        if uncentred and _uncentred(draft, x, axes) is uncentred:
            return Replacement(LayerNorm(eps, row), uncentred, *weights)
        if x is square.variable and len(row) == 1:
            return Replacement(RmsNorm(eps), x, *weights or [draft.folds.filled(row, 1)])
    return None


def _averaged(draft: Draft, value: Value, coefficient: float) -> tuple[Value, Axes] | None:
    """Return what `coefficient * value` is the mean of, and over which axes."""
    node = draft.maker(value, Mean, Sum)
    if not node or not (axes := _kept_axes(node)):
        return None
    x = node.inputs[0]
    count = node.brick.reduction_length(x.spec) if type(node.brick) is Sum else 1
    is_fixed = x.spec.ragged is None or 0 not in axes
    return (x, axes) if is_fixed and is_about(coefficient * count, 1, x) else None


def _uncentred(draft: Draft, value: Value, axes: Axes) -> Value | None:
    """Return x, if `value` is `x - mean(x)`."""
    node = draft.maker(value, Subtract)
    if not node:
        return None
    x, mean = node.inputs
    scaling = draft.maker(mean, Multiply, Divide)
    coefficient, powers = factors(draft, scaling) if scaling else (1, ((mean, 1),))
    is_mean = (
        len(powers) == 1 and powers[0][1] == 1 and _averaged(draft, powers[0][0], coefficient) == (x, axes)
    )
    return x if is_mean else None


def _kept_axes(node: Node) -> Axes:
    """Return the axes that a reduction leaves with a size of 1."""
    brick = cast(Reduction, node.brick)
    return brick.axes(node.inputs[0].spec.ndim) if brick.keepdims else ()


def _as_row(value: Value, row: tuple[int, ...]) -> Operand:
    """Drop the leading axes of size 1, where that needs no node."""
    array = host_array(value)
    fits = array is not None and array.shape == (1,) * (array.ndim - len(row)) + row
    return array.reshape(row) if array is not None and fits else value


def _weight(draft: Draft, node: Node) -> Replacement | None:
    for normed, weight in either_way(node):
        if norm := draft.sole_maker(normed, LayerNorm, RmsNorm):
            x, *affine = norm.inputs
            old = host_array(affine[0]) if len(affine) == 1 else None
            if not affine or (old is not None and old.dtype == np.float32 and (old == 1).all()):
                return _with_row(norm, x, _as_row(weight, _row_of(norm)))
    return None


def _bias(draft: Draft, node: Node) -> Replacement | None:
    for normed, bias in either_way(node):
        if (norm := draft.sole_maker(normed, LayerNorm)) and len(norm.inputs) < 3:
            row = _row_of(norm)
            weight = norm.inputs[1] if len(norm.inputs) == 2 else draft.folds.filled(row, 1)
            return _with_row(norm, norm.inputs[0], weight, _as_row(bias, row))
    return None


def _row_of(norm: Node) -> tuple[int, ...]:
    brick, specs = norm.brick, norm.input_specs
    return brick.row_shape(*specs) if isinstance(brick, LayerNorm) else specs[0].shape[-1:]


def _with_row(norm: Node, *inputs: Operand) -> Replacement:
    """Attach a weight only if it has the shape of the row.

    A LayerNorm would take a weight of another shape to mean another row.
    """
    brick = norm.brick
    return Replacement(
        LayerNorm(brick.eps, _row_of(norm)) if isinstance(brick, LayerNorm) else brick, *inputs
    )


def _shifted_sum(draft: Draft, total: Value) -> tuple[Node, Node, int] | None:
    """Return the `Exp`, the `Subtract` and the axis, if `total` is `sum(exp(x - max(x)))`."""
    summing = draft.maker(total, Sum)
    exponential = summing and draft.maker(summing.inputs[0], Exp)
    shift = exponential and draft.maker(exponential.inputs[0], Subtract)
    largest = shift and draft.maker(shift.inputs[1], Max)
    if not (summing and exponential and shift and largest):
        return None
    axes = _kept_axes(summing)
    fits = largest.inputs[0] is shift.inputs[0] and len(axes) == 1 and _kept_axes(largest) == axes
    return (exponential, shift, axes[0]) if fits else None


def _softmax(draft: Draft, node: Node) -> Replacement | None:
    """Match `e / sum(e)`, where e is `exp(x - max(x))`."""
    weights, total = node.inputs
    if not (found := _shifted_sum(draft, total)):
        return None
    exponential, shift, axis = found
    return Replacement(Softmax(axis), shift.inputs[0]) if exponential.outputs[0] is weights else None


def _log_softmax(draft: Draft, node: Node) -> Replacement | None:
    """Match `s - log(sum(exp(s)))`, where s is `x - max(x)`."""
    shifted, logarithm = node.inputs[0], draft.maker(node.inputs[1], Log)
    if not (found := logarithm and _shifted_sum(draft, logarithm.inputs[0])):
        return None
    _, shift, axis = found
    return Replacement(LogSoftmax(axis), shift.inputs[0]) if shift.outputs[0] is shifted else None


SOFTMAXES: Rules = {Divide: (_softmax,), Subtract: (_log_softmax,)}
RULES: Rules = {Multiply: (_norm, _weight), Divide: (_norm,), Add: (_bias,)}
