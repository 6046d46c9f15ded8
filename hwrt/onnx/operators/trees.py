"""`TreeEnsemble`, and the tables that all ensembles run on. All rows go down all trees a level at a time."""

import math
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from hwrt import Array, InvalidInputError
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import is_nan
from hwrt.onnx.operators.reductions import largest, smallest, total
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.operators.scores import INT64, Transform, transformed
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    broadcast_to,
    cast,
    concatenate,
    counting,
    divide,
    equal,
    less,
    multiply,
    remembered,
    reserve,
    reshape,
    sliced,
    take,
    transpose,
    where,
)

Aggregate: TypeAlias = Literal["SUM", "MIN", "MAX"]

_UNEQUAL, _MEMBER = 5, 6
_TAKES_TRUE_BRANCH = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool
)
"""For each mode of a node, and a feature that is below, at or above its split."""
_AGGREGATES = {
    "SUM": (total, np.add, 0.0),
    "MIN": (smallest, np.minimum, math.inf),
    "MAX": (largest, np.maximum, -math.inf),
}
"""How trees are combined, how the votes of one leaf are, and what a leaf gives to a target with no vote."""
_NUMBERED_AGGREGATES: tuple[Aggregate, ...] = ("SUM", "SUM", "MIN", "MAX")
"""The first is the average, whose sum is then divided."""
_MOST_LEVELS = 1000
_TARGETS_AT_ONCE, _MOST_PARTS = 8, 64
"""Votes are read for a few targets at a time, so that no array has rows × trees × targets values."""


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
    aggregate = _NUMBERED_AGGREGATES[aggregate_function]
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
    votes = remembered(
        _votes, targets=leaf_targetids, weights=leaf_weights, count=n_targets, aggregate=aggregate
    )
    scores = aggregated(reached_leaves(x, forest), votes, n_targets, aggregate)
    scores = scores if aggregate_function else divide(scores, float(len(tree_roots)))
    return transformed(scores, get_args(Transform)[post_transform])


def reached_leaves(x: Value, forest: dict[str, Array]) -> Value:
    """Return the leaf that each row reaches from each root. The rows are the last axis."""
    require(int(forest["width"]) <= x.shape[1], "a node reads a feature that is not there")
    nodes = broadcast_to(forest["roots"][..., None], (*forest["roots"].shape, x.shape[0]))
    starts = multiply(counting(x.shape[0]), x.shape[1])
    for _ in range(int(forest["levels"])):
        value = take(x, add(take(forest["features"], nodes, 0), starts), None)
        split = take(forest["splits"], nodes, 0)
        order = where(less(value, split), 0, add(cast(less(split, value), INT64), 1))
        nodes = take(forest["next"], add(multiply(nodes, 4), where(is_nan(value), 3, order)), None)
    return nodes


def aggregated(leaves: Value, votes: Array, count: int, aggregate: Aggregate) -> Value:
    """Return each row's scores for `count` targets, from its leaves and a `vote_table`.

    The leaves are (trees, groups, rows). Each group of trees has its own targets.
    """
    reduce, _, nothing = _AGGREGATES[aggregate]
    scores = concatenate([reduce(take(part, leaves, 0), (0,), False) for part in votes], 2)
    groups, rows, width = scores.shape
    scores = sliced(reshape(transpose(scores, (1, 0, 2)), (rows, groups * width)), 1, slice(count))
    return where(equal(scores, nothing), 0.0, scores) if nothing else scores


