"""Sizes that follow from the values of a model's inputs, against ONNX Runtime, and their limits."""

import gc
import threading

import numpy as np
import pytest

import hwrt
from hwrt.onnx.operators import suppression
from support.onnx_files import normal, one_node, parse
from support.onnx_peer import assert_agrees, count_traces, load

CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "first": np.array([0]),
    "second": np.array([1]),
    "rest": np.array([-1]),
    "nought": np.float32(0),
    "half": np.float32(0.5),
}


def model(text, **weights):
    return parse(text, **{name: x for name, x in CONSTANTS.items() if name in text}, **weights)


MASKED = """g (float[n, 3] x) => (float[?, 3] y, int64 count) {
    sums = ReduceSum<keepdims = 0>(x, second)  keep = Greater(sums, nought)
    at = NonZero(keep)  rows = Transpose(at)  kept = GatherND(x, rows)  y = Tanh(kept)  count = Size(at) }"""
ROWS = [
    [normal(5, 3)],
    [-np.ones((2, 3))],
    [np.ones((1, 3))],
    [normal(9, 3)],
    [normal(0, 3)],
    [normal(14, 3)],
]
CASES = {
    "a mask": (MASKED, ROWS),
    "assignment through two masks": (
        """g (float[n, 3] x) => (float[n, 3] y) {
        over = Greater(x, nought)  under = Not(over)  size = Shape(x)  empty = ConstantOfShape(size)
        a = NonZero(over)  ta = Transpose(a)  va = GatherND(x, ta)  wa = Sqrt(va)
        part = ScatterND(empty, ta, wa)  again = Shape(part)  mask = Expand(under, again)
        b = NonZero(mask)  tb = Transpose(b)  vb = GatherND(x, tb)  wb = Exp(vb)
        y = ScatterND(part, tb, wb) }""",
        ROWS,
    ),
    "durations": (
        """g (float[n] x) => (float[n, ?] y) {
        e = Exp(x)  c = Ceil(e)  ends = CumSum(c, zero)  s = ReduceSum<keepdims = 0>(c)
        total = Cast<to = 7>(s)  frames = Range(zero, total, one)  f = Cast<to = 1>(frames)
        u = Unsqueeze(ends, second)  before = Less(f, u)  y = Cast<to = 1>(before) }""",
        [[normal(n)] for n in (3, 1, 7, 8)],
    ),
    "a range of floats": (
        "g (float a, float b, float c) => (float[?] y) { r = Range(a, b, c)  y = Sin(r) }",
        [[0, 1, 0.3], [2, -1, -0.75], [1, 0, 1], [0, 5, 1], [0.5, 9000, 1000]],
    ),
    "a shape as an input": (
        """g (float[n] x, int64[2] shape) => (float[?, ?] y, float[?, ?, ?] z) {
        y = Reshape(x, shape)  wider = Concat<axis = 0>(shape, second)  z = Expand(x, wider) }""",
        [[normal(6), [2, 3]], [normal(6), [3, 2]], [normal(8), [1, 8]], [normal(20), [4, 5]]],
    ),
    "a slice to the largest value": (
        """g (float[n] x) => (float[?] y, float[?] z) {
        at = ArgMax(x)  y = Slice(x, first, at)  z = Slice(x, rest, at, first, rest) }""",
        [[normal(n)] for n in range(1, 9)],
    ),
    "as many as are positive": (
        """g (float[n] x) => (float[?] y, int64[?] at) {
        p = Greater(x, nought)  i = Cast<to = 7>(p)  k = ReduceSum(i)  y, at = TopK(x, k) }""",
        [[normal(n)] for n in (4, 9, 20)] + [[[-1, -2]]],
    ),
    "pads, repeats and a depth": (
        """g (float[n] x, int64[1] k) => (float[?] a, float[?] b, float[1, ?] c) {
        pads = Concat<axis = 0>(k, second)  a = Pad(x, pads)  b = Tile(x, k)
        depth = Add(k, k)  levels = Constant<value_floats = [0.0, 1.0]>()
        c = OneHot(second, depth, levels) }""",
        [[normal(3), [k]] for k in (1, 2, 5, 3)],
    ),
    "pieces and an axis": (
        """g (float[4, 6] x, int64[2] sizes, int64[1] axis) => (float[4, ?] a, float[?] s) {
        a, b = Split<axis = 1>(x, sizes)  s = ReduceSum<keepdims = 0>(b, axis) }""",
        [[normal(4, 6), sizes, [axis]] for sizes, axis in (([1, 5], 0), ([4, 2], 1), ([3, 3], -2))],
    ),
    "scales": (
        """g (float[1, 1, h, w] x, float[4] scales) => (float[1, 1, ?, ?] y) {
        y = Resize<mode = "linear">(x, "", scales) }""",
        [[normal(1, 1, 4, 6), [1, 1, *scales]] for scales in ((2, 2), (1.5, 0.5), (3, 2))],
    ),
    "one size from another": (
        """g (int64[n] x) => (int64[?] y, int64[?] counts) {
        distinct, at, inverse, counts = Unique(x)  twice = Greater(counts, one)
        common = Compress(distinct, twice)  most = ReduceMax<keepdims = 0>(common)
        y = Range(zero, most, one) }""",
        [[[3, 1, 3, 7]], [[5, 5, 2, 2, 9, 0]], [[4, 4]]],
    ),
    "a count as old exporters write it": (
        """g (float[n] x) => (float[1, n] y) {
        size = Shape(x)  ones = ConstantOfShape<value = int64[1] {1}>(size)  at = NonZero(ones)
        f = Cast<to = 1>(at)  y = Add(f, x) }""",
        [[normal(n)] for n in (3, 1, 70, 2_000_000)],
    ),
    "outputs from before the cut": (
        """g (float[n] x) => (float[n] x, float[n] e, int64[1, ?] at, float half) {
        e = Exp(x)  at = NonZero(x) }""",
        [[[0, 1, 2]], [[0]]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
async def test_it_agrees_with_onnx_runtime(rt, name):
    text, calls = CASES[name]
    assert (await assert_agrees(rt, model(text), calls)).is_staged


async def test_a_shape_is_read_where_it_is_first_known_so_two_masks_share_a_cut(rt):
    program = await load(rt, model(CASES["assignment through two masks"][0]))
    await rt.run(program, normal(4, 3))
    assert len(program.graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int64", "int8"])
@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
async def test_unique_agrees_with_onnx_runtime(rt, dtype, is_sorted, axis):
    draw = np.random.default_rng(0)
    arrays = [draw.integers(-1, 2, shape).astype(dtype) for shape in ((30, 2), (2, 30), (1, 1), (3000, 3))]
    node = one_node("Unique", arrays[:1], outputs=(dtype, *["int64"] * 3), sorted=is_sorted, **axis)
    await assert_agrees(rt, node, [[x] for x in arrays], ["cpu"])


def detections(count, seed):
    draw = np.random.default_rng(seed)
    corners, sides = draw.uniform(0, 10, (2, count, 2)), draw.uniform(0.5, 3, (2, count, 2))
    scores = draw.uniform(0, 1, (2, 3, count)).round(2)  # Many are equal.
    return corners, sides, scores


@pytest.mark.slow
@pytest.mark.parametrize("is_centered", [0, 1])
@pytest.mark.parametrize(
    "limits", [(5, 0.5, 0.2), (2**40, 0.3, 0), (2000, 0.9, None), (3, 0, 2), (0, 0.5, 0)]
)
async def test_suppression_agrees_with_onnx_runtime(rt, is_centered, limits):
    calls = []
    for count in (1, 40, 900):
        corners, sides, scores = detections(count, count)
        calls.append([np.concatenate([corners, sides if is_centered else corners - sides], 2), scores])
    most, *thresholds = limits
    constants = [[most], *(np.float32([x]) for x in thresholds if x is not None)]
    inputs = list(map(np.float32, calls[0]))
    node = one_node("NonMaxSuppression", inputs, constants, outputs=["int64"], center_point_box=is_centered)
    await assert_agrees(rt, node, calls, ["cpu"])


async def test_a_large_suppression_stays_off_the_loop(rt, monkeypatch):
    threads, edges = set(), suppression._edges
    monkeypatch.setattr(
        suppression, "_edges", lambda *x: threads.add(threading.current_thread()) or edges(*x)
    )
    inputs = [normal(1, 500, 4), normal(1, 1, 500)]
    await rt.run(await load(rt, one_node("NonMaxSuppression", inputs, [[9]], outputs=["int64"])), *inputs)
    assert threads and threading.current_thread() not in threads


@pytest.mark.slow
async def test_a_size_for_each_class_is_not_traced_for_each_combination(rt, monkeypatch):
    classes = range(10)
    nodes = " ".join(
        f"""c{n} = Constant<value_int = {n}>()  s{n} = Gather(x, c{n})  m{n} = Greater(s{n}, half)
        k{n} = Compress(s{n}, m{n})  e{n} = Exp(k{n})  size{n} = Shape(k{n})
        l{n} = ConstantOfShape<value = int64[1] {{{n}}}>(size{n})"""
        for n in classes
    )
    scores, labels = (", ".join(f"{name}{n}" for n in classes) for name in "el")
    text = f"""g (float[10, 4] x) => (float[?] y, int64[?] labels, float[?] e3) {{ {nodes}
        all = Concat<axis = 0>({scores})  y = Neg(all)  labels = Concat<axis = 0>({labels}) }}"""
    images = [[x] for x in normal(60, 10, 4)]
    program = await assert_agrees(rt, model(text), images[:40], ["cpu"])
    traces = count_traces(monkeypatch)
    for [x] in images[40:]:
        await rt.run(program, np.float32(x))
    assert len(traces) <= 3


async def test_the_parts_share_one_copy_of_a_weight(rt):
    text = """g (float[n, 64] x) => (float[?, 64] y) {
        h = MatMul(x, w)  s = ReduceSum<keepdims = 0>(h, second)  keep = Greater(s, nought)
        kept = Compress<axis = 0>(h, keep)  y = MatMul(kept, w) }"""
    program = await assert_agrees(
        rt, model(text, w=normal(64, 64)), [[normal(n, 64)] for n in (8, 9, 30)], ["cpu"]
    )
    assert sum(each.spec.size == 64 * 64 for each in rt.live_tensors()) == 1
    await program.close()
    gc.collect()
    assert not rt.live_tensors()


async def test_inputs_may_be_tensors_or_of_another_width_and_outputs_may_stay(rt):
    program = await load(rt, model(CASES["a shape as an input"][0]), device="cpu")
    x = normal(6).astype(np.float16)
    for given in ([x, np.int32([3, 2])], [await rt.put(x), await rt.put(np.int32([3, 2]))]):
        output = (await rt.run(program, *given, keep=True)).output
        np.testing.assert_array_equal(await rt.get(output["y"]), np.float32(x).reshape(3, 2), strict=True)


@pytest.mark.parametrize(
    ("node", "k", "message"),
    [
        ("y = Expand(x, k)", [2**40], "limited to 2,147,483,648 bytes"),
        ("y = ConstantOfShape(k)", [2**31, 2**31, 2**31], "ConstantOfShape"),
        ("y = ConstantOfShape(k)", [-3], "ConstantOfShape"),
        ("y = Tile(x, k)", [2**33], "limit"),
        ("p = Concat<axis = 0>(k, k)  y = Pad(x, p)", [2**33], "limit"),
        ("n = Squeeze(k)  r = Range(zero, n, one)  y = Cast<to = 1>(r)", [2**62], "limit"),
        ("n = Squeeze(k)  f = Cast<to = 1>(n)  y = Range(nought, f, half)", [2**40], "limit"),
        ("n = Squeeze(k)  f = Cast<to = 1>(n)  y = Range(nought, half, f)", [0], "its step is zero"),
        ("r = Expand(x, k)  c = Unsqueeze(r, second)  y = Mul(r, c)", [10**6], r"'y' \(Mul\) would give"),
        ("y = Reshape(x, k)", [7], r"'k' of int64\[1\]: the node 'y' \(Reshape\) cannot take"),
        ("y = Reshape(x, k)", [1] * 20_000, "at most 10,000 numbers"),
        ("y, at = TopK(x, k)", [2], "TopK"),
        ("y, at = TopK(x, k)", [-1], "TopK"),
    ],
)
async def test_a_value_that_asks_for_too_much_or_for_nonsense_is_refused(rt, node, k, message):
    program = await load(rt, model(f"g (float[1] x, int64[?] k) => (float[] y) {{ {node} }}"))
    for _ in range(2):
        with pytest.raises(hwrt.InvalidInputError, match=message):
            await rt.run(program, normal(1), np.array(k))
        assert (await rt.run(program, normal(1), np.array([1]))).output["y"].size


async def test_a_suppression_that_would_take_too_long_is_refused(rt):
    inputs = [normal(1, 100_000, 4), normal(1, 1, 100_000)]
    program = await load(rt, one_node("NonMaxSuppression", inputs, [[10**9]], outputs=["int64"]))
    with pytest.raises(hwrt.InvalidInputError, match="Raise its score threshold, or ask for fewer boxes"):
        await rt.run(program, *inputs)


async def test_it_is_profiled_and_compared_across_its_parts(rt):
    program, x = await load(rt, model(MASKED)), normal(9, 3)
    profile = str(await hwrt.observe.profile(rt, program, x, device="cpu", runs=2))
    assert "sums/" in profile and "y/" in profile
    comparison = await hwrt.observe.parity(rt, program, x, devices=["cpu", "simd"])
    assert comparison.is_equivalent() and comparison.steps > 2


async def test_two_devices_are_compared_on_the_same_noise(rt):
    program = await load(
        rt, model("g (float[n] x) => (float[n] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    )
    assert (await hwrt.observe.parity(rt, program, normal(99), devices=["cpu", "simd"])).is_equivalent()
    first, second = [(await rt.run(program, normal(99))).output["y"] for _ in range(2)]
    assert (first != second).any()


def test_the_blocking_runtime_runs_one():
    x = normal(9, 3)
    with hwrt.blocking.Runtime() as rt:
        output = rt.run(rt.load_onnx(model(MASKED).SerializeToString()), x).output
    np.testing.assert_allclose(output["y"], np.tanh(x[x.sum(1) > 0]), atol=1e-6)
