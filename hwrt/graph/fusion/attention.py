"""Attention that was written out as two products and a softmax, with its scales, masks and heads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from hwrt.bricks import (
    Add,
    MatMul,
    MultiHeadAttention,
    NotEqual,
    Reshape,
    ScaledDotProductAttention,
    Softmax,
    Transpose,
    Where,
)
from hwrt.bricks.attention import SoftmaxKind
from hwrt.graph.fusion.algebra import unscaled
from hwrt.graph.fusion.orders import Order, axes_of, order_after, order_of
from hwrt.graph.fusion.rewriting import Draft, Operand, Replacement, Rules, either_way, scalar
from hwrt.graph.graph import Node, Value
from hwrt.values.sizes import surely_equal

_MOST_MASKS = 3
_MOST_VIEWS = 12
_HIDES = -1e9
"""A score that is set this low gets no weight beside any that a model computes."""
_SWALLOWS = -1e30
"""Adding this to a score is the same as setting it, since nothing of the score survives the rounding."""


class _Scores(NamedTuple):
    """`q @ k * scale + mask`."""

    q: Value
    k: Value
    scale: float
    mask: Operand | None = None
    fills: frozenset[float | None] = frozenset()
    """What each mask sets a hidden score to, or `None` if it is added."""
    softmax: SoftmaxKind = "plain"

    def masked(self, mask: Operand, fill: float | None = None) -> "_Scores":
        return self._replace(mask=mask, fills=self.fills | {fill})

    @property
    def fits_one_mask(self) -> bool:
        """Whether the entries that replace a score can be told from those that are added, by their size."""
        return len(self.fills) < 2 or all(fill is None or fill <= _SWALLOWS for fill in self.fills)

    @property
    def brick(self) -> ScaledDotProductAttention:
        fill = max((fill for fill in self.fills if fill is not None), default=None)
        return ScaledDotProductAttention(scale=self.scale, fill=fill, softmax=self.softmax)


def _scores(draft: Draft, value: Value, masks: int = _MOST_MASKS) -> _Scores | None:
    scale, inner = unscaled(draft, value)
    if product := draft.sole_maker(inner, MatMul):
        q, k = product.inputs
        return _Scores(q, k, scale) if q.spec.ndim == k.spec.ndim >= 2 else None
    if masks and (node := draft.sole_maker(value, Add)):
        for rest, mask in either_way(node):
            if mask.spec.dtype.is_float and (found := _scores(draft, rest, masks - 1)):
                return found.masked(mask if found.mask is None else Replacement(Add(), found.mask, mask))
    if masks and (node := draft.sole_maker(value, Where)):
        condition, *branches = node.inputs
        for step in (1, -1):
            rest, fill = branches[::step]
            number = scalar(fill)
            if number is not None and number <= _HIDES and (found := _scores(draft, rest, masks - 1)):
                seen = draft.folds.filled((), 0) if found.mask is None else found.mask
                hidden = draft.folds.filled((), number)
                return found.masked(Replacement(Where(), condition, *(seen, hidden)[::step]), number)
    return None


def _weighed(draft: Draft, weights: Value) -> _Scores | None:
    """Return the scores that `weights` is the softmax of. PyTorch's exporters zero a row that sees no key."""
    if guard := draft.sole_maker(weights, Where):
        condition, zero, weights = guard.inputs
        test = draft.maker(condition, NotEqual)
        if not (test and test.inputs == (weights, weights) and scalar(zero) == 0):
            return None
    softmax = draft.maker(weights, Softmax)
    if not softmax or cast(Softmax, softmax.brick).axis not in (-1, weights.spec.ndim - 1):
        return None
    scores = _scores(draft, softmax.inputs[0])
    if not (scores and scores.fits_one_mask):
        return None
    return scores._replace(softmax="nan_to_zero") if guard else scores


def _sources(draft: Draft, value: Value) -> Iterator[tuple[Value, float, Order | None]]:
    """Yield each earlier value that `value` is a scaled view of, with the scale and the element order."""
    scale, views = 1.0, list[Node]()
    for _ in range(_MOST_VIEWS):
        factor, value = unscaled(draft, value)
        scale *= factor
        yield value, scale, order_after(views, value.spec.size)
        if not (node := draft.sole_maker(value, Reshape, Transpose)):
            return
        value, views = node.inputs[0], [node, *views]