def vote_table(
    places: tuple[Array, Array], weights: Array, shape: tuple[int, int], aggregate: Aggregate
) -> Array:
    """Return a table of (leaves, targets) with the weights at their places, in parts of a few targets."""
    (leaves, targets), (_, combine, nothing) = places, _AGGREGATES[aggregate]
    require(
        shape[1] > 0 and ((targets >= 0) & (targets < shape[1])).all(),
        "a leaf has a target that is not there",
    )
    parts = min(-(-shape[1] // _TARGETS_AT_ONCE), _MOST_PARTS)
    width = -(-shape[1] // parts)
    reserve(parts * shape[0] * width)
    votes = np.full((parts, shape[0], width), nothing, weights.dtype)
    combine.at(votes.reshape(-1), (targets // width * shape[0] + leaves) * width + targets % width, weights)
    return votes


def forest_tables(
    *,
    branches: tuple[Array, Array],
    features: Array,
    modes: Array,
    splits: Array,
    takes_missing: Array,
    roots: Array,
    leaves: int,
    members: Array | None = None,
) -> dict[str, Array]:
    """Return tables over the leaves and then the nodes. Each has a `next` for below, at, above and NaN.

    The false and true `branches` and the `roots` are numbered in that way too. A leaf leads to itself.
    A test for membership becomes a search tree over the members.
    """
    require(features.min(initial=0) >= 0, "a node reads a feature that is not there")
    false, true = branches
    is_true = np.column_stack([_TAKES_TRUE_BRANCH[modes], takes_missing | (modes == _UNEQUAL)])
    following = np.where(is_true, true[:, None], false[:, None])
    searches: list[tuple[int, Any, list[int]]] = []

    def search(node: int, values: Array) -> int:
        if not values.size:
            return int(false[node])
        half = len(values) // 2
        below, above = search(node, values[:half]), search(node, values[half + 1 :])
        searches.append((features[node], values[half], [below, true[node], above, following[node, 3]]))
        return leaves + len(features) + len(searches) - 1

    members = np.zeros(0) if members is None else members.ravel()
    sets, tests = np.split(members, np.flatnonzero(np.isnan(members))), np.flatnonzero(modes == _MEMBER)
    require(len(sets) >= len(tests), "a test for membership has no members")
    for node, values in zip(tests.tolist(), sets, strict=False):
        following[node, :3] = search(node, np.unique(values[~np.isnan(values)]))
    of_leaves = np.zeros(leaves, np.int64), np.zeros(leaves, splits.dtype), np.arange(leaves).repeat(4)
    columns, limits, ways = (
        np.concatenate([first, own.ravel(), np.array([each[at] for each in searches], own.dtype).ravel()])
        for at, (first, own) in enumerate(zip(of_leaves, (features, splits, following), strict=True))
    )
    return {
        "features": columns,
        "splits": limits,
        "next": ways,
        "roots": roots,
        "levels": _levels(ways.reshape(-1, 4), roots, leaves),
        "width": np.array(int(features.max(initial=-1)) + 1, np.uint64),
    }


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
    count, ways = len(features), []
    require(modes.shape == splits.shape == (count,) and modes.max(initial=0) <= _MEMBER, "a node has no test")
    for targets, to_leaves in (*branches, (roots, (0,) * len(roots))):
        at, is_leaf = np.array(targets, np.int64), np.array(to_leaves, bool)
        require(((at >= 0) & (at < np.where(is_leaf, leaves, count))).all(), "a branch leads nowhere")
        ways.append(np.where(is_leaf, at, at + leaves))
    false, true, starts = ways
    return forest_tables(
        branches=(false, true),
        features=np.array(features, np.int64),
        modes=modes,
        splits=splits,
        takes_missing=np.array(takes_missing or False, bool),
        roots=starts[:, None],
        leaves=leaves,
        members=members,
    )


def _levels(following: Array, nodes: Array, leaves: int) -> Array:
    for level in range(_MOST_LEVELS + 1):
        if (nodes < leaves).all():
            return np.array(level)
        nodes = np.unique(following[nodes[nodes >= leaves]])
    raise InvalidInputError(f"a tree has a cycle, or more than {_MOST_LEVELS:,} levels")


def _votes(*, targets: Ints, weights: Array, count: int, aggregate: Aggregate) -> Array:
    places = np.arange(len(targets)), np.array(targets, np.int64)
    return vote_table(places, weights, (len(targets), count), aggregate)
