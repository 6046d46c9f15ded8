"""The operators of `ai.onnx.ml` that skl2onnx and onnxmltools write, with drawn attributes."""

from statistics import NormalDist

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import hwrt
from support.onnx_files import normal, one_node

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
ROWS, FEATURES = 24, 4
CLASSIFIED = ["int64", "float32"]
CHANCES = (0, 0.35)
"""Sums for the probit. Within 0.001 of one half, ONNX Runtime's result is mostly rounding error."""


def pick(draw, *choices):
    return choices[draw.integers(len(choices))]


def floats(draw, count):
    return draw.standard_normal(count).tolist()


def rows(draw, *dtypes):
    return (2 * draw.standard_normal((ROWS, FEATURES))).astype(pick(draw, "float32", *dtypes))


def labels(draw, count):
    return (3 * draw.permutation(count) + 2).tolist()


def forest(draw, prefix, targets_of, weights, dtype="float32", trees=6):
    """Return the attributes of uneven trees with scattered ids. `targets_of` gives the votes of a leaf."""
    nodes, votes = [], []

    def grow(tree, ids, depth):
        own, at = next(ids), len(nodes)
        nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
        if depth == 3 or (depth and draw.random() < 0.85):
            test = pick(draw, *MODES), int(draw.integers(FEATURES)), float(draw.integers(4))
            children = grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
            nodes[at] = (tree, own, *test, *children, int(draw.integers(2)))
        else:
            votes.extend((tree, own, int(each), draw.uniform(*weights) / trees) for each in targets_of(tree))
        return own

    for tree in range(trees):
        grow(tree, iter([0, *(1 + draw.permutation(14)).tolist()]), 3)
    names = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    keys = [f"nodes_{name}" for name in names.split()]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    options = dict(zip(keys, [*zip(*nodes, strict=True), *zip(*votes, strict=True)], strict=True))
    if dtype == "float64":
        for name in ("nodes_values", f"{prefix}_weights"):
            options[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(options.pop(name)))
    values = [0, 1, 2, 3] + [np.nan, 1 + 1e-12, 1.5] * dtype.startswith("float")
    return draw.choice(values, (ROWS, FEATURES)).astype(dtype), options | {"version": 3}


def voting(draw, count):
    """Leaves vote for all targets, for that of their tree, or for some."""
    return pick(
        draw,
        lambda tree: range(count),
        lambda tree: [tree % count],
        lambda tree: draw.permutation(count)[: draw.integers(1, 3)],
    )


def tree_regressor(draw):
    count, kind, dtype = pick(draw, 1, 2, 4, 11), pick(draw, *TRANSFORMS), pick(draw, "float32", "float64")
    base, targets_of = pick(draw, None, draw.uniform(0, 0.1, count)), voting(draw, count)

    def votes(tree):
        """ONNX Runtime drops the base value of a target with no vote, so one tree then votes for all."""
        return range(count) if base is not None and tree == 0 else targets_of(tree)

    x, options = forest(draw, "target", votes, CHANCES if kind == "PROBIT" else (-1, 1), dtype)
    if base is not None and dtype == "float64":
        options["base_values_as_tensor"] = numpy_helper.from_array(base)
    elif base is not None:
        options["base_values"] = base.tolist()
    options |= {"aggregate_function": pick(draw, "SUM", "AVERAGE", "MIN", "MAX"), "n_targets": count}
    return [x], options | {"post_transform": kind, "outputs": ["float32"]}


def tree_classifier(draw):
    count, kind, dtype = (
        pick(draw, 3, 4, 11),
        pick(draw, *TRANSFORMS),
        pick(draw, "float32", "float64", "int64"),
    )
    x, options = forest(draw, "class", voting(draw, count), CHANCES if kind == "PROBIT" else (-3, 1), dtype)
    options |= {"base_values": pick(draw, None, draw.uniform(0, 0.1, count).tolist()), "post_transform": kind}
    return [x], options | {"classlabels_int64s": labels(draw, count), "outputs": CLASSIFIED}