def _source(draft: Draft, value: Value, shape: tuple[int, ...], order: Order) -> tuple[Value, float] | None:
    """Return the earliest of those that has `shape`, and is read in `order`."""
    fitting = [
        (source, scale)
        for source, scale, found in _sources(draft, value)
        if surely_equal(found, order) and surely_equal(source.spec.shape, shape)
    ]
    return fitting[-1] if fitting else None


def _plain(draft: Draft, node: Node) -> Replacement | None:
    weights, v = node.inputs
    if not (scores := _weighed(draft, weights)):
        return None
    (q_scale, q), (k_scale, turned) = unscaled(draft, scores.q), unscaled(draft, scores.k)
    *leading, dim, keys = turned.spec.shape
    swap = (*range(len(leading)), len(leading) + 1, len(leading))
    k: Operand
    if source := _source(draft, scores.k, (*leading, keys, dim), order_of((*leading, keys, dim), swap)):
        k, k_scale = source
    elif view := draft.sole_maker(turned, Transpose):
        k = Replacement(Transpose([axes_of(view)[axis] for axis in swap]), view.inputs[0])
    else:
        k = Replacement(Transpose(swap), turned)
    return Replacement(replace(scores.brick, scale=scores.scale * q_scale * k_scale), q, k, v, scores.mask)


def _with_heads(draft: Draft, node: Node) -> Replacement | None:
    """Match attention between views that split rows into heads, and views that join them again."""
    joined = node.outputs[0].spec
    if joined.ndim != 3 or not joined.size:
        return None
    views = [node]
    while len(views) < _MOST_VIEWS and (view := draft.sole_maker(views[0].inputs[0], Reshape, Transpose)):
        views.insert(0, view)
    core = draft.sole_maker(views[0].inputs[0], MatMul, ScaledDotProductAttention)
    if core is None:
        return None
    if isinstance(core.brick, ScaledDotProductAttention):
        q, k, v, *mask = core.inputs
        scale, key_axes = core.brick.scale_for(q.spec.shape[-1]), (0, 2, 1, 3)
        parts = (mask[0] if mask else None, frozenset([core.brick.fill]), core.brick.softmax)
        scores = None if core.brick.is_causal else _Scores(q, k, scale, *parts)
    else:
        scores, v, key_axes = _weighed(draft, core.inputs[0]), core.inputs[1], (0, 2, 3, 1)
    if (
        not scores
        or v.spec.ndim < 2
        or any(x.spec.shape[:-2] != v.spec.shape[:-2] for x in (scores.q, scores.k))
    ):
        return None

    (*leading, queries, dim), (keys, value_dim) = scores.q.spec.shape, v.spec.shape[-2:]
    batch, heads = joined.shape[0], joined.shape[2] // value_dim
    if (batch * heads, queries, heads * value_dim) != (math.prod(leading), *joined.shape[1:]):
        return None
    if scores.mask is not None and len(leading) > 2:  # Its axes would line up with others than before.
        return None
    joining = order_of((batch, heads, queries, value_dim), (0, 2, 1, 3))
    if not surely_equal(order_after(views, joined.size), joining):
        return None

    def unsplit(x: Value, rows: int, size: int, axes: tuple[int, ...]) -> tuple[Value, float] | None:
        return _source(draft, x, (batch, rows, heads * size), order_of((batch, rows, heads, size), axes))

    whole_q, whole_k = unsplit(scores.q, queries, dim, (0, 2, 1, 3)), unsplit(scores.k, keys, dim, key_axes)
    whole_v = unsplit(v, keys, value_dim, (0, 2, 1, 3))
    if not (whole_q and whole_k and whole_v and whole_v[1] == 1):
        return None
    brick = MultiHeadAttention(
        heads, scores.scale * whole_q[1] * whole_k[1], scores.brick.fill, scores.softmax
    )
    return Replacement(brick, whole_q[0], whole_k[0], whole_v[0], scores.mask)


WITH_HEADS: Rules = {Reshape: (_with_heads,)}
PLAIN: Rules = {MatMul: (_plain,)}
