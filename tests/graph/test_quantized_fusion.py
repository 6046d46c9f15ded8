"""What fusion makes of work on quantised integers. The oracle is the unfused graph."""

import numpy as np
import pytest

from hwrt import Spec, bricks
from hwrt.bricks import DequantizeLinear, Gelu, QuantizeLinear, Relu
from hwrt.graph.fusion import Folds, fuse
from hwrt.graph.tracing import trace
from support import noise

STEP, ZERO = np.float32(0.031), np.uint8(120)
DRAW = np.random.default_rng(0)


def integers(*shape, most=127):
    return DRAW.integers(-most, most + 1, shape).astype(np.int8)


def scales(*shape):
    return DRAW.uniform(0.001, 0.003, shape).astype(np.float32)


def stored(weight, scale, **options):
    return lambda: DequantizeLinear(**options)(weight, scale, np.zeros(scale.shape, np.int8))


def quantized(x):
    return QuantizeLinear()(x, STEP, ZERO)


def rounded(x):
    return DequantizeLinear()(quantized(x), STEP, ZERO)


WEIGHT, COLUMN_SCALES, BIAS = integers(32, 32), scales(32), noise(32)
MATRIX = stored(WEIGHT, COLUMN_SCALES)
BLOCKS = stored(integers(32, 20, most=7), 9 * scales(2, 20), axis=0, block=16)
FILTERS, TAPS = stored(integers(6, 6, 3, 3), scales(6), axis=0), stored(integers(5, 6, 3), scales())
ROWS, IMAGES, IDS = noise(2, 5, 32), noise(2, 6, 7, 5), np.array([[3, 0, 31], [-1, 7, 7]])
CONVOLVE = bricks.Conv2d(padding=1)


def dynamic(x):
    q, scale, zero = bricks.DynamicQuantizeLinear()(x)
    sums = bricks.QuantizedLinear()(q, WEIGHT, zero, np.int8(0))
    return Gelu()(BIAS + sums.astype("float32") * (scale * COLUMN_SCALES) + x)


def residual_block(x):
    x = rounded(CONVOLVE(rounded(x), FILTERS()))
    inner = rounded(bricks.Clip(0, 1.5)(CONVOLVE(x, FILTERS(), BIAS[:6])))
    return rounded(Relu()(rounded(CONVOLVE(inner, FILTERS())) + x))


def shared(x):
    x = rounded(x)
    return x @ MATRIX() * x


def unevenly_padded(x):
    x = bricks.Concatenate(3)(rounded(x), np.zeros((2, 6, 7, 2), np.float32))
    return CONVOLVE(x, FILTERS())


def attention_scores(x):
    return rounded(x) @ rounded(-x).transpose(0, 2, 1)


Q, D, L, C = "QuantizeLinear", "DequantizeLinear", "QuantizedLinear", "QuantizedConv"
FORMS = {
    "dynamic": (dynamic, ROWS, f"DynamicQuantizeLinear Multiply {L}"),
    "static": (lambda x: quantized(Relu()(rounded(x) @ MATRIX() + BIAS)), ROWS, f"{Q} {L}"),
    "transposed": (lambda x: rounded(x) @ stored(WEIGHT, COLUMN_SCALES, axis=0)().T, ROWS, f"{Q} {L}"),
    "shared": (shared, ROWS, f"{Q} {D} {L} Multiply"),
    "stacks": (attention_scores, ROWS, f"{Q} Negative {Q} Transpose Transpose {L}"),
    "weights alone": (lambda x: Gelu()(x @ MATRIX() + BIAS), ROWS, "PackedLinear"),
    "4 bits": (lambda x: x @ BLOCKS(), ROWS, "PackedLinear"),
    "scales by input": (lambda x: x @ stored(WEIGHT, COLUMN_SCALES, axis=0)(), ROWS, f"{D} MatMul"),
    "moved": (lambda x: quantized(rounded(x).reshape(10, 32).T), ROWS, f"{Q} Reshape Transpose"),
    "rescaled": (lambda x: QuantizeLinear()(rounded(x), 2 * STEP, ZERO), ROWS, f"{Q} {D} {Q}"),
    "block": (residual_block, IMAGES, f"{Q} {C} {C} {C} QuantizedAdd Transpose {D}"),
    "padded": (unevenly_padded, IMAGES, f"{Q} {C}"),
    "signal": (lambda x: bricks.Conv1d(2, (1, 0))(rounded(x), TAPS()), IMAGES[..., 0], f"{Q} {C}"),
    "table": (lambda ids: stored(WEIGHT, np.asarray(STEP))()[ids], IDS, f"Take {D}"),
    "table by column": (lambda ids: MATRIX()[ids], IDS, f"Take {D}"),
    "table by row": (lambda ids: stored(WEIGHT, COLUMN_SCALES, axis=0)()[ids], IDS, f"Take Take Take {D}"),
}


def evaluate(graph, nodes, x):
    values = {graph.inputs[0]: x}
    for node in nodes:
        assert values.keys().isdisjoint(node.outputs)
        given = [values.get(value, value.constant) for value in node.inputs]
        values |= zip(node.outputs, node.brick.evaluate(*given), strict=True)
    return values[graph.outputs[0]]


@pytest.mark.parametrize("name", FORMS)
async def test_each_form_becomes_integer_bricks_that_give_what_was_written(module_rt, name):
    function, x, names = FORMS[name]
    plain = trace(function, [Spec.of(x)]).graph
    fused, expected = fuse(plain, Folds(), lambda brick: False), evaluate(plain, plain.nodes, x)
    assert " ".join(node.brick.name for node in fused.nodes) == names
    pieces = [piece for node in fused.nodes for piece in node.pieces or [node]]
    results = [evaluate(fused, nodes, x) for nodes in (fused.nodes, pieces)]
    for found in (*results, (await module_rt.run(function, x)).output):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def test_a_weight_of_four_bits_is_packed_once_for_all_traces():
    folds = Folds()
    graphs = [
        fuse(trace(lambda x: x @ BLOCKS(), [Spec((n, 32))]).graph, folds, lambda _: False) for n in (1, 2)
    ]
    first, second = (graph.nodes[0].inputs[1].constant for graph in graphs)
    assert first is second and first.nbytes == 32 * 20 // 2
