"""Matrix products, and determinants."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from hwrt import bricks
from hwrt.bricks import require
from hwrt.onnx.operators.reductions import total
from hwrt.onnx.operators.registry import Flag, operator
from hwrt.onnx.values import (
    Indices,
    Known,
    Value,
    add,
    apply,
    broadcast_to,
    counting,
    full,
    matmul,
    multiply,
    precision_of,
    remembered,
    reshape,
    take,
    transpose,
    typed_as,
)


@operator("MatMul")
def matrix_product(a: Value, b: Value) -> Value:
    return matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    require(b.ndim == 2, "its second input must be a matrix")
    result = matmul(turned(a) if transA and a.ndim > 1 else a, turned(b) if transB else b)
    result = result if alpha == 1 else multiply(result, alpha)
    if c is not None and beta != 0:
        result = add(result, c if beta == 1 else multiply(c, beta))
    return typed_as(result, a)


def turned(x: Value) -> Value:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@operator("GroupedMatMul")
def grouped_product(
    x: Value, weights: Value, groups: Indices, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """Each choice of a group becomes a row with one expert, so only the chosen weights are read."""
    require(
        (x.ndim, weights.ndim, groups.ndim) == (2, 3, 2), "it needs rows, a stack of weights, and choices"
    )
    require(groups.shape[0] == x.shape[0], "it needs choices for each row")
    (rows, choices), width = groups.shape, x.shape[1]
    weights = weights if transB else remembered(turned, weights)
    shape, count = (rows, choices, weights.shape[1]), rows * choices
    if not (count and weights.size):
        return full(shape, 0, x) if bias is None else take(bias, groups, 0)
    copies = reshape(broadcast_to(reshape(x, (rows, 1, width)), (rows, choices, width)), (count, 1, width))
    routes = reshape(groups, (count, 1)), full((count, 1), np.ones((), precision_of(x)), x)
    return reshape(
        apply(bricks.ExpertLinear(), copies, *routes, weights, *[] if bias is None else [bias]), shape
    )


@operator("Det", on_host=1 << 10)
def determinant(x: Known) -> Value:
    """The host computes it, since the pivots depend on the values."""
    require(x.ndim > 1 and x.shape[-1] == x.shape[-2], "it needs square matrices")
    return np.asarray(np.linalg.det(np.asarray(x, np.float64)), precision_of(x))


@operator("Einsum")
def einsum(first: Value, *others: Value, equation: str) -> Value:
    """The operands are contracted in their order, each pair as one stack of matrix products."""
    operands = (first, *others)
    terms, wanted = _labels(equation, [x.ndim for x in operands])
    later = Counter([*wanted, *(label for term in terms for label in set(term))])
    result, held = None, list[str]()
    for x, term in zip(operands, terms, strict=True):
        x, term = _diagonal(x, term)
        later -= Counter(term)
        x, term = _summed(x, term, [label for label in term if label not in later and label not in held])
        result, held = (x, term) if result is None else _contract(result, held, x, term, later)
    assert result is not None
    return typed_as(transpose(result, [held.index(label) for label in wanted]), first)


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return a label for each axis of each operand, and of the result.

    An ellipsis counts its axes from the last.
    """
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    texts = given.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]{0,32}(\.[a-zA-Z]{0,32})?", text) for text in (*texts, result))
    require(
        is_valid and len(texts) == len(ranks), f"the equation {equation!r:.100} does not fit its operands"
    )

    def spelled(text: str, spare: int) -> list[str]:
        return [
            label for letter in text for label in (map(str, range(-spare, 0)) if letter == "." else letter)
        ]

    spares = [rank - len(text) + 1 if "." in text else 0 for text, rank in zip(texts, ranks, strict=True)]
    terms = list(map(spelled, texts, spares))
    require(list(map(len, terms)) == list(ranks), f"the equation {equation!r:.100} does not fit its operands")
    if not arrow:
        result = "." + "".join(sorted(x for x, count in Counter(given).items() if count == 1 and x.isalpha()))
    return terms, spelled(result, max(spares))


def _diagonal(x: Value, term: list[str]) -> tuple[Value, list[str]]:
    while twice := next((label for label in term if term.count(label) > 1), None):
        pair = [at for at, label in enumerate(term) if label == twice][:2]
        rest, size = [at for at in range(x.ndim) if at not in pair], x.shape[pair[0]]
        require(x.shape[pair[1]] == size, f"the axes labelled {twice} differ in size")
        flat = reshape(transpose(x, rest + pair), (*(x.shape[at] for at in rest), size * size))
        x, term = (
            take(flat, multiply(counting(size), size + 1), len(rest)),
            [*(term[at] for at in rest), twice],
        )
    return x, term


def _summed(x: Value, term: list[str], gone: list[str]) -> tuple[Value, list[str]]:
    return total(x, tuple(map(term.index, gone)), False), [label for label in term if label not in gone]


def _contract(
    a: Value, left: list[str], b: Value, right: list[str], later: Counter[str]
) -> tuple[Value, list[str]]:
    sizes = dict(zip(left, a.shape, strict=True))
    sizes |= {label: size for label, size in zip(right, b.shape, strict=True) if sizes.get(label, 1) == 1}
    stack = [label for label in left if label in right and label in later]
    inner = [label for label in left if label in right and label not in later]
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]

    def grouped(x: Value, term: list[str], *groups: list[str]) -> Value:
        order = [label for group in groups for label in group]
        x = broadcast_to(
            transpose(x, [term.index(label) for label in order]), [sizes[each] for each in order]
        )
        return reshape(x, [math.prod(sizes[label] for label in group) for group in groups][not stack :])

    product = matmul(grouped(a, left, stack, rows, inner), grouped(b, right, stack, inner, columns))
    held = stack + rows + columns
    return reshape(product, [sizes[label] for label in held]), held
