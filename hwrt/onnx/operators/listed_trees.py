"""`TreeEnsembleRegressor` and `TreeEnsembleClassifier`, which list nodes and votes by their tree and id.

Those lists become the tables that `TreeEnsemble` runs on.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from hwrt import Array, bricks
from hwrt.bricks import require
from hwrt.onnx.operators.elementwise import choose
from hwrt.onnx.operators.registry import operator
from hwrt.onnx.operators.scores import (
    FLOAT32,
    Floats,
    Transform,
    best_label,
    either_label,
    feature_rows,
    predictions,
    transformed,
    two_classes,
)
from hwrt.onnx.operators.trees import Aggregate, aggregated, forest_tables, reached_leaves, vote_table
from hwrt.onnx.values import (
    Ints,
    Value,
    add,
    apply,
    cast,
    concatenate,
    divide,
    less,
    precision_of,
    remembered,
    sliced,
    where,
)

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")
"""The tests are in the order of `TreeEnsemble`'s numbers."""
_LEAF = _MODES.index("LEAF")


class _Nodes(NamedTuple):
    trees: Ints
    ids: Ints
    modes: tuple[str, ...]
    features: Ints
    splits: Floats | Array
    false: Ints
    true: Ints
    takes_missing: Ints


class _Votes(NamedTuple):
    trees: Ints
    ids: Ints
    targets: Ints
    weights: Floats | Array


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(
    x: Value,
    *,
    n_targets: int,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: tuple[str, ...],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
) -> Value:
    x = feature_rows(x)
    splits, weights = (
        _either(nodes_values, nodes_values_as_tensor),
        _either(target_weights, target_weights_as_tensor),
    )
    nodes = _Nodes(
        nodes_treeids,
        nodes_nodeids,
        nodes_modes,
        nodes_featureids,
        splits,
        nodes_falsenodeids,
        nodes_truenodeids,
        nodes_missing_value_tracks_true,
    )
    votes = _Votes(target_treeids, target_nodeids, target_ids, weights)
    aggregate: Aggregate = "SUM" if aggregate_function == "AVERAGE" else aggregate_function
    tables = remembered(
        _tables, precision_of(x), nodes=nodes, votes=votes, count=n_targets, aggregate=aggregate
    )
    scores = aggregated(reached_leaves(x, tables), tables["votes"], n_targets, aggregate)
    if aggregate_function == "AVERAGE":
        scores = divide(scores, float(tables["trees"]))
    base = np.array(_either(base_values, base_values_as_tensor), precision_of(x))
    require(len(base) in (0, n_targets), "it needs a base value for each target, or none")
    return predictions(add(scores, base) if len(base) else scores, post_transform)


