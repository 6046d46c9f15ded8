"""On `cpu`, a row's bits depend on neither its neighbours nor the threads."""

from itertools import count, islice

import numpy as np
import pytest

from hwrt import bricks, convert
from hwrt.testing.cases import CASES, case
from support import noise

# For each brick, the inputs that have a row for each row of the output.
ROW_INPUTS = {
    **{
        name: [0] for name in ("Exp", "Gelu", "Silu", "Sin", "LayerNorm", "RmsNorm", "LogSoftmax", "Quantize")
    },
    **{name: [0] for name in ("Linear", "GatedFeedForward", "Conv2d", "AvgPool2d", "BatchNorm")},
    **{name: [0] for name in ("GroupedLinear", "TopGroups", "Conv1d")},
    **{name: [0, 3] for name in ("FusedLinear", "FusedConv1d", "FusedConv2d")},
    "PagedAttention": [0, 3, 4],
    "Rope": [0, 1, 2],
    "ExpertFeedForward": [0, 1, 2],
}

# Large enough that the threads share each kernel's work, and cut it in different ways.
SHARED = [
    (bricks.Power(), [(300, 301), (301,)]),
    (bricks.Sum(), [(700_001,)]),
    (bricks.Mean((0, 2)), [(300, 7, 129)]),
    (bricks.Sum(0), [(700, 1100)]),
    (bricks.Softmax(0), [(300, 301)]),
    (bricks.MatMul(), [(130, 600), (600, 270)]),
    (bricks.MatMul(), [(2, 600), (600, 1300)]),
    (bricks.MatMul(), [(5, 70_001), (70_001,)]),
    (bricks.Linear(), [(50, 300), (270, 300), (270,)]),
    (bricks.Conv2d(padding=1), [(1, 33, 20, 21), (100, 33, 3, 3), (100,)]),
    (bricks.FusedConv2d(padding=1), [(1, 33, 30, 21), (100, 33, 3, 3), (100,)]),
    (bricks.FusedConv2d(2, 1), [(1, 33, 50, 41), (48, 33, 3, 3), (48,)]),
    (bricks.FusedConv1d(1, 9, 3, input_slope=0.1), [(1, 40, 1500), (38, 40, 7), (38,), (1, 38, 1500)]),
    (bricks.FusedLinear(bricks.Gelu()), [(131, 300), (270, 300), (270,), (131, 270)]),
    (bricks.MultiHeadAttention(3), [(1, 300, 48), (1, 290, 48), (1, 290, 51)]),
    (bricks.Lstm(), [(5, 1, 30), (1, 1080, 30), (1, 1080, 270), (1, 2160)]),
    (bricks.Gru(linear_before_reset=False), [(5, 2, 30), (1, 600, 30), (1, 600, 200)]),
    (bricks.Gru("bidirectional"), [(9, 25, 30), (2, 120, 30), (2, 120, 40), (2, 240)]),
    (bricks.Fft(), [(70, 400, 2)]),
    (bricks.Conv2d(2, 1, groups=9), [(2, 9, 150, 131), (9, 1, 3, 3)]),
    (bricks.ScaledDotProductAttention(is_causal=True), [(2, 300, 24), (1, 300, 24), (1, 300, 17)]),
]


def bits(output):
    return [each.tobytes() for each in (output if isinstance(output, tuple) else (output,))]


def assert_threads_agree(devices, brick, inputs):
    first, *others = (bits(device.run(brick, *inputs)) for device in devices)
    assert all(each == first for each in others), brick


def assert_rows_stand_alone(device, brick, inputs, row_inputs):
    whole = device.run(brick, *inputs)
    start = len(whole) * 2 // 3
    for part in (slice(start, start + 1), slice(start, None), slice(start)):
        alone = device.run(brick, *(x[part] if i in row_inputs else x for i, x in enumerate(inputs)))
        assert alone.tobytes() == whole[part].tobytes(), (brick, part)


@pytest.mark.sample(2)
@pytest.mark.parametrize(("brick", "shapes"), SHARED, ids=lambda each: getattr(each, "name", ""))
def test_threads_change_no_bit(thread_counts, brick, shapes):
    assert_threads_agree(thread_counts, brick, [noise(*shape, seed=at) for at, shape in enumerate(shapes)])


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("PagedAttention", "GatedFeedForward") else pytest.mark.slow)
        for name in CASES
        if not getattr(bricks, name).writes
    ],
)
def test_threads_change_no_bit_of_a_drawn_case(thread_counts, name):
    for number in range(12):
        if thread_counts[0].holds((drawn := case(name, number)).inputs):
            assert_threads_agree(thread_counts, *drawn)


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", ROW_INPUTS)
def test_a_row_has_the_same_bits_alone_and_in_a_batch(thread_counts, name):
    def has_rows(drawn):
        brick, (first, *_) = drawn
        if not thread_counts[0].holds(drawn.inputs):
            return False
        least_rank = 4 if name.endswith("2d") else 3 if name.endswith(("1d", "LayerNorm")) else 2
        return first.ndim >= least_rank and len(first) > 1 and getattr(brick, "axis", 1) % first.ndim

    for brick, inputs in islice(filter(has_rows, (case(name, number) for number in count())), 8):
        assert_rows_stand_alone(thread_counts[1], brick, inputs, ROW_INPUTS[name])


@pytest.mark.parametrize(
    ("brick", "others"),
    [
        (bricks.MatMul(), [noise(2500, 70)]),
        (bricks.MatMul(), [noise(2500)]),
        (bricks.Sum(1), []),
        (bricks.Mean(-1), []),
    ],
)
def test_a_long_sum_has_the_same_bits_alone_and_in_a_batch(thread_counts, brick, others):
    assert_rows_stand_alone(thread_counts[1], brick, [noise(23, 2500), *others], [0])


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "float32"])
def test_a_product_has_the_same_bits_with_packed_and_plain_weights(thread_counts, dtype):
    device, x, weight = thread_counts[1], noise(5, 288), convert(noise(53, 288), dtype)
    assert bits(device.run(lambda x: bricks.Linear()(x, weight), x)) == bits(
        device.run(bricks.Linear(), x, weight)
    )


def test_a_query_has_the_same_bits_whatever_follows_it(thread_counts):
    device, (q, k, v) = thread_counts[1], noise(3, 2, 300, 32)
    causal = bricks.ScaledDotProductAttention(is_causal=True)
    whole = device.run(causal, q, k, v)
    for length in (1, 100, 257):
        start = [np.ascontiguousarray(each[:, :length]) for each in (q, k, v)]
        assert bits(device.run(causal, *start)) == bits(whole[:, :length])
        last = device.run(bricks.ScaledDotProductAttention(), start[0][:, -1:], *start[1:])
        assert bits(last) == bits(whole[:, length - 1 : length])
