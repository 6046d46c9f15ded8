"""Branches, loops, scans and sequences that depend on values, against ONNX Runtime, and their limits."""

import anyio
import numpy as np
import pytest

import hwrt
from hwrt.onnx import stages
from support.onnx_files import normal, parse
from support.onnx_peer import assert_agrees, count_traces, load

CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "three": np.array(3),
    "first": np.array([0]),
    "second": np.array([1]),
    "yes": np.array(True),
    "nought": np.float32(0),
    "ten": np.float32(10),
    "weight": normal(4, 4) / 2,
}


def model(text, opset=18):
    return parse(text, opset, **{name: x for name, x in CONSTANTS.items() if name in text})


VECTORS = [[x] for x in (normal(5), -np.ones(3), np.ones(1), normal(8), normal(9))]
RECURRENCE = """g (float[4] start, float[n, 4] x) => (float[4] last, float[n, 4] all) {
    last, all = Scan(start, x) <num_scan_inputs = 1, body = each (float[4] h, float[4] row)
        => (float[4] next, float[4] out) {
        m = MatMul(h, weight)  s = Add(m, row)  next = Tanh(s)  out = Neg(next) }> }"""
COUNTED = """g (int64 n, float[?] x) => (float[?] y) {
    y = Loop(n, yes, x) <body = each (int64 at, bool on, float[?] a) => (bool again, float[?] b) {
        again = Identity(on)  b = %s }> }"""