@operator("ai.onnx.ml.TreeEnsembleClassifier", outputs=2)
def tree_classifier(
    x: Value,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    classlabels_int64s: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: tuple[str, ...],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    x, labels, count = feature_rows(x), classlabels_int64s, len(classlabels_int64s)
    splits, weights = (
        _either(nodes_values, nodes_values_as_tensor),
        _either(class_weights, class_weights_as_tensor),
    )
    nodes = _Nodes(
        nodes_treeids,
        nodes_nodeids,
        nodes_modes,
        nodes_featureids,
        splits,
        nodes_falsenodeids,
        nodes_truenodeids,
        nodes_missing_value_tracks_true,
    )
    votes = _Votes(class_treeids, class_nodeids, class_ids, weights)
    tables = remembered(_tables, precision_of(x), nodes=nodes, votes=votes, count=count, tracks_votes=True)
    leaves = reached_leaves(x, tables)
    scores = aggregated(leaves, tables["votes"], count, "SUM")
    has_vote = tables["named"][None]
    if "presence" in tables:
        has_vote = less(0.0, aggregated(leaves, tables["presence"], count, "SUM"))
    base = np.array(_either(base_values, base_values_as_tensor), precision_of(x))
    require(
        len(base) in (0, count) or len(base) < count == 2, "it needs a base value for each class, or none"
    )
    if count == 2:
        is_single = tables["named"].sum() == 1
        is_probability = bool(is_single and tables["is_nonnegative"])
        positive, scores = _binary(scores, has_vote, base, post_transform, is_probability)
        label = either_label(less(0.5 * is_probability, positive), labels if is_single else (0, 1))
        return label, cast(scores, FLOAT32)
    scores = add(scores, base) if len(base) else scores
    ranked = scores if len(base) else where(has_vote, scores, -math.inf)
    return best_label(ranked, labels), predictions(scores, post_transform)


def _binary(
    scores: Value, has_vote: Value, base: Array, kind: Transform, is_probability: bool
) -> tuple[Value, Value]:
    """Return the score that decides the label and the scores of both classes, by ONNX Runtime's conventions.

    Converters give all votes to the first class, though their sum is the score of the second.
    """
    first, second = (sliced(scores, 1, slice(at, at + 1)) for at in range(2))
    has_first, has_second = (sliced(has_vote, 1, slice(at, at + 1)) for at in range(2))
    if len(base) == 2:
        second = add(first, base[1:])
        first = where(has_second, apply(bricks.Negative(), second), add(first, base[:1]))
    elif len(base):
        first = add(first, base)
    both = transformed(where(has_vote, concatenate([first, second], 1), 0.0), kind)
    first = where(has_first, first, 0.0)
    if len(base) < 2:
        both = choose(has_second, both, two_classes(first, kind, is_probability))
    return choose(has_second, second, first), both


def _either(listed: Floats, tensor: Array | None) -> Floats | Array:
    require(tensor is None or not listed, "an attribute is given both as a list and as a tensor")
    return listed if tensor is None else tensor.ravel()


def _tables(
    dtype: np.dtype[np.generic],
    *,
    nodes: _Nodes,
    votes: _Votes,
    count: int,
    aggregate: Aggregate = "SUM",
    tracks_votes: bool = False,
) -> dict[str, Array]:
    """Return the tables of `forest_tables` and of the votes. The last leaf is an extra one with no vote.

    With `tracks_votes`, `presence` counts the votes, if it depends on the row which targets get any.
    """
    size = len(nodes.ids)
    require(size > 0 and count > 0, "it needs a tree and a target")
    require(
        all(len(each) == size for each in nodes[:-1]) and len(nodes.takes_missing) in (0, size),
        "the lists of its nodes differ in length",
    )
    require(len(set(map(len, votes))) == 1, "the lists of its votes differ in length")
    unknown = sorted(set(nodes.modes) - set(_MODES))
    require(not unknown, f"a node has an unknown mode, of {unknown!s:.60}")
    modes = np.fromiter(map(_MODES.index, nodes.modes), np.uint8, size)
    is_leaf, tests = modes == _LEAF, np.flatnonzero(modes != _LEAF)
    leaves, index = size - len(tests) + 1, _Index(nodes.trees, nodes.ids)
    numbers = np.where(is_leaf, np.cumsum(is_leaf), leaves + np.cumsum(~is_leaf)) - 1
    false, true = (
        numbers[index.find(index.trees[tests], np.array(ids, np.int64)[tests], "a branch leads nowhere")]
        for ids in (nodes.false, nodes.true)
    )
    voters = index.find(np.array(votes.trees, np.int64), np.array(votes.ids, np.int64), "a vote has no node")
    targets, weights = np.array(votes.targets, np.int64), np.array(votes.weights, dtype)
    require(((targets >= 0) & (targets < count)).all(), "a leaf has a target that is not there")
    counted = is_leaf[voters]  # Old converters also wrote votes for inner nodes, which have no effect.
    voters, columns = voters[counted], targets[counted]
    cast_by = index.tree_numbers[voters]
    roots = _by_target(numbers[index.roots], cast_by, columns, count, leaves - 1)
    places = numbers[voters], columns if roots.shape[1] == 1 else np.zeros_like(columns)
    shape = leaves, count // roots.shape[1]
    tables = forest_tables(
        branches=(false, true),
        features=np.array(nodes.features, np.int64)[tests],
        modes=modes[tests],
        splits=np.asarray(nodes.splits, dtype if isinstance(nodes.splits, tuple) else None)[tests],
        takes_missing=np.array(nodes.takes_missing, bool)[tests] if nodes.takes_missing else np.array(False),
        roots=roots,
        leaves=leaves,
    )
    tables["votes"] = vote_table(places, weights[counted], shape, aggregate)
    tables["trees"] = np.array(len(index.roots))
    if tracks_votes:
        tables["named"] = np.bincount(targets, minlength=count) > 0
        tables["is_nonnegative"] = np.array((weights >= 0).all())
        if (_always_voted(index.tree_numbers, is_leaf, voters, columns, count) != tables["named"]).any():
            tables["presence"] = vote_table(places, np.ones(len(voters), np.float32), shape, "SUM")
    return tables


class _Index:
    """Finds nodes by their tree and id. The first node that is listed for a tree is its root."""

    def __init__(self, trees: Ints, ids: Ints) -> None:
        self.trees, own = np.array(trees, np.int64), np.array(ids, np.int64)
        self._tree_ids, self.roots, self.tree_numbers = np.unique(
            self.trees, return_index=True, return_inverse=True
        )
        self._ids, self._distinct = own, np.unique(own)
        keys = self._keys_of(self.trees, own)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        require(np.diff(self._keys).all(), "two nodes of a tree have the same id")

    def find(self, trees: Array, ids: Array, fault: str) -> Array:
        """Return the positions of these nodes in the lists."""
        at = np.searchsorted(self._keys, self._keys_of(trees, ids))
        found: Array = self._order.take(at, mode="clip")
        require(((self.trees[found] == trees) & (self._ids[found] == ids)).all(), fault)
        return found

    def _keys_of(self, trees: Array, ids: Array) -> Array:
        return np.searchsorted(self._tree_ids, trees) * len(self._distinct) + np.searchsorted(
            self._distinct, ids
        )


def _by_target(roots: Array, trees: Array, targets: Array, count: int, empty: int) -> Array:
    """Return the roots with a column for each target if each tree votes for one, and otherwise as one column.

    Boosted trees vote so, and their leaves then need one weight each. `empty` fills the shorter columns.
    """
    own = np.zeros(len(roots), np.int64)
    own[trees] = targets
    if (own[trees] != targets).any():
        return roots[:, None]
    _, starts, sizes = np.unique(np.sort(own), return_index=True, return_counts=True)
    if int(sizes.max()) * count > 2 * len(roots):
        return roots[:, None]
    order, grid = np.argsort(own, kind="stable"), np.full((sizes.max(), count), empty)
    grid[np.arange(len(roots)) - np.repeat(starts, sizes), own[order]] = roots[order]
    return grid


def _always_voted(trees: Array, is_leaf: Array, voters: Array, targets: Array, count: int) -> Array:
    """Return, for each target, whether all the leaves of some tree vote for it."""
    votes = np.sort(voters * count + targets)
    voters, targets = np.divmod(votes[np.diff(votes, prepend=-1) > 0], count)
    pairs, sizes = np.unique(trees[voters] * count + targets, return_counts=True)
    is_whole = sizes == np.bincount(trees[is_leaf])[pairs // count]
    return np.bincount(pairs[is_whole] % count, minlength=count) > 0