def binary_trees(draw):
    targets = pick(draw, [0], [0], [1], [0, 1])
    x, options = forest(draw, "class", lambda tree: targets, (pick(draw, 0, -1), 1))
    options |= {
        "base_values": floats(draw, draw.integers(3)) or None,
        "post_transform": pick(draw, *TRANSFORMS[:4]),
    }
    return [x], options | {"classlabels_int64s": labels(draw, 2), "outputs": CLASSIFIED}


def linear_regressor(draw):
    count = pick(draw, 1, 3)
    options = {
        "coefficients": floats(draw, count * FEATURES),
        "intercepts": pick(draw, None, floats(draw, count)),
    }
    return [rows(draw)], options | {"targets": count, "post_transform": pick(draw, *TRANSFORMS[:4])}


def linear_classifier(draw):
    count = pick(draw, 1, 2, 3)
    options = {"coefficients": floats(draw, count * FEATURES), "intercepts": floats(draw, count)}
    options |= {
        "classlabels_ints": labels(draw, max(count, 2)),
        "post_transform": pick(draw, *TRANSFORMS[:4]),
    }
    return [rows(draw, "float64", "int64")], options | {"outputs": CLASSIFIED}


def kernel(draw, vectors):
    return {
        "kernel_type": pick(draw, "LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.1, 0.5, pick(draw, 2.0, 3.0)],
        "support_vectors": floats(draw, vectors * FEATURES) or None,
    }


def svm_regressor(draw):
    vectors = pick(draw, 0, 5, 9)
    options = {
        "n_supports": vectors,
        "coefficients": floats(draw, vectors or FEATURES),
        "rho": floats(draw, 1),
    }
    options |= {"one_class": pick(draw, 0, 0, 1), "post_transform": pick(draw, *TRANSFORMS)}
    return [rows(draw)], options | kernel(draw, vectors)


def distant_vectors(draw):
    """The rows are close to support vectors that are far from each other."""
    vectors = np.float32(1000 * draw.standard_normal((ROWS, FEATURES)))
    options = {"n_supports": ROWS, "coefficients": floats(draw, ROWS), "rho": [0.0], "kernel_type": "RBF"}
    options |= {"kernel_params": [0.1, 0.0, 0.0], "support_vectors": vectors.ravel().tolist()}
    return [vectors + rows(draw)], options


def svm_classifier(draw):
    count = pick(draw, 2, 3, 4)
    sizes, pairs = draw.integers(1, 4, count).tolist(), count * (count - 1) // 2
    options = {"vectors_per_class": sizes, "coefficients": floats(draw, (count - 1) * sum(sizes))}
    options |= {"rho": floats(draw, pairs), "post_transform": pick(draw, "NONE", *TRANSFORMS[:4])}
    if options["post_transform"] != "SOFTMAX_ZERO":  # Its threshold for zero is also the least probability.
        options |= pick(draw, {}, {"prob_a": floats(draw, pairs), "prob_b": floats(draw, pairs)})
    options |= {"classlabels_ints": labels(draw, count), "outputs": CLASSIFIED}
    return [rows(draw, "float64", "int64")], options | kernel(draw, sum(sizes))


def linear_svm(draw):
    count = pick(draw, 2, 3)
    options = {
        "coefficients": draw.uniform(pick(draw, 0, -1), 1, count * FEATURES).tolist(),
        "rho": floats(draw, 1),
    }
    options |= {"classlabels_ints": labels(draw, count), "post_transform": pick(draw, *TRANSFORMS[:4])}
    return [rows(draw)], options | kernel(draw, 0) | {"outputs": CLASSIFIED}


def scaler(draw):
    count = pick(draw, 1, FEATURES)
    options = {"offset": floats(draw, count), "scale": floats(draw, count), "outputs": ["float32"]}
    return [rows(draw, "float64", "int64", "int32")], options


def normalizer(draw):
    x = rows(draw, "float64", "int64")
    x[1] = 0
    return [pick(draw, x, x, x[:, 0])], {"norm": pick(draw, "MAX", "L1", "L2"), "outputs": ["float32"]}


def imputer(draw):
    x, count, missing = rows(draw, "int64"), pick(draw, 1, FEATURES), pick(draw, np.nan, 1.5)
    if x.dtype == np.int64:
        return [x], {"imputed_value_int64s": labels(draw, count), "replaced_value_int64": -1}
    x[x > 1] = missing
    return [x], {"imputed_value_floats": floats(draw, count), "replaced_value_float": missing}


def one_hot(draw):
    options = {"cats_int64s": draw.integers(-3, 4, draw.integers(1, 7)).tolist(), "outputs": ["float32"]}
    return [rows(draw, "float64", "int64")], options


def label_encoder(draw):
    """ONNX Runtime finds a key that is NaN only from version 4 on."""
    keys, values = (pick(draw, "float32", "int64") for _ in range(2))
    pool = np.array([-3, 0, 1, 2, 7, *([np.nan, np.inf] if keys == "float32" else [2**60, 2**60 + 1])], keys)
    count = draw.integers(1, 8)
    lists = {"keys": draw.choice(pool, count), "values": (9 * draw.random(count)).astype(values)}
    if draw.random() < 0.5:
        options = {f"{name}_tensor": numpy_helper.from_array(x) for name, x in lists.items()}
        options |= {"default_tensor": numpy_helper.from_array(np.array([42], values)), "version": 4}
    else:
        options = {f"{name}_{str(x.dtype).removesuffix('32')}s": x.tolist() for name, x in lists.items()}
        default = {"default_float": 0.5} if values == "float32" else {"default_int64": 42}
        options |= pick(draw, {}, default) | {"version": 4 if np.isnan(lists["keys"]).any() else 2}
    return [draw.choice(pool, (ROWS, 2))], options | {"outputs": [values]}


def vectorizer(draw):
    x = rows(draw, "float64", "int64")
    return [x, x[:, :2] + 1], {"inputdimensions": draw.integers(1, 6, 2).tolist(), "outputs": ["float32"]}


DRAW = {
    "TreeEnsembleRegressor": tree_regressor,
    "TreeEnsembleClassifier": tree_classifier,
    "TreeEnsembleClassifier of two classes": binary_trees,
    "LinearRegressor": linear_regressor,
    "LinearClassifier": linear_classifier,
    "SVMRegressor": svm_regressor,
    "SVMRegressor with distant vectors": distant_vectors,
    "SVMClassifier": svm_classifier,
    "SVMClassifier without vectors": linear_svm,
    "Scaler": scaler,
    "Normalizer": normalizer,
    "Imputer": imputer,
    "OneHotEncoder": one_hot,
    "LabelEncoder": label_encoder,
    "FeatureVectorizer": vectorizer,
}


def drawn(name, seed=0, **changes):
    inputs, options = DRAW[name](np.random.default_rng(seed))
    model = one_node(f"ai.onnx.ml.{name.split()[0]}", inputs, **options | changes)
    return model, inputs


async def run(rt, model, *inputs):
    program = await hwrt.onnx.load(rt, model.SerializeToString())
    return list((await rt.run(program, *inputs, device="cpu", fallback=True)).output.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(6), id="few"), pytest.param(range(6, 80), id="many", marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("name", DRAW)
async def test_drawn_nodes_give_what_onnx_runtime_gives(rt, name, seeds):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    for seed in seeds:
        model, inputs = drawn(name, seed)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        outputs = session.run(None, {f"x{at}": x for at, x in enumerate(inputs)})
        for found, expected in zip(await run(rt, model, *inputs), outputs, strict=True):
            np.testing.assert_allclose(found, expected, 1e-5, 1e-4, err_msg=f"seed {seed}", strict=True)


@pytest.mark.parametrize("name", DRAW)
async def test_one_trace_serves_each_number_of_rows(rt, name):
    model, inputs = next(each for seed in range(9) if (each := drawn(name, seed))[1][0].ndim == 2)
    program = await hwrt.onnx.load(rt, model.SerializeToString())
    whole = (await rt.run(program, *inputs)).output
    for count in (7, 9, 13):
        part = (await rt.run(program, *(x[:count] for x in inputs))).output
        for key, found in part.items():
            np.testing.assert_allclose(found, whole[key][:count], 1e-5, 1e-5)
    assert len(program.graphs) == 2
    assert all(len(x) == 0 for x in (await rt.run(program, *(x[:0] for x in inputs))).output.values())


async def test_the_probit_is_near_the_normal_quantile(rt):
    x = np.float32([[0], [0.01], [0.3], [0.5], [0.7], [0.99], [1]])
    model = one_node("ai.onnx.ml.LinearRegressor", [x], coefficients=[1.0], post_transform="PROBIT")
    expected = [-np.inf, *map(NormalDist().inv_cdf, x[1:-1, 0].tolist()), np.inf]
    np.testing.assert_allclose((await run(rt, model, x))[0][:, 0], expected, 2e-3, 1e-3)


async def test_an_unknown_category_fails_the_run_unless_it_may_be_zeros(rt):
    x = np.array([5, 2])
    model = one_node("ai.onnx.ml.OneHotEncoder", [x], outputs=["float32"], cats_int64s=[2, 5], zeros=0)
    assert (await run(rt, model, x))[0].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(hwrt.InvalidInputError, match="out of range"):
        await run(rt, model, x + 1)


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
    "n_targets": 1,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_truenodeids": [3, 0, 0]}, "a branch leads nowhere"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_featureids": [2, 0, 0]}, "a feature that is not there"),
        ({"nodes_featureids": [-1, 0, 0]}, "a feature that is not there"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"target_treeids": [0, 1]}, "a vote has no node"),
        ({"target_ids": [0, 1]}, "a target that is not there"),
        ({"n_targets": 2**40}, "passes the limit"),
        ({"base_values": [1.0, 2.0]}, "a base value for each target"),
    ],
)
async def test_a_damaged_forest_is_refused_with_its_cause(rt, change, message):
    x = normal(3, 2)
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await run(rt, one_node("ai.onnx.ml.TreeEnsembleRegressor", [x], **STUMP | change), x)