CASES = {
    "branches of different shapes": (
        """g (float[n] x) => (float[?] y) {
        s = ReduceSum<keepdims = 0>(x)  c = Greater(s, nought)  e = Exp(x)
        z = If(c) <then_branch = a () => (float[?] p) { p = Concat<axis = 0>(e, x) },
                   else_branch = b () => (float[?] q) { q = Identity(e) }>
        y = Neg(z) }""",
        VECTORS,
    ),
    "a branch within a branch, with a mask": (
        """g (float[n] x) => (float[?] y) {
        top = ReduceMax<keepdims = 0>(x)  c = Greater(top, nought)
        y = If(c) <then_branch = a () => (float[?] p) {
            m = Greater(x, nought)  k = Compress(x, m)  s = ReduceSum<keepdims = 0>(k)  i = Cast<to = 7>(s)
            d = Greater(i, one)
            p = If(d) <then_branch = a1 () => (float[?] u) { u = Sqrt(k) },
                       else_branch = a2 () => (float[?] v) { v = Constant<value_floats = [7.0]>() }> },
            else_branch = b () => (float[?] q) { q = Abs(x) }> }""",
        VECTORS,
    ),
    "a branch that guards an index": (
        """g (float[n] x, int64 at) => (float y) {
        n = Size(x)  c = Less(at, n)
        y = If(c) <then_branch = a () => (float p) { p = Gather(x, at) },
                   else_branch = b () => (float q) { q = Identity(ten) }> }""",
        [[normal(3), at] for at in (0, 9, 2, 3)],
    ),
    "many branches side by side": (
        "g (float[n] x0, bool c0, bool c1, bool c2, bool c3, bool c4) => (float[n] x5) {"
        + " ".join(
            f"""x{i + 1} = If(c{i}) <then_branch = a () => (float[n] p{i}) {{ p{i} = Add(x{i}, ten) }},
            else_branch = b () => (float[n] q{i}) {{ q{i} = Neg(x{i}) }}>"""
            for i in range(5)
        )
        + "}",
        [[normal(3), *(bits >> at & 1 for at in range(5))] for bits in (0, 31, 9, 22)],
    ),
    "a count from an input": (COUNTED % "Cos(a)", [[n, normal(3)] for n in (0, 1, 40, -2)]),
    "a value that grows": (COUNTED % "Concat<axis = 0>(a, x)", [[n, normal(2)] for n in (1, 7, 0)]),
    "a value that is passed on untouched": (COUNTED % "Identity(x)", [[2, normal(2)]]),
    "a loop until a value is reached": (
        """g (float[n] x) => (float[n] y, int64[?] rounds) {
        y, rounds = Loop("", yes, x) <body = each (int64 at, bool on, float[n] a)
            => (bool again, float[n] b, int64 number) {
            e = Abs(a)  b = Add(e, e)  s = ReduceSum<keepdims = 0>(b)  again = Less(s, ten)
            number = Identity(at) }> }""",
        [[x / 100] for [x] in VECTORS],
    ),
    "a condition that is false at the start": (
        """g (bool go, float[2] x) => (float[2] y, float[?, 2] all) {
        y, all = Loop(three, go, x) <body = each (int64 at, bool on, float[2] a)
            => (bool again, float[2] b, float[2] c) { again = Identity(on)  b = Sin(a)  c = Cos(a) }> }""",
        [[go, normal(2)] for go in (True, False)],
    ),
    "a loop within a loop, with a slice to the round": (
        """g (float[n] x) => (float[n] y) {
        n = Size(x)
        y = Loop(n, yes) <body = outer (int64 i, bool on) => (bool again, float total) {
            again = Identity(on)  next = Add(i, one)  end = Unsqueeze(next, first)
            head = Slice(x, first, end)
            total = Loop(next, yes, nought) <body = inner (int64 j, bool on2, float s)
                => (bool more, float t) {
                more = Identity(on2)  item = Gather(head, j)  t = Add(s, item) }> }> }""",
        VECTORS,
    ),
    "a few fixed rounds with a branch in each": (
        """g (float[n] x) => (float[n] y) {
        y = Loop(three, yes, x) <body = each (int64 at, bool on, float[n] a) => (bool again, float[n] b) {
            again = Identity(on)  s = ReduceSum<keepdims = 0>(a)  c = Less(s, nought)
            b = If(c) <then_branch = t () => (float[n] p) { p = Add(a, ten) },
                       else_branch = e () => (float[n] q) { q = Neg(a) }> }> }""",
        VECTORS,
    ),
    "columns by the round's number": (
        """g (float[2, n] x) => (float[n, 2] y) {
        size = Shape(x)  n = Gather(size, one)  e = Exp(x)
        y = Loop(n, yes) <body = each (int64 at, bool on) => (bool again, float[2] b) {
            again = Identity(on)  a = Gather<axis = 1>(e, at)  b = Neg(a) }> }""",
        [[normal(2, n)] for n in (1, 6)],
    ),
    "a scan": (RECURRENCE, [[normal(4), normal(n, 4)] for n in (1, 2, 50)]),
    "a scan of two inputs along other axes and backwards": (
        """g (float[2, n] x, float[n, 2] z) => (float[2, n] y, float[n, 2] w) {
        y, w = Scan(x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = each (float[2] a, float[2] b) => (float[2] c, float[2] d) {
                c = Sub(a, b)  d = Mul(a, b) }> }""",
        [[normal(2, n), normal(n, 2)] for n in (1, 5)],
    ),
    "a sequence that a loop fills": (
        """g (float[n] x) => (float[?] y, int64 count) {
        n = Size(x)  empty = SequenceEmpty()
        all = Loop(n, yes, empty) <body = each (int64 at, bool on, seq(float[?]) old)
            => (bool again, seq(float[?]) new) {
            again = Identity(on)  item = Gather(x, at)  c = Greater(item, nought)
            new = If(c) <then_branch = t () => (seq(float[?]) p) {
                end = Unsqueeze(at, first)  head = Slice(x, first, end)  p = SequenceInsert(old, head) },
                else_branch = e () => (seq(float[?]) q) { q = SequenceInsert(old, x, zero) }> }>
        count = SequenceLength(all)  y = ConcatFromSequence<axis = 0>(all) }""",
        [*VECTORS, [normal(70)]],
    ),
    "positions in a sequence": (
        """g (float[n, 2] x, int64 at) => (float[1, 2] y, float[?, 1, 2] z) {
        e = Exp(x)  rows = SplitToSequence(e, one)  y = SequenceAt(rows, at)  fewer = SequenceErase(rows, at)
        more = SequenceInsert(fewer, y)  z = ConcatFromSequence<axis = 0, new_axis = 1>(more) }""",
        [[normal(n, 2), at] for n, at in ((3, 0), (3, -2), (5, 3))],
    ),
    "a map over pieces of computed sizes": (
        """g (float[n] x, int64[?] sizes) => (float[n] y) {
        pieces = SplitToSequence(x, sizes)  top = ReduceMax(x)
        mapped = SequenceMap(pieces, top) <body = each (float[?] a, float[1] b) => (float[?] c) {
            s = Softmax(a)  c = Mul(s, b) }>
        y = ConcatFromSequence<axis = 0>(mapped) }""",
        [[normal(6), [1, 2, 3]], [normal(9), [9]], [normal(9), [4, 5]]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
async def test_it_agrees_with_onnx_runtime(rt, name):
    text, calls = CASES[name]
    assert (await assert_agrees(rt, model(text), calls)).is_staged


async def test_a_scan_of_opset_8_stops_at_the_length_of_each_sequence(rt):
    text = """g (int64[b] lengths, float[b, 2] start, float[b, n, 2] x)
        => (float[b, 2] last, float[b, n, 2] all) {
        last, all = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
            body = each (float[2] h, float[2] row) => (float[2] next, float[2] out) {
                next = Add(h, row)  out = Neg(next) }> }"""
    program = await assert_agrees(rt, parse(text, 8), [[[4, 1, 2], normal(3, 2), normal(3, 4, 2)]], ["cpu"])
    with pytest.raises(hwrt.InvalidInputError, match="length must be from 0 to 4"):
        await rt.run(program, np.array([5]), normal(1, 2), normal(1, 4, 2))


async def test_a_scan_is_traced_once_whatever_its_length(rt, monkeypatch):
    program = await load(rt, model(RECURRENCE), device="cpu")
    traces = count_traces(monkeypatch)
    for length in (3, 500, 40):
        await rt.run(program, normal(4), normal(length, 4))
    assert len(traces) <= 3 and max(len(graph.nodes) for graph in program.graphs) < 10


async def test_both_branches_share_one_copy_of_a_weight(rt):
    text = """g (float[n, 64] x, bool c) => (float[n, 64] y) {
        y = If(c) <then_branch = a () => (float[n, 64] p) { t = Transpose(w)  p = MatMul(x, t) },
            else_branch = b () => (float[n, 64] q) { u = Transpose(w)  h = Relu(x)  q = MatMul(h, u) }> }"""
    calls = [[normal(3, 64), c] for c in (True, False)]
    program = await assert_agrees(rt, parse(text, w=normal(64, 64)), calls, ["cpu"])
    assert program.is_staged and sum(each.spec.size == 64 * 64 for each in rt.live_tensors()) == 1


async def test_concurrent_runs_of_a_loop_keep_their_own_values(rt):
    program = await load(rt, model(COUNTED % "Add(a, x)"))

    async def call(n):
        assert (await rt.run(program, np.array(n), np.float32([n]))).output["y"] == n * (n + 1)

    async with anyio.create_task_group() as tasks:
        for n in range(30):
            tasks.start_soon(call, n)


UNTIL_ZERO = """g (float x) => (float y) {
    y = Loop("", yes, x) <body = each (int64 at, bool on, float a) => (bool again, float b) {
        b = Sub(a, ten)  again = Greater(b, nought) }> }"""


async def test_a_loop_that_never_ends_can_be_cancelled_and_meets_the_limit(rt, monkeypatch):
    program = await load(rt, model(UNTIL_ZERO))
    with anyio.move_on_after(0.05) as scope:
        await rt.run(program, np.float32("inf"))
    assert scope.cancelled_caught
    monkeypatch.setattr(stages, "MAX_ROUNDS", 50)
    with pytest.raises(
        hwrt.InvalidInputError, match=r"'y' \(Loop\) takes the run past the limit of 50 rounds"
    ):
        await rt.run(program, np.float32("inf"))
    assert (await rt.run(program, np.float32(495))).output["y"] == -5


async def test_a_count_beyond_the_limit_is_refused_before_its_first_round(rt):
    program = await load(rt, model(COUNTED % "Cos(a)"))
    with pytest.raises(hwrt.InvalidInputError, match="limit of 100,000 rounds"):
        await rt.run(program, np.array(2**62), normal(3))
    assert not program.graphs


async def test_the_rounds_of_nested_loops_add_up(rt, monkeypatch):
    monkeypatch.setattr(stages, "MAX_ROUNDS", 30)
    program = await load(rt, model(CASES["a loop within a loop, with a slice to the round"][0]))
    with pytest.raises(hwrt.InvalidInputError, match="limit of 30 rounds"):
        await rt.run(program, normal(8))


async def test_a_value_that_doubles_in_each_round_meets_the_limit(rt, monkeypatch):
    monkeypatch.setattr("hwrt.onnx.steps.MAX_VALUE_BYTES", 4096)
    program = await load(rt, model(COUNTED % "Concat<axis = 0>(a, a)"))
    with pytest.raises(hwrt.InvalidInputError, match=r"would give float32\[2048\].*limited to 4,096 bytes"):
        await rt.run(program, np.array(60), normal(1))


STACKING = """g (int64 n, float[?] x) => (float[?, ?] y) {
    y = Loop(n, yes) <body = each (int64 at, bool on) => (bool again, float[?] b) {
        again = Identity(on)  end = Unsqueeze(at, first)  b = %s }> }"""


async def test_what_a_loop_stacks_must_fit_the_limit_and_have_one_shape(rt):
    with pytest.raises(hwrt.InvalidInputError, match="stacks more than the limit of 2,147,483,648 bytes"):
        await rt.run(await load(rt, model(STACKING % "Neg(x)")), np.array(90_000), normal(100_000))
    with pytest.raises(hwrt.InvalidInputError, match=r"cannot stack float32\[1\] on float32\[0\]"):
        await rt.run(await load(rt, model(STACKING % "Slice(x, first, end)")), np.array(2), normal(3))


async def test_what_a_loop_collects_in_a_sequence_must_fit_the_limit(rt, monkeypatch):
    monkeypatch.setattr(stages, "MAX_VALUE_BYTES", 200)
    program = await load(rt, model(CASES["a sequence that a loop fills"][0]))
    with pytest.raises(hwrt.InvalidInputError, match="makes the sequences pass the limit of 200 bytes"):
        await rt.run(program, -np.ones(9, np.float32))


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("positions in a sequence", [normal(3, 2), np.array(3)], "position 3 is out of range for 3 tensors"),
        ("a map over pieces of computed sizes", [normal(6), np.array([1, 2])], "SplitToSequence"),
        (
            "a scan of two inputs along other axes and backwards",
            [normal(2, 3), normal(4, 2)],
            "differ in length",
        ),
    ],
)
async def test_values_that_do_not_fit_each_other_are_named(rt, name, inputs, message):
    with pytest.raises(hwrt.InvalidInputError, match=message):
        await rt.run(await load(rt, model(CASES[name][0])), *inputs)
