"""What fusion makes of each way to write a layer. The oracle is the unfused graph, in float64."""

import math
import random

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt.bricks import BatchNorm, Conv2d, Erf, Exp, Gelu, Relu, Rsqrt, Sigmoid, Softmax, Sqrt, Tanh, Where
from hwrt.graph.fusion import Folds, fuse
from hwrt.graph.tracing import trace
from hwrt.values.arrays import widen
from support import noise

W, B, G = noise(12, 12) / 3, noise(12), noise(12, seed=1)
FILTERS, CHANNELS = noise(5, 3, 3, 3) / 3, noise(4, 5)
STATISTICS = CHANNELS[0], np.abs(CHANNELS[1]) + 0.1, CHANNELS[2], CHANNELS[3]
ROWS, IMAGES = [noise(2, 5, 12)], [noise(2, 3, 7, 6)]
QKV = [noise(2, 5, 12, seed=1), noise(2, 7, 12, seed=2), noise(2, 7, 12, seed=3)]
SEEN = np.tri(5, 7, 1, dtype=bool)
BIAS = noise(3, 5, 7)
PADDING = np.arange(7) < 3
"""On the left, so that with `SEEN` it leaves the first queries no key."""


@pytest.fixture
def rt(module_rt):
    return module_rt


def graphs(function, inputs):
    plain = trace(function, [Spec.of(each) for each in inputs]).graph
    return plain, fuse(plain, Folds(), lambda brick: False)


def evaluate(graph, inputs, nodes=None):
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes if nodes is None else nodes:
        given = [widen(values.get(value, value.constant), np.float64) for value in node.inputs]
        with np.errstate(all="ignore"):
            values |= zip(node.outputs, node.brick.evaluate(*given), strict=True)
    return [values[value] for value in graph.outputs]


def fused_bricks(function, inputs):
    """After checking that the fused graph, and its pieces too, give what the traced one does."""
    plain, fused = graphs(function, inputs)
    pieces = [piece for node in fused.nodes for piece in node.pieces or [node]]
    assert set(plain.nodes) <= set(pieces)
    for nodes in (fused.nodes, pieces):
        for found, expected in zip(evaluate(fused, inputs, nodes), evaluate(plain, inputs), strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-5 * np.abs(expected).max(initial=1))
    return " ".join(node.brick.name for node in fused.nodes)


def centred(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


def layer_norm(x, axis=-1):
    c = centred(x, axis)
    return c / Sqrt()((c**2).mean(axis, keepdims=True) + 1e-2)


def weight_first(x):
    mean = x.mean(-1, keepdims=True)
    return G * (x - mean) * Rsqrt()(bricks.Square()(x - mean).sum(-1, keepdims=True) / 12 + 1e-2) + B


def softmax(x):
    e = Exp()(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def split(x, axes=(0, 2, 1, 3)):
    return x.reshape(2, x.shape[1], 3, 4).transpose(axes)


def join(x):
    return x.transpose(0, 2, 1, 3).reshape(2, 5, 12)


def with_heads(masked=lambda scores: scores, weigh=Softmax(), join=join):  # noqa: B008
    return lambda q, k, v: join(weigh(masked(split(q) @ split(k, (0, 2, 3, 1)) / 2)) @ split(v))


def as_the_new_exporter_writes(q, k, v):
    turned = split(k).reshape(6, 7, 4).transpose(0, 2, 1).reshape(2, 3, 4, 7)
    weights = Softmax()((split(q) * 0.7) @ (turned * 0.7) + np.where(SEEN, 0, -np.inf))
    return join(Where()(weights != weights, 0.0, weights) @ split(v))


def heads_in_the_batch(q, k, v):
    q, k, v = (split(x).reshape(6, -1, 4) for x in (q * 0.5, k, v))
    return join((Softmax()(q @ k.transpose(0, 2, 1)) @ v).reshape(2, 3, 5, 4))


def heads_in_groups(q, k, v):
    """The mask is by group, and there are as many groups as sequences."""
    q, k, v = (x.reshape(2, -1, 6, 2).transpose(0, 2, 1, 3).reshape(2, 2, 3, -1, 2) for x in (q, k, v))
    weights = Softmax()(q @ k.transpose(0, 1, 2, 4, 3) + BIAS[:2, None])
    return join((weights @ v).reshape(2, 6, 5, 2))


def by_channel(values):
    return values[:, None, None]


def padded(x, axis, before, after, fill=0):
    edges = (np.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), fill, np.float32) for n in (before, after))
    return bricks.Concatenate(axis)(next(edges), x, next(edges))