async def test_labels_that_are_strings_are_refused_by_name(rt):
    model, _ = drawn("LinearClassifier", classlabels_ints=None, classlabels_strings=["no", "yes"])
    with pytest.raises(hwrt.ModelError, match="LinearClassifier with classlabels_strings"):
        await hwrt.onnx.load(rt, model.SerializeToString())


async def test_a_file_that_ends_in_zipmap_loads_with_the_outputs_before_it(rt):
    model, inputs = drawn("LinearClassifier")
    expected = await run(rt, model, *inputs)
    model.graph.node.append(
        helper.make_node("ZipMap", ["yy"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    )
    entry = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model.graph.output[1].CopyFrom(helper.make_value_info("maps", helper.make_sequence_type_proto(entry)))
    with pytest.raises(hwrt.ModelError, match=r"ZipMap .*outputs=\[...\] and name 'yy'"):
        await hwrt.onnx.load(rt, model.SerializeToString())
    program = await hwrt.onnx.load(rt, model.SerializeToString(), outputs=["y", "yy"])
    np.testing.assert_allclose((await rt.run(program, *inputs)).output["yy"], expected[1], 1e-5, 1e-6)


async def test_the_items_of_a_list_do_not_count_as_entries_of_the_graph(rt):
    x = np.array([1_000_000, -5])
    keys = range(1_000_001)
    model = one_node("ai.onnx.ml.LabelEncoder", [x], keys_int64s=keys, values_int64s=keys[::-1], version=2)
    assert (await run(rt, model, x))[0].tolist() == [0, -1]
