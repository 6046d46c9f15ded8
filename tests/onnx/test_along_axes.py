"""Recurrent layers, indexing, sorting, reductions and signals, at sizes that change with each call."""

import numpy as np
import pytest

import hwrt
from support.onnx_files import normal, one_node

HIDDEN = 20
FLOATS = ("float32",) * 3


def _layer(kind, gates, ways=2, states=1, **attributes):
    def draw(random, steps, batch):
        first = normal(ways, batch, HIDDEN)
        weights = normal(ways, gates * HIDDEN, 4), normal(ways, gates * HIDDEN, HIDDEN) / 8
        lengths = random.integers(0, steps + 1, batch, np.int32)
        return [normal(steps, batch, 4), *weights, normal(ways, 2 * gates * HIDDEN), lengths, first]

    direction = "bidirectional" if ways == 2 else "reverse"
    attributes |= {"direction": direction, "hidden_size": HIDDEN, "outputs": FLOATS[: 1 + states]}
    return kind, draw, [], attributes


def _plain_lstm():
    constants = [normal(1, 4 * HIDDEN, 4), normal(1, 4 * HIDDEN, HIDDEN) / 8, None, None, None, None]
    attributes = {"hidden_size": HIDDEN, "outputs": FLOATS}
    return "LSTM", lambda _, n, m: [normal(n, m, 4)], [*constants, normal(1, 3 * HIDDEN)], attributes


def _matrix(random, n, m):
    return [normal(n, m)]


def _tuples(random, n, m):
    return np.stack([random.integers(-n, n, n + m), random.integers(-m, m, n + m)], 1)


def _elements(random, n, m):
    return [normal(n, m), random.integers(-n, n, (n + 2, m)), normal(n + 2, m)]


CASES = {
    "LSTM": _layer("LSTM", 4, states=2),
    "LSTM with only peepholes": _plain_lstm(),
    "GRU": _layer("GRU", 3),
    "GRU as in PyTorch": _layer("GRU", 3, 1, linear_before_reset=1),
    "RNN": _layer("RNN", 1),
    "GatherElements": ("GatherElements", lambda *given: _elements(*given)[:2], [], {}),
    "GatherND": ("GatherND", lambda r, n, m: [normal(n, m, 3), _tuples(r, n, m)], [], {}),
    "GatherND in a batch": (
        "GatherND",
        lambda r, n, m: [normal(m, n, 3), r.integers(-n, n, (m, n + 1, 1))],
        [],
        {"batch_dims": 1},
    ),
    "ScatterElements": ("ScatterElements", _elements, [], {}),
    "ScatterElements that adds": ("ScatterElements", _elements, [], {"reduction": "add"}),
    "ScatterND": (
        "ScatterND",
        lambda r, n, m: [normal(n, m, 3), _tuples(r, n, m), normal(n + m, 3)],
        [],
        {"reduction": "max"},
    ),
    "OneHot": ("OneHot", lambda r, n, m: [r.integers(-5, 5, (n, m))], [5, np.int64([2, 7])], {}),
    "CumSum": ("CumSum", _matrix, [0], {"exclusive": 1, "reverse": 1}),
    "TopK": ("TopK", _matrix, [[3]], {"axis": 0, "outputs": ("float32", "int64")}),
    "ArgMax": ("ArgMax", _matrix, [], {"select_last_index": 1, "outputs": ("int64",)}),
    **{f"Reduce{name}": (f"Reduce{name}", _matrix, [[0]], {}) for name in ("Prod", "Max", "L2", "LogSumExp")},
    "ReduceMean of integers": ("ReduceMean", lambda r, n, m: [r.integers(-99, 99, (n, m))], [[0]], {}),
    "DFT": ("DFT", lambda _, n, m: [normal(m, n, 2)], [], {"inverse": 1}),
    "DFT of a real signal": ("DFT", lambda _, n, m: [normal(m, n, 3, 1)], [], {"onesided": 1}),
    "STFT": ("STFT", lambda _, n, m: [normal(m, 9 * n, 1)], [6, normal(20)], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
async def test_one_trace_gives_what_onnx_runtime_gives_at_each_size(rt, name):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    (kind, draw, constants, attributes), random = CASES[name], np.random.default_rng(0)
    model = one_node(kind, draw(random, 5, 3), constants, **attributes).SerializeToString()
    session, program = onnxruntime.InferenceSession(model), await hwrt.onnx.load(rt, model)
    for sizes in ((7, 5), (13, 6), (9, 11), (31, 7), (18, 17), (67, 9)):
        inputs = draw(random, *sizes)
        outputs = session.run(None, {f"x{at}": x for at, x in enumerate(inputs)})
        for device in ("cpu", "simd"):
            result = await rt.run(program, *inputs, device=device)
            for found, expected in zip(result.output.values(), outputs, strict=True):
                np.testing.assert_allclose(found, expected, 1e-4, 2e-4, err_msg=f"{sizes}", strict=True)
    assert len(program.graphs) == 2  # The first call's, and the symbolic one.


GRID = normal(4, 5)
OUT_OF_RANGE = {
    "GatherElements": lambda index: [GRID, np.array([[0, index]])],
    "GatherND": lambda index: [GRID, np.array([[0, 0], [index, 1]])],
    "ScatterElements": lambda index: [GRID, np.array([[0, index]]), normal(1, 2)],
    "ScatterND": lambda index: [GRID, np.array([[0, 0], [index, 1]]), normal(2)],
}


@pytest.mark.parametrize("kind", OUT_OF_RANGE)
async def test_an_index_out_of_range_is_an_error(rt, kind):
    program = await hwrt.onnx.load(rt, one_node(kind, OUT_OF_RANGE[kind](0)).SerializeToString())
    for index in (4, -5, 2**62, -(2**63)):
        for device in ("cpu", "simd"):
            with pytest.raises(hwrt.InvalidInputError, match=f"index {index} is out of range for size 4"):
                await rt.run(program, *OUT_OF_RANGE[kind](index), device=device)


@pytest.mark.parametrize("length", [-1, 6])
async def test_a_length_beyond_the_steps_is_an_error(rt, length):
    kind, draw, _, attributes = CASES["GRU"]
    inputs = draw(np.random.default_rng(0), 5, 3)
    inputs[4][1] = length
    program = await hwrt.onnx.load(rt, one_node(kind, inputs, **attributes).SerializeToString())
    for device in ("cpu", "simd"):
        with pytest.raises(hwrt.InvalidInputError, match=f"index {length} is out of range for size 6"):
            await rt.run(program, *inputs, device=device)