FUSED = {
    "Transpose": [lambda x: x.transpose(1, 0, 2).transpose(0, 2, 1)],
    "Reshape": [lambda x: x.transpose(2, 0, 1).transpose(1, 2, 0)],
    "Slice Reshape": [lambda x: x[:, :1].transpose(1, 0, 2)],
    "Gelu": [
        lambda x: 0.5 * x * (1 + Erf()(x / math.sqrt(2))),
        lambda x: x * (Erf()(x / np.float32(1.4142135)) + 1) * 0.5,
        lambda x: (0.5 + 0.5 * Erf()(0.70710678 * x)) * x,
        lambda x: x / 2 * (1 + Tanh()(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        lambda x: 0.5 * x * (1 + Tanh()(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ],
    "Silu": [lambda x: x * Sigmoid()(x), lambda x: x / (1 + Exp()(-x))],
    "Hardswish": [lambda x: x * bricks.Hardsigmoid()(x), lambda x: x * bricks.Clip(0, 6)(x + 3) / 6],
    "LayerNorm": [
        layer_norm,
        lambda x: layer_norm(x) * G + B,
        lambda x: B[None, None] + G[None] * layer_norm(x),
        lambda x: layer_norm(x) + B,
        lambda x: layer_norm(x, (1, 2)) * noise(5, 12),
        lambda x: bricks.LayerNorm()(x) * G + B,
        weight_first,
    ],
    "RmsNorm": [
        lambda x: G * (x * (1 / Sqrt()((x**2).mean(-1, keepdims=True) + 1e-2))),
        lambda x: x * ((x * x).mean(-1, keepdims=True) + 1e-2) ** -0.5,
    ],
    "Softmax": [softmax],
    "LogSoftmax": [
        lambda x: (s := x - x.max(1, keepdims=True)) - bricks.Log()(Exp()(s).sum(1, keepdims=True))
    ],
    "Linear": [lambda x: x @ W, lambda x: B + x @ W, lambda x: x @ W + B[None] + 2],
    "FusedLinear": [
        lambda x: Relu()(x @ W),
        lambda x: bricks.Maximum()(x @ W + B, 0),
        lambda x: x + x @ W + B,
        lambda x: Gelu()((x.reshape(10, 12) @ W + B).reshape(2, 5, 12)),
        lambda x: Gelu()(bricks.Linear()(x, W, B) + x),
        lambda x: (h := x @ W + B) * 0.5 * (1 + Erf()(h / math.sqrt(2))),
    ],
    "ElementwiseChain": [
        lambda x: Tanh()(x * G + B) - x,
        lambda x: (h := x * 2) * bricks.Sin()(h),
        # Each is nearly an activation.
        lambda x: 0.5 * x * (1 + Erf()(x / 1.41)),
        lambda x: 0.5 * x * (1 - Erf()(x / math.sqrt(2))),
        lambda x: x * Sigmoid()(1.702 * x),
        lambda x: x * (1 + Exp()(-x)),
    ],
    "FusedLinear ElementwiseChain": [lambda x: Relu()(Relu()(x @ W) + B)],
    "Reshape Linear Reshape": [lambda x: (x.reshape(10, 12) @ W).reshape(5, 2, 12)],
    "Linear Relu Add": [lambda x: bricks.Add()(Relu()(h := x @ W), h, name="sum")],
    "LayerNorm Multiply": [lambda x: layer_norm(x) * noise(5, 12), lambda x: (layer_norm(x) + B) * G],
}

CONVOLVED = {
    "FusedConv2d": [
        lambda x: Conv2d()(x, FILTERS),
        lambda x: Relu()(Conv2d(2)(padded(padded(x, 2, 0, 1), 3, 0, 1), FILTERS)),
        lambda x: Conv2d(padding=1)(padded(x, 2, 2, 0), FILTERS),
        lambda x: Relu()(BatchNorm()(Conv2d(2, 1)(x, FILTERS), *STATISTICS)),
        lambda x: Relu()(BatchNorm()(Conv2d()(x, FILTERS, B[:5]), *STATISTICS) + noise(2, 5, 5, 4)),
        lambda x: (Conv2d()(x, FILTERS) - by_channel(B[:5])) / by_channel(G[:5]) * 2 + by_channel(B[5:10]),
    ],
    "FusedConv2d BatchNorm": [
        lambda x: BatchNorm()(Relu()(Conv2d()(x, FILTERS)), *STATISTICS),
        lambda x: BatchNorm()(Conv2d()(x, FILTERS) + noise(2, 5, 5, 4), *STATISTICS),
        lambda x: BatchNorm()(Conv2d()(x, FILTERS.astype(np.float16)), *STATISTICS),
    ],
    "Concatenate FusedConv2d": [
        lambda x: Conv2d()(padded(x, 3, 1, 1, fill=1), FILTERS),
        lambda x: Conv2d()(padded(x, 0, 1, 1), FILTERS),
    ],
    "FusedConv2d Multiply": [lambda x: Conv2d()(x, FILTERS) * B[:4]],
    "FusedConv2d Subtract": [lambda x: by_channel(B[:5]) - Conv2d()(x, FILTERS)],
}

SIGNALS, TAPS, LEAKY = [noise(2, 3, 33)], noise(3, 3, 5) / 3, bricks.LeakyRelu(0.1)
SAME = bricks.Conv1d(padding=4, dilation=2)
FILTERED = {
    "FusedConv1d": [
        lambda x: SAME(x, TAPS),
        lambda x: SAME(padded(LEAKY(x), 2, 3, 1), TAPS),
        lambda x: x + SAME(LEAKY(x), TAPS, B[:3]),
        lambda x: Tanh()(SAME(LEAKY(x), TAPS) * G[:3, None] + B[:3, None]),
        lambda x: BatchNorm()(bricks.Conv1d(2, (0, 3))(x, TAPS), *(each[:3] for each in STATISTICS)),
    ],
    "FusedConv1d FusedConv1d": [lambda x: x + SAME(LEAKY(SAME(LEAKY(x), TAPS)), TAPS)],
    "LeakyRelu FusedConv1d": [
        lambda x: SAME(h := LEAKY(x), TAPS) + h,
        lambda x: bricks.FusedConv1d(input_slope=0.5)(LEAKY(x), TAPS, B[:3]),
    ],
    "FusedConv1d Relu": [lambda x: Relu()(bricks.FusedConv1d(input_slope=0.5)(x, TAPS, B[:3]))],
}

ATTENDED = {
    "MultiHeadAttention": [
        with_heads(),
        with_heads(lambda scores: BIAS + scores, softmax),
        as_the_new_exporter_writes,
        heads_in_the_batch,
        lambda q, k, v: join(bricks.ScaledDotProductAttention()(split(q), split(k), split(v), SEEN)),
    ],
    "Add MultiHeadAttention": [with_heads(lambda scores: scores + BIAS + np.where(SEEN, 0, -1e4))],
    "Where MultiHeadAttention": [
        with_heads(lambda scores: Where()(SEEN, scores, -np.inf)),
        with_heads(lambda scores: Where()(np.tri(5, 7, 3, dtype=bool), -1e9, scores * 100)),
        with_heads(lambda scores: Where()(np.tri(5, 7, 3, dtype=bool), -1e30, scores * 100 + BIAS)),
    ],
    "Where Where MultiHeadAttention": [
        with_heads(lambda scores: Where()(PADDING, -1e9, Where()(SEEN, scores, -1e9)))
    ],
    "ScaledDotProductAttention": [lambda q, k, v: Softmax(2)(0.3 * (q @ k.transpose(0, 2, 1))) @ v],
    "Reshape Transpose ScaledDotProductAttention": [lambda q, k, v: Softmax()(q @ k.reshape(2, 12, 7)) @ v],
}


def each_of(table, inputs):
    return [
        pytest.param(function, inputs, names, id=f"{names} {number}")
        for names, functions in table.items()
        for number, function in enumerate(functions)
    ]


WAYS = [
    *each_of(FUSED, ROWS),
    *each_of(CONVOLVED, IMAGES),
    *each_of(FILTERED, SIGNALS),
    *each_of(ATTENDED, QKV),
]


@pytest.mark.parametrize(("function", "inputs", "names"), WAYS)
async def test_each_way_to_write_a_layer_becomes_its_brick(rt, function, inputs, names):
    assert fused_bricks(function, inputs) == names
    (expected,) = evaluate(graphs(function, inputs)[0], inputs)
    for device in ("cpu", "simd"):
        found = (await rt.run(function, *inputs, device=device)).output
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("function", "inputs", "brick"),
    [
        (lambda x: layer_norm(x, 1), ROWS, "Norm"),
        (lambda x: centred(x, 1) / Sqrt()((centred(x) ** 2).mean(-1, keepdims=True)), ROWS, "Norm"),
        (lambda x: x / Sqrt()((x * x).sum(-1, keepdims=True) / 11), ROWS, "Norm"),
        (lambda x: x / Sqrt()((x * x).mean(-1)), [W], "Norm"),
        (lambda x: x @ W.astype(np.float16), ROWS, "Linear"),
        (with_heads(weigh=Softmax(-2)), QKV, "Attention"),
        (with_heads(lambda scores: (scores + BIAS) * 2), QKV, "Attention"),
        (with_heads(lambda scores: scores + SEEN), QKV, "Attention"),
        (with_heads(lambda scores: Where()(SEEN, scores, -3.0)), QKV, "Attention"),
        (with_heads(lambda scores: Where()(SEEN, scores, -1e9) + PADDING * -1e10), QKV, "Attention"),
        (with_heads(lambda scores: Where()(SEEN, scores + PADDING * -1e10, -1e9)), QKV, "Attention"),
        (with_heads(lambda scores: Where()(PADDING, -1e10, Where()(SEEN, scores, -1e9))), QKV, "Attention"),
        (heads_in_groups, QKV, "MultiHead"),
        (with_heads(join=lambda x: x.reshape(2, 5, 12)), QKV, "MultiHead"),
        (with_heads(join=lambda x: x.transpose(0, 2, 3, 1).reshape(2, 5, 12)), QKV, "MultiHead"),
        (lambda q, k, v: (p := Softmax()(q @ k.transpose(0, 2, 1)), p @ v), QKV, "Attention"),
        (lambda q, k, v: Softmax()(q[..., :0] @ k[..., :0].transpose(0, 2, 1)) @ v, QKV, "Attention"),
    ],
)
def test_what_only_looks_like_a_layer_is_not_taken_for_it(function, inputs, brick):
    assert brick not in fused_bricks(function, inputs)


def test_heads_are_found_only_where_the_views_leave_them():
    chance, found = random.Random(0), set()

    def shuffled(x, usual):
        axes = usual if chance.random() < 0.8 else chance.sample(range(4), 4)
        return x.reshape(2, 2, 2, 2).transpose(axes).reshape(chance.choice([(2, 2, 2, 2), (4, 2, 2)]))

    def attend(q, k, v):
        q, k, v = (
            shuffled(x, (0, 2, 3, 1) if x is k else (0, 2, 1, 3)).reshape(2, 2, 2, 2) for x in (q, k, v)
        )
        return shuffled(Softmax()(q @ k) @ v, (0, 2, 1, 3)).reshape(2, 2, 4)

    for _ in range(80):
        found.add(
            fused_bricks(attend, [noise(2, 2, 4, seed=seed) for seed in range(3)]) == "MultiHeadAttention"
        )
    assert found == {True, False}


@pytest.mark.parametrize(
    "seeds",
    [
        range(60),
        pytest.param(range(60, 600), marks=pytest.mark.slow),
        pytest.param(range(600, 2000), marks=pytest.mark.exhaustive),
    ],
)
def test_a_random_graph_gives_the_same_fused(seeds):
    constants = [0.5, 2, B, G[None], noise(5, 1), noise(5, 12)]
    steps = [
        *(lambda a, b: a + b, lambda a, b: b - a, lambda a, b: b * a, lambda a, b: a / (2 + b * b)),
        *(lambda a, b: a @ W, lambda a, b: Relu()(a), lambda a, b: Tanh()(a), lambda a, b: a * Sigmoid()(a)),
        *(lambda a, b: layer_norm(a), lambda a, b: softmax(a), lambda a, b: Softmax()(a @ a.T) @ a),
    ]

    def function(x):
        values = [x]
        for _ in range(chance.randrange(1, 25)):
            first = chance.choice([values[-1]] * 5 + [chance.choice(values)])
            values.append(chance.choice(steps)(first, chance.choice(chance.choice([values, constants]))))
        return values[-1], chance.choice(values)

    for seed in seeds:
        chance = random.Random(seed)
        fused_bricks(function, [noise(5, 12)])


def test_a_long_chain_is_cut_to_what_one_brick_takes():
    def function(x):
        for step in range(100):
            x = Tanh()(x) + step / 100
        return x

    assert fused_bricks(function, ROWS).split() == ["ElementwiseChain"] * 17


def test_a_batch_norm_whose_factor_is_not_finite_stays_apart():
    statistics = CHANNELS[0], np.zeros(5, np.float32), *CHANNELS[2:]
    _, fused = graphs(lambda x: BatchNorm(0.0)(Conv2d()(x, FILTERS), *statistics), IMAGES)
    assert [node.brick.name for node in fused.nodes] == ["FusedConv2d", "BatchNorm"]


@pytest.mark.parametrize(
    "relu",
    [
        lambda x: Relu()(x, name="hidden"),
        Relu().with_assertions(bricks.no_nan()),
        Relu().with_budget(hwrt.TokenBudget(us_per_token=1e6)),
    ],
)
def test_a_node_with_a_name_an_assertion_or_a_budget_stays(relu):
    assert fused_bricks(lambda x: relu(x @ W + B) * 2, ROWS) == "Linear Relu Multiply"


def test_a_fused_node_has_the_name_of_its_last_piece():
    def function(x):
        with bricks.scope("hidden"):
            return Relu()(x @ W + B)

    (node,) = graphs(function, ROWS)[1].nodes
    assert node.name == "hidden/Relu"
    assert [piece.name for piece in node.pieces] == ["hidden/MatMul", "hidden/Add", "hidden/Relu"]
