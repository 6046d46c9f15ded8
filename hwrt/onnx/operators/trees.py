"""`TreeEnsemble`. All rows go down all trees together, a level at a time."""

import math
from typing import Any, Literal

import numpy as np

from hwrt import Array, InvalidInputError, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import is_nan
from hwrt.onnx.operators.reductions import largest, mean, smallest, total
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    along,
    apply,
    broadcast_to,
    cast,
    counting,
    equal,
    less,
    multiply,
    remembered,
    reserve,
    take,
    where,
)

_INT64 = np.dtype(np.int64)
_UNEQUAL, _MEMBER = 5, 6
_TAKES_TRUE_BRANCH = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool
)
"""For each mode of a node, and a feature that is below, at or above its split."""
_AGGREGATES = ((mean, 0.0), (total, 0.0), (smallest, math.inf), (largest, -math.inf))
"""Each with what a leaf gives to the targets that are not its own."""
_MOST_LEVELS = 1000


@operator("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Value,
    *,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: Literal[0, 1, 2, 3] = 0,
) -> Value:
    require(x.ndim == 2, "it takes a matrix of (rows, features)")
    require(
        all(0 <= each < x.shape[1] for each in nodes_featureids), "a node reads a feature that is not there"
    )
    aggregate, nothing = _AGGREGATES[aggregate_function]
    forest = remembered(
        _forest,
        branches=((nodes_falsenodeids, nodes_falseleafs), (nodes_truenodeids, nodes_trueleafs)),
        features=nodes_featureids,
        modes=nodes_modes,
        splits=nodes_splits,
        takes_missing=nodes_missing_value_tracks_true,
        members=membership_values,
        roots=tree_roots,
        leaves=len(leaf_targetids),
    )
    nodes = broadcast_to(forest["roots"], (x.shape[0], len(tree_roots)))
    starts = along(multiply(counting(x.shape[0]), x.shape[1]), 0, 2)
    for _ in range(int(forest["levels"])):
        value, split = (
            take(x, add(take(forest["features"], nodes, 0), starts), None),
            take(forest["splits"], nodes, 0),
        )
        order = where(less(value, split), 0, add(cast(less(split, value), _INT64), 1))
        nodes = take(forest["next"], add(multiply(nodes, 4), where(is_nan(value), 3, order)), None)
    votes = remembered(_votes, targets=leaf_targetids, weights=leaf_weights, count=n_targets, nothing=nothing)
    scores = aggregate(take(votes, nodes, 0), (1,), False)
    return _transformed(where(equal(scores, nothing), 0.0, scores) if nothing else scores, post_transform)


def _forest(
    *,
    branches: tuple[tuple[Ints, Ints], ...],
    features: Ints,
    modes: Array,
    splits: Array,
    takes_missing: Ints,
    members: Array | None,
    roots: Ints,
    leaves: int,
) -> dict[str, Array]:
    """Return tables over the leaves and then the nodes. Each has a `next` for below, at, above and NaN.

    A leaf leads to itself. A test for membership becomes a search tree over the members.
    """
    count, ways = len(features), []
    require(modes.shape == splits.shape == (count,) and modes.max(initial=0) <= _MEMBER, "a node has no test")
    for targets, to_leaves in (*branches, (roots, (0,) * len(roots))):
        at, is_leaf = np.array(targets, np.int64), np.array(to_leaves, bool)
        require(((at >= 0) & (at < np.where(is_leaf, leaves, count))).all(), "a branch leads nowhere")
        ways.append(np.where(is_leaf, at, at + leaves))
    false, true, starts = ways
    on_nan = np.array(takes_missing or [0] * count, bool) | (modes == _UNEQUAL)
    is_true = np.column_stack([_TAKES_TRUE_BRANCH[modes], on_nan])
    rows: list[tuple[int, Any, list[int]]] = [(0, 0, [leaf] * 4) for leaf in range(leaves)]
    rows += zip(features, splits, np.where(is_true, true[:, None], false[:, None]).tolist(), strict=True)

    def search(node: int, values: Array) -> int:
        if not values.size:
            return int(false[node])
        half = len(values) // 2
        below, above = search(node, values[:half]), search(node, values[half + 1 :])
        rows.append((features[node], values[half], [below, true[node], above, rows[leaves + node][2][3]]))
        return len(rows) - 1

    members = np.zeros(0) if members is None else members.ravel()
    sets, tests = np.split(members, np.flatnonzero(np.isnan(members))), np.flatnonzero(modes == _MEMBER)
    require(len(sets) >= len(tests), "a test for membership has no members")
    for node, values in zip(tests.tolist(), sets, strict=False):
        rows[leaves + node][2][:3] = [search(node, np.unique(values[~np.isnan(values)]))] * 3
    columns, limits, following = zip(*rows, strict=True)
    tables = {"features": np.array(columns, np.int64), "next": np.array(following, np.int64), "roots": starts}
    return tables | {
        "splits": np.array(limits, splits.dtype),
        "levels": _levels(tables["next"], starts, leaves),
    }


def _levels(following: Array, nodes: Array, leaves: int) -> Array:
    for level in range(_MOST_LEVELS + 1):
        if (nodes < leaves).all():
            return np.array(level)
        nodes = np.unique(following[nodes[nodes >= leaves]])
    raise InvalidInputError(f"a tree has a cycle, or more than {_MOST_LEVELS:,} levels")


def _votes(*, targets: Ints, weights: Array, count: int, nothing: float) -> Array:
    require(all(0 <= each < count for each in targets), "a leaf has a target that is not there")
    reserve(len(targets) * count)
    votes = np.full((len(targets), count), nothing, weights.dtype)
    votes[np.arange(len(targets)), list(targets)] = weights
    return votes


def _transformed(scores: Value, kind: int) -> Value:
    """The kinds are none, a softmax, the logistic function, and a softmax that leaves zeros as they are."""
    if kind == 3:
        is_zero = equal(scores, 0.0)
        return where(is_zero, 0.0, apply(bricks.Softmax(), where(is_zero, -math.inf, scores)))
    return apply(bricks.Softmax() if kind == 1 else bricks.Sigmoid(), scores) if kind else scores
